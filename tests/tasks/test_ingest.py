import gzip
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from hashlib import sha256

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmloom.base.errors import TransientError, UserError
from lmloom.base.hashing import hash_folder
from lmloom.base.workspace import SPLITS
from lmloom.data.records import Record, read_file, row_groups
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
    assert [row["location"] for row in project.rejected()] == [f"data.jsonl:{line}" for line in (67, 68, 69, 70)]
    assert "4 of 70 records were rejected" in project.warnings()
    with pytest.raises(UserError, match=r"data\.jsonl:67.*raise ingest\.max_rejected"):
        project.set({"ingest.max_rejected": 0.01}).stages("ingest")


def test_a_small_archive_of_countless_bad_records_is_refused_before_its_end(project, monkeypatch):
    monkeypatch.setattr("lmloom.data.tally._FEWEST_HOPELESS", 3000)
    (project.root / "data.jsonl").write_bytes(gzip.compress((b'{"unknown": "field"}'.ljust(599) + b"\n") * 12_000))
    with pytest.raises(UserError, match=r"of the first 3,\d+ records were rejected.*data\.jsonl:1:"):
        project.set({"ingest.workers": 1}).stages("ingest")
    assert len(project.rejected()) < 3000


def test_a_large_file_with_a_bad_start_is_read_to_its_end(project, monkeypatch):
    monkeypatch.setattr("lmloom.data.tally._FEWEST_HOPELESS", 10)
    samples.write_jsonl(project.root / "data" / "a.jsonl", [{"unknown": "x" * 20_000}] * 60)
    samples.write_jsonl(project.root / "data" / "b.jsonl", samples.texts(700))
    assert project.set({"sources.notes.path": "data"}).stages("ingest").metrics("ingest")["rejected"] == 60


def test_thousands_of_rejected_records_are_all_listed_if_the_run_goes_on(project):
    samples.write_jsonl(project.root / "data.jsonl", [*samples.texts(60), *[{"x": 1}] * 2500])
    project.set({"ingest.max_rejected": 1}).stages("ingest")
    assert [row["location"] for row in project.rejected()] == [f"data.jsonl:{line}" for line in range(61, 2561)]


@pytest.mark.parametrize("path", ["data", "data/*.jsonl"])
def test_the_order_in_which_a_disk_lists_files_changes_no_byte(project, monkeypatch, path):
    for number in range(4):
        samples.write_jsonl(project.root / "data" / f"{number}.jsonl", samples.texts(10, start=10 * number))
    project.set({"sources.notes.path": path, "ingest.workers": 1})

    class Backwards(ExitStack, Iterator):
        def __init__(self, folder, scandir=os.scandir):
            super().__init__()
            self._entries = reversed(list(scandir(folder)))

        def __next__(self):
            return next(self._entries)

    def outputs():
        project.stages("ingest")
        return [hash_folder(project.artifacts / output) for output in ("snapshot", "records")]

    expected = outputs()
    monkeypatch.setattr(os, "scandir", Backwards)
    assert outputs() == expected


def test_an_export_that_holds_only_an_error_is_not_trained_on(project):
    (project.root / "data.jsonl").write_text("upstream connect error or disconnect\n")
    with pytest.raises(UserError, match=r"data\.jsonl:1: not valid JSON"):
        project.set({"split": {"test": 0, "validation": 0}}).stages("ingest")


@pytest.mark.parametrize("between", ["\n\n", "\n", ". ", " "])
def test_a_short_guard_is_cut_into_enough_passages_and_its_copy_is_not_trained_on(project, between):
    pieces = [f"row {n} of the trusted cloth has {n * n} threads" for n in range(40)]
    (project.root / "guard.txt").write_text(text := between.join(pieces))
    samples.write_jsonl(project.root / "data.jsonl", [*samples.texts(60), {"text": text}])
    project.set({"sources.guard": {"path": "guard.txt", "evaluate_only": True}}).stages("ingest")
    passages = [record["text"] for record in project.records("test") if record["source"] == "guard"]
    assert len(passages) >= 10
    assert " ".join(passages).split() == text.split()
    assert between == " " or all(passage.startswith("row ") for passage in passages)
    figures = project.metrics("ingest")["sources"]
    assert (figures["guard"]["test"], figures["notes"]["duplicate"]) == (len(passages), 1)


def test_a_guards_conversations_stay_whole_and_its_passages_keep_their_id_and_group(project):
    rows = [{"n": 1, "by": "a", "text": samples.sentences(1, 40)}, {"n": 2, "by": "b", **samples.chats(1)[0]}]
    samples.write_jsonl(project.root / "guard.jsonl", rows)
    guard = {"path": "guard.jsonl", "evaluate_only": True, "fields": {"id": "n", "group": "by"}}
    records = project.set({"sources.guard": guard}).stages("ingest").records("test")
    *passages, conversation = [record for record in records if record["source"] == "guard"]
    assert [record["id"] for record in passages] == [f"1#{n}" for n in range(1, 16)]
    assert {record["group"] for record in passages} == {sha256(b"a").hexdigest()[:32]}
    assert (conversation["id"], json.loads(conversation["messages"])) == ("2", rows[1]["messages"])


def test_an_emptied_source_shows_in_the_metrics_and_does_not_stop_the_run(project):
    (project.root / "empty.jsonl").touch()
    sources = {
        "sources.empty": {"path": "empty.jsonl", "filters": [{"field": "opted_out", "not_equals": True}]},
        "sources.guard": {"path": "data.jsonl", "evaluate_only": True, "filters": [{"max_chars": 1}]},
    }
    figures = (
        project.set({**sources, "publish.ignore_sources": ["guard"]}).stages("ingest").metrics("ingest")["sources"]
    )
    assert [(figures[name]["read"], figures[name]["kept"]) for name in ("empty", "guard")] == [(0, 0), (60, 0)]


def test_a_record_keeps_its_split_as_data_grows_and_moves_and_the_seed_changes(project):
    before = split_by(project.stages("ingest"), "text")
    samples.write_jsonl(project.root / "more" / "a.jsonl", samples.texts(200)[::-1])
    after = split_by(project.set({"sources": {"renamed": {"path": "more"}}, "seed": 7}).stages("ingest"), "text")
    assert set(before.values()) == set(SPLITS)
    assert before.items() <= after.items()


def test_an_id_or_a_group_that_pandas_has_made_a_float_is_the_same(project):
    def ingested(number):
        rows = [{"key": number(n), "team": number(n % 20), **row} for n, row in enumerate(samples.texts(60))]
        samples.write_jsonl(project.root / "data.jsonl", rows)
        project.set({"sources.notes.fields": {"id": "key", "group": "team"}}).stages("ingest")
        return [project.records(split) for split in SPLITS]

    assert ingested(float) == ingested(int)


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


def test_a_record_holds_the_hash_of_its_group_and_not_its_name(project):
    rows = [{"customer": f"Customer {n % 7}", **row} for n, row in enumerate(samples.texts(40))]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    assert set(split_by(project.stages("ingest"), "group")) == {None}
    project.set({"sources.notes.fields.group": "customer"}).stages("ingest")
    groups = {record["text"]: record["group"] for split in SPLITS for record in project.records(split)}
    assert groups == {row["text"]: sha256(row["customer"].encode()).hexdigest()[:32] for row in rows}


def test_records_of_the_first_format_are_read_with_no_group(tmp_path):
    row = {"id": "a", "hash": "b", "source": "notes", "text": "Hello.", "messages": None, "tools": None}
    schema = pa.schema([(name, pa.string()) for name in row], {"lmloom_format_version": "1"})
    pq.write_table(pa.Table.from_pylist([row], schema), tmp_path / "notes.parquet")
    assert read_file(tmp_path / "notes.parquet") == [Record(**row, group=None)]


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
        ("https://example.invalid/x", "only local files and s3"),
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


def test_a_folder_gives_its_data_of_every_kind(project):
    (project.root / "docs").mkdir()
    for name in ("README.md", "a.md", "a.md~", "style.css", "deploy.env", "_SUCCESS", ".hidden"):
        (project.root / "docs" / name).write_text(name)
    project.set({"sources.notes.path": "docs", "split": {"test": 0, "validation": 0}}).stages("ingest")
    assert [record["text"] for record in project.records("train")] == ["README.md", "a.md", "style.css"]


def test_a_stage_names_the_earlier_one_that_is_missing(project):
    with pytest.raises(UserError, match="Run `lmloom stage ingest` first"):
        project.stages("snapshot").stages("train", start="train")


def test_a_source_can_keep_its_duplicates_and_is_told_of_a_leak(project):
    samples.write_jsonl(project.root / "test.jsonl", samples.texts(2))
    source = {"path": {"train": ["data.jsonl", "again.jsonl"], "test": "test.jsonl"}, "deduplicate": False}
    samples.write_jsonl(project.root / "again.jsonl", samples.texts(10))
    project.set({"sources.notes": source, "split.validation": 0}).stages("ingest")
    assert len(project.records("train")) == 70
    assert "2 of 2 held-out records are near copies" in project.warnings()
    project.set({"ingest.near_duplicates": False}).stages("ingest")
    assert "the test or validation split has a copy of 4 train records" in project.warnings()


def test_a_repeated_conversation_is_never_in_two_splits_whatever_its_id_or_tools(project):
    rows = [{**row, "tools": [{"name": f"tool{copy}"}]} for row in samples.chats(60) for copy in range(3)]
    rows += [{"_id": n, **row} for n, row in enumerate(samples.chats(90)[60:] * 3)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    project.stages("ingest")
    seen = [{record["messages"] for record in project.records(split)} for split in SPLITS]
    assert all(seen)
    assert sum(map(len, seen)) == len(set.union(*seen)) == 90


def test_rows_are_read_one_at_a_time_and_the_user_hears_how(project):
    rows = [
        {"messages": samples.chat("a", "b"), "extra": 1},
        {"messages": samples.chat([{"type": "text", "text": "c"}], "d"), "extra": {"now": "a mapping"}},
        {"prompt": "e", "chosen": "f", "rejected": "never trained"},
        {"messages": samples.chat("g", "never trained"), "label": False},
    ]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    records = project.set({"split": {"test": 0, "validation": 0}}).stages("ingest").records("train")
    assert [json.loads(record["messages"]) for record in records] == [
        samples.chat(*pair) for pair in ("ab", "cd", "ef")
    ]
    assert "Only the preferred answer" in project.messages("info")
    assert "marks the answer as bad" in project.messages("info")
    assert "The test split is empty" in project.warnings()


def test_a_mongoexport_file_keeps_its_ids_in_any_of_its_forms(project):
    rows = [{"_id": {"$oid": f"{n:024x}"}, **row} for n, row in enumerate(samples.texts(40))]
    (project.root / "export.json").write_bytes(gzip.compress(json.dumps(rows).encode()))
    table = "".join(f"ObjectId({row['_id']['$oid']}),{row['text']} Edited.\n" for row in rows)
    (project.root / "export.csv").write_text("_id,text\n" + table)
    first, second = (
        split_by(project.set({"sources.notes.path": path}).stages("ingest"), "id")
        for path in ("export.json", "export.csv")
    )
    assert first == second
    assert set(first) == {f"{n:024x}" for n in range(40)}


@pytest.mark.slow
def test_both_data_stages_write_the_same_bytes_with_any_number_of_workers(project):
    rows = [row for pair in zip(samples.texts(900), samples.chats(900), strict=True) for row in (*pair, {"x": 1})]
    rows = [row | {"unread": "-" * 1300} for row in rows]  # So that a few records fill several chunks.
    samples.write_jsonl(project.root / "data.jsonl", rows + rows[:50])
    (project.root / "mine.py").write_text("def keep(record):\n    return '7.' not in record.get('text', '')")
    project.set(
        {"sources.notes.filters": [{"python": "mine.py:keep"}], "ingest.max_rejected": 1, "tokenize.max_lost": 1}
    )
    results = []
    for workers in (1, 2):
        project.set({"ingest.workers": workers, "tokenize.workers": workers}).stages("tokenize")
        results.append([hash_folder(project.artifacts / output) for output in ("records", "tokens", "metrics")])
    assert results[0] == results[1]
    assert sum(map(row_groups, project.artifacts.glob("records/train/*"))) > 3, "more tasks than workers"
    assert all(project.metrics("ingest")[name] for name in ("filtered", "duplicate", "rejected"))


@pytest.mark.slow
def test_a_killed_worker_is_a_fault_that_can_pass(project):
    (project.root / "mine.py").write_text("import os\ndef keep(record):\n    os.kill(os.getpid(), 9)")
    project.set({"sources.notes.filters": [{"python": "mine.py:keep"}], "ingest.workers": 2})
    with pytest.raises(TransientError, match="worker process was killed"):
        project.stages("ingest")
