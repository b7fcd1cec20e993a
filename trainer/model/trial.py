"""Settles each `auto` that bears on memory: by the estimate before the model is loaded, then by a trial of its step."""

import gc
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from lmloom.base.errors import OutOfMemory
from lmloom.trainer.data.batches import Batch
from lmloom.trainer.data.preferences import most_answers
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.kernels.fast_paths import probe_batch, probe_documents
from lmloom.trainer.launch import devices, fitting, heartbeat
from lmloom.trainer.launch.world import World
from lmloom.trainer.model import planning
from lmloom.trainer.model.costs import Costs
from lmloom.trainer.model.footprint import measured_peak
from lmloom.trainer.model.preparing import recompute
from lmloom.trainer.settings import TrainSettings
from lmloom.trainer.strategies import Strategy
from lmloom.trainer.strategies.native import Single

# A step whose estimate is below this share of the room gets no trial. On a GPU, a trial takes only moments.
_SURE_SHARE = {"cpu": 0.75, "cuda": 0.25}
# A step with no checkpointing gets a trial if its estimate is within this share, which the device still holds.
_HOPEFUL_SHARE = 1.1


class _Estimate(NamedTuple):
    train: TrainSettings
    can_recompute: bool
    needs_trial: bool


class Fit:
    """Every rank makes one, loads the model as its `job` says, and then calls `settle`."""

    def __init__(self, asked: Job, tokens: Tokens, world: World) -> None:
        self._asked, self._tokens, self._world = asked, tokens, world
        self._room = planning.Room.measured(world)
        self._estimate = world.from_main(self._estimated)
        self.job = asked
        self._choose(self._estimate.train)

    def settle(self, strategy: Strategy) -> tuple[Job, int]:
        """Returns the job with the settings that fit, and the micro-batch's size."""
        if self._estimate.needs_trial:
            asked = Costs.of(self.job.start, self._asked.train, self._tokens, self._world.size)
            with torch.random.fork_rng([self._world.device] if self._world.device.type == "cuda" else []):
                self._by_trial(asked, strategy)
        return self.job, int(self.job.train.micro_batch_size)

    def _estimated(self) -> _Estimate:
        job, room = self._asked, self._room
        asked = Costs.of(job.start, job.train, self._tokens, self._world.size)
        found, tensors = planning.plan(asked, room), room.for_tensors(asked.device)
        costs, needs_trial = found.costs, False
        if not found.fits:
            job.events.warn(planning.shortfall(asked, found, room))
        elif "auto" in (job.train.strategy, job.train.micro_batch_size, job.train.gradient_checkpointing):
            if job.train.gradient_checkpointing == "auto" and costs.train.gradient_checkpointing:
                quicker = costs.changed(train=replace(costs.train, gradient_checkpointing=False))
                quicker = quicker.with_rows(asked.least_rows)
                costs = quicker if quicker.fits(_HOPEFUL_SHARE * tensors) else costs
            is_whole = costs.micro_batch_size == asked.micro_batch_size
            needs_trial = not (is_whole and costs.fits(_SURE_SHARE[asked.device] * tensors))
            if not needs_trial:
                is_plain = asked.device == "cpu" and not costs.train.gradient_checkpointing
                (job.events.detail if is_plain else job.events.info)(self._described(costs.train))
        return _Estimate(costs.train, asked.shape.can_recompute, needs_trial)

    def _by_trial(self, asked: Costs, strategy: Strategy) -> None:
        ways = fitting.ways(asked.train, asked.model, asked.ranks, can_recompute=asked.shape.can_recompute)
        found = self._most_rows(asked, strategy)
        if not found and ways[-1].gradient_checkpointing and not self.job.train.gradient_checkpointing:
            recompute(strategy.unwrapped.model)
            self._choose(replace(self.job.train, gradient_checkpointing=True))
            found = self._most_rows(asked, strategy)
        with strategy.accumulating(is_last=strategy.has_plain_weights):  # DDP now forgets which weights were used.
            self._run(strategy, 0)
        strategy.unwrapped.zero_grad()
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if found:
            self._choose(replace(self.job.train, micro_batch_size=found[0]))
            spare = f"A trial of the longest rows left {found[1] / 1e9:,.1f} GB to spare."
            return self.job.events.info(f"{self._described(self.job.train)} {spare}")
        fault = f"In a trial, the longest rows took more memory than is safe with {fitting.described(self.job.train)}."
        later = ways[max(at for at, each in enumerate(ways) if each.strategy == self.job.train.strategy) + 1 :]
        if later and self._room.holds_offload(asked.changed(train=later[0])):
            raise OutOfMemory(fault)  # The launcher goes on to that strategy.
        self.job.events.warn(f"Training may not fit in memory. {fault}")

    def _most_rows(self, asked: Costs, strategy: Strategy) -> tuple[int, float] | None:
        """The largest micro-batch that fits on every rank, with the bytes that it leaves. None if no size fits."""
        least, most, rows = asked.least_rows, asked.micro_batch_size, int(self.job.train.micro_batch_size)
        best = None
        while True:
            self._choose(replace(self.job.train, micro_batch_size=rows))
            measured = self._world.gather(self._measured(asked.changed(train=self.job.train), strategy))
            room, peak = min(measured, key=lambda each: each[0] - each[1])
            best, most = ((rows, room - peak), most) if peak <= room else (best, rows - 1)
            if most < least:
                return best
            # Some of the peak does not grow with the rows, so going up in proportion is safe.
            hoped = int(rows * room / peak) if math.isfinite(peak) else rows // 2
            rows = max(least, asked.even_rows(max(1, min(hoped, most))))
            if best and rows <= best[0]:
                return best

    def _measured(self, costs: Costs, strategy: Strategy) -> tuple[float, float]:
        """The bytes that this rank has for a micro-batch, and the most that the micro-batch took."""
        strategy.unwrapped.zero_grad()
        try:
            if costs.micro_batch_size * costs.ranks < costs.train.global_batch_size:
                with strategy.accumulating(is_last=False):  # From the second micro-batch on, gradients are held.
                    self._run(strategy, 0)
            room = self._room_for_step(costs, strategy)
            with measured_peak(self._world.device) as peak, strategy.accumulating(is_last=False):
                self._run(strategy, costs.micro_batch_size)
            return room, max(peak.bytes, 1)
        except Exception as error:
            # Under the other strategies, the ranks now wait for each other. The launcher restarts them.
            if not (strategy.has_plain_weights and devices.is_out_of_memory(error)):
                raise
        gc.collect()
        return 0, math.inf

    def _room_for_step(self, costs: Costs, strategy: Strategy) -> float:
        if self._world.device.type == "cpu":  # Not by what is free, so that runs repeat exactly.
            return self._room.for_tensors("cpu") - costs.state_bytes()
        # AdamW makes its two moments in the first step. DeepSpeed has them already.
        is_to_come = isinstance(strategy, Single) and not strategy.optimizer.state
        moments = 8 * costs.shape.trained / (costs.ranks if strategy.is_sharded else 1) if is_to_come else 0
        return devices.free_memory(self._world.device) - self._room.margin("cuda") - moments

    def _run(self, strategy: Strategy, rows: int) -> None:
        """A forward and a backward pass on rows of the greatest length, or with no rows on a few tokens.

        The targets weigh nothing, so the gradient that DeepSpeed keeps for the first step is zero.
        """
        heartbeat.beat()
        batch = self._batch(strategy, rows)
        weightless = replace(batch, target_weights=torch.zeros_like(batch.target_weights))
        strategy.backward(strategy.run(weightless.to(self._world.device))[0])

    def _batch(self, strategy: Strategy, rows: int) -> Batch:
        model, longest = strategy.unwrapped, self._tokens.max_length
        rows *= most_answers(self._tokens.split("train"))
        documents = probe_documents(model, longest if rows else min(longest, 8))[:1].repeat(max(rows, 1), 1)
        return probe_batch(documents, 1 if model.paths.flat else len(documents))

    def _choose(self, train: TrainSettings) -> None:
        """Tells the launcher too, which goes on from these settings if memory runs out."""
        self.job, way = replace(self.job, train=train), [train.strategy, train.gradient_checkpointing]
        can_recompute = self._estimate.can_recompute
        self.job.events.emit(fitting.CHOSEN, way=way, size=train.micro_batch_size, can_recompute=can_recompute)

    def _described(self, train: TrainSettings) -> str:
        return f"A process has {self._room.device / 1e9:,.1f} GB of memory. Using {fitting.described(train)}."
