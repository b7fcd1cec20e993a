import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmloom.base.workspace import SPLITS, Workspace
from lmloom.data.reading import Reading
from lmloom.data.sources import files
from lmloom.params.sources import SourceSettings


def ingested(project, names, path="data"):
    """The split of each file that is read. A file's one record is its name."""
    for name in names:
        (file := project.root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".parquet":
            pq.write_table(pa.table({"text": [name]}), file)
        else:
            file.write_text(json.dumps({"text": name}) if "json" in file.suffix.lower() else name)
    project.set({"sources.notes.path": path, "split": {"test": 0, "validation": 0}}).stages("ingest")
    return {record["text"]: split for split in SPLITS for record in project.records(split)}


@pytest.mark.parametrize("path", ["data", "data/*", "data/**/*.*"])
@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("train-00000-of-00002.parquet", "validation-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("TRAIN.JSONL", "Val.jsonl", "chatsTest2.jsonl"),
        ("train/test_cases.jsonl", "val/a.md", "test/deep/a.txt"),
    ],
)
def test_beside_a_train_file_the_names_of_splits_are_honoured(project, names, path):
    assert ingested(project, [*names, "extra.jsonl"], path) == {
        **dict(zip(names, SPLITS, strict=True)),
        "extra.jsonl": "train",
    }


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["chats.jsonl", "test.jsonl"], "data"),
        (["train.jsonl", "latest.jsonl", "contest.jsonl", "devices.jsonl"], "data"),
        (["train_times.txt", "blood_test.txt", "notes.txt"], "data"),
        (["train.py", "test.py", "train.md", "test.md", "README.md"], "data"),
        (["test/train.jsonl", "test/more.jsonl"], "data/test"),
        (["train.jsonl", "test.jsonl", "LICENSE"], ["data/train.jsonl", "data/test.jsonl", "data/LICENSE"]),
        (["train.jsonl", "test.jsonl"], {"train": "data"}),
    ],
)
def test_other_files_and_those_that_the_user_has_placed_are_trained_on(project, names, path):
    assert ingested(project, names, path) == dict.fromkeys(names, "train")


def test_files_that_are_plainly_no_data_are_skipped_and_listed(project):
    data, others = ["a.jsonl", "b.jsonl", "book.txt"], ["LICENSE", "README.md", "logo.png", "make.py", "notes.txt"]
    assert list(ingested(project, data + others)) == data
    said = []
    files.pin(Reading("notes", SourceSettings(path="data"), Workspace.at(project.root), 1, print, info=said.append))
    assert ", ".join(f"data/{name}" for name in others) in said[0]
