"""The tables of public datasets and of teams: every column that belongs to a conversation is in it."""

import datetime
import io
import json

import pytest
from hypothesis import given, settings
from openpyxl import Workbook

import lmloom
from lmloom.api import in_memory
from lmloom.base.errors import UserError
from lmloom.data.containers import read_container
from lmloom.data.joining import joined
from lmloom.data.reading import Reading
from lmloom.data.records import BadRecord
from lmloom.operations.python_inputs import PythonInputs
from lmloom.params.sources import SourceSettings
from tests import samples
from tests.data.test_containers import table
from tests.data.test_formats import shapes
from tests.data.test_layouts import conversations, records, rejections
from tests.samples import chat

ASKED = {"question": "Sky?", "answer": "B"}
OPTIONS = ["Sky?\n\nA. red\nB. blue", "B"]
ALPACA = {"instruction": "Add 0", "output": "Done"}


@pytest.mark.parametrize(
    ("row", "fields", "said"),
    [
        (
            {"prompt": "And Sunday?", "response": "No.", "history": [["Open?", "Yes."]]},
            {},
            ["Open?", "Yes.", "And Sunday?", "No."],
        ),
        ({**ASKED, "Chat History": json.dumps(chat("Hi", "Hello"))}, {}, ["Hi", "Hello", "Sky?", "B"]),
        ({**ASKED, "context": ["One.", "Two."]}, {}, ["Sky?\n\nOne.\n\nTwo.", "B"]),
        ({**ASKED, "passage": "One.", "answer": True}, {}, ["Sky?\n\nOne.", "true"]),
        ({**ASKED, "instruction": "Pick."}, {}, ["Pick.\n\nSky?", "B"]),
        ({**ALPACA, "input": 0}, {}, ["Add 0\n\n0", "Done"]),
        ({**ALPACA, "input": {"é": [1]}}, {}, ['Add 0\n\n{"é": [1]}', "Done"]),
        ({**ALPACA, "input": "1"}, {"prompt": "instruction", "completion": "output"}, ["Add 0\n\n1", "Done"]),
        ({**ALPACA, "input": "1"}, {"ignore": ["Input"]}, ["Add 0", "Done"]),
        (
            {"q": "Sky?", "r": "B", "doc": "One.", "context": {"os": 1}},
            {"prompt": "q", "completion": "r", "context": ["doc"]},
            ["Sky?\n\nOne.", "B"],
        ),
        ({**ASKED, "A": "red", "B": "blue", "C": None}, {}, OPTIONS),
        ({**ASKED, "Option A": "red", "Option B": "blue"}, {}, OPTIONS),
        ({**ASKED, "choices": ["red", "blue"]}, {}, OPTIONS),
        ({**ASKED, "choices": "['red' 'blue']"}, {}, OPTIONS),
        ({**ASKED, "choices": {"text": ["red", "blue"], "label": ["A", "B"]}}, {}, OPTIONS),
        ({**ASKED, "options": ["A) red", "B) blue"]}, {}, OPTIONS),
        ({**ASKED, "opa": "red", "opb": "blue"}, {}, OPTIONS),
        ({**ASKED, "retrieved_contexts": "['One.', 'Two.']"}, {}, ["Sky?\n\nOne.\n\nTwo.", "B"]),
        ({**ASKED, "history": chat("Hi", "Hello", "Sky?")}, {}, ["Hi", "Hello", "Sky?", "B"]),
        ({**ASKED, "answer": {"text": ["Blue"], "answer_start": [0]}}, {}, ["Sky?", "Blue"]),
        ({**ASKED, "options": {"A": "red", "B": "blue"}}, {}, OPTIONS),
        ({**ASKED, "options": ["red", "blue"], "answer": 1}, {"first_option": 0}, OPTIONS),
        ({**ASKED, "options": ["red", "blue"], "question": OPTIONS[0]}, {}, OPTIONS),
        ({**ASKED, "options": {"temperature": 0}}, {}, ["Sky?", "B"]),
        ({**ASKED, "answer": ["red", "blue"]}, {}, ["Sky?", '["red", "blue"]']),
        ({**ASKED, "answer": {"role": "admin", "content": 1}}, {}, ["Sky?", '{"role": "admin", "content": 1}']),
        ({**ASKED, "answer": [{"type": "PER", "text": "Al"}]}, {}, ["Sky?", '[{"type": "PER", "text": "Al"}]']),
        ({**ASKED, "answer": '{"a":1}'}, {}, ["Sky?", '{"a":1}']),
        ({"messages": chat("Sky?", {"colour": "blue"})}, {}, ["Sky?", '{"colour": "blue"}']),
    ],
)
def test_every_part_is_in_the_conversation(row, fields, said):
    assert shapes(**fields).content(row).messages == chat(*said)


@pytest.mark.parametrize(
    ("row", "reason", "fields", "said"),
    [
        (
            {"text": "Dull.", "label": "negative"},
            "prompt: text, completion: label",
            {"prompt": "text", "completion": "label"},
            ["Dull.", "negative"],
        ),
        (
            {"text": "Lost card", "category": "cards"},
            "completion: category",
            {"prompt": "text", "completion": "category"},
            ["Lost card", "cards"],
        ),
        (
            {**ASKED, "text": "One."},
            r"prompt: question, context: \[text\]",
            {"prompt": "question", "completion": "answer", "context": ["text"]},
            ["Sky?\n\nOne.", "B"],
        ),
        ({**ASKED, "choices": ["red", "blue"], "answer": 2}, "fields.first_option", {"first_option": 1}, OPTIONS),
        (
            {"messages": chat("Sky?"), "reply": "B"},
            "completion: reply",
            {"prompt": "messages", "completion": "reply"},
            ["Sky?", "B"],
        ),
        ({**ASKED, "options": "red|blue"}, "`fields.context`", {"context": ["options"]}, ["Sky?\n\nred|blue", "B"]),
        ({"messages": chat("a", "b"), "context": "c"}, "`fields.context`", {"context": ["context"]}, ["a\n\nc", "b"]),
        (
            {"inputs": {"question": "Sky?", "context": "One."}, "outputs": {"answer": "B", "sources": []}},
            "outputs.answer",
            {"prompt": "inputs.question", "completion": "outputs.answer"},
            ["Sky?\n\nOne.", "B"],
        ),
        ({**ASKED, "history": [{"status": "open"}]}, "fields.ignore", {"ignore": ["history"]}, ["Sky?", "B"]),
    ],
)
def test_what_is_unclear_is_rejected_with_advice_that_reads_it_rightly(row, reason, fields, said):
    with pytest.raises(BadRecord, match=reason):
        shapes().content(row)
    assert shapes(**fields).content(row).messages == chat(*said)


def test_an_answer_that_is_named_by_its_path_must_be_whole_too():
    row = {"asked": "Sky?", "got": {"choices": [{"message": {"content": "Bl"}, "finish_reason": "length"}]}}
    with pytest.raises(BadRecord, match="is incomplete"):
        shapes(prompt="asked", completion="got.choices.0.message.content").content(row)


def test_a_category_in_a_corpus_is_metadata_and_a_text_can_be_declared():
    reader = shapes()
    assert reader.content({"text": "Dull.", "category": "films", "url": "x"}) == "Dull."
    assert reader.found.passed_over == {"category", "url"}
    assert shapes(text="text").content({"text": "Dull.", "label": "negative"}) == "Dull."


@pytest.mark.slow
def test_check_lists_the_metadata_and_counts_personal_data(project, monkeypatch):
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)
    rows = [{"text": f"{n}. Write to ann@example.com.", "Page URL": "x", "stars": 5} for n in range(30)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    events = []
    lmloom.check(
        project.set({"sources.notes.filters": [{"field": "stars", "min": "4.5"}]}).root, on_event=events.append
    )
    said = " ".join(each.get("message", "") for each in events)
    assert "ignored as metadata: page_url." in said
    assert (
        "(e-mail addresses: 30, phone numbers: 0), which a model can learn. To remove this data, add "
        "`{redact: [email]}`" in said
    )


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["parquet", "folder"])
def test_a_class_is_read_by_its_name(project, saved):
    from datasets import ClassLabel, Dataset, List

    names = ClassLabel(names=["dull", "fine", "odd"])
    data = Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 2], "tags": [[0, 2], [], [1]]})
    data = data.cast_column("label", names).cast_column("tags", List(names))
    data.to_parquet(project.root / "data.parquet")
    data.save_to_disk(project.root / "saved")
    source = {"path": "data.parquet"} if saved == "parquet" else {"dataset": "saved"}
    filters = [{"field": "label", "none_of": ["odd"]}, {"field": "label", "max": 1}]
    found = records(project, **source, fields={"prompt": "text", "completion": "label"}, filters=filters)
    assert found == [{"messages": chat("a", "dull")}, {"messages": chat("b", "fine")}]
    assert json.loads(next(in_memory._lines(data))) == {"text": "a", "label": "dull", "tags": ["dull", "odd"]}


TURNS = "chat_id,role,text,name\n1,user,Hi,Al\n2,user,Sky?,Bo\n1,assistant,Hello,\n2,assistant,Blue,\n"
CHATS = [{"messages": chat("Hi", "Hello")}, {"messages": chat("Sky?", "Blue")}]


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (TURNS, {}),
        ("Chats\n\nSession ID;Turn;Speaker;Message\n1;10;AI;Hello\n1;9;Human;Hi\n2;2;AI;Blue\n2;1;Human;Sky?\n", {}),
        (
            "case,at,by,words\n1,2026-01-01T09:30Z,us,Hello\n1,2026-01-01T10:00+01:00,user,Hi\n2,1,user,Sky?\n2,2,us,Blue\n",
            {"conversation": "case", "order": "at", "role": "by", "content": "words", "roles": {"us": "assistant"}},
        ),
    ],
)
def test_a_row_for_each_turn_gives_conversations(project, text, fields):
    (project.root / "turns.csv").write_text(text)
    assert records(project, path="turns.csv", fields=fields) == CHATS
    assert [each["id"] for each in project.records("train")] == ["1", "2"]


def test_turns_are_joined_across_files_and_any_turn_can_rule_its_conversation_out(project):
    rows = [
        {"thread_id": n, "role": "user", "content": f"Q{n}", "timestamp": "5/1/26" if n == 2 else 1} for n in range(3)
    ]
    samples.write_jsonl(project.root / "days/1.jsonl", rows)
    rows = [
        {"thread_id": n, "role": "assistant", "content": "A", "timestamp": 2, "opted_out": n == 1} for n in range(3)
    ]
    samples.write_jsonl(project.root / "days/2.jsonl", rows)
    found = records(project, path="days", filters=[{"field": "opted_out", "not_equals": True}])
    assert found == [{"messages": chat("Q0", "A")}]
    assert ["the order of the turns is unknown" in each for each in rejections(project)] == [True]


@settings(max_examples=10)
@given(conversations(tools=False, reasoning=False))
def test_a_random_conversation_is_read_back_from_each_kind_of_table(conversation):
    turns = conversation[1]
    *earlier, question, answer = (each["content"] for each in turns)
    history = json.dumps(list(zip(earlier[::2], earlier[1::2], strict=True)))
    for header, *rows in (
        [["messages"], ["[" + "\n ".join(map(repr, turns)) + "]"]],
        [["question", "answer", "history"], [question, answer, history]],
        [["chat_id", "turn", "role", "text"], *([1, at, *each.values()] for at, each in reversed([*enumerate(turns)]))],
    ):
        book, saved = Workbook(), io.BytesIO()
        for row in (header, *rows):
            book.active.append(row)
        book.save(saved)
        for name, data in {"a.csv": table(rows, header).encode(), "a.xlsx": saved.getvalue()}.items():
            reading = Reading("notes", SourceSettings(path=name), None, 10**6, pytest.fail)
            chunks = joined(read_container(io.BufferedReader(io.BytesIO(data)), name, reading), reading)
            assert [shapes().content(value).messages for each in chunks for _, value in each.items()] == [turns]


def workbook(project, **sheets):
    book = Workbook()
    book.active.title = "Read me"
    book.active.append(["Exported for the weavers"])
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(project.root / "book.xlsx")
    return book


def test_a_workbook_is_read_below_its_title_and_as_its_cells_show(project):
    rows = [["Messages"], [], [None, "Question", "ANSWER "], [None, "When?", datetime.date(2026, 1, 31), "A note"], []]
    rows += [[None, 7.0, True], [None, "Sum?", 0.1 + 0.2], [None, "One_x000D_\ntwo", "é"], [None, "Lost?", "#N/A"]]
    book = workbook(project, Tickets=rows)
    book["Tickets"].append([None, 2134, 0.15])
    book["Tickets"]["B10"].number_format, book["Tickets"]["C10"].number_format = "00000", "0.0%"
    book["Tickets"]["XFD1048576"] = "A stray cell"
    book.save(project.root / "book.xlsx")
    said = [("When?", "2026-01-31"), ("7", "TRUE"), ("Sum?", "0.3"), ("One\ntwo", "é"), ("02134", "15.0%")]
    assert records(project, path="book.xlsx") == [{"messages": chat(*each)} for each in said]
    assert "book.xlsx[Tickets]:9: it has no value in ANSWER" in project.warnings()


def test_a_sheet_must_be_named_where_several_hold_records(project):
    workbook(
        project, May=[["prompt", "completion"], ["Hi", "Hello"]], June=[["prompt", "completion"], ["Sky?", "Blue"]]
    )
    with pytest.raises(UserError, match=r"records on the sheets May, June\. Name the sheet .* sources\.notes\.sheet"):
        records(project, path="book.xlsx")
    with pytest.raises(UserError, match=r"no sheet `Juni`\. Did you mean `June`"):
        records(project, path="book.xlsx", sheet="Juni")
    assert records(project, path="book.xlsx", sheet="june") == CHATS[1:]
    assert records(project, path="book.xlsx", sheet=["May", "June"]) == CHATS
    (project.root / "book.xlsx").write_bytes((project.root / "book.xlsx").read_bytes()[:-40])
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        records(project, path="book.xlsx")


@pytest.mark.slow
def test_a_conversation_of_several_rows_is_forgotten_whole(project):
    rows = [{"chat_id": n, "role": role, "text": f"{role} {n}"} for role in ("user", "assistant") for n in range(3)]
    with PythonInputs(project.root) as inputs:
        project.set({"sources": in_memory.sources(inputs, {}, rows), "split": {"test": 0, "validation": 0}})
    lmloom.forget(1, project=project.stages("ingest").root)
    (data,) = project.root.glob(".lmloom/data/*.jsonl")
    assert list(map(json.loads, data.read_text().splitlines())) == [row for row in rows if row["chat_id"] != 1]
    assert [each["id"] for each in project.stages("ingest").records("train")] == ["0", "2"]


def test_a_group_column_with_a_dot_in_its_name_is_no_metadata():
    reader = shapes(group="Case no.")
    reader.content({**ASKED, "Case no.": "7", "Agent": "a"})
    assert reader.found.passed_over == {"agent"}
