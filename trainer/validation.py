"""Loss and token accuracy on the validation split."""

import math

import numpy as np
import torch

from lmloom.base.errors import UserError
from lmloom.stored.checkpoints import Validation
from lmloom.trainer.data.batches import local_batches, targets_of
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.settings import ValidationSettings
from lmloom.trainer.strategies import Strategy

_PARTS = 20


class Validator:
    def __init__(self, tokens: Tokens, settings: ValidationSettings, *, packed: bool, flat: bool) -> None:
        self._shards, self._flat = tokens.split("validation"), flat
        rows = Rows(cut(self._shards, tokens.max_length), tokens.max_length, packed=packed)
        # Not the run's seed, so that runs compare.
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[: settings.max_rows])
        self.rows = [rows[number] for number in sample]
        if not self.rows and (settings.patience or settings.keeps_best):
            raise UserError(
                "train.validation: `patience` and `keep_best` need validation records, and there are none. "
                "Raise split.validation."
            )
        counts = [sum(len(targets_of(self._shards, piece)) for piece in row) for row in self.rows]
        self._bounds = np.cumsum([0, *counts])

    @torch.no_grad()
    def measure(self, strategy: Strategy, step: int, micro_batch_size: int) -> Validation:
        """Every rank calls this, and measures its share of the rows."""
        world = strategy.world
        local = torch.zeros(3, _PARTS, dtype=torch.float64)
        mine = np.arange(world.rank, len(self.rows), world.size)
        batches = local_batches(self._shards, self.rows, world.rank, world.size, micro_batch_size, flat=self._flat)
        for number, batch in enumerate(batches):
            losses, hits = strategy.run(batch.to(world.device))
            parts = self._parts_of(mine[number * micro_batch_size :][:micro_batch_size])
            local.index_add_(1, parts, torch.stack([losses, hits, torch.ones_like(losses)]).double().cpu())
            heartbeat.beat()
        sums, right, counts = (world.sum(*each) for each in local)
        loss = sum(sums) / sum(counts)
        return {
            "step": step,
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "token_accuracy": sum(right) / sum(counts),
            "parts": [total / count for total, count in zip(sums, counts, strict=True) if count],
        }

    def _parts_of(self, rows: np.ndarray) -> torch.Tensor:
        """The part that each target of these rows belongs to."""
        targets = [np.empty(0, np.int64), *(np.arange(*self._bounds[row : row + 2]) for row in rows)]
        return torch.from_numpy(np.concatenate(targets) * _PARTS // self._bounds[-1])
