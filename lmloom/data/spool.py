"""The records that a worker has converted, kept on disk until the duplicates among them are known."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lmloom.base.errors import writing
from lmloom.data import secrets
from lmloom.data.records import SCHEMA, Chat, even_string_array, stored, string_array
from lmloom.data.split import key_of

Row = tuple[bytes | None, bytes | None, bytes | None, bytes, bytes]
"""As `stored` gives it: the text, the messages, the tools, the hash and the key of the split."""


class Spooled(NamedTuple):
    size: int
    hashes: np.ndarray
    keys: tuple[bytes, ...]


class Batch:
    """`ids` holds the records' own ids by row. The others go by their hash."""

    def __init__(self, rows: list[Row], ids: dict[int, str]) -> None:
        self._rows, self._ids = rows, ids
        *self._contents, digests, self._keys = zip(*rows, strict=True)
        self._digests, self._columns = list(digests), list(map(string_array, self._contents))

    def replace_secrets(self, id_field: str) -> Counter[str]:
        """Returns how many there were of each kind. A record keeps its key, and so its split."""
        counts: Counter[str] = Counter()
        suspects = sorted(set().union(*map(secrets.suspects, self._columns, self._contents)))
        changed = {at: row for at in suspects if (row := _scrubbed(self._rows[at], counts)) != self._rows[at]}
        for at, row in changed.items():
            self._digests[at] = row[3]
        if changed:
            patches = zip(*changed.values(), strict=True)
            self._columns = [_patched(*each, list(changed)) for each in zip(self._columns, patches, strict=False)]
        rows, ids = list(self._ids), [each.encode() for each in self._ids.values()]
        for at in secrets.suspects(string_array(ids), ids):
            given = self._ids[rows[at]]
            if secrets.scrubbed(given, ids[at], counts, id_field) != given:
                self._ids[rows[at]] = key_of(given).hex()
        return counts

    def write(self, path: Path, source: str, *, is_grouped: bool) -> Spooled:
        """Uncompressed Arrow, so that each record is compressed only once. A grouped record's key is its group."""
        joined, count = b"".join(self._digests), len(self._rows)
        hashes = ids = even_string_array(joined.hex().encode(), count)
        if self._ids:
            ids = string_array([(self._ids.get(at) or each.hex()).encode() for at, each in enumerate(self._digests)])
        groups = pa.nulls(count, pa.string())
        if is_grouped:
            groups = even_string_array(b"".join(self._keys).hex().encode(), count)
        sources = even_string_array(source.encode() * count, count)
        batch = pa.RecordBatch.from_arrays([ids, hashes, sources, *self._columns, groups], schema=SCHEMA)
        with writing(path), pa.ipc.new_file(path, SCHEMA) as file:
            file.write(batch)
        return Spooled(batch.nbytes, np.frombuffer(joined, np.uint64).reshape(-1, 2), self._keys)


def read_spool(path: Path) -> list[dict[str, Any]]:
    with pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).get_batch(0).to_pylist()


def _patched(column: Any, values: tuple[bytes | None, ...], rows: list[int]) -> Any:
    """With `values` in those rows. Building the whole column again would take several times as long."""
    patch, pieces, start = string_array(values), [], 0
    for number, row in enumerate(rows):
        pieces += [column[start:row], patch[number : number + 1]]
        start = row + 1
    return pa.concat_arrays([*pieces, column[start:]])


def _scrubbed(row: Row, counts: Counter[str]) -> Row:
    text, messages, tools, _, key = row
    if text:
        return *stored(secrets.scrubbed(text.decode(), text, counts))[:4], key
    written = b"[%b,%b]" % (messages or b"[]", tools or b"null")
    return *stored(Chat(*secrets.scrubbed(orjson.loads(written), written, counts)))[:4], key
