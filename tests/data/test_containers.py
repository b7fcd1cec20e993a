import gzip
import json

import pytest

from lmloom.base.errors import UserError
from lmloom.data.containers import read_items
from lmloom.data.records import BadRecord
from lmloom.params.schema import SourceSettings

ROWS = [{"text": "caf\xe9 \u2028 one \x85 record"}, {"text": "two", "unused": [1]}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(data, name="data", **settings):
        data = data if isinstance(data, bytes) else data.encode()
        (tmp_path / name).write_bytes(data)
        return list(read_items(tmp_path / name, name, len(data), SourceSettings(path=name, **settings)))

    return read


@pytest.mark.parametrize(
    "data",
    [
        JSONL,
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.replace("\n", "\r\n"),
        "\n\n" + JSONL.replace("\n", "\n \n").rstrip(),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=1) for row in ROWS),
    ],
)
def test_json_reads_the_same_however_it_was_saved(read, data):
    assert [item.value for item in read(data)] == ROWS


def test_a_bad_line_spoils_no_other_even_if_it_is_the_first(read):
    items = read('{"text": "cut\n' + JSONL + "[" * 100_000 + "\n")
    assert [isinstance(item.value, BadRecord) for item in items] == [True, False, False, True]
    assert [item.location for item in items] == ["data:1", "data:2", "data:3", "data:4"]


@pytest.mark.parametrize("text", ["[Chapter 1] It began.\n\nThen it went on.", "{braces} open this text", "[1] A note"])
def test_prose_that_starts_with_a_bracket_is_text(read, text):
    assert [item.value for item in read(text)] == [text]


def test_lines_are_records_when_asked(read):
    assert read("one\r\n\r\ntwo", format="lines") == [("data:1", "one"), ("data:3", "two")]


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (gzip.compress(JSONL.encode(), mtime=0), "data.jsonl", "is a gzip file"),
        ("text,label\nhello,1\n", "data.csv", "tables are not read"),
        ('[\n{"text": "a"},\n{"text": b}\n]', "data.json", "data.json:3: not valid JSON"),
        ('[\n{"text": "a"},\n', "data.json", "cut short"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(read, data, name, message):
    with pytest.raises(UserError, match=message):
        read(data, name)
