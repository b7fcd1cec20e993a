"""Keeps a model from being judged on what it has seen in another form.

`similarity` finds near copies, and `openings` the conversations that begin others. This module applies both to the
spooled records. Time and disk space are linear in the number of records, and memory holds one pile at a time.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lmloom.base.parallel import Workers
from lmloom.data.leaks import openings, similarity
from lmloom.data.piles import Piles, firsts_of, matches
from lmloom.data.records import Record
from lmloom.data.split import Placement
from lmloom.data.spool import SpoolFile, joined_placements, read_spool

LISTING = "near_duplicates.jsonl"
_SAMPLED_RECORDS, _PAIRS_AT_ONCE = 2000, 1000
_PROPOSED = 0  # In place of a number of answers in common: a pair that MinHash proposes, and that must be compared.


class Leaks:
    """The records of all parts, numbered in their order."""

    def __init__(self, parts: list[SpoolFile], threshold: float, workers: Workers) -> None:
        self._parts, self._threshold, self._workers, self._folder = parts, threshold, workers, parts[0].path.parent
        self._firsts = np.cumsum([0, *(len(part.placements) for part in parts)])
        self._common = frozenset[str]().union(*map(similarity.common_pairs, _samples(parts)))
        self._bands = Piles(self._folder, similarity.BANDS, np.uint32)
        files = zip((part.path for part in parts), self._firsts.tolist(), strict=False)
        with Piles(self._folder, 4) as chains:
            for bands, own in workers.map(files, partial(_sketch, self._common, threshold)):
                self._bands.add(bands)
                chains.add(own)
            self._openings = openings.Openings(chains, self._folder)

    def keep_conversations_together(self) -> int:
        """Gives the records of one conversation the split of its shortest, and one group. Returns how many they are."""
        known: dict[tuple[str, str], int] = {}
        keys = (None if part.is_grouped else (part.source, part.given_split) for part in self._parts)
        pools = np.array([known.setdefault(key, len(known) + 1) if key else 0 for key in keys])
        placements, count = joined_placements(self._parts), 0
        for rows in self._openings.conversations(lambda numbers: pools[self._owners(numbers)], placements):
            placements[rows[:, 0]] = placements[rows[:, 1]]
            self._note("group", rows[:, 0], [f"{each % 2**64:032x}" for each in rows[:, 2].tolist()])
            count += len(rows)
        return count

    def mark(self, folder: Path) -> None:
        """Marks each held-out record that nearly copies or begins a train record, and lists them all in the folder."""
        placements = joined_placements(self._parts)
        with Piles(self._folder, 3) as pairs, (folder / LISTING).open("w", encoding="utf-8") as file:
            for columns in self._openings.overlaps(placements):
                pairs.add(*columns)
            for band in range(similarity.BANDS):
                for held_out, train in self._agreeing(band, placements):
                    pairs.add(held_out, train, _PROPOSED)
            judge = partial(_leaks_among, self._common, self._threshold, self._bands)
            for found in self._workers.map(map(self._suspects, pairs.by_record()), judge):
                self._note("near_copy", np.array(list(found), np.int64), [each["train_id"] for each in found.values()])
                file.writelines(json.dumps(line) + "\n" for line in found.values())

    def _agreeing(self, band: int, placements: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Of the train records that agree in a band, only the first and the last count, so a cluster costs no more."""
        with Piles(self._folder, 2) as values:
            start = 0
            for block in self._bands.blocks():
                values.add(block[:, band], np.arange(start, start := start + len(block)))
            for rows in values.by_hash():
                placed = placements[rows[:, 1]]
                held_out, first, last = matches(rows[placed < Placement.TRAIN], rows[placed == Placement.TRAIN])
                yield held_out[:, 1], first[:, 1]
                yield held_out[differ := first[:, 1] != last[:, 1], 1], last[differ, 1]

    def _owners(self, numbers: np.ndarray) -> np.ndarray:
        return self._firsts.searchsorted(numbers, "right") - 1

    def _note(self, column: str, numbers: np.ndarray, values: list[str]) -> None:
        """Gives these records, which come in their order, a value in the column."""
        owners = self._owners(numbers)
        starts = firsts_of(owners).tolist()
        for start, end in zip(starts, [*starts[1:], len(numbers)], strict=False):
            rows = numbers[start:end] - self._firsts[owners[start]]
            self._parts[owners[start]].note(column, dict(zip(rows.tolist(), values[start:end], strict=True)))

    def _suspects(self, pairs: np.ndarray) -> "_Suspects":
        owners = np.unique(self._owners(pairs[:, :2]))
        return _Suspects(pairs, [self._parts[at].path for at in owners], self._firsts[owners])


class _Suspects(NamedTuple):
    pairs: np.ndarray
    """A held-out record's number, a train record's, and how many answers they have in common."""
    files: list[Path]
    """The spool files that hold the records."""
    firsts: np.ndarray
    """The number of each file's first record."""

    def with_records(self, pairs: np.ndarray) -> Iterator[tuple[list[int], Record, Record]]:
        for batch in (pairs[at : at + _PAIRS_AT_ONCE] for at in range(0, len(pairs), _PAIRS_AT_ONCE)):
            numbers, records = np.unique(batch[:, :2]), dict[int, Record]()
            owners = self.firsts.searchsorted(numbers, "right") - 1
            starts = firsts_of(owners)
            for at, own in zip(owners[starts], np.split(numbers, starts[1:]), strict=True):
                records.update(zip(own.tolist(), read_spool(self.files[at], own - self.firsts[at]), strict=True))
            yield from ((pair, records[pair[0]], records[pair[1]]) for pair in batch.tolist())


def _leaks_among(common: frozenset[str], threshold: float, bands: Piles, given: _Suspects) -> dict[int, dict[str, str]]:
    """Returns the listing's line for each held-out record that has leaked, in their order. A worker runs it."""
    found: dict[int, dict[str, str]] = {}

    def add(number: int, record: Record, relation: str, trained: Record) -> None:
        line = {"source": record.source, "id": record.id, "relation": relation}
        found[number] = line | {"train_source": trained.source, "train_id": trained.id}

    overlaps = given.pairs[given.pairs[:, 2] != _PROPOSED]
    overlaps = overlaps[np.lexsort((-overlaps[:, 2], overlaps[:, 0]))]
    for (number, _, answers), record, trained in given.with_records(overlaps[firsts_of(overlaps[:, 0])]):
        add(number, record, "begins" if answers == openings.WHOLE else "continues", trained)
    proposed = given.pairs[~np.isin(given.pairs[:, 0], list(found)), :2]
    for pairs in similarity.best_first(proposed, bands.take):
        for (number, _), record, trained in given.with_records(pairs[~np.isin(pairs[:, 0], list(found))]):
            if similarity.are_alike(record, trained, common=common, threshold=threshold):
                add(number, record, "nearly copies", trained)
    return dict(sorted(found.items()))


def _samples(parts: list[SpoolFile]) -> Iterator[list[Record]]:
    """Records of each source, from all over it."""
    for source in dict.fromkeys(part.source for part in parts):
        own = [part for part in parts if part.source == source]
        step = -(-sum(len(part.placements) for part in own) // _SAMPLED_RECORDS)
        own = own[:: max(1, len(own) // _SAMPLED_RECORDS)]  # Each part gives at least its first record.
        yield [record for part in own for record in read_spool(part.path, range(0, len(part.placements), step))]


def _sketch(common: frozenset[str], threshold: float, file: tuple[Path, int]) -> tuple[np.ndarray, np.ndarray]:
    """The bands and the chains of a spool file, which comes with the number of its first record. A worker runs it."""
    records = read_spool(file[0])
    return similarity.bands_of(records, common, threshold), openings.chains_of(records, file[1])
