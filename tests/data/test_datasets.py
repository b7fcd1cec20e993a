import json
from hashlib import sha1
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmloom
from lmloom.base.errors import UserError
from lmloom.base.processes import free_port
from tests.samples import chat, chats, sentences, write_jsonl
from tests.servers import serving, serving_with_headers

REVISIONS = ("a" * 40, "b" * 40)
CARD = """---
configs:
- config_name: raw
  data_files:
  - {split: train, path: raw/train-*}
  - {split: test, path: raw/test-*}
---
"""


def wikitext_lines(numbers):
    return [line for n in numbers for line in ("", f" = Title {n} = \n", "", f" {sentences(n, 3)} \n", "")]


def test_a_dataset_in_the_hubs_layout_gives_the_same_articles_as_its_files(project):
    (project.root / "wiki" / "raw").mkdir(parents=True)
    (project.root / "wiki" / "README.md").write_text(CARD)
    for split, numbers in {"train": range(40), "test": range(40, 45)}.items():
        lines = wikitext_lines(numbers)
        pq.write_table(pa.table({"text": lines}), project.root / "wiki" / "raw" / f"{split}-00000-of-00001.parquet")
        (project.root / f"wiki.{split}.raw").write_text("".join(line or " \n" for line in lines))

    def ingested(source):
        project.set({"sources": {"wiki": source}}).stages("ingest")
        return [project.records(split) for split in ("train", "validation", "test")]

    train, validation, test = ingested({"dataset": "wiki", "subset": "raw"})
    assert (len(train) + len(validation), len(test)) == (40, 5)
    assert validation
    assert ingested({"path": {"train": "wiki.train.raw", "test": "wiki.test.raw"}}) == [train, validation, test]
    with pytest.raises(UserError, match=r"Available: \['raw'\]"):
        ingested({"dataset": "wiki", "subset": "row"})


@pytest.mark.slow
def test_a_hub_dataset_is_pinned_to_its_revision(project):
    def hub(path, body):
        return (200, {"id": "team/wiki", "sha": "ab" * 20}) if path == "/api/datasets/team/wiki" else (404, {})

    with serving(hub) as port:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0"}
        project.set({"sources.notes": {"dataset": "team/wiki"}}).call("lmloom", "stage", "snapshot", **environment)
        pinned = json.loads((project.artifacts / "snapshot" / "ingest.json").read_text())
        project.set({"sources.notes.dataset": "team/wikki"})
        assert "Check the spelling" in project.call("lmloom", "stage", "snapshot", status=2, **environment)
    assert pinned["sources"]["notes"]["pin"] == {"revision": "ab" * 20}


class Hub:
    """Serves the dataset `team/wiki`, whose one file has other rows in each revision."""

    is_open = True

    def __call__(self, address, body):
        path = unquote(urlsplit(address).path)
        revision = next((each for each in REVISIONS if each in path), REVISIONS[0])
        content = "".join(json.dumps({"text": f"{revision[0]}{n}"}) + "\n" for n in range(30)).encode()
        file = {"type": "file", "path": "train.jsonl", "size": len(content), "oid": sha1(content).hexdigest()}
        if not self.is_open:
            return 403, {}, {}
        if path.endswith(f"/resolve/{revision}/train.jsonl"):
            return 200, content, {"ETag": file["oid"], "X-Repo-Commit": revision}
        if path.endswith(f"/tree/{revision}"):
            return 200, [file], {}
        if "/paths-info/" in path:
            return 200, [file] * (b"train.jsonl" in body), {}
        if path in ("/api/datasets/team/wiki", f"/api/datasets/team/wiki/revision/{revision}"):
            return 200, {"id": "team/wiki", "sha": revision, "siblings": [{"rfilename": "train.jsonl"}]}, {}
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision}


@pytest.mark.slow
def test_a_hub_dataset_is_its_pinned_revision_or_an_error_and_its_copy_is_private(project, tmp_path_factory):
    def ingest(revision, status=0, offline="0"):
        project.set({"sources.notes": {"dataset": "team/wiki", "revision": revision}}).stages("snapshot")
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HUB_OFFLINE": offline,
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_DATASETS_CACHE": str(home / "datasets"),
            "HF_HUB_CACHE": str(home / "hub"),
        }
        return project.call("lmloom", "stage", "ingest", status=status, **environment)

    hub, home = Hub(), tmp_path_factory.mktemp("hub")
    with serving_with_headers(hub) as port:
        ingest(REVISIONS[0])
        records = project.all_records()
        assert {record["text"] for record in records} == {f"a{n}" for n in range(30)}
        hub.is_open = False
        assert "team/wiki" in ingest(REVISIONS[1], status=2)
        assert "HF_HUB_OFFLINE" in ingest(REVISIONS[1], status=2, offline="1")
        ingest(REVISIONS[0], offline="1")
    assert project.all_records() == records
    assert not [path for path in home.rglob("*") if path.is_file() and b"a29" in path.read_bytes()]
    assert (project.root / ".lmloom" / "datasets").stat().st_mode & 0o777 == 0o700


def converted():
    """The files of a `refs/convert/parquet` branch. Each row says which file holds it."""
    files = {}
    for folder in ("en/train", "en/test", "fr/train", "fr/test", "big/partial-train-part0", "big/partial-train-part1"):
        pq.write_table(pa.table({"text": [f"{folder} {n}" for n in range(3)]}), file := pa.BufferOutputStream())
        files[f"{folder}/0000.parquet"] = file.getvalue().to_pybytes()
    return files


def send_the_hubs_requests_to(port, monkeypatch):
    """The client has read HF_ENDPOINT on import, and a new process would take seconds."""
    from huggingface_hub.utils import httpx

    def redirected(self, request, **options):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=port)
        return send(self, request, **options)

    send = httpx.Client.send
    monkeypatch.setattr(httpx.Client, "send", redirected)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)


def folders_read(project):
    return [sorted({row["text"].split()[0] for row in project.records(split)}) for split in ("train", "test")]


def test_a_folder_of_converted_subsets_gives_only_the_one_that_is_named(project):
    def ingested(subset):
        return project.set({"sources.notes": {"dataset": "wiki [1]", "subset": subset}}).stages("ingest")

    for name, content in converted().items():
        (path := project.root / "wiki [1]" / name).parent.mkdir(parents=True)
        path.write_bytes(content)
    project.set({"split": {"test": 0, "validation": 0}})
    with pytest.raises(UserError, match=r"notes\.subset: the dataset's subsets are big, en, fr\. Name"):
        ingested(None)
    with pytest.raises(UserError, match="Did you mean `fr`"):
        ingested("fra")
    assert folders_read(ingested("fr")) == [["fr/train"], ["fr/test"]]
    assert folders_read(ingested("big"))[0] == ["big/partial-train-part0", "big/partial-train-part1"]
    assert "converted only the start of `big`" in project.warnings()


@pytest.mark.parametrize("revision", ["refs/convert/parquet", REVISIONS[0]])
def test_the_hubs_parquet_branch_gives_only_the_subset_that_is_named(project, monkeypatch, revision):
    def hub(address, body):
        path = unquote(urlsplit(address).path)
        if content := files.get(name := path.partition(f"/resolve/{REVISIONS[0]}/")[2]):
            fetched.add(name.partition("/")[0])
            return 200, content, {"ETag": sha1(content).hexdigest(), "X-Repo-Commit": REVISIONS[0]}
        if "/tree/" in path or "/paths-info/" in path:
            below = path.partition(REVISIONS[0])[2].lstrip("/")
            names = [name for name in files if name.startswith(below) and (not body or name in unquote(body))]
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "1"} for name in names], {}
        if path.startswith("/api/datasets/team/wiki"):
            return 200, {"id": "team/wiki", "sha": REVISIONS[0]}, {}
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": REVISIONS[0]}

    files, fetched = converted(), set()
    project.set({"sources.notes": {"dataset": "team/wiki", "revision": revision}, "split.validation": 0})
    with serving_with_headers(hub) as port:
        send_the_hubs_requests_to(port, monkeypatch)
        with pytest.raises(UserError, match="subsets are big, en, fr"):
            project.stages("ingest")
        assert folders_read(project.set({"sources.notes.subset": "en"}).stages("ingest")) == [["en/train"], ["en/test"]]
        streamed = ["".join(text for text, _ in each.runs) for each in lmloom.preview(project.root)]
        assert streamed == [f"en/train {n}<|endoftext|>" for n in range(3)]
    assert fetched == {"en"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert folders_read(project.stages("ingest", start="ingest")) == [["en/train"], ["en/test"]]


def test_a_folders_copy_is_gone_after_ingest(project):
    write_jsonl(project.root / "mine" / "train.jsonl", [{**row, "note": "Unused."} for row in chats(30)])
    project.set({"sources.notes": {"dataset": "mine"}}).stages("ingest")
    holders = [path.name for path in project.root.rglob("*") if path.is_file() and b"Unused." in path.read_bytes()]
    assert holders == ["train.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize(("offline", "status"), [pytest.param("0", 1, marks=pytest.mark.exhaustive), ("1", 2)])
def test_without_the_hub_the_error_names_the_offline_example(project, offline, status):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": offline}
    output = project.set({"model.base": "team/not-cached"}).call(
        "lmloom", "stage", "snapshot", status=status, **environment
    )
    assert "cannot be reached" in output
    assert "--example offline" in output


def test_a_datasets_own_split_names_are_chosen_and_never_guessed(project):
    import datasets

    parts = {"train_sft": chats(9), "train_gen": chats(20)[9:], "test_sft": chats(23)[20:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk(
        project.root / "saved"
    )
    with pytest.raises(UserError, match=r"train_sft, train_gen, test_sft\. Name the splits"):
        project.set({"sources.notes": {"dataset": "saved"}, "split.validation": 0}).stages("ingest")
    project.set({"sources.notes.splits": {"train": "train_sft", "test": "test_sft"}}).stages("ingest")
    assert [json.loads(record["messages"]) for record in project.all_records()] == [
        row["messages"] for row in parts["train_sft"] + parts["test_sft"]
    ]


def test_a_dataset_of_mixed_types_reads_as_its_file_does(project):
    def calling(**arguments):
        return {
            "messages": [
                *chat("Go"),
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
            ]
        }

    rows = [calling(up=1), calling(left="far"), {"messages": chat([{"type": "text", "text": "a"}], "b")}]
    write_jsonl(project.root / "mixed" / "train.jsonl", rows)
    project.set({"split": {"test": 0, "validation": 0}})
    from_dataset, from_file = (
        project.set({"sources.notes": {kind: "mixed"}}).stages("ingest").all_records() for kind in ("dataset", "path")
    )
    assert from_dataset == from_file
    assert len(from_file) == 3
