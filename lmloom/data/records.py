"""A record, and the Parquet files under `artifacts/records/` that hold them."""

import json
import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.atomic import require_format

FORMAT_VERSION = 2
VERSION_KEY = b"lmloom_format_version"
T = TypeVar("T")
Tool = dict[str, Any]
"""A tool's definition or a call of it, as JSON."""


class Message(TypedDict):
    """One turn of a conversation, in OpenAI's form."""

    role: str
    content: str
    tool_calls: NotRequired[list[Tool]]
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    reasoning_content: NotRequired[str]
    weight: NotRequired[int]
    """0 for an answer that is only context."""
    good: NotRequired[bool]
    rejected: NotRequired[list["Message"]]
    """These two hold a preference, as `preferences.py` describes."""


class BadRecord(Exception):
    """Why one record cannot be used. The run goes on without it.

    `advice` says how to set up a source. It is kept apart where the reader may be a client of `lmloom serve`.
    """

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause, self.advice = cause, advice


class UnnamedFields(BadRecord):
    """The record would be read if the source's `fields` named its parts."""


class NotJson(BadRecord):
    """A cell that must hold JSON holds other text."""


class Filtered(Exception):
    """Why a sound record is left out."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None = None


Content = str | Chat


class Record(NamedTuple):
    """A stored record, which has either `text` or `messages`. `messages` and `tools` are JSON strings."""

    id: str
    hash: str
    source: str
    text: str | None
    messages: str | None
    tools: str | None
    group: str | None = None
    """The hash of its `fields.group`, since the value can be a customer's name, or of its conversation's opening."""
    near_copy: str | None = None
    """Of a held-out record: the id of a train record that it nearly copies or begins. No model is judged on it."""

    def chat(self) -> Chat:
        return Chat(orjson.loads(self.messages or "[]"), orjson.loads(self.tools or "null"))


SCHEMA = pa.schema([(name, pa.string()) for name in Record._fields], {VERSION_KEY: str(FORMAT_VERSION)})
PARQUET_OPTIONS = {"compression": "zstd", "use_dictionary": ["source", "tools"], "write_statistics": False}


class Row(NamedTuple):
    """A record on its way to being stored. `key` decides its split, and `id` is empty unless it has its own."""

    text: bytes | None
    messages: bytes | None
    tools: bytes | None
    digest: bytes
    key: bytes
    id: str = ""

    def written(self) -> bytes:
        """Returns the text, or the JSON of a list of the messages and the tools."""
        return self.text or b"[%b,%b]" % (self.messages or b"null", self.tools or b"null")


def stored(content: Content) -> Row:
    """Returns the content as it is stored, with its hash and its key.

    The key leaves out the tools, so that a conversation has one split whichever tools come with it.
    Neither may ever change, or an upgrade would move trained records into the test split.
    """
    try:
        if isinstance(content, str):
            text = content.encode()
            digest = sha256(b"text\0" + text).digest()[:16]
            return Row(text, None, None, digest, digest)
        messages = orjson.dumps(content.messages, default=str)
        key = sha256(b"chat\0" + messages).digest()[:16]
        if not content.tools:
            return Row(None, messages, None, key, key)
        tools = orjson.dumps(content.tools, default=str)
        return Row(None, messages, tools, sha256(key + tools).digest()[:16], key)
    except (UnicodeEncodeError, orjson.JSONEncodeError) as error:
        if re.search("[\ud800-\udfff]", json.dumps(content, ensure_ascii=False, skipkeys=True, default=str)):
            raise not_utf8() from None
        raise BadRecord(f"it cannot be stored as JSON: {error}") from None


def not_utf8() -> BadRecord:
    return BadRecord("it holds bytes that are not UTF-8. Save the file as UTF-8, or set the source's `encoding`")


def too_large(limit: int) -> BadRecord:
    return BadRecord(f"it is over {limit / 1e6:g} MB. Split the record, or raise ingest.max_record_mb")


def record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.parquet"))


def row_groups(path: Path) -> int:
    """Counts the file's row groups. A worker takes one row group at a time."""
    return pq.read_metadata(path).num_row_groups


def has_conversations(path: Path) -> bool:
    with pq.ParquetFile(path) as file:
        columns = (file.read_row_group(group, ["messages"])[0] for group in range(file.num_row_groups))
        return any(column.null_count < len(column) for column in columns)


def read_file(path: Path, row_group: int | None = None) -> list[Record]:
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False) if row_group is None else file.read_row_group(row_group, use_threads=False)
    require_format(int(table.schema.metadata[VERSION_KEY]), FORMAT_VERSION, path)
    columns = (column.to_pylist() for column in table.columns)  # The first format ends before `group`.
    return list(map(Record, *columns))


def judged_in(path: Path) -> list[Record]:
    """Returns the file's records that a model may be judged on."""
    return [record for record in read_file(path) if record.near_copy is None]


def in_turn(by_source: Iterable[Iterable[T]]) -> Iterator[T]:
    """Yields the first item of each source, then the second of each, and so on. Empty items are left out."""
    return filter(None, chain.from_iterable(zip_longest(*by_source)))


def read_split(folder: Path) -> Iterator[Record]:
    return (record for path in record_files(folder) for record in read_file(path))
