"""Loss and accuracy on the validation split, and when they say to stop."""

import math

import numpy as np
import torch

from lmloom.trainer import pulse
from lmloom.trainer.batches import local_batches
from lmloom.trainer.packing import Rows, cut
from lmloom.trainer.settings import ValidationSettings
from lmloom.trainer.shards import Tokens
from lmloom.trainer.strategies import Strategy


class Validator:
    def __init__(self, tokens: Tokens, settings: ValidationSettings, *, packed: bool, flat: bool) -> None:
        self._shards, self._flat = tokens.split("validation"), flat
        rows = Rows(cut(self._shards, tokens.max_length), tokens.max_length, packed=packed)
        # Not the run's seed, so that runs compare.
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[: settings.max_rows])
        self.rows = [rows[number] for number in sample]

    @torch.no_grad()
    def measure(self, strategy: Strategy, micro_batch_size: int) -> dict[str, float]:
        """Every rank calls this."""
        world = strategy.world
        local = torch.zeros(3, dtype=torch.float64, device=world.device)
        batches = local_batches(self._shards, self.rows, world.rank, world.size, micro_batch_size, flat=self._flat)
        for batch, _ in batches:
            losses, hits = strategy.run(**batch.inputs(world.device))
            local += torch.stack([losses, hits, torch.ones_like(losses)]).double().sum(1)
            pulse.beat()
        loss, hits, targets = world.sum(*local)
        return {"loss": loss / targets, "perplexity": math.exp(min(loss / targets, 700)), "accuracy": hits / targets}


def is_out_of_patience(validations: list[dict[str, float]], settings: ValidationSettings, since: int) -> bool:
    """Only validations after the step `since` use it up."""
    best, waited = math.inf, 0
    for each in validations:
        if each["step"]:  # The first steps often make a model worse than it started.
            is_better = each["loss"] < best - settings.min_delta
            best, waited = (each["loss"], 0) if is_better else (best, waited + (each["step"] > since))
    return settings.patience is not None and waited >= settings.patience
