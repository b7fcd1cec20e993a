import gzip
import json
import random
import threading
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmloom.base.errors import TransientError, UserError
from lmloom.data.sources import files
from tests import samples
from tests.servers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def bucket(s3_server, project, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    name, client = f"loom-{uuid.uuid4().hex[:8]}", s3_server.client()
    client.mkdir(name)
    client.pipe(f"{name}/data/a.jsonl", jsonl(samples.texts(20)))
    project.set({"sources.notes": {"path": f"s3://{name}/data", "s3": {"endpoint_url": s3_server.url}}})
    return name, client


@pytest.mark.parametrize("path", ["sets", "sets/", "sets/*"])
def test_a_folders_split_names_are_honoured_and_its_licence_is_skipped(project, bucket, path):
    name, client = bucket
    client.pipe(f"{name}/sets/train.jsonl", jsonl(samples.texts(20)))
    client.pipe(f"{name}/sets/test/a.jsonl", jsonl(samples.texts(5, start=20)))
    client.pipe(f"{name}/sets/LICENSE", b"Not data.")
    metrics = project.set({"sources.notes.path": f"s3://{name}/{path}"}).stages("ingest").metrics("ingest")
    assert metrics["read"] == 25
    assert [{"text": record["text"]} for record in project.records("test")] == samples.texts(5, start=20)


def test_objects_folders_and_globs_give_what_local_files_do(project, bucket, s3_server, monkeypatch):
    name, client = bucket
    client.pipe(f"{name}/data/deep/b [1]", gzip.compress(jsonl(samples.texts(20, start=20))))
    with client.open(f"{name}/data/z.parquet", "wb") as file:
        pq.write_table(pa.Table.from_pylist(samples.texts(20, start=40)), file)
    for other in ("data/.hidden", "data/_SUCCESS", "data2/c.jsonl", "data/m/index.copy.json", "data/m/blobs/1"):
        client.pipe(f"{name}/{other}", b"Not data.")

    def ingested(path):
        return project.set({"sources.notes": {"path": path}}).stages("ingest").all_records()

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    expected = ingested("data.jsonl")
    assert all(ingested(f"s3://{name}/{path}") == expected for path in ("data", "data/", "data/*"))
    assert [len(ingested(f"s3://{name}/{path}")) for path in ("data/deep/b [1]", "data/*.jsonl", "**/*.parquet")] == [
        20
    ] * 3
    assert not [path for path in project.artifacts.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_the_pin_follows_the_objects_and_ingest_reads_nothing_newer(project, bucket):
    name, client = bucket

    def pinned():
        return (project.stages("snapshot").artifacts / "snapshot" / "ingest.json").read_text()

    first = pinned()
    client.pipe(f"{name}/data/a.jsonl", jsonl(samples.texts(20)))
    assert pinned() == first
    client.pipe(f"{name}/data/b.jsonl", jsonl(samples.texts(5, start=20)))
    assert project.stages("ingest", start="ingest").metrics("ingest")["read"] == 20
    client.pipe(f"{name}/data/a.jsonl", jsonl(samples.texts(20)[::-1]))
    with pytest.raises(UserError, match=r"a\.jsonl has changed since the snapshot"):
        project.stages("ingest", start="ingest")
    assert pinned() != first


@pytest.mark.exhaustive
def test_a_restart_in_mid_read_loses_and_repeats_nothing(project, bucket, s3_server, monkeypatch):
    name, client = bucket
    rows = [{"text": f"{n} {random.Random(n).randbytes(400).hex()}"} for n in range(25_000)]
    client.pipe(f"{name}/data/a.jsonl", gzip.compress(jsonl(rows), 1))
    restart, read_container = threading.Timer(6, s3_server.start), files.read_container

    def interrupted(*arguments):
        chunks = read_container(*arguments)
        yield next(chunks)
        s3_server.kill()
        restart.start()
        yield from chunks

    monkeypatch.setattr(files, "read_container", interrupted)
    try:
        project.set({"ingest.workers": 1, "sources.notes.s3.reconnect_seconds": 200}).stages("ingest")
    finally:
        restart.join()
    assert sorted(record["text"] for record in project.all_records()) == sorted(row["text"] for row in rows)
    assert "Trying again" in project.warnings()


@pytest.mark.parametrize(
    ("change", "environment", "kind", "message"),
    [
        ({"path": "s3://{name}/dta"}, {}, UserError, "no object matches"),
        ({"path": "s3://no-such-bucket/data"}, {}, UserError, "bucket .* does not exist"),
        ({"path": "s3://key:s3cret@{name}/data"}, {}, UserError, "no password"),
        ({}, {"AWS_SECRET_ACCESS_KEY": "s3cret-wrong"}, UserError, "S3 refused.*AWS_SECRET_ACCESS_KEY"),
        ({}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, UserError, "AWS_ACCESS_KEY_ID"),
        ({"s3.profile": "nobody"}, {}, UserError, "nobody"),
        ({"s3.endpoint_url": "http://127.0.0.1:{closed}"}, {}, TransientError, "cannot be reached"),
    ],
)
def test_only_a_lost_connection_is_worth_a_retry(project, bucket, monkeypatch, change, environment, kind, message):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(kind, match=message) as failure:
        project.set({f"sources.notes.{k}": v.format(name=bucket[0], closed=free_port()) for k, v in change.items()})
        project.stages("snapshot")
    assert "s3cret" not in str(failure.value)
