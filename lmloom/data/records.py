"""A record, and the Parquet files under `artifacts/records/` that hold them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.errors import UserError

FORMAT_VERSION = 1
_VERSION_KEY = b"lmloom_format_version"
_FILE_CHARACTERS = 32 << 20  # Later stages hold one file at a time.


class BadRecord(Exception):
    """Why one record cannot be used. The run goes on without it."""


class Filtered(Exception):
    """Why a sound record is left out."""


class Item(NamedTuple):
    """What a source read at one place: a JSON value, or the reason that it could not read one."""

    location: str
    value: Any


@dataclass(frozen=True)
class Content:
    """Either `text` or `messages`. `messages` and `tools` are JSON strings."""

    text: str | None = None
    messages: str | None = None
    tools: str | None = None

    def digest(self) -> str:
        """Decides the split of a record that has no id, so it must never change."""
        parts = ("text", self.text) if self.text is not None else ("chat", self.messages or "", self.tools or "")
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


class Record(NamedTuple):
    id: str
    hash: str
    source: str
    text: str | None
    messages: str | None
    tools: str | None


_SCHEMA = pa.schema([(name, pa.string()) for name in Record._fields], {_VERSION_KEY: str(FORMAT_VERSION)})


class RecordWriter:
    """Writes one source's records of one split as `SOURCE-00000.parquet` and onward."""

    def __init__(self, folder: Path, source: str) -> None:
        self._folder, self._source = folder, source
        self._pending: list[Record] = []
        self._characters = self._files = 0

    def add(self, record: Record) -> None:
        self._pending.append(record)
        self._characters += len(record.text or record.messages or "") + len(record.tools or "") + 100
        if self._characters >= _FILE_CHARACTERS:
            self._flush()

    def close(self) -> None:
        """An empty split still gets a file, so that readers find the columns and DVC keeps the folder."""
        if self._pending or not self._files:
            self._flush()

    def _flush(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        columns = [[record[at] for record in self._pending] for at in range(len(Record._fields))]
        path = self._folder / f"{self._source}-{self._files:05d}.parquet"
        pq.write_table(pa.table(columns, schema=_SCHEMA), path, compression="zstd")
        self._pending, self._characters, self._files = [], 0, self._files + 1


def record_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.parquet"))


def read_file(path: Path) -> list[Record]:
    with pq.ParquetFile(path) as file:
        table = file.read()
    if int(table.schema.metadata[_VERSION_KEY]) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer lmloom. Upgrade lmloom.")
    return list(map(Record._make, zip(*(table[name].to_pylist() for name in Record._fields), strict=True)))


def read_split(folder: Path) -> Iterator[Record]:
    for path in record_files(folder):
        yield from read_file(path)
