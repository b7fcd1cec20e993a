import gzip
import json
import random
import threading
import uuid
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmloom.base.errors import TransientError, UserError
from lmloom.base.processes import free_port
from lmloom.base.workspace import Workspace
from lmloom.data.sources import files
from lmloom.params.sources import S3Settings
from lmloom.storage import open_store
from tests import samples
from tests.projects import CHECKOUT
from tests.servers import refusing, self_signed
from tests.variants import variants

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


@pytest.mark.parametrize("path", ["sets", "sets/*", *variants("sets/")])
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


def test_a_certificate_that_is_not_trusted_is_not_worth_a_retry(project, bucket, tmp_path):
    with self_signed(BaseHTTPRequestHandler, tmp_path / "server.pem") as address:
        project.set({"sources.notes.s3.endpoint_url": address})
        with pytest.raises(UserError, match="CERTIFICATE_VERIFY_FAILED"):
            project.stages("snapshot")


def only_below(prefix):
    """An IAM policy for `prefix*`. Without the right to list the whole bucket, a missing object is denied too."""

    def rule(request, status):
        address = urlsplit(request.path)
        key = address.path[1:].partition("/")[2] or parse_qs(address.query).get("prefix", [""])[0]
        if not key.startswith(prefix) or status == 404 or key.endswith("secret"):
            return 403, "AccessDenied", "Access Denied"
        return None

    return rule


def registry_at(url, name, project):
    settings = S3Settings(endpoint_url=url, reconnect_seconds=0)
    return open_store(f"s3://{name}/models", settings, Workspace.home(project.root))


def test_a_source_needs_no_right_outside_its_prefix(project, bucket, s3_server):
    def ingested(path):
        return project.set({"sources.notes.path": f"s3://{bucket[0]}/{path}"}).stages("ingest").metrics("ingest")

    with refusing(s3_server, only_below("data/")) as url:
        project.set({"sources.notes.s3.endpoint_url": url})
        assert [ingested(path)["read"] for path in ("data", "data/", "data/*.jsonl", "data/a.jsonl")] == [20] * 4
        with pytest.raises(UserError, match=r"no object matches .* or allow s3:GetObject"):
            ingested("data/b.jsonl")
        with pytest.raises(UserError, match=r"S3 refused .*/other/`.* policy"):
            ingested("other")


def test_a_registry_needs_no_right_outside_its_prefix(project, bucket, s3_server):
    with refusing(s3_server, only_below("models/")) as url:
        store = registry_at(url, bucket[0], project)
        store.check(by_writing=True)
        store.write("loom/index.json", b"1")
        assert (store.read("loom/index"), store.read("loom/index.json")[0]) == (None, b"1")
        with pytest.raises(FileNotFoundError):
            next(store.blocks("loom/blobs/1"))
        bucket[1].pipe(f"{bucket[0]}/models/loom/secret", b"2")
        with pytest.raises(UserError, match="S3 refused"):  # Or a file that is only forbidden would count as lost.
            store.read("loom/secret")


def refusing_header(header, *refusal):
    return lambda request, status: refusal if header in request.headers else None


@pytest.mark.parametrize(
    "refusal",
    [
        (501, "NotImplemented", "Header 'x-amz-checksum-crc32' with value 'AAAA' not implemented"),
        (501, "NotImplemented", "A header you provided implies functionality that is not implemented"),
        (400, "InvalidArgument", "Unsupported header 'x-amz-sdk-checksum-algorithm' received for this API call."),
        (403, "SignatureDoesNotMatch", "Access denied."),
        (411, "MissingContentLength", "Unknown"),
    ],
)
def test_refused_checksums_are_named_and_the_advice_works(project, bucket, s3_server, refusal):
    with refusing(s3_server, refusing_header("x-amz-checksum-crc32", *refusal)) as url:
        with pytest.raises(UserError, match=r"CRC32 checksums.* put \S+ in \.env") as failure:
            registry_at(url, bucket[0], project).check(by_writing=True)
        (project.root / ".env").write_text(str(failure.value).split()[-3])
        registry_at(url, bucket[0], project).upload("loom/blobs/1", project.root / ".env")
    assert bucket[1].cat(f"{bucket[0]}/models/loom/blobs/1") == b"AWS_REQUEST_CHECKSUM_CALCULATION=when_required"


def test_a_server_without_conditional_writes_is_named_and_not_retried(project, bucket, s3_server):
    with (
        refusing(s3_server, refusing_header("If-None-Match", 501, "NotImplemented", "Not implemented")) as url,
        pytest.raises(UserError, match=r"needs conditional writes .* or use a folder"),
    ):
        registry_at(url, bucket[0], project).check(by_writing=True)


@pytest.mark.parametrize(
    ("code", "fix"), [("InvalidObjectState", r"a\.jsonl`.* Glacier\. Restore it"), ("RequestTimeTooSkewed", "clock")]
)
def test_the_keys_are_not_blamed_for_another_refusal(project, bucket, s3_server, code, fix):
    with (
        refusing(s3_server, refusing_header("Range", 403, code, "Refused")) as url,
        pytest.raises(UserError, match=fix) as failure,
    ):
        project.set({"sources.notes.s3.endpoint_url": url}).stages("ingest")
    assert "AWS_" not in str(failure.value)


def test_a_versioned_bucket_keeps_what_the_registry_deletes_as_the_manual_warns(project, bucket, s3_server):
    name, client = bucket
    client.make_bucket_versioned(name)
    store = registry_at(s3_server.url, name, project)
    store.write("loom/blobs/1", b"A record.")
    store.remove("loom/blobs/1")
    (kept,) = client.call_s3("list_object_versions", Bucket=name, Prefix="models/")["Versions"]
    assert (store.read("loom/blobs/1"), kept["Size"]) == (None, len(b"A record."))
    assert "NoncurrentVersionExpiration" in (CHECKOUT / "docs" / "how-to" / "share-registry.md").read_text()
