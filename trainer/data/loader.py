"""Gives a rank its micro-batches of each step."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lmloom.base.plurals import plural
from lmloom.trainer.data.batches import StepBatches, weights_of
from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import MixtureOrder, order_of, total_steps
from lmloom.trainer.data.preferences import completed
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch.world import World

_FEW_STEPS = 10


class Loader:
    def __init__(self, job: Job, tokens: Tokens, world: World, *, packed: bool, layout: BatchLayout) -> None:
        self._job, self._tokens, self._world = job, tokens, world
        self._shards, settings = tokens.split("train"), job.train
        self.order = order_of(tokens, settings, job.start.seed, packed=packed, narrow=job.start.rules.narrow_rows)
        self.divider = Divider(self._shards, layout, self.order.row_length, tokens.prompt_weight)
        self.total_steps = total_steps(self.order, settings)

    def steps(self, first: int, micro_batch_size: int) -> Iterator[StepBatches]:
        """Each step's data from this one on. A thread makes the next, while a GPU works on the one before."""
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(self._step, first, micro_batch_size)
            for step in itertools.count(first + 1):
                ready, ahead = ahead.result(), thread.submit(self._step, step, micro_batch_size)
                yield ready

    def epochs(self, steps: int) -> dict[str, float]:
        """How often each source has been gone through after this many steps."""
        if isinstance(self.order, MixtureOrder):
            return {name: round(count, 4) for name, count in self.order.epochs(steps).items()}
        count = round(steps / self.order.steps_per_epoch, 4)
        return {shard["source"]: count for shard in self._tokens.shards["train"]}

    def announce(self, micro_batch_size: int) -> None:
        """Says how long the run is, and warns if that is too short."""
        settings, events, steps, longest = self._job.train, self._job.events, self.total_steps, self._tokens.max_length
        epochs = ", ".join(f"{name} {count:.2f}" for name, count in self.epochs(steps).items())
        events.detail(
            f"{plural(steps, 'step')} of {settings.global_batch_size} x {self.order.row_length} tokens, in "
            f"micro-batches of {micro_batch_size}. Epochs: {epochs}"
        )
        if self.order.row_length < longest:
            events.detail(f"A rare longer document, of up to {longest:,} tokens, has a row of its own.")
        if steps < _FEW_STEPS and not settings.max_steps:
            unpack = ", or set train.packing to false" if settings.packing else ""
            events.warn(
                f"The data makes only {plural(self.order.row_count, 'row')}, so the model will change little. For "
                f"more steps, raise train.epochs or lower train.global_batch_size{unpack}."
            )
        if (settings.warmup_steps or 0) >= steps:
            events.warn(f"The warm-up lasts for the whole run of {plural(steps, 'step')}. Lower train.warmup_steps.")

    def _step(self, step: int, micro_batch_size: int) -> StepBatches:
        rows, weight, world = completed(self._shards, self.order.rows(step)), self._tokens.prompt_weight, self._world
        division = self.divider.divide(rows, world.size, micro_batch_size)
        pieces = np.concatenate(rows)
        target_weights = np.concatenate([weights_of(self._shards, piece, weight) for piece in pieces])
        return StepBatches(
            list(self.divider.batches(division, world.rank)), pieces, target_weights, division.computed_tokens
        )
