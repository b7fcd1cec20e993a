import json
import sys

import pytest

from lmloom import preview
from lmloom.base.errors import UserError
from lmloom.data.filters.redaction import redacted
from tests import samples
from tests.samples import chat

ROWS = [
    {
        "n": 0,
        "text": "Wool",
        "stars": 5,
        "tags": ["a", "b"],
        "by": {"ok": True},
        "at": {"$date": "2026-03-01T10:00:00Z"},
    },
    {"n": 1, "text": "Fine linen cloth", "stars": "4", "tags": [], "by": {"ok": "FALSE"}, "at": "2025-12-31"},
    {"n": 2, "messages": [{"role": "system", "content": "S"}, *chat("Wool?", "Yes")], "stars": 2.5, "tags": "b"},
    {"n": 3, "messages": chat("a", "b", "c", "d"), "stars": None},
]


@pytest.fixture(autouse=True)
def own_interpreter_state(monkeypatch):
    """A Python filter changes these in the process that runs it, which here is the tests' own."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)


def ingested(project, filters, rows=ROWS, **source):
    samples.write_jsonl(project.root / "data.jsonl", rows)
    project.set({"sources.notes": {"path": "data.jsonl", "filters": filters, **source}, "ingest.workers": 1})
    return project.set({"split": {"test": 0, "validation": 0}}).stages("ingest").records("train")


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ([{"min_chars": 5}], "12"),
        ([{"min_chars": 4, "max_chars": 4}], "03"),
        ([{"min_turns": 3}], "013"),
        ([{"max_turns": 2}], "012"),
        ([{"matches": "(?i)^wool"}], "02"),
        ([{"excludes": "Wool"}, {"max_chars": 9}], "3"),
        ([{"field": "stars", "min": 4}], "01"),
        ([{"field": "stars", "min": 2.5, "max": 4}], "12"),
        ([{"field": "stars", "not_equals": 4}], "023"),
        ([{"field": "stars", "exists": False}], "3"),
        ([{"field": "by.ok", "equals": False}], "1"),
        ([{"field": "tags", "one_of": ["b", "z"]}], "02"),
        ([{"field": "tags", "none_of": ["a"]}], "123"),
        ([{"field": "tags", "matches": "^a$"}], "0"),
        ([{"field": "at", "min": "2026-01-01", "max": "2026-03-01"}], "0"),
    ],
)
def test_each_rule_keeps_what_it_says(project, filters, kept):
    assert "".join(record["id"] for record in ingested(project, filters, fields={"id": "n"})) == kept
    assert project.metrics("ingest")["filtered"] == len(ROWS) - len(kept)


def test_a_field_test_drops_a_record_before_its_shape_can_reject_it(project):
    ingested(project, [{"field": "stars", "exists": True}], [*ROWS, {"draft": True}])
    assert (project.metrics("ingest")["filtered"], project.rejected()) == (2, [])


@pytest.mark.parametrize(
    ("test", "good", "unclear", "kind"),
    [({"min": "2026-01-01"}, "2026-03-01", "5/1/2019", "ISO date"), ({"min": 1000}, "1200,5", "1,200", "plain number")],
)
def test_a_value_that_a_bound_cannot_read_is_rejected_and_never_guessed(project, test, good, unclear, kind):
    rows = [{"text": value, "it": value} for value in (good, unclear)]
    assert [record["text"] for record in ingested(project, [{"field": "it", **test}], rows)] == [good]
    assert kind in project.rejected()[0]["reason"]


def test_a_tables_lists_and_yeses_are_understood(project):
    cells = [("['spam', 'x']", "no"), ('["spam"]', ""), ("[]", "Y"), ("['ham']", "N")]
    rows = [{"text": str(n), "tags": tags, "banned": banned} for n, (tags, banned) in enumerate(cells)]
    filters = [{"field": "tags", "none_of": ["spam"]}, {"field": "banned", "not_equals": True}]
    assert [record["text"] for record in ingested(project, filters, rows)] == ["3"]


@pytest.mark.parametrize(
    "source",
    [
        *({"filters": [{"field": "tagz", **test}]} for test in ({"not_equals": "a"}, {"none_of": ["a"]})),
        *({"filters": [{"field": "tagz", **test}]} for test in ({"excludes": "a"}, {"exists": False})),
        *({"filters": [], "fields": {key: "tagz"}} for key in ("label", "system")),
    ],
)
def test_a_field_that_no_record_has_stops_the_run_unless_it_is_optional(project, source):
    with pytest.raises(UserError, match=r"no record has a field `tagz`\. Did you mean `tags`"):
        ingested(project, **source)
    assert len(project.set({"sources.notes.fields.optional": ["tagz"]}).stages("ingest").records("train")) == 4


def test_a_field_is_there_if_it_is_always_empty_or_only_in_records_that_were_dropped(project):
    rows = [{"text": "Wool", "by": {"banned": None}}, {"text": "A", "opted_out": True}]
    filters = [{"min_chars": 2}, *({"field": name, "not_equals": True} for name in ("by.banned", "opted_out"))]
    assert [record["text"] for record in ingested(project, filters, rows)] == ["Wool"]


def test_a_preview_does_not_refuse_for_a_field_that_only_later_records_have(project):
    samples.write_jsonl(project.root / "data" / "a.jsonl", samples.texts(1000))
    samples.write_jsonl(project.root / "data" / "b.jsonl", [{"text": "Wool", "opted_out": True}])
    project.set({"sources.notes": {"path": "data", "filters": [{"field": "opted_out", "not_equals": True}]}})
    events = []
    assert preview(project.root, on_event=events.append)
    assert not [event for event in events if "refusal" in event]
    assert project.stages("ingest").metrics("ingest")["filtered"] == 1


def test_a_misspelt_field_is_named_when_nothing_is_left(project):
    with pytest.raises(UserError, match=r"filters\.0\.field: no record has a field `star`\. Did you mean `stars`"):
        ingested(project, [{"field": "star", "min": 4}])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"min_char": 1},
            r"params\.yaml:5: sources\.notes\.filters\.1\.min_char: unknown key\. Did you mean `min_chars`",
        ),
        ({"matches": "("}, "not a valid regex"),
        ({"min": 3}, "with `field`"),
        ({"field": "x"}, "tests nothing"),
        ({"field": "at", "min": "31/01/2026"}, "quoted date such as"),
        ({"python": "keep"}, "FILE.py:FUNCTION"),
        ({"redact": "names"}, "`email`, `phone`"),
    ],
)
def test_a_faulty_filter_is_refused_with_its_line(project, entry, message):
    text = f"sources:\n  notes:\n    filters:\n    - min_turns: 2\n    - {json.dumps(entry)}\n    path: data.jsonl\n"
    (project.root / "params.yaml").write_text(text + "model: {scratch: tiny}\n")
    with pytest.raises(UserError, match=message):
        project.stages("snapshot")


@pytest.mark.parametrize(
    "secret",
    [
        "first.last+tag@mail.example.org",
        "zo\xeb_o'neil@example.com",
        "+44 (0)20 7946 0958",
        "+1-202-555-0143",
        "+4930901820",
        "(202) 555-0143",
        "202.555.0143",
        "1-800-555-0199",
        "020 7946 0958",
        "01 99 00 12 34",
        "13800138000",
    ],
)
@pytest.mark.parametrize("frame", ["Write to {}.", "\u8054\u7cfb{}\u3002", "<{}>, today"])
def test_addresses_and_numbers_are_replaced_whole(secret, frame):
    assert redacted(frame.format(secret), ["email", "phone"]) == frame.format("[EMAIL]" if "@" in secret else "[PHONE]")


@pytest.mark.parametrize(
    "text",
    [
        "On 2026-01-31 or 01.02.2026 10:30, from 1999-2004",
        "48+24 = <<48+2400000000=72>> and $1,234,567.89 or 0.1234567890",
        "10.0.0.1 and 192.168.100.200, v1.2.3, ISBN 978-3-16-148410-0",
        "@someone wrote a@b, at 1735689600",
        "a" * 200_000 + "@" + "1 " * 100_000,
    ],
    ids=len,
)
def test_what_only_resembles_them_stays(text):
    assert redacted(text, ["email", "phone"]) == text


def test_redaction_reaches_calls_and_ids_and_comes_before_duplicates_are_found(project):
    def row(address):
        call = {"function": {"name": "mail", "arguments": {"to": [address]}}}
        return {"by": address, "messages": [*chat(f"I am {address}"), {"role": "assistant", "tool_calls": [call]}]}

    (record,) = ingested(
        project, [{"redact": "email"}], [row("a@example.org"), row("b@example.org")], fields={"id": "by"}
    )
    assert "example.org" not in str(record)
    assert (record["messages"].count("[EMAIL]"), project.metrics("ingest")["duplicate"]) == (2, 1)


@pytest.mark.slow
def test_a_filter_that_changes_a_record_does_not_move_it(project):
    def splits(filters):
        project.set({"sources.notes.filters": filters, "ingest.workers": 1}).stages("ingest")
        return {record["text"].split()[0]: split for split in ("train", "test") for record in project.records(split)}

    samples.write_jsonl(project.root / "data.jsonl", [{"text": f"{n} to{n}@example.org"} for n in range(80)])
    (project.root / "mine.py").write_text("def shout(record):\n    return {'text': record['text'].upper()}")
    assert splits([]) == splits([{"redact": ["email"]}]) == splits([{"python": "mine.py:shout"}])


def test_a_filter_that_changes_a_prompt_does_not_move_its_answers(project):
    def splits(filters):
        project.set({"sources.notes.filters": filters, "split.by": "prompt"}).stages("ingest")
        found = ((each, split) for split in ("train", "test") for each in project.records(split))
        return {json.loads(each["messages"])[-1]["content"]: split for each, split in found}

    rows = [{"messages": chat(f"Who is to{n}@example.org?", f"Dyer {n}")} for n in range(80)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    assert set((before := splits([])).values()) == {"train", "test"}
    assert splits([{"redact": ["email"]}]) == before


def with_function(project, body, rows, before=(), **source):
    (project.root / "mine.py").write_text(f"import re\ndef keep(record):\n    {body}\n")
    records = ingested(project, [*before, {"python": "mine.py:keep"}], rows, **source)
    return [record["text"] or [turn["content"] for turn in json.loads(record["messages"])] for record in records]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "rows", "expected"),
    [
        ("return record['stars'] == 5", ROWS, ["Wool"]),
        ("return re.search('linen', record.get('text', ''))", ROWS, ["Fine linen cloth"]),
        ("return record if record['n'] == 0 else None", ROWS, ["Wool"]),
        ("record['text'] += '!'; return True", ROWS[:1], ["Wool!"]),
        ("return {**record, 'messages': record['messages'][2:]}", ROWS[3:], [["c", "d"]]),
        ("record['messages'][1]['content'] = 'z'; return record", [{"prompt": "a", "completion": "b"}], [["a", "z"]]),
        ("record['output'] = 'z'; return record", [{"instruction": "a", "output": "b"}], [["a", "z"]]),
        ("return {'prompt': record['q'], 'completion': record['a']}", [{"q": "x", "a": "y"}], [["x", "y"]]),
        ("return {'text': record['messages'][1]['content']}", ROWS[3:], ["b"]),
        ("return {'prompt': 'Say', 'completion': record['text']}", ROWS[:1], [["Say", "Wool"]]),
        ("return record['at'] == '2026-03-01T10:00:00Z'", ROWS[:1], ["Wool"]),
        ("return open('data.jsonl').read() != ''", ROWS[:1], ["Wool"]),
    ],
)
def test_the_users_function_keeps_changes_or_drops(project, body, rows, expected):
    assert with_function(project, body, rows) == expected


@pytest.mark.slow
def test_a_function_cannot_undo_an_earlier_redaction(project):
    rows = [{"instruction": "From a@example.org", "output": "b"}]
    changed = with_function(project, "record['output'] = 'z'; return record", rows, [{"redact": "email"}])
    assert changed == [["From [EMAIL]", "z"]]


@pytest.mark.slow
def test_a_function_that_raises_rejects_that_record_with_its_own_line(project):
    assert len(with_function(project, "return record['tags'] is not None", ROWS)) == 3
    assert project.rejected() == [
        {"source": "notes", "location": "data.jsonl:4", "reason": "mine.py:keep failed: mine.py:3: KeyError: 'tags'"}
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return record['text']", "returned a str"),
        ("return (", r"mine\.py:3: .*never closed"),
        ("pass\nimport no_such_module", r"mine\.py:4: ModuleNotFoundError"),
        ("pass\nkeeps = keep\ndel keep", "no function `keep`. Did you mean `keeps`"),
    ],
)
def test_a_faulty_function_stops_the_run(project, body, message):
    with pytest.raises(UserError, match=message):
        with_function(project, body, ROWS[:1])
