"""Cuts documents into pieces no longer than a row, and packs the pieces into rows."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lmloom.trainer.data.shards import Shard

# `start` is an offset in the shard. The first `context` tokens of a piece are read but are no targets.
PIECE = np.dtype([("shard", "i4"), ("document", "i4"), ("start", "i8"), ("length", "i4"), ("context", "i4")])


def cut(shards: Sequence[Shard], window: int, stride: int | None = None, *, disjoint: bool = False) -> np.ndarray:
    """Cuts every document into sliding windows, in which each token but its first is a target once.

    Windows overlap by at least one token, since a window's own first token cannot be predicted.
    With `disjoint` they need not, and that token is then no target.
    """
    stride = min(stride or window, window if disjoint else window - 1)
    parts = [np.empty(0, PIECE)]
    for number, shard in enumerate(shards):
        lengths = np.diff(shard.bounds)
        counts = 1 + -(-np.maximum(lengths - window, 0) // stride)
        documents = np.repeat(np.arange(len(lengths)), counts)
        offsets = (np.arange(len(documents)) - np.repeat(np.cumsum(counts) - counts, counts)) * stride
        pieces = np.empty(len(documents), PIECE)
        pieces["shard"] = number
        pieces["document"] = documents
        pieces["start"] = shard.bounds[documents] + offsets
        pieces["length"] = np.minimum(lengths[documents] - offsets, window)
        pieces["context"] = np.where(offsets == 0, 1, max(window - stride, 1))
        parts.append(pieces)
    return np.concatenate(parts)


class Rows:
    """Pieces grouped into rows of at most `width` tokens, or alone if longer. `rows[i]` is the pieces of row i."""

    def __init__(self, pieces: np.ndarray, width: int, *, packed: bool, seed: int = 0) -> None:
        # Shuffled first, so that pieces of equal length are not packed in the order of the files.
        pieces = pieces[np.random.default_rng(seed).permutation(len(pieces))]
        pieces = pieces[np.argsort(-pieces["length"], kind="stable")]
        row_of = _best_fit(pieces["length"].tolist(), width) if packed else np.arange(len(pieces))
        self._pieces = pieces[np.argsort(row_of, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(row_of))])
        self.width, self.tokens = width, int(pieces["length"].sum())

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._pieces[self._bounds[row] : self._bounds[row + 1]]


def _best_fit(lengths: list[int], width: int) -> np.ndarray:
    """The row of each piece: the fullest that still has room. Longest first, this wastes very little."""
    row_of = np.empty(len(lengths), np.int64)
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # The keys of `rows_with_room` that have rows, ascending.
    opened = 0
    for piece, length in enumerate(lengths):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room = opened, width
            opened += 1
        else:
            room = rooms[at]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[at]
        row_of[piece] = row
        if (left := room - length) > 0:
            if not rows_with_room[left]:
                insort(rooms, left)
            rows_with_room[left].append(row)
    return row_of
