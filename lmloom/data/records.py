"""A record, and the Parquet files under `artifacts/records/` that hold them."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.errors import UserError

FORMAT_VERSION = 2
_VERSION_KEY = b"lmloom_format_version"
Message = dict[str, Any]


class BadRecord(Exception):
    """Why one record cannot be used. The run goes on without it."""


class Filtered(Exception):
    """Why a sound record is left out."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


Content = str | Chat


class Record(NamedTuple):
    """It has `text` or `messages`. `messages` and `tools` are JSON strings."""

    id: str
    hash: str
    source: str
    text: str | None
    messages: str | None
    tools: str | None
    group: str | None = None
    """The hash of its `fields.group`, since the value can be a customer's name."""


SCHEMA = pa.schema([(name, pa.string()) for name in Record._fields], {_VERSION_KEY: str(FORMAT_VERSION)})


def stored(content: Content) -> tuple[bytes | None, bytes | None, bytes | None, bytes, bytes]:
    """The columns `text`, `messages`, `tools` and `hash`, and the key that decides the split if there is no id.

    The key leaves out the tools, so that a conversation has one split whichever tools come with it.
    Neither may ever change, or an upgrade would move trained records into the test split.
    """
    try:
        if isinstance(content, str):
            text = content.encode()
            digest = sha256(b"text\0" + text).digest()[:16]
            return text, None, None, digest, digest
        messages = orjson.dumps(content.messages, default=str)
        key = sha256(b"chat\0" + messages).digest()[:16]
        if not content.tools:
            return None, messages, None, key, key
        tools = orjson.dumps(content.tools, default=str)
        return None, messages, tools, sha256(key + tools).digest()[:16], key
    except (UnicodeEncodeError, orjson.JSONEncodeError) as error:
        if "surrogates" in str(error):
            raise not_utf8() from None
        raise BadRecord(f"it cannot be stored as JSON: {error}") from None


def not_utf8() -> BadRecord:
    return BadRecord("it holds bytes that are not UTF-8. Save the file as UTF-8, or set the source's `encoding`")


def too_large(limit: int) -> BadRecord:
    return BadRecord(f"it is over {limit / 1e6:g} MB. Split it, or raise ingest.max_record_mb")


def string_array(values: Sequence[bytes | None]) -> Any:
    """Empty is null. Built from buffers, since `pa.array` would have every worker import pandas."""
    if not any(values):
        return pa.nulls(len(values), pa.string())
    present = list(filter(None, values))
    valid = np.ones(len(values), bool) if len(present) == len(values) else np.array([bool(each) for each in values])
    offsets = np.zeros(len(values) + 1, np.int32)
    offsets[1:][valid] = list(map(len, present))
    buffers = np.packbits(valid, bitorder="little"), offsets.cumsum(dtype=np.int32), b"".join(present)
    return pa.Array.from_buffers(pa.string(), len(values), list(map(pa.py_buffer, buffers)))


def even_string_array(joined: bytes, count: int) -> Any:
    """`count` strings of one length."""
    offsets = np.arange(count + 1, dtype=np.int32) * np.int32(len(joined) // count)
    return pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(offsets), pa.py_buffer(joined)])


def boolean_array(values: np.ndarray) -> Any:
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, pa.py_buffer(np.packbits(values, bitorder="little"))])


def record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.parquet"))


def row_groups(path: Path) -> int:
    """A row group is what one worker takes at a time."""
    return pq.read_metadata(path).num_row_groups


def has_conversations(path: Path) -> bool:
    with pq.ParquetFile(path) as file:
        columns = (file.read_row_group(group, ["messages"])[0] for group in range(file.num_row_groups))
        return any(column.null_count < len(column) for column in columns)


def read_file(path: Path, row_group: int | None = None) -> list[Record]:
    with pq.ParquetFile(path) as file:
        table = file.read(use_threads=False) if row_group is None else file.read_row_group(row_group, use_threads=False)
    version = int(table.schema.metadata[_VERSION_KEY])
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer lmloom. Upgrade lmloom.")
    if version == 1:
        table = table.append_column("group", pa.nulls(len(table), pa.string()))
    return list(map(Record._make, zip(*(table[name].to_pylist() for name in Record._fields), strict=True)))


def read_split(folder: Path) -> Iterator[Record]:
    for path in record_files(folder):
        for group in range(row_groups(path)):
            yield from read_file(path, group)
