"""The objective's loss and figures on the validation split."""

from typing import cast

import numpy as np
import torch

from lmloom.base.errors import UserError
from lmloom.stored.checkpoints import Validation
from lmloom.trainer.data.batches import StepBatches, weights_of
from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import validation_rows
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.objectives import Objective
from lmloom.trainer.settings import ValidationSettings
from lmloom.trainer.strategies import Strategy

_PARTS = 20


class Validator:
    def __init__(
        self, objective: Objective, tokens: Tokens, settings: ValidationSettings, *, packed: bool, layout: BatchLayout
    ) -> None:
        shards = tokens.split("validation")
        self._objective, self._divider = objective, Divider(shards, layout, tokens.max_length)
        self.rows = validation_rows(tokens, settings, packed=packed)
        if not self.rows and (settings.patience or settings.keeps_best):
            raise UserError(
                "train.validation: `patience` and `keep_best` need validation records, and there are none. "
                "Raise split.validation."
            )
        self._targets: dict[tuple[int, ...], range] = {}  # The numbers of each piece's targets, such as tokens.
        self._count = 0
        for piece in (each for row in self.rows for each in row):
            count = int(objective.count(StepBatches([], np.array([piece]), weights_of(shards, piece, 1.0))))
            self._targets[piece.item()] = range(self._count, self._count + count)
            self._count += count

    @torch.no_grad()
    def measure(self, strategy: Strategy, step: int, micro_batch_size: int) -> Validation:
        """Every rank calls this, and measures its share of the rows."""
        world, objective = strategy.world, self._objective
        local = torch.zeros(2 + len(objective.FIGURES), _PARTS, dtype=torch.float64)
        division, mine = self._divider.divide(self.rows, world.size, micro_batch_size), []
        measured = []  # They stay on the device until the end, so that the host never waits between batches.
        for batch in self._divider.batches(division, world.rank):
            losses, *figures = objective.measure(strategy.run, batch.to(world.device))
            measured.append(torch.stack([torch.ones_like(losses), losses, *figures]))
            mine += batch.pieces.tolist()
            heartbeat.beat()
        local.index_add_(1, self._parts_of(mine), torch.cat(measured, 1).cpu().double())
        counts, sums, *others = (world.sum(*each) for each in local)
        loss = sum(sums) / sum(counts)
        means = {name: sum(each) / sum(counts) for name, each in zip(objective.FIGURES, others, strict=True)}
        by_part = [total / count for total, count in zip(sums, counts, strict=True) if count]
        return cast(Validation, {"step": step, "loss": loss, **objective.of_loss(loss), **means, "parts": by_part})

    def _parts_of(self, pieces: list[tuple[int, ...]]) -> torch.Tensor:
        """The part that each target of these pieces belongs to."""
        numbers = [number for piece in pieces for number in self._targets[piece]]
        return torch.tensor(numbers, dtype=torch.long) * _PARTS // self._count
