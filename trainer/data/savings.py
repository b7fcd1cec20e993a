"""What shared prefixes will save in a run, measured on a few of its steps."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.preferences import completed
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.settings import TrainSettings

_STEPS = 4


class Saving(NamedTuple):
    computed_share: float
    """Of the tokens."""
    context: float
    """How many tokens a computed token attends to, on average."""


class Savings:
    def __init__(self, tokens: Tokens, settings: TrainSettings, *, narrow: bool) -> None:
        firsts = {each["source"]: each for each in reversed(tokens.shards["train"])}  # So that much data is no slower.
        tokens = replace(tokens, shards={"train": list(firsts.values()), "validation": []})
        order = order_of(tokens, settings, 0, packed=settings.packing, narrow=narrow)
        shards, steps = tokens.split("train"), max(1, min(_STEPS, order.steps_per_epoch - 1))
        self._steps = [completed(shards, order.rows(step + 1)) for step in range(steps)]
        self._divider = Divider(shards, BatchLayout(flat=True, shared=True), order.row_length)
        self.at = cache(self._at)

    def _at(self, ranks: int, micro_batch_size: int) -> Saving:
        computed = sum(self._divider.divide(rows, ranks, micro_batch_size).computed_tokens for rows in self._steps)
        tries = [self._divider.trie(rows) for rows in self._steps]
        pairs = sum(int((each.lengths**2 - each.shared**2).sum()) for each in tries) / 2
        tokens = sum(int(row["length"].sum()) for rows in self._steps for row in rows)
        return Saving(computed / tokens, pairs / max(1, sum(each.size for each in tries)))
