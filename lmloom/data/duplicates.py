"""Finds the duplicates among all sources' records, and writes the rest of the spool as Parquet."""

from collections.abc import Container
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.errors import writing
from lmloom.data.records import SCHEMA
from lmloom.data.split import PLACEMENTS, Placement
from lmloom.data.spool import Part

_PARTITIONS = 16  # Sorting a part of the hashes at a time needs that much less memory.


def mark_duplicates(hashes: np.ndarray, placements: np.ndarray, exempt: np.ndarray) -> int:
    """Sets the placement of every copy but the first in the most held-out split to DUPLICATE.

    Records that are `exempt` stay, and so does a given test split, whose figures must compare with published ones.
    Returns how many train records stay although a copy is held out.
    """
    leaks = 0
    partitions = hashes.view(np.uint8)[:, 0] % _PARTITIONS
    for partition in range(_PARTITIONS):
        at = np.flatnonzero(partitions == partition)
        at = at[np.lexsort((placements[at], hashes[at, 1], hashes[at, 0]))]
        repeats = np.zeros(len(at), bool)
        repeats[1:] = (hashes[at[1:]] == hashes[at[:-1]]).all(axis=1)
        firsts = at[~repeats][np.cumsum(~repeats) - 1]
        leaks += int((exempt[at] & (placements[at] == Placement.TRAIN) & (placements[firsts] != Placement.TRAIN)).sum())
        placements[at[repeats & ~exempt[at] & (placements[at] != Placement.GIVEN_TEST)]] = Placement.DUPLICATE
    return leaks


def deduplicate(parts: list[Part], exempt_sources: Container[str]) -> int:
    """Marks the duplicates in the placements of all `parts`, and returns the number of leaks."""
    sizes = [len(part.placements) for part in parts]
    hashes = np.concatenate([part.hashes for part in parts])
    placements = np.concatenate([part.placements for part in parts])
    for part, view in zip(parts, np.split(placements, np.cumsum(sizes)[:-1]), strict=True):
        part.hashes, part.placements = hashes[:0].copy(), view
    return mark_duplicates(hashes, placements, np.repeat([part.source in exempt_sources for part in parts], sizes))


def write_records(folder: Path, file: tuple[str, list[Part]]) -> None:
    """Writes the file in every split, even an empty one, so that readers find the columns and DVC keeps the folder."""
    name, parts = file
    with writing(folder / "*" / name), ExitStack() as stack:
        options = {"compression": "zstd", "use_dictionary": ["source", "tools"], "write_statistics": False}
        writers = {
            split: stack.enter_context(pq.ParquetWriter(folder / split / name, SCHEMA, **options))
            for split in PLACEMENTS
        }
        for part in parts:
            records = part.read()
            for split, writer in writers.items():
                if (chosen := np.isin(part.placements, PLACEMENTS[split])).any():
                    bits = pa.py_buffer(np.packbits(chosen, bitorder="little"))  # `pa.array` would import pandas.
                    writer.write_batch(records.filter(pa.Array.from_buffers(pa.bool_(), len(chosen), [None, bits])))
            part.path.unlink()
