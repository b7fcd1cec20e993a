"""Keeps converted records on disk until the duplicates among all sources are known, and writes the rest as Parquet."""

import json
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.errors import writing
from lmloom.data.piles import Piles, firsts_of
from lmloom.data.records import PARQUET_OPTIONS, SCHEMA, Record, Row
from lmloom.data.split import PLACEMENTS, Placement


@dataclass
class SpoolFile:
    """One spool file, with its size in bytes. Of each record, only the byte for its placement is in memory."""

    source: str
    given_split: str
    """`train` if the source names no split for these records, so that their keys decide."""
    is_grouped: bool
    path: Path
    size: int
    placements: np.ndarray
    noted: Counter[str] = field(default_factory=Counter)
    """For each column, how many of its values were found after the file was written."""

    @classmethod
    def write(
        cls, source: str, given_split: str, path: Path, rows: list[Row], placements: np.ndarray, *, is_grouped: bool
    ) -> "SpoolFile":
        """Writes uncompressed Arrow, so that each record is compressed only once. A group is stored as its key."""
        *contents, digests, keys, own_ids = zip(*rows, strict=True)
        hashes, empty = [digest.hex().encode() for digest in digests], [None] * len(rows)
        ids = [own or each for own, each in zip(own_ids, hashes, strict=True)] if any(own_ids) else hashes
        groups = [key.hex() for key in keys] if is_grouped else empty
        columns = (ids, hashes, [source.encode()] * len(rows), *contents, groups, empty)
        batch = pa.record_batch([pa.array(each, pa.string()) for each in columns], SCHEMA)
        with writing(path), pa.ipc.new_file(path, SCHEMA) as file:
            file.write(batch)
        return cls(source, given_split, is_grouped, path, batch.nbytes, placements)

    def note(self, column: str, values: dict[int, str]) -> None:
        """Keeps the values of these rows in a file beside the spool file, until the records are written."""
        with writing(path := self.path.with_suffix(f".{column}")), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(list(values.items())) + "\n")
        self.noted[column] += len(values)

    def notes(self, column: str) -> dict[int, str]:
        lines = self.path.with_suffix(f".{column}").read_bytes().splitlines()
        return {row: value for line in lines for row, value in json.loads(line)}


def read_spool(path: Path, rows: Iterable[int] | None = None) -> list[Record]:
    """Returns the records in these rows, or all."""
    batch = _batch_in(path) if rows is None else _batch_in(path).take(list(rows))
    return list(map(Record, *(column.to_pylist() for column in batch.columns)))


def _batch_in(path: Path) -> pa.RecordBatch:
    with pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).get_batch(0)


def mark_duplicates(hashes: np.ndarray, placements: np.ndarray, exempt: np.ndarray) -> int:
    """Sets the placement of every copy but the first in the most held-out split to DUPLICATE.

    Records that are `exempt` stay, and so does a given test split, whose figures must compare with published ones.
    Returns how many train records stay although a copy is held out.
    """
    at = np.lexsort((placements, hashes[:, 1], hashes[:, 0]))
    repeats = np.ones(len(at), bool)
    repeats[firsts_of(*hashes[at].T)] = False
    firsts = at[~repeats][np.cumsum(~repeats) - 1]
    leaks = int((exempt[at] & (placements[at] == Placement.TRAIN) & (placements[firsts] != Placement.TRAIN)).sum())
    placements[at[repeats & ~exempt[at] & (placements[at] != Placement.GIVEN_TEST)]] = Placement.DUPLICATE
    return leaks


def joined_placements(parts: list[SpoolFile]) -> np.ndarray:
    """Returns the placements of all the parts as one array, of which each part's own become a view."""
    placements = np.concatenate([part.placements for part in parts])
    ends = np.cumsum([len(part.placements) for part in parts])
    for part, view in zip(parts, np.split(placements, ends[:-1]), strict=True):
        part.placements = view
    return placements


def deduplicate(parts: list[SpoolFile], exempt_sources: Container[str]) -> int:
    """Marks the duplicates in the placements of all `parts`, and returns the number of leaks."""
    placements, leaks, start = joined_placements(parts), 0, 0
    with Piles(parts[0].path.parent, 4) as table:
        for part in parts:
            hashes = np.frombuffer(bytes.fromhex("".join(_batch_in(part.path)["hash"].to_pylist())), np.int64)
            numbers = np.arange(start, start := start + len(part.placements))
            table.add(hashes[::2], hashes[1::2], numbers, part.source in exempt_sources)
        for rows in table.by_hash():
            own = placements[rows[:, 2]]
            leaks += mark_duplicates(rows[:, :2], own, rows[:, 3] == 1)
            placements[rows[:, 2]] = own
    return leaks


def write_records(folder: Path, file: tuple[str, list[SpoolFile]]) -> None:
    """Writes the file in every split, even an empty one, so that readers find the columns and DVC keeps the folder."""
    name, parts = file
    with writing(folder / "*" / name), ExitStack() as stack:
        writers = {
            split: stack.enter_context(pq.ParquetWriter(folder / split / name, SCHEMA, **PARQUET_OPTIONS))
            for split in PLACEMENTS
        }
        for part in parts:
            records = _batch_in(part.path)
            for column in part.noted:
                values = pa.array(map(part.notes(column).get, range(len(records))), pa.string())
                records = records.set_column(SCHEMA.get_field_index(column), column, values)
            for split, writer in writers.items():
                if (chosen := np.isin(part.placements, PLACEMENTS[split])).any():
                    writer.write_batch(records.filter(chosen))
            part.path.unlink()
