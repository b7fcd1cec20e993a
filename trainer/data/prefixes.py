"""Finds what documents begin with in common, and cuts them into parts that repeat little of it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from lmloom.trainer.data.shards import Shard

_PASS_TOKENS = 64  # Starting another micro-batch takes about as long as this many tokens do.


@dataclass(frozen=True)
class Trie:
    """Pieces in the order of their tokens. Each piece adds to the tree what follows its `shared` tokens."""

    pieces: np.ndarray
    lengths: np.ndarray
    """How many of each piece's tokens the model reads."""
    shared: np.ndarray
    """How many of those tokens the piece before has too."""
    order: np.ndarray
    """Each piece's place among those that were given."""

    @classmethod
    def of(cls, shards: Sequence[Shard], pieces: np.ndarray, *, whole: bool = False) -> "Trie":
        """Unless the pieces must stay `whole`, each ends before its last target, since the rest predicts nothing."""
        arrays = [(np.asarray(shard.tokens), np.asarray(shard.mask)) for shard in shards]  # A memmap slices slowly.
        texts = []
        for shard, _, start, length, context in pieces.tolist():
            tokens, mask = arrays[shard]
            if not whole:
                targets = mask[start + context : start + length].nonzero()[0]
                length = context + targets[-1] if len(targets) else 0
            texts.append(tokens[start : start + length])
        order = np.array(sorted((at for at, text in enumerate(texts) if len(text)), key=lambda at: texts[at].tobytes()))
        texts, order = [texts[at] for at in order], order.astype(np.int64)
        shared = [_in_common(*pair) for pair in pairwise([np.empty(0), *texts])]
        return cls(pieces[order], np.array([len(each) for each in texts], np.int64), np.array(shared, np.int64), order)

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, part: slice) -> "Trie":
        shared = self.shared[part].copy()
        shared[:1] = 0
        return Trie(self.pieces[part], self.lengths[part], shared, self.order[part])

    @property
    def size(self) -> int:
        """The tokens in the tree."""
        return int(self._ends[-1])

    def among(self, ranks: int) -> list["Trie"]:
        """A part for each rank, with the largest part as small as it can be."""

        def bounds(limit: int) -> list[int]:
            found = [0]
            while len(found) <= ranks:
                is_done = found[-1] == len(self)
                most = self.size if is_done else self._starts[found[-1]] + limit
                found.append(int(self._ends.searchsorted(most, "right")) - 1)
            return found

        least = int(self.lengths.max(initial=0)) if ranks > 1 else self.size
        enough = bisect_left(range(self.size), len(self), lo=least, key=lambda limit: bounds(limit)[-1])
        return [self[start:end] for start, end in pairwise(bounds(enough))]

    def within(self, limit: int) -> list["Trie"]:
        """Parts of at most `limit` tokens, or of the longest piece's. They are cut where the least is repeated."""
        limit = max(limit, int(self.lengths.max(initial=0)))
        if self.size <= limit:
            return [self] if len(self) else []
        earliest = self._starts.searchsorted(self._ends - limit).tolist()
        # costs[i] is the least that is lost up to a part that begins with piece i.
        costs, firsts = np.append(self.shared, 0) + _PASS_TOKENS, [0]
        for end in range(1, len(costs)):
            firsts.append(earliest[end] + int(costs[earliest[end] : end].argmin()))
            costs[end] += costs[firsts[-1]]
        bounds = [len(self)]
        while bounds[-1]:
            bounds.append(firsts[bounds[-1]])
        return [self[start:end] for start, end in pairwise(reversed(bounds))]

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths - self.shared)])

    @cached_property
    def _starts(self) -> np.ndarray:
        """The pieces from i up to j make a tree of `_ends[j] - _starts[i]` tokens."""
        return self._ends[:-1] - self.shared


def _in_common(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differing = (one[:length] != other[:length]).nonzero()[0]
    return int(differing[0]) if len(differing) else length
