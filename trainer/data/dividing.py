"""Divides a step's rows among the ranks, and each rank's share into micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmloom.trainer.data.batches import Batch, collate, collate_tree
from lmloom.trainer.data.packing import PIECE
from lmloom.trainer.data.preferences import are_judged, trie_of_records
from lmloom.trainer.data.prefixes import Trie
from lmloom.trainer.data.shards import Shard

_LEAST_SAVING = 0.02  # For less, full rows and the plainer attention are as quick.
StepPart = Sequence[np.ndarray] | Trie
"""A micro-batch: some rows, or a tree."""


class BatchLayout(NamedTuple):
    """How a model takes its documents."""

    flat: bool = False
    """End to end, with no padding."""
    shared: bool = False
    """As a tree, in which a common beginning stands once."""
    whole: bool = False
    """With the tokens after the last target, which only a loss on every token needs."""


class Division(NamedTuple):
    parts: list[list[StepPart]]
    """Each rank's micro-batches. Every rank has as many."""
    computed_tokens: int


@dataclass(frozen=True)
class Divider:
    shards: Sequence[Shard]
    layout: BatchLayout
    row_length: int
    prompt_weight: float = 0.0

    def divide(self, rows: Sequence[np.ndarray], ranks: int, size: int) -> Division:
        """A micro-batch has `size` rows, or a tree that would fit in them. Trees must spare the slowest rank work.

        The answers of a pair are never parted, and always share their prompt if the model takes trees.
        """
        is_judged = are_judged(self.shards)
        shares = [rows[rank::ranks] for rank in range(ranks)]
        tokens = [sum(int(row["length"].sum()) for row in share) for share in shares]
        if self.layout.shared:
            trie = trie_of_records(self.shards, rows, whole=self.layout.whole) if is_judged else self.trie(rows)
            limit = size * max(self.row_length, int(trie.lengths.max(initial=0)))
            trees = [share.within(limit) for share in trie.among(ranks)]
            if is_judged:
                trees = [[self.trie([rows[at] for at in each.order]) for each in share] for share in trees]
            computed = [sum(each.size for each in share) for share in trees]
            if is_judged or 0 < max(computed) <= (1 - _LEAST_SAVING) * max(tokens):
                count = max(map(len, trees))
                return Division([[*share, *[trie[:0]] * (count - len(share))] for share in trees], sum(computed))
        starts = range(0, math.ceil(len(rows) / ranks), size)
        return Division([[share[start : start + size] for start in starts] for share in shares], sum(tokens))

    def trie(self, rows: Sequence[np.ndarray]) -> Trie:
        return Trie.of(self.shards, np.concatenate([np.empty(0, PIECE), *rows]), whole=self.layout.whole)

    def batch(self, part: StepPart) -> Batch:
        if isinstance(part, Trie):
            return collate_tree(self.shards, part, self.prompt_weight)
        if are_judged(self.shards):  # The model may not be able to keep two documents of one row apart.
            part = [piece for row in part for piece in row[:, None]]
        return collate(self.shards, part, self.prompt_weight, flat=self.layout.flat)

    def batches(self, division: Division, rank: int) -> Iterator[Batch]:
        return map(self.batch, division.parts[rank])
