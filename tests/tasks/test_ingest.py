import json

import pytest

from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder
from lmloom.base.workspace import SPLITS
from tests import samples


def split_by(project, column):
    return {record[column]: split for split in SPLITS for record in project.records(split)}


def test_every_record_is_accounted_for(project):
    data = samples.write_jsonl(
        project.root / "data.jsonl", [*samples.texts(60), *samples.texts(5), {"text": ""}, {"x": 1}]
    )
    data.write_bytes(data.read_bytes() + b'{"text": "cut\n{"text": "caf\xe9"}\n{"text": "\\ud800"}\n')
    metrics = project.stages("ingest").metrics("ingest")
    assert [metrics[name] for name in ("read", "kept", "duplicate", "filtered", "rejected")] == [70, 60, 5, 1, 4]
    assert [metrics[split] for split in SPLITS] == [len(project.records(split)) for split in SPLITS]
    rejected = map(json.loads, (project.artifacts / "records" / "rejected.jsonl").read_text().splitlines())
    assert [row["location"] for row in rejected] == [f"data.jsonl:{line}" for line in (67, 68, 69, 70)]
    assert "4 of 70 records were rejected" in project.warnings()
    with pytest.raises(UserError, match=r"data\.jsonl:67.*raise ingest\.max_rejected"):
        project.set({"ingest.max_rejected": 0.01}).stages("ingest")


def test_a_record_keeps_its_split_as_data_grows_and_moves_and_the_seed_changes(project):
    before = split_by(project.stages("ingest"), "text")
    samples.write_jsonl(project.root / "more" / "a.jsonl", samples.texts(200)[::-1])
    after = split_by(project.set({"sources": {"renamed": {"path": "more"}}, "seed": 7}).stages("ingest"), "text")
    assert set(before.values()) == set(SPLITS)
    assert before.items() <= after.items()


def test_an_edited_record_keeps_its_split_by_its_id_and_a_group_stays_together(project):
    def ingested(suffix, **fields):
        rows = [
            {"key": n, "by": {"team": n % 20}, "text": row["text"] + suffix} for n, row in enumerate(samples.texts(100))
        ]
        samples.write_jsonl(project.root / "data.jsonl", rows)
        return split_by(project.set({"sources.notes.fields": fields}).stages("ingest"), "id")

    assert ingested("", id="key") == ingested(" Edited.", id="key")
    grouped = ingested("", id="key", group="by.team")
    assert len({(int(key) % 20, split) for key, split in grouped.items()}) == 20
    assert len(set(grouped.values())) > 1


def test_of_duplicates_the_held_out_copy_stays_and_a_given_test_split_is_whole(project):
    samples.write_jsonl(project.root / "test.jsonl", samples.texts(10) + samples.texts(1))
    samples.write_jsonl(project.root / "other.jsonl", samples.texts(20, start=100))
    project.set({"sources.zeta.path": {"train": "other.jsonl", "test": "test.jsonl"}}).stages("ingest")
    given = [record["text"] for record in project.records("test") if record["source"] == "zeta"]
    assert given == [row["text"] for row in samples.texts(10) + samples.texts(1)]
    assert not {record["text"] for record in project.records("train") + project.records("validation")} & set(given)
    assert project.metrics("ingest")["sources"]["notes"]["duplicate"] == 10


def test_one_long_text_file_gives_three_splits(project):
    (project.root / "book.txt").write_text("\n\n".join(samples.sentences(n, 6) for n in range(400)))
    project.set({"sources.notes.path": "*.txt"}).stages("ingest")
    assert all(project.records(split) for split in SPLITS)


def test_ingest_reads_what_was_pinned_and_nothing_newer(project):
    expected, data = hash_folder(project.stages("ingest").artifacts / "records"), project.root / "data.jsonl"
    samples.write_jsonl(data, samples.texts(90))
    assert hash_folder(project.stages("ingest", start="ingest").artifacts / "records") == expected
    samples.write_jsonl(data, samples.texts(90, start=1))
    with pytest.raises(UserError, match=r"data\.jsonl has changed since the snapshot"):
        project.stages("ingest", start="ingest")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data.json", r"Did you mean `data\.jsonl`"),
        ("empty.txt", "no record is left"),
        ("s3://bucket/x", "only local files"),
    ],
)
def test_a_source_with_nothing_to_read_stops_the_run(project, path, message):
    (project.root / "empty.txt").touch()
    with pytest.raises(UserError, match=message):
        project.set({"sources.notes.path": path}).stages("ingest")


def test_a_wide_glob_leaves_out_what_runs_wrote(project):
    for _ in range(2):
        assert project.set({"sources.notes.path": "**/*.jsonl"}).stages("ingest").metrics("ingest")["read"] == 60
    with pytest.raises(UserError, match="holds the whole project"):
        project.set({"sources.notes.path": "."}).stages("snapshot")
    with pytest.raises(UserError, match="not in the test or validation data"):
        project.set({"sources.notes.path": {"train": "data.jsonl", "test": "data.jsonl"}}).stages("ingest")


def test_a_stage_names_the_earlier_one_that_is_missing(project):
    with pytest.raises(UserError, match="Run `lmloom stage ingest` first"):
        project.stages("snapshot").stages("train", start="train")
