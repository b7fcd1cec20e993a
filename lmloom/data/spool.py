"""The records that a worker has converted, kept on disk until the duplicates among them are known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmloom.base.errors import writing
from lmloom.data.records import SCHEMA, Row, string_array


@dataclass
class Part:
    """One spool file, with its size in bytes and the hash and placement of each record."""

    source: str
    path: Path
    size: int
    hashes: np.ndarray
    placements: np.ndarray

    @classmethod
    def write(cls, source: str, path: Path, rows: list[Row], placements: np.ndarray, *, is_grouped: bool) -> "Part":
        """Writes uncompressed Arrow, so that each record is compressed only once. A group is stored as its key."""
        *contents, digests, keys, own_ids = zip(*rows, strict=True)
        hashes = [digest.hex().encode() for digest in digests]
        ids = [own or each for own, each in zip(own_ids, hashes, strict=True)] if any(own_ids) else hashes
        groups = [key.hex() for key in keys] if is_grouped else [None] * len(rows)
        columns = (ids, hashes, [source.encode()] * len(rows), *contents, groups)
        batch = pa.RecordBatch.from_arrays(list(map(string_array, columns)), schema=SCHEMA)
        with writing(path), pa.ipc.new_file(path, SCHEMA) as file:
            file.write(batch)
        return cls(source, path, batch.nbytes, np.frombuffer(b"".join(digests), np.uint64).reshape(-1, 2), placements)

    def read(self) -> pa.RecordBatch:
        with pa.memory_map(str(self.path)) as mapped:
            return pa.ipc.open_file(mapped).get_batch(0)
