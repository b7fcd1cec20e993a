"""What a run will do, worked out before its first step."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from lmloom.base.errors import UserError
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer import strategies
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.costs import costs_of
from lmloom.trainer.data.batches import Batch, local_batches, weights_of
from lmloom.trainer.data.order import MixtureOrder, order_of
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.forward import Paths
from lmloom.trainer.job import Job
from lmloom.trainer.kernels import fast_paths, gpu_paths
from lmloom.trainer.logging.run_log import Journal
from lmloom.trainer.model.building import assign, build, config_of, trainable
from lmloom.trainer.model.loading import spilling
from lmloom.trainer.optimizer import schedule
from lmloom.trainer.strategies import Strategy
from lmloom.trainer.validation import Validator
from lmloom.trainer.world import World

_FEW_STEPS = 10


def load(job: Job, world: World, resumed: Checkpoint | None, journal: Journal) -> tuple[Strategy, Paths]:
    """The model in the hands of its strategy, and the fast paths that suit it."""
    tokens = Tokens.open(job.tokens)
    strategy = strategies.choose(job, world, config_of(job.start, tokens), journal.info)
    with spilling(job.checkpoints) if strategy.is_sharded else nullcontext():
        model, _ = build(job.start, tokens, job.start.model.dropout)
    trained = sum(each.numel() for each in trainable(model).values())
    journal.info(
        f"Training {trained:,} of {model.num_parameters():,} parameters: "
        f"{strategy.name} on {world.size} x {world.device.type}, {strategy.precision}"
    )
    # Before the saved weights go in, so that a resumed run takes the paths that it started on.
    is_plain = strategy.has_plain_weights
    wrapped = fast_paths.tune(model, tokens.max_length, journal.info, world.from_main, plain_weights=is_plain)
    if job.train.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"train.gradient_checkpointing: {type(model).__name__} does not offer it. Turn it off.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    saved = read_state(resumed) if resumed else None
    if saved:
        assign(model, saved["weight"])
    strategy.take(wrapped.train(), saved)
    gpu_paths.tune(wrapped, strategy, journal.info)
    return strategy, wrapped.paths


class Feed(NamedTuple):
    local_batches: list[tuple[Batch, bool]]
    global_weight: float
    input_tokens: int
    target_tokens: int


class Plan:
    def __init__(self, strategy: Strategy, paths: Paths) -> None:
        job, world = strategy.job, strategy.world  # In that job, `auto` is settled.
        self._settings = settings = job.train
        self._world, self._flat, packed = world, paths.flat, paths.packed and settings.packing
        self.tokens = tokens = Tokens.open(job.tokens)
        self.shards = tokens.split("train")
        self.order = order_of(tokens, settings, job.start.seed, packed=packed, narrow=job.start.rules.narrow_rows)
        self.total_steps = settings.max_steps or math.ceil(round(settings.epochs * self.order.steps_per_epoch, 6)) or 1
        self.learning_rate = schedule(settings, self.total_steps, job.scheduler)
        costs = world.from_main(lambda: costs_of(job, world.size))
        self.row_length, self.micro_batch_size = costs.row_length, world.from_main(lambda: costs.micro_batch_size)
        self.validator = Validator(tokens, settings.validation, packed=packed, flat=paths.flat)
        if not self.validator.rows and (settings.validation.patience or settings.validation.keeps_best):
            raise UserError(
                "train.validation: `patience` and `keep_best` need validation records, and there are none. "
                "Raise split.validation."
            )

    def feed(self, first_step: int) -> Iterator[Feed]:
        """Each step's data from this one on. A thread makes the next, while a GPU works on the one before."""
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(self._feed, first_step)
            for step in itertools.count(first_step + 1):
                ready, ahead = ahead.result(), thread.submit(self._feed, step)
                yield ready

    def _feed(self, step: int) -> Feed:
        rows, weight, world = self.order.rows(step), self.tokens.prompt_weight, self._world
        shares = np.concatenate([weights_of(self.shards, piece, weight) for row in rows for piece in row])
        own = local_batches(self.shards, rows, world.rank, world.size, self.micro_batch_size, weight, flat=self._flat)
        return Feed(list(own), float(shares.sum()), sum(int(row["length"].sum()) for row in rows), len(shares))

    def epochs(self, steps: int) -> dict[str, float]:
        """How often each source has been gone through."""
        if isinstance(self.order, MixtureOrder):
            return {name: round(count, 4) for name, count in self.order.epochs(steps).items()}
        count = round(steps / self.order.steps_per_epoch, 4)
        return {shard["source"]: count for shard in self.tokens.shards["train"]}

    def validates_at(self, step: int) -> bool:
        return bool(self.validator.rows) and self._is_due(step, self._settings.validation.steps)

    def samples_at(self, step: int) -> bool:
        samples = self._settings.samples
        return bool(samples.prompts) and self._is_due(step, samples.steps or self._settings.validation.steps)

    def saves_at(self, step: int) -> bool:
        every = self._settings.checkpoint
        at_epoch = every.epochs is not None and step % (every.epochs * self.order.steps_per_epoch) == 0
        return at_epoch or step % every.steps == 0

    def announce(self, journal: Journal) -> None:
        settings, steps = self._settings, self.total_steps
        epochs = ", ".join(f"{name} {count:.2f}" for name, count in self.epochs(steps).items())
        journal.info(
            f"{steps:,} steps of {settings.global_batch_size} x {self.row_length} tokens, in micro-batches "
            f"of {self.micro_batch_size}. Epochs: {epochs}"
        )
        if self.row_length < self.tokens.max_length:
            journal.info(f"A rare longer document, of up to {self.tokens.max_length:,} tokens, has a row of its own.")
        if steps < _FEW_STEPS and not settings.max_steps:
            unpack = ", or set train.packing to false" if settings.packing else ""
            journal.warn(
                f"The data makes only {self.order.row_count:,} rows, so the model will change little. For more "
                f"steps, raise train.epochs or lower train.global_batch_size{unpack}."
            )
        if (settings.warmup_steps or 0) >= steps:
            journal.warn(f"The warm-up outlasts the run's {steps:,} steps. Lower train.warmup_steps.")

    def _is_due(self, step: int, every: int | None) -> bool:
        """With a set interval, that includes step 0."""
        if every:
            return step % every == 0 or step == self.total_steps
        return step > 0 and (step % self.order.steps_per_epoch == 0 or step == self.total_steps)
