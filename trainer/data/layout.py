"""How wide the train rows are, so that a rare long document hardly changes the number of steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmloom.trainer.data.packing import cut
from lmloom.trainer.data.shards import TARGET, Shard, Tokens

AUTO_TEXT_LENGTH = 2048  # Long text continues in the next row, so longer rows would only cost memory.
_MULTIPLE = 64
_GROWTH = 1.1


class Layout(NamedTuple):
    width: int
    """Rows are filled to this many tokens. A longer piece has a row of its own."""
    pieces: np.ndarray


def layout_of(tokens: Tokens, *, narrow: bool) -> Layout:
    """Chooses the rows' width and cuts the train split into pieces. Without `narrow`, the width is `max_length`."""
    shards, longest = tokens.split("train"), tokens.max_length
    if narrow:
        lengths = _pieces([*shards, *tokens.split("validation")], longest, AUTO_TEXT_LENGTH)["length"]
        if (width := _common_width(lengths)) < longest:
            return Layout(width, _pieces(shards, longest, max(width, AUTO_TEXT_LENGTH)))
    return Layout(longest, cut(shards, longest))


def _common_width(lengths: np.ndarray) -> int:
    """The greatest length, except that each piece widens the rows by at most a tenth over what the shorter ones need.

    Among more than a thousand pieces, that takes a thousandth of them. A quantile would instead narrow the rows of
    all data, and leap when one more long record arrives.
    """
    needs = np.sort(-(-lengths // _MULTIPLE))[::-1]
    longer = np.ceil(np.arange(len(needs)) / max(1, len(needs) / 1000))
    return int((needs * _GROWTH**longer).min()) * _MULTIPLE


def _pieces(shards: Sequence[Shard], longest: int, text_length: int) -> np.ndarray:
    """Conversations whole, and texts in windows of `text_length`."""
    if longest <= text_length:
        return cut(shards, longest)
    whole, windows = cut(shards, longest), cut(shards, text_length)
    firsts = np.cumsum([0, *(len(shard.records) for shard in shards)])
    is_text = np.zeros(firsts[-1], bool)
    for first, shard in zip(firsts, shards, strict=False):
        for at in np.flatnonzero(np.diff(shard.bounds) > text_length):
            is_text[first + at] = (shard.mask[shard.bounds[at] + 1 : shard.bounds[at + 1]] == TARGET).all()

    def of_texts(pieces: np.ndarray) -> np.ndarray:
        return is_text[firsts[pieces["shard"]] + pieces["document"]]

    return np.concatenate([whole[~of_texts(whole)], windows[of_texts(windows)]])
