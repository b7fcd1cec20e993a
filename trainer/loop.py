"""The training loop: one for every objective and every strategy, for full training and for LoRA."""

import gc
import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from lmloom.base.errors import Interrupted, UserError
from lmloom.base.plurals import plural
from lmloom.stored import checkpoints
from lmloom.stored.checkpoints import History
from lmloom.stored.metrics import TrainMetrics
from lmloom.trainer.checkpoint.saver import Saver
from lmloom.trainer.checkpoint.selection import candidates, should_stop_early, to_export
from lmloom.trainer.data.batches import StepBatches
from lmloom.trainer.data.loader import Loader
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.export.exporters import export
from lmloom.trainer.inference.sample import samples_of
from lmloom.trainer.job import Job
from lmloom.trainer.launch import fitting, heartbeat
from lmloom.trainer.launch.world import World
from lmloom.trainer.logging.run_log import RunLog
from lmloom.trainer.model.preparing import prepare
from lmloom.trainer.model.trial import Fit
from lmloom.trainer.objectives import OBJECTIVES
from lmloom.trainer.optimizer import schedule
from lmloom.trainer.validation import Validator

_LAST_WRITE_SECONDS = 5


def train(job: Job) -> TrainMetrics | None:
    """Runs on every rank. Rank 0 exports the model and returns the figures."""
    run = _Run(job)
    try:
        is_finished = run.train()
        run.saver.wait()
    except Exception:
        with suppress(Exception):
            run.saver.wait(_LAST_WRITE_SECONDS)
        raise
    heartbeat.beat(heartbeat.WRITING)
    run.log.trackers.finish()
    run.world.barrier()  # The other ranks leave now, and the first to leave with an error ends them all.
    if not is_finished:
        run.job.events.info(f"Saved step {run.history.step:,}. Run again to resume.")
        run.world.barrier()
        raise Interrupted("Interrupted.")
    return run.finish() if run.world.is_main else None


class _Run:
    def __init__(self, job: Job) -> None:
        self.world = world = World()
        kind = OBJECTIVES[job.train.objective]
        self.log = RunLog(job, kind.FIGURES, is_main=world.is_main)
        self.tokens = tokens = Tokens.open(job.tokens)
        fit = Fit(replace(job, events=self.log.events), tokens, world)
        resumed = world.from_main(lambda: checkpoints.latest(job.checkpoints, fit.job.events.warn) or job.resume_from)
        self.objective = kind(fit.job, tokens)
        if resumed and not self.objective.resume(resumed):
            self._start_objective(fit.job)
        self.strategy, paths = prepare(fit.job, world, resumed)
        job, self.micro_batch_size = fit.settle(self.strategy)
        self.job = job
        self.history = resumed.history() if resumed else History()
        self.resumed_from = self.history.step

        packed = paths.packed and job.train.packing
        self.loader = Loader(job, tokens, world, packed=packed, layout=paths.layout)
        self.total_steps, self.steps_per_epoch = self.loader.total_steps, self.loader.order.steps_per_epoch
        self.learning_rate = schedule(job.train, self.total_steps, job.scheduler)
        self.validator = Validator(self.objective, tokens, job.train.validation, packed=packed, layout=paths.layout)
        self.loader.announce(self.micro_batch_size)
        if self.resumed_from > self.total_steps:
            raise UserError(
                f"train.resume_from: that checkpoint is at step {self.resumed_from:,}, and this run ends at "
                f"{self.total_steps:,}. Raise train.max_steps or train.epochs."
            )
        if resumed:
            job.events.info(f"Resumed from step {self.resumed_from:,}.")
        else:
            self.objective.start(self.strategy, self.micro_batch_size)
        self.log.start_trackers(self.resumed_from)
        self.saver = Saver(job, self.strategy, self.objective.files())

    def _start_objective(self, job: Job) -> None:
        """Shows the objective the model before its first step, which is freed before the checkpoint is loaded."""
        untrained = prepare(job, self.world, None)[0]
        self.objective.start(untrained, int(job.train.micro_batch_size))
        untrained.release()
        del untrained
        gc.collect()

    def train(self) -> bool:
        """Returns True at the end, or False once it is asked to stop. Either way its last step is being saved."""
        job, history, saver, validation = self.job, self.history, self.saver, self.job.train.validation
        if history.step == 0:
            self._validate_and_sample()
        is_finished = history.step == self.total_steps or should_stop_early(job, history)
        steps, stop = self.loader.steps(history.step + 1, self.micro_batch_size), 0.0
        while not (is_finished or stop):
            started = time.monotonic()
            history.steps.append(self._step(history.step + 1, next(steps)))
            history.seconds.append(time.monotonic() - started)
            self.log.step(history, self.total_steps)
            has_validated = self._validate_and_sample()
            is_finished = history.step == self.total_steps
            if has_validated and not is_finished and should_stop_early(job, history):
                job.events.info(
                    f"Stopping early: {plural(validation.patience or 0, 'validation')} brought no improvement."
                )
                is_finished = True

            saver.check()
            # Summed over the ranks, so that none saves or leaves alone.
            is_due = self.world.is_main and saver.is_due(history.step, self.steps_per_epoch)
            due, stop = self.world.sum(is_due, heartbeat.stop_requested.is_set())
            is_best = has_validated and candidates(job, history)[:1] == [history.step]
            if is_finished or stop or due or (is_best and validation.keeps_best):
                self.log.trackers.send("flush")  # A resumed run will not send the steps so far again.
                saver.save(history)
            elif is_best:
                saver.save(history, with_optimizer=False)
        return is_finished

    def _step(self, step: int, data: StepBatches) -> dict[str, float]:
        """Updates the weights once, and returns the step's figures."""
        world, strategy, objective = self.world, self.strategy, self.objective
        # Seeded by the step, so that a resumed run draws the same dropout with no state to restore.
        torch.manual_seed(int(np.random.SeedSequence([self.job.start.seed, step, world.rank]).generate_state(1)[0]))
        rate = self.learning_rate(step)
        strategy.set_learning_rate(rate)

        objective.before(data, strategy, self.micro_batch_size)
        global_count = objective.count(data)
        scale = world.size / global_count  # Gradients are averaged over the ranks, and we want their sum.
        local_sums = torch.zeros(1 + len(objective.FIGURES), dtype=torch.float64, device=world.device)
        for batch in data.local_batches:
            heartbeat.beat()
            with strategy.accumulating(is_last=batch is data.local_batches[-1]):
                loss, *figures = objective.loss(strategy.run, batch.to(world.device), scale)
                strategy.backward(loss)
            local_sums += torch.stack([loss.detach() / scale, *figures]).double()
        global_loss, *global_figures = (each / global_count for each in world.sum(*local_sums))
        if not math.isfinite(global_loss):
            raise _diverged("the loss", step)
        self.saver.release()
        grad_norm = strategy.step()
        # In fp16 an infinite norm is routine: the scaler skips that step and lowers its scale.
        if not (math.isfinite(grad_norm) or strategy.precision == "fp16"):
            raise _diverged("the gradient", step)
        if not (math.isfinite(grad_norm) or _skipped(self.history)):
            self.job.events.warn(
                f"Step {step:,} is skipped, because its gradient overflowed in fp16. A few such steps are normal while "
                "the loss scale settles. If there are many, set train.precision to bf16 or fp32."
            )
        return {
            "step": step,
            "loss": global_loss,
            "learning_rate": rate,
            **({"grad_norm": grad_norm} if math.isfinite(grad_norm) else {}),
            "input_tokens": int(data.pieces["length"].sum()),
            "computed_tokens": data.computed_tokens,
            "target_tokens": len(data.target_weights),
            **dict(zip(objective.FIGURES, global_figures, strict=True)),
        }

    def _validate_and_sample(self) -> bool:
        """Does each if this step is due for it, and returns whether it validated."""
        history, settings = self.history, self.job.train
        validates = bool(self.validator.rows) and self._is_due(settings.validation.steps)
        samples = settings.samples.prompts and self._is_due(settings.samples.steps or settings.validation.steps)
        if not (validates or samples):
            return False
        self.strategy.model.eval()
        if validates:
            figures = self.validator.measure(self.strategy, history.step, self.micro_batch_size)
            if not math.isfinite(figures["loss"]):
                raise _diverged("the validation loss", history.step)
            history.validations.append(figures)
            self.log.validation(figures)
        if samples:
            history.samples += samples_of(self.strategy, self.tokens, history.step)
            self.log.samples(history)
        self.strategy.model.train()
        return validates

    def _is_due(self, every: int | None) -> bool:
        """Whether this step is the last or on the interval. A set interval includes step 0, and none means an epoch."""
        step = self.history.step
        is_on_interval = step % every == 0 if every else step > 0 and step % self.steps_per_epoch == 0
        return is_on_interval or step == self.total_steps

    def finish(self) -> TrainMetrics:
        """Exports the chosen step and writes the tables."""
        job, history, is_gpu = self.job, self.history, self.world.device.type == "cuda"
        job.events.emit(fitting.TRAINED)
        if (skipped := _skipped(history)) > 1:
            job.events.warn(f"fp16 overflowed in {skipped:,} of {history.step:,} steps, which changed no weights.")
        used = self.strategy.unwrapped.paths.used()  # Only now, since a path can be dropped in any step.
        job.events.emit("info", f"Fast paths: {', '.join(used) or 'none'}.", is_detail=True, fast_paths=used)
        chosen = to_export(job, history)
        self.strategy.release()
        export(job.start, chosen, job.output, job.events.info, blend=job.blend)
        first, validation = history.validated.get(0), history.validated.get(chosen.step)
        if first and validation and validation["loss"] > first["loss"]:
            job.events.warn(
                f"The validation loss has risen from {first['loss']:.4f} before training to {validation['loss']:.4f}. "
                "Lower train.learning_rate."
            )
        self.log.write_tables(history)
        input_tokens = sum(int(each["input_tokens"]) for each in history.steps)
        metrics = TrainMetrics(
            steps=history.step,
            input_tokens=input_tokens,
            computed_tokens=sum(int(each.get("computed_tokens", each["input_tokens"])) for each in history.steps),
            tokens_per_second=round(input_tokens / sum(history.seconds), 1),
            validation_loss=validation and validation["loss"],
            validation_perplexity=validation and validation.get("perplexity"),
            validation_token_accuracy=validation and validation.get("token_accuracy"),
            exported_step=chosen.step,
            resumed_from_step=self.resumed_from,
            epochs=self.loader.epochs(history.step),
            strategy=self.strategy.name,
            processes=self.world.size,
            threads=torch.get_num_threads(),
            device=torch.cuda.get_device_name() if is_gpu else "cpu",
            precision=self.strategy.precision,
            global_batch_size=job.train.global_batch_size,
            row_length=self.loader.order.row_length,
            micro_batch_size=self.micro_batch_size,
            gradient_checkpointing=job.train.gradient_checkpointing is True,
            run_id=job.run_id,
        )
        if job.blend < 1:
            metrics["blend"] = job.blend
        if is_gpu:
            metrics["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
        return metrics


def _skipped(history: History) -> int:
    """Counts the steps that overflowed in fp16. They have no gradient norm."""
    return sum("grad_norm" not in each for each in history.steps)


def _diverged(what: str, step: int) -> UserError:
    return UserError(
        f"train: {what} is not finite at step {step:,}. The run has stopped, and no checkpoint holds that step. "
        "Lower train.learning_rate, or set train.precision to fp32."
    )
