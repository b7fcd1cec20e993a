"""The training loop: one for every strategy, for full training and for LoRA."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch

from lmloom.base.errors import Interrupted, UserError
from lmloom.stored import checkpoints
from lmloom.stored.checkpoints import Checkpoint, Progress
from lmloom.trainer.checkpoint.saver import Saver
from lmloom.trainer.checkpoint.selection import candidates, named_checkpoint, to_export
from lmloom.trainer.export.writing import export
from lmloom.trainer.inference.sample import samples_of
from lmloom.trainer.job import MICRO_BATCH_EVENT, Job, TrainMetrics
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.logging.run_log import Journal
from lmloom.trainer.plan import Feed, Plan, load
from lmloom.trainer.strategies import Strategy
from lmloom.trainer.validation import is_out_of_patience
from lmloom.trainer.world import World

_LAST_WRITE_SECONDS = 5


def train(job: Job) -> TrainMetrics | None:
    """Runs on every rank. Rank 0 exports the model and returns the figures."""
    world = World()
    journal = Journal(job, is_main=world.is_main)
    resumed = world.from_main(lambda: checkpoints.latest(job.checkpoints, journal.warn) or named_checkpoint(job))
    strategy, paths = load(job, world, resumed, journal)
    plan = Plan(strategy, paths)
    job.events.emit(MICRO_BATCH_EVENT, size=plan.micro_batch_size)
    plan.announce(journal)
    progress = resumed.progress() if resumed else Progress()
    resumed_from = progress.step
    if resumed_from > plan.total_steps:
        raise UserError(
            f"train.resume_from: that checkpoint is at step {resumed_from:,}, and this run ends at "
            f"{plan.total_steps:,}. Raise train.max_steps or train.epochs."
        )
    if resumed:
        journal.info(f"Resumed from step {resumed_from:,}.")
    journal.start_trackers(resumed_from)

    saver = Saver(job, strategy)
    try:
        is_finished = _run(job, plan, strategy, progress, saver, journal)
        saver.wait()
    except Exception:
        with suppress(Exception):
            saver.wait(_LAST_WRITE_SECONDS)
        raise
    heartbeat.beat(heartbeat.WRITING)
    journal.close()
    world.barrier()  # The other ranks leave now, and the first to leave with an error ends them all.
    if not is_finished:
        journal.info(f"Saved step {progress.step:,}. Run again to resume.")
        world.barrier()
        raise Interrupted("Interrupted.")
    if not world.is_main:
        return None
    chosen = _to_export(job, progress, journal)
    strategy.release()
    export(job.start, chosen, job.output, journal.info)
    validation = next((each for each in progress.validations if each["step"] == chosen.step), {})
    first = progress.validations[0] if progress.validations else {}
    if validation and first["step"] == 0 and validation["loss"] > first["loss"]:
        journal.warn(
            f"The validation loss has risen from {first['loss']:.4f} before training to {validation['loss']:.4f}. "
            "Lower train.learning_rate."
        )
    journal.write_tables(progress)
    input_tokens = sum(int(each["input_tokens"]) for each in progress.steps)
    metrics = TrainMetrics(
        steps=progress.step,
        input_tokens=input_tokens,
        tokens_per_second=round(input_tokens / sum(progress.seconds), 1),
        validation_loss=validation.get("loss"),
        validation_perplexity=validation.get("perplexity"),
        validation_token_accuracy=validation.get("token_accuracy"),
        exported_step=chosen.step,
        resumed_from_step=resumed_from,
        epochs=plan.epochs(progress.step),
        strategy=strategy.name,
        processes=world.size,
        threads=torch.get_num_threads(),
        device=torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu",
        precision=strategy.precision,
        global_batch_size=job.train.global_batch_size,
        row_length=plan.row_length,
        micro_batch_size=plan.micro_batch_size,
        run_id=job.run_id,
    )
    if world.device.type == "cuda":
        metrics["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
    return metrics


def _run(
    job: Job,
    plan: Plan,
    strategy: Strategy,
    progress: Progress,
    saver: Saver,
    journal: Journal,
) -> bool:
    """Trains to the end, or until it is asked to stop. Either way its last step is being saved."""
    settings, world = job.train, strategy.world
    since = named.step if (named := named_checkpoint(job)) else 0
    if progress.step == 0:
        _look(job, plan, strategy, progress, journal)
    is_finished = progress.step == plan.total_steps or is_out_of_patience(
        progress.validations, settings.validation, since
    )
    feeds = plan.feed(progress.step + 1)
    while not is_finished:
        _step(job, plan, strategy, progress, saver, feeds)
        journal.step(progress, plan.total_steps)
        has_validated = _look(job, plan, strategy, progress, journal)
        is_finished = progress.step == plan.total_steps
        if has_validated and not is_finished and is_out_of_patience(progress.validations, settings.validation, since):
            journal.info(f"Stopping early: {settings.validation.patience} validations brought no improvement.")
            is_finished = True

        saver.check()
        # Summed over the ranks, so that none saves or leaves alone.
        is_overdue = world.is_main and time.monotonic() - saver.saved_at > 60 * settings.checkpoint.minutes
        overdue, stop = world.sum(is_overdue, heartbeat.stop_requested.is_set())
        is_best = has_validated and candidates(job, progress)[:1] == [progress.step]
        if (
            is_finished
            or stop
            or overdue
            or (is_best and settings.validation.keeps_best)
            or plan.saves_at(progress.step)
        ):
            journal.checkpoint()
            saver.save(progress)
        elif is_best:
            saver.save(progress, with_optimizer=False)
        if stop:
            break
    return is_finished


def _step(job: Job, plan: Plan, strategy: Strategy, progress: Progress, saver: Saver, feeds: Iterator[Feed]) -> None:
    step, world, started = progress.step + 1, strategy.world, time.monotonic()
    # Seeded by the step, so that a resumed run draws the same dropout with no state to restore.
    torch.manual_seed(int(np.random.SeedSequence([job.start.seed, step, world.rank]).generate_state(1)[0]))
    rate = plan.learning_rate(step)
    strategy.set_learning_rate(rate)

    local_batches, global_weight, input_tokens, target_tokens = next(feeds)
    local_sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    for batch, last in local_batches:
        heartbeat.beat()
        local_sums += strategy.backward(batch, global_weight, last)
    global_loss, global_hits = world.sum(*local_sums)
    if not math.isfinite(global_loss):
        raise _diverged("the loss", step)
    saver.release()
    grad_norm = strategy.step()
    # In fp16 an infinite norm is routine: the scaler skips that step and lowers its scale.
    if not (math.isfinite(grad_norm) or strategy.precision == "fp16"):
        raise _diverged("the gradient", step)

    progress.steps.append(
        {
            "step": step,
            "loss": global_loss / global_weight,
            "learning_rate": rate,
            "grad_norm": grad_norm if math.isfinite(grad_norm) else 0.0,
            "input_tokens": input_tokens,
            "target_tokens": target_tokens,
            "token_accuracy": global_hits / global_weight,
        }
    )
    progress.seconds.append(time.monotonic() - started)


def _look(job: Job, plan: Plan, strategy: Strategy, progress: Progress, journal: Journal) -> bool:
    """Validates and samples, where this step is due for it. Returns whether it validated."""
    step = progress.step
    validates, samples = plan.validates_at(step), plan.samples_at(step)
    if not (validates or samples):
        return False
    strategy.model.eval()
    if validates:
        figures = {"step": step, **plan.validator.measure(strategy, plan.micro_batch_size)}
        if not math.isfinite(figures["loss"]):
            raise _diverged("the validation loss", step)
        progress.validations.append(figures)
        journal.validation(figures)
    if samples:
        progress.samples += [{"step": step, **each} for each in samples_of(strategy, job, plan.tokens)]
        journal.samples(progress)
    strategy.model.train()
    return validates


def _to_export(job: Job, progress: Progress, journal: Journal) -> Checkpoint:
    chosen, wanted = to_export(job, progress)
    if chosen.step != wanted:
        journal.warn(f"Step {wanted:,} had the lowest validation loss, but its checkpoint is gone.")
    if chosen.step != progress.step:
        journal.info(
            f"Exporting step {chosen.step:,}, whose validation loss is below the last step's. "
            "`train.validation.keep_best: false` exports the last."
        )
    return chosen


def _diverged(what: str, step: int) -> UserError:
    return UserError(
        f"train: {what} is not finite at step {step:,}. The run has stopped, and no checkpoint holds that step. "
        "Lower train.learning_rate, or set train.precision to fp32."
    )
