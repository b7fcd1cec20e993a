import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

import lmloom
from lmloom.base.errors import UserError
from lmloom.data.containers import jsons, read_container
from lmloom.data.formats import Shapes
from lmloom.data.reading import CHUNK_BYTES, Reading
from lmloom.data.records import BadRecord, Chat
from lmloom.params.sources import SourceSettings
from lmloom.params.validate import validate
from tests.samples import chat

ROWS = [{"text": "caf\xe9 \u2028 one \x85 record"}, {"text": "two", "unused": [1]}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PAIRS = [("Who, me?", 'She said "go";\nthen left'), ("Caf\xe9?", "Oui"), ("42", "0.5")]


def read(data, name="data", limit=10**6, warn=pytest.fail, **settings):
    """The location and the value of each item."""
    reading = Reading("notes", validate(SourceSettings, {"path": name, **settings}), None, limit, warn)
    file = io.BufferedReader(io.BytesIO(data if isinstance(data, bytes) else data.encode()), CHUNK_BYTES)
    chunks = read_container(file, name, reading)
    return [(chunk.locate(number), value) for chunk in chunks for number, value in chunk.items()]


def values(*arguments, **settings):
    return [value for _, value in read(*arguments, **settings)]


def contents(data, name="data", **settings):
    shapes = Shapes(validate(SourceSettings, {"path": name, **settings}))
    return list(map(shapes.content, values(data, name, warn=print, **settings)))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def table(rows, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), data)
    return data.getvalue()


@pytest.mark.parametrize("name", ["part-00000", "data.txt", "DATA.JSON", "data.jsonl.gz"])
@pytest.mark.parametrize(
    "data",
    [
        JSONL,
        *(JSONL.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        JSONL.replace("\n", "\r\n"),
        JSONL.replace("\n", "\r"),
        "\n\n" + JSONL.replace("\n", "\n \n").rstrip(),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
        gzip.compress(JSONL.encode("utf-16"), mtime=0),
        b"".join(zstd(line + b"\n") for line in JSONL.encode().split(b"\n")),
        bz2.compress(JSONL.encode()),
        lzma.compress(JSONL.encode()),
    ],
    ids=lambda data: str(len(data)),
)
def test_json_reads_the_same_however_it_was_saved_or_named(data, name):
    assert values(data, name) == ROWS


@pytest.mark.parametrize("body", [JSONL, json.dumps(ROWS, indent=1)])
@pytest.mark.parametrize("frame", ["```json\n{}\n```", "// exported today\n{}"])
def test_a_fence_or_a_comment_is_no_record(frame, body):
    assert values(frame.format(body), "data.json") == ROWS


@pytest.mark.slow
@given(
    st.lists(
        st.fixed_dictionaries({"text": st.text(max_size=30), "n": st.integers(-9, 10**6) | st.none()}), min_size=1
    ),
    st.sampled_from(["lines", None, 1]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 200),
)
def test_no_block_boundary_changes_what_json_holds(rows, layout, encoding, newline, block):
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    text = "\n".join(lines) if layout == "lines" else json.dumps(rows, indent=layout, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsons, "CHUNK_BYTES", block)
        items = read(text.replace("\n", newline).encode(encoding), limit=250)
    assert [value for _, value in items] == rows
    step, first = {"lines": (1, 1), None: (0, 1), 1: (4, 2)}[layout]
    assert [location for location, _ in items] == [f"data:{first + step * at}" for at in range(len(rows))]


def test_a_bad_line_spoils_no_other_even_if_it_is_the_first():
    items = read('{"text": "cut\n' + JSONL + "[" * 100_000 + "\n")
    assert [isinstance(value, BadRecord) for _, value in items] == [True, False, False, True]
    assert [location for location, _ in items] == ["data:1", "data:2", "data:3", "data:4"]
    assert "nested" in str(items[3][1])


@pytest.mark.parametrize("size", [200, 3_000_000])
@pytest.mark.parametrize(
    ("layout", "settings"),
    [('{{"text": "{}"}}\n', {}), ("{}\n", {"format": "lines"}), (" = T = \n \n {}\n \n", {})],
)
def test_a_record_over_the_limit_is_rejected_and_the_next_is_read(layout, settings, size):
    data = "".join(map(layout.format, ["first", "x" * size, "last"]))
    first, large, last = values(data, limit=100, **settings)
    assert "first" in str(first)
    assert "ingest.max_record_mb" in str(large)
    assert "last" in str(last)


@pytest.mark.parametrize("name", ["data.csv", "data"])
@pytest.mark.parametrize(
    "data",
    [
        table(PAIRS),
        *(table(PAIRS, delimiter=separator, lineterminator="\n") for separator in ";\t|"),
        table(PAIRS, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
        table(PAIRS, delimiter="\t").encode("utf-16"),
        table(PAIRS, (" Prompt ", "COMPLETION")),
        table([("", ""), *PAIRS, (), ("", " ")]),
        "sep=;\r\nSupport export, March;\r\n\r\n" + table(PAIRS, delimiter=";"),
        table([(1, *pair, "") for pair in PAIRS], ("", "prompt", "completion", "")),
        table(PAIRS[:1]) + table(PAIRS[1:]),
        zstd(table(PAIRS).encode()),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(data, name):
    assert contents(data, name) == [Chat(chat(*pair)) for pair in PAIRS]


CELL = st.text(st.sampled_from('ab ,;\t"|\n\xe9\u2028'), max_size=8).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(CELL, CELL), min_size=1), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_a_table_gives_back_every_cell(rows, separator, newline):
    data = table(rows, delimiter=separator, lineterminator=newline)
    assert values(data, "data.csv") == [{"prompt": prompt, "completion": answer} for prompt, answer in rows]


def test_a_bad_row_spoils_no_other():
    items = read('text,n\nshort\nfine,2\ntoo,many,3\n"two\nlines",4\nshort\n', "data.csv")
    assert [location[-1] for location, value in items if isinstance(value, BadRecord)] == ["2", "4", "7"]
    assert [value["text"] for _, value in items if isinstance(value, dict)] == ["fine", "two\nlines"]


def test_unquoted_cells_keep_their_quotes_and_commas():
    assert contents('text\tn\n"Go," she said\t1\n"Open\t2\n', format="unquoted") == ['"Go," she said', '"Open']
    assert contents("Notes\n\nText\none, two\n", "data.csv") == ["one, two"]


def test_other_encodings_are_named_and_never_guessed():
    data = table(PAIRS).encode("cp1252")
    assert contents(data, encoding="cp1252") == [Chat(chat(*pair)) for pair in PAIRS]
    assert "\udce9" in values(data)[1]["prompt"]
    assert values(JSONL.encode("utf-16-be"), encoding="utf-16-be") == ROWS
    assert values(JSONL.encode("utf-16"), encoding="cp1252") == ROWS


def test_format_goes_before_the_suffix():
    assert contents(JSONL, "data.csv", format="json") == [row["text"] for row in ROWS]
    assert contents(table(PAIRS), "data.json", format="csv") == [Chat(chat(*pair)) for pair in PAIRS]
    assert values("text,n\na,1", "data.csv", format="lines") == ["text,n", "a,1"]
    assert values(JSONL, "data.txt", format="text") == values(JSONL, "data.md") == [JSONL.removesuffix("\n")]


def test_what_python_writes_in_an_unused_field_fails_no_line():
    data = json.dumps({"text": "one", "score": float("nan"), "title": "cut \ud83d"}).encode()
    assert contents(data + b'\n{"text": "two", "by": "\xe9"}', "data.jsonl") == ["one", "two"]


def test_two_records_on_one_line_are_rejected_and_not_halved():
    assert "Extra data" in str(*values('{"text": "a"}{"text": "b"}', "data.jsonl"))


def test_the_limit_counts_the_bytes_of_a_json_line():
    assert "max_record_mb" in str(*values(json.dumps("\u4e2d" * 40, ensure_ascii=False), "data.jsonl", limit=100))


def test_a_cell_holds_a_conversation_as_json_or_as_pandas_writes_it():
    turns = chat("Hi", "It's me")
    assert contents(table([(json.dumps(turns),), (repr(turns),)], ["messages"])) == [Chat(turns)] * 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_gives_each_tool_call_only_its_own_arguments(pack):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "fly", "arguments": arguments}}
        return [*chat("Go"), {"role": "assistant", "content": "", "tool_calls": [call]}]

    rows = [{"messages": calling(up=3), "at": datetime(2026, 1, 1)}, {"messages": calling(left=4), "at": None}]
    assert contents(pack(parquet(rows))) == [Chat(row["messages"]) for row in rows]


def test_a_parquet_column_that_python_cannot_hold_fails_nothing():
    rows = pa.table({"text": [b"one", b"two"], "at": pa.array([2**60, 0], pa.timestamp("ms"))})
    assert contents(parquet(rows)) == ["one", "two"]


@pytest.mark.parametrize("save", [parquet, lambda rows: "\n".join(map(json.dumps, rows))])
def test_wikitext_rows_are_joined_into_articles(save):
    lines = ["", " = A = \n", "", " One . \n", "", " = B = \n", "", " Two . \n"]
    assert values(save([{"text": line} for line in lines])) == [" = A = \n \n One . ", " = B = \n \n Two . "]


def test_mongoexport_numbers_are_numbers():
    row = {"_id": {"$oid": "ab" * 12}, "messages": chat("a", "bad", "c", "good")}
    row["messages"][1]["weight"] = {"$numberInt": "0"}
    for data in (json.dumps(row), json.dumps([row]), json.dumps(row, indent="\t")):
        assert contents(data)[0].messages[1]["weight"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "[Chapter 1] It began.\n\nThen it went on.",
        "{braces} open this text",
        "[1] A note",
        '"Who is there?"\n"Only me."\nShe opened the door.',
        "A stray \0 in the text",
        "It reads images, text, and sound\nand much else besides.\nReally.",
        "Text\nA heading, and prose below it.",
        "Some prose.\n\nField | Text\n--- | ---\nid | the id",
        "| text | n |\n|---|---|\n| a | 1 |",
    ],
)
def test_prose_that_resembles_json_or_a_table_is_text(text):
    assert values(text) == values(text.encode("utf-16")) == values(text.replace("\n", "\r\n")) == [text]


@pytest.mark.parametrize("name", ["part-00000", "data.txt"])
@pytest.mark.parametrize(
    ("data", "records"),
    [
        ('"one"\n"two"\n', ["one", "two"]),
        (f"// exported today\n{json.dumps(ROWS, indent=1)}", ROWS),
        (f"```json\n{json.dumps(ROWS, indent=1)}\n```", ROWS),
    ],
    ids=["strings", "comment", "fence"],
)
def test_what_could_be_json_or_prose_needs_a_format(data, records, name):
    with pytest.raises(UserError, match=r"Use `json` or `text` for sources\.notes\.format"):
        read(data, name)
    assert values(data, name, format="json") == records
    assert values(data, name, format="text") == values(data, "data.md") == [data.removesuffix("\n")]


@pytest.mark.parametrize("data", [repr(ROWS), "\n".join(map(repr, ROWS)), '{text: "one"}'])
def test_python_dicts_are_named_as_the_cause_under_any_suffix(data):
    for fields in ({}, {"prompt": "text", "completion": "unused"}):
        with pytest.raises(UserError, match=r"Python dict.*json\.dumps.*use `text` for sources\.notes\.format"):
            read(data, "data.txt", fields=fields)
    assert values(data, "data.txt", format="text") == [data]
    if data.startswith("["):
        with pytest.raises(UserError, match=r"data\.json:1: .*Python dict"):
            read(data, "data.json")
    else:
        assert {str(each) for each in values(data, "data.json")} == {jsons.NEAR_MISS}


def test_prose_under_the_name_of_json_is_rejected():
    assert "not valid JSON" in str(*values("Only words.", "data.jsonl"))


def test_lines_are_records_when_asked():
    assert read("one\r\n\r\ntwo", format="lines") == [("data:1", "one"), ("data:3", "two")]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (gzip.compress(JSONL.encode(), mtime=0)[:-12], "data", "damaged or incomplete: Compressed file ended"),
        (zstd(JSONL.encode() * 9)[:-5], "data", "damaged or incomplete: Truncated compressed"),
        (parquet(ROWS[:1])[:-20], "data", "damaged or incomplete: .*Parquet"),
        (b"PK\x03\x04rest", "data.ods", "save the workbook as .xlsx"),
        (bytes(range(256)) * 4, "data", "binary file"),
        ("version https://git-lfs.github.com/spec/v1\n", "data.jsonl", "git lfs pull"),
        ("<!DOCTYPE html>\n<html>", "data.jsonl", "web page"),
        ("id,body\n1,a\n2,b\n3,c\n", "data", r"data:1: .*columns id, body.*fields\.text"),
        ("Some words here.,1\n", "data.csv", "no header"),
        ("text,Text\na,b\n", "data.csv", "2 columns are named `text`"),
        ('[\n{"text": "a"},\n{"text": b} ' + " " * 20 + "\n]", "data.json", "data.json:3: not valid JSON"),
        (JSONL.encode("utf-16-le"), "data.jsonl", "without a byte-order mark.*`encoding`"),
        (JSONL.encode("utf-16")[:-1], "data.jsonl", r"cannot be decoded: .utf-16.*sources\.notes\.encoding"),
        (JSONL, "data.csv", r"use `json` or `lines` for sources\.notes\.format"),
        ("Access denied", "data.parquet", "damaged or incomplete: .*Parquet"),
        ('text,n\n"open,1\nfine,2\n"next",3\n', "data.csv", "data.csv:2: a quote is not closed.*`unquoted`"),
        ('text,n\nfine,1\n"stray" quote,2\n', "data.csv", "data.csv:3: a quote is not closed.*`unquoted`"),
        ("text,n\nfine,1\n" + "x" * 3_000_000, "data.csv", "data.csv:3: .*max_record_mb"),
        ('text,n\n"' + "long\n" * 300_000, "data.csv", "data.csv:2: .*max_record_mb"),
        ('[\n{"text": "a"},\n', "data.json", "cut short"),
        ('[\n{"text": "a"},\n{"text": "b', "data.json", "data.json:3: .*cut short"),
        ('[{"text": "' + "x" * 3_000_000, "data.json", "max_record_mb"),
        ('[{"a": ' + "[" * 100_000, "data.json", "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read_rightly_is_refused(data, name, message):
    with pytest.raises(UserError, match=message):
        read(data, name)


@pytest.mark.parametrize(
    ("keys", "hint"), [({}, "Set `fields.text`"), ({"fields.text": "bdoy"}, "Did you mean `body`")]
)
def test_a_table_without_the_wanted_column_is_named_by_its_header(gpt2, tmp_path, keys, hint):
    (tmp_path / "notes.csv").write_text("My export\nnr;body\n1;Fine\n2;Well, yes, it is, I think, fine\n")
    with pytest.raises(UserError, match=f"notes.csv:2: this line has the columns .*nr.*body.*{hint}"):
        lmloom.evaluate(gpt2, "notes.csv", project=tmp_path, source=keys)


def test_a_named_column_that_stands_twice_is_refused():
    with pytest.raises(UserError, match="2 columns are named `category`"):
        read("Body,Category,category\na,b,c\n", "data.csv", fields={"prompt": "Body", "completion": "Category"})


def test_rows_of_parquet_are_numbered_through_its_row_groups():
    pq.write_table(pa.table({"text": list("abcde")}), data := io.BytesIO(), row_group_size=2)
    expected = [(f"data.parquet:{number}", {"text": text}) for number, text in enumerate("abcde", 1)]
    assert read(data.getvalue(), "data.parquet") == expected
