"""Where the documents of a flat batch lie, in the form that each kernel needs.

A batch is a forest, laid out branch after branch. A token attends to itself and its ancestors. A document that shares
no prefix is a tree with one branch.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from lmloom.trainer.data.batches import moved

_FLEX_BLOCK = 128
_MOST_PADDING = 0.125  # Of a stack's real tokens. Less would take more stacks, and each stack is a call.


class AttentionKind(NamedTuple):
    """What a layer asks of the attention."""

    heads: int
    shared_heads: int
    width: int
    value_width: int
    scale: float
    window: int | None
    """How many tokens a query sees, its own included."""
    cap: float | None
    has_sinks: bool


class Tile(NamedTuple):
    """Some queries in a row, with the keys that any of them sees: the first query's ancestors, and their own."""

    rows: slice
    keys: slice | Tensor
    mask: Tensor | None
    """Which of the last keys each query sees. Every query sees the earlier keys. None is plain causal attention."""


class Stacks(NamedTuple):
    """The documents as a few rectangles, with a row for each document."""

    shapes: list[tuple[int, int]]
    sources: Tensor
    """The token that fills each place, for all rectangles end to end."""
    places: Tensor
    """The place of each token."""


class Documents:
    """Each form is worked out on the host when a layer first needs it, and then serves all layers."""

    BLOCK = 128
    """Tokens. Shorter documents share a tile."""

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        depths: Sequence[int] | None = None,
        *,
        one_kernel: bool = False,
        lean: bool = False,
    ) -> None:
        """`lengths` are those of the branches, and `depths` the positions at which the branches begin."""
        self.lengths, self.device, self.longest = lengths, device, max(lengths)
        self.depths, self.one_kernel, self.lean = depths or [0] * len(lengths), one_kernel, lean
        self.is_tree = any(self.depths)
        self.kinds: set[AttentionKind] = set()  # What the layers have asked for.
        self._starts = np.cumsum([0, *lengths])
        self._block_masks: dict[int | None, BlockMask] = {}
        self._tiles: dict[tuple[int | None, int, bool], list[Tile]] = {}

    @cached_property
    def bounds(self) -> Tensor:
        return self._moved(self._starts.astype(np.int32))

    def tiles(self, window: int | None, size: int, *, whole: bool = False) -> list[Tile]:
        """Tiles of at most `size` queries. With `whole`, a first branch that fits in the window is one causal tile."""
        key = window, size, whole
        if key not in self._tiles:
            self._tiles[key] = [self._tile(*each, window, whole) for each in self._runs(window, size, whole)]
        return self._tiles[key]

    @cached_property
    def stacks(self) -> Stacks:
        """Documents of similar lengths share a rectangle. A shorter document is padded with its last token."""
        lengths, starts = np.array(self.lengths), self._starts
        stacks: list[list[int]] = []
        real = room = width = 0
        for number in np.argsort(-lengths, kind="stable"):
            if not stacks or room + width > (1 + _MOST_PADDING) * (real + lengths[number]):
                stacks.append([])
                real, room, width = 0, 0, lengths[number]
            stacks[-1].append(number)
            real, room = real + lengths[number], room + width
        grids = [starts[each, None] + np.arange(lengths[each[0]]).clip(max=lengths[each, None] - 1) for each in stacks]
        sources = np.concatenate([grid.ravel() for grid in grids])
        places = np.unique(sources, return_index=True)[1]
        return Stacks([grid.shape for grid in grids], self._moved(sources), self._moved(places))

    def block_mask(self, window: int | None) -> BlockMask:
        """For FlexAttention, whose own `create_block_mask` would look at every pair of tokens in the batch."""
        if window not in self._block_masks:
            total = sum(self.lengths)
            is_seen = np.eye(-(-total // _FLEX_BLOCK), dtype=bool)
            for start, seen in zip(range(0, total, _FLEX_BLOCK), is_seen, strict=True):
                seen[self._ancestors(start, start + _FLEX_BLOCK, window) // _FLEX_BLOCK] = True
            lists = is_seen.sum(1), np.argsort(~is_seen, kind="stable")
            arrays = self._ends, self._positions, self._positions - (window or total)
            padding = 0, -total % _FLEX_BLOCK
            ends, positions, too_early = (
                self._moved(np.pad(each, padding, "edge").astype(np.int32)) for each in arrays
            )
            counts, indices = (self._moved(each[None, None].astype(np.int32)) for each in lists)
            self._block_masks[window] = BlockMask.from_kv_blocks(
                counts,
                indices,
                BLOCK_SIZE=_FLEX_BLOCK,
                mask_mod=lambda _, __, q, key: (key <= q) & (q < ends[key]) & (positions[key] > too_early[q]),
                seq_lengths=(total, total),
            )
        return self._block_masks[window]

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.arange(self._starts[-1]) + np.repeat(np.array(self.depths) - self._starts[:-1], self.lengths)

    @cached_property
    def _paths(self) -> list[np.ndarray]:
        """For each branch, the tokens from the root to the branch's end."""
        paths = [np.empty(0, np.int64)]
        for start, length, depth in zip(self._starts, self.lengths, self.depths, strict=False):
            paths.append(np.concatenate([paths[-1][:depth], np.arange(start, start + length)]))
        return paths[1:]

    @cached_property
    def _ends(self) -> np.ndarray:
        """A token's descendants follow it, up to here."""
        ends = np.empty(self._starts[-1], np.int64)
        for path, end, next_depth in zip(self._paths, self._starts[1:], [*self.depths[1:], 0], strict=True):
            ends[path[next_depth:]] = end
        return ends

    def _ancestors(self, start: int, end: int, window: int | None) -> np.ndarray:
        """The earlier tokens that the queries from `start` to `end` see. The first query descends from them all."""
        path, positions = self._paths[self._starts.searchsorted(start, "right") - 1], self._positions[start:end]
        lowest = np.minimum.accumulate(positions)  # From the first 0 on, the queries belong to other trees.
        first = lowest[lowest > 0].min(initial=positions[0]) - window + 1 if window else 0
        return path[max(0, first) : positions[0]]

    def _runs(self, window: int | None, size: int, whole: bool) -> Iterator[tuple[int, int]]:
        """Short branches share a run, unless they would leave many of its first query's ancestors unseen."""
        first, first_depth, room = 0, 0, 0
        for start, length, depth in zip(self._starts.tolist(), self.lengths, self.depths, strict=False):
            if length <= room and depth >= first_depth - self.BLOCK:
                room -= length
                continue
            step = length if whole and not depth and length <= (window or length) else size
            for cut in range(start, start + length, step):
                if cut:
                    yield first, cut
                first = cut
            first_depth = depth + first - start
            room = (size - (start + length - first)) if depth else self.BLOCK - length
        yield first, int(self._starts[-1])

    def _tile(self, start: int, end: int, window: int | None, whole: bool) -> Tile:
        rows, positions = slice(start, end), self._positions
        if whole and positions[end - 1] == end - start - 1 < (window or end) and (self._ends[rows] >= end).all():
            return Tile(rows, rows, None)
        keys = np.concatenate([self._ancestors(start, end, window), np.arange(start, end)])
        too_early = positions[rows, None] - (window or end)
        is_seen_by_all = (keys < start) & (self._ends[keys] >= end) & (positions[keys] > too_early.max())
        others, queries = keys[is_seen_by_all.argmin() :], np.arange(start, end)[:, None]
        mask = (others <= queries) & (queries < self._ends[others]) & (positions[others] > too_early)
        is_run = keys[0] == end - len(keys)
        return Tile(rows, slice(end - len(keys), end) if is_run else self._moved(keys), self._moved(mask))

    def _moved(self, values: Any) -> Tensor:
        return moved(torch.from_numpy(values), self.device)
