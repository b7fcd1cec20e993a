"""The records that a worker has converted, kept on disk until the duplicates among them are known."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lmloom.base.errors import writing
from lmloom.data import secrets
from lmloom.data.records import SCHEMA, Chat, Record, Row, stored, string_array
from lmloom.data.split import key_of


class Spooled(NamedTuple):
    size: int
    hashes: np.ndarray
    keys: tuple[bytes, ...]


class Batch:
    """The rows of one spool file. `ids` holds the records' own ids by row, and the other records go by their hash."""

    def __init__(self, rows: list[Row], ids: dict[int, str]) -> None:
        self._rows, self._ids = rows, ids
        self._build_columns()

    def _build_columns(self) -> None:
        *self._contents, self._digests, self._keys = zip(*self._rows, strict=True)
        self._columns = list(map(string_array, self._contents))

    def replace_secrets(self, id_field: str) -> Counter[str]:
        """Returns how many secrets there were of each kind. A record keeps its key, and so its split."""
        counts: Counter[str] = Counter()
        if suspects := sorted(set().union(*map(secrets.suspects, self._columns, self._contents))):
            for at in suspects:
                self._rows[at] = _scrubbed(self._rows[at], counts)
            self._build_columns()
        rows, ids = list(self._ids), [each.encode() for each in self._ids.values()]
        for at in secrets.suspects(string_array(ids), ids):
            given = self._ids[rows[at]]
            if secrets.scrubbed(given, ids[at], counts, id_field) != given:
                self._ids[rows[at]] = key_of(given).hex()
        return counts

    def write(self, path: Path, source: str, *, is_grouped: bool) -> Spooled:
        """Writes uncompressed Arrow, so that each record is compressed only once. A group is stored as its key."""
        hashes = [digest.hex().encode() for digest in self._digests]
        ids = [self._ids.get(at) or each for at, each in enumerate(hashes)] if self._ids else hashes
        groups = [key.hex() for key in self._keys] if is_grouped else [None] * len(ids)
        sources = [source.encode()] * len(ids)
        columns = [*map(string_array, (ids, hashes, sources)), *self._columns, string_array(groups)]
        batch = pa.RecordBatch.from_arrays(columns, schema=SCHEMA)
        with writing(path), pa.ipc.new_file(path, SCHEMA) as file:
            file.write(batch)
        return Spooled(batch.nbytes, np.frombuffer(b"".join(self._digests), np.uint64).reshape(-1, 2), self._keys)


def read_spool(path: Path) -> list[Record]:
    with pa.memory_map(str(path)) as mapped:
        return [Record(**row) for row in pa.ipc.open_file(mapped).get_batch(0).to_pylist()]


def _scrubbed(row: Row, counts: Counter[str]) -> Row:
    text, messages, tools, _, key = row
    if text:
        return *stored(secrets.scrubbed(text.decode(), text, counts))[:4], key
    written = b"[%b,%b]" % (messages or b"[]", tools or b"null")
    return *stored(Chat(*secrets.scrubbed(orjson.loads(written), written, counts)))[:4], key
