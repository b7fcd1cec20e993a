"""The training loop: one for every strategy, for full training and for LoRA."""

import csv
import io
import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from lmloom.base import atomic
from lmloom.base.errors import Interrupted, UserError
from lmloom.trainer import fast_paths, strategies
from lmloom.trainer.batches import StepOrder, local_batches, weights_of
from lmloom.trainer.checkpoints import Checkpoints, Progress
from lmloom.trainer.export import export
from lmloom.trainer.model import build, trainable
from lmloom.trainer.optimizer import learning_rate
from lmloom.trainer.packing import Rows, cut
from lmloom.trainer.settings import Job
from lmloom.trainer.shards import Shard, Tokens
from lmloom.trainer.strategies import Strategy
from lmloom.trainer.trackers import Trackers

_MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_FEW_STEPS = 10
_PROGRESS_SECONDS = 0.5


def train(job: Job) -> None:
    """Runs on every rank."""
    settings, tokens = job.train, Tokens.open(job.tokens)
    strategy = strategies.choose(settings)
    main = strategy.rank == 0
    log = job.events.info if main else lambda message: None

    model, _ = build(job, tokens)
    trained_count = sum(each.numel() for each in trainable(model).values())
    total_count = model.num_parameters()
    wrapped, packed = fast_paths.tune(model, log)
    if settings.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    strategy.wrap(wrapped.train())

    shards = tokens.split("train")
    rows = Rows(cut(shards, tokens.max_length), tokens.max_length, packed=packed, seed=job.seed)
    order = StepOrder(rows, settings.global_batch_size, job.seed)
    total_steps = settings.max_steps or math.ceil(round(settings.epochs * order.steps_per_epoch, 6)) or 1
    micro_batch_size = settings.micro_batch_size
    if micro_batch_size == "auto":
        micro_batch_size = max(1, _MICRO_BATCH_TOKENS[strategy.device.type] // tokens.max_length)
    log(
        f"{trained_count:,} of {total_count:,} parameters, {total_steps:,} steps of "
        f"{settings.global_batch_size} x {tokens.max_length} tokens "
        f"({total_steps / order.steps_per_epoch:.2f} epochs), "
        f"{strategy.name} on {strategy.world_size} x {strategy.device.type}, {strategy.precision}"
    )
    if main and total_steps < _FEW_STEPS and not settings.max_steps:
        job.events.warn(
            f"The data packs into {len(rows):,} rows, so the model will change little. For more steps, "
            "raise train.epochs or lower train.global_batch_size."
        )

    checkpoints = Checkpoints(job.checkpoints, settings.checkpoint.keep, strategy, job.events)
    progress = checkpoints.resume()
    resumed_from = len(progress.steps)
    if resumed_from:
        log(f"Resumed from step {resumed_from:,}.")
    trackers = Trackers(job, enabled=main)
    saved_at, shown_at = time.monotonic(), 0.0

    for step in range(resumed_from + 1, total_steps + 1):
        started = time.monotonic()
        # Seeded by the step, so that a resumed run draws the same dropout with no state to restore.
        torch.manual_seed(int(np.random.SeedSequence([job.seed, step, strategy.rank]).generate_state(1)[0]))
        rate = learning_rate(settings, step, total_steps)
        strategy.set_learning_rate(rate)

        step_rows = order.rows(step)
        input_tokens = sum(int(row["length"].sum()) for row in step_rows)
        shares = np.concatenate([weights_of(shards, piece, tokens.prompt_weight) for row in step_rows for piece in row])
        global_weight = float(shares.sum())
        batches = local_batches(
            shards, step_rows, strategy.rank, strategy.world_size, micro_batch_size, tokens.prompt_weight
        )
        local_loss = sum(strategy.backward(batch, global_weight, last) for batch, last in batches)
        grad_norm = strategy.step()

        # Rank 0's clock and stop file decide for all, so that no rank saves or leaves alone.
        overdue = main and time.monotonic() - saved_at > 60 * settings.checkpoint.minutes
        global_loss, save, stop = strategy.global_sum(local_loss, overdue, main and job.stop_file.exists())
        # In fp16 an infinite norm is routine: the scaler skips that step and lowers its scale.
        if not math.isfinite(global_loss) or not (math.isfinite(grad_norm) or strategy.precision == "fp16"):
            raise _diverged(step)

        figures = {
            "step": step,
            "loss": global_loss / global_weight,
            "learning_rate": rate,
            "grad_norm": grad_norm if math.isfinite(grad_norm) else 0.0,
            "input_tokens": input_tokens,
            "target_tokens": len(shares),
        }
        progress.steps.append(figures)
        progress.input_tokens += input_tokens
        progress.seconds += time.monotonic() - started
        trackers.log(figures, step)
        if main and (step == total_steps or time.monotonic() - shown_at > _PROGRESS_SECONDS):
            shown_at = time.monotonic()
            tokens_per_step = progress.input_tokens / step
            job.events.progress("step", step, total_steps, figures["loss"], tokens_per_step, progress.seconds / step)
        if step < total_steps and (save or stop or step % settings.checkpoint.steps == 0):
            checkpoints.save(progress)
            saved_at = time.monotonic()
            if stop:
                log(f"Saved step {step:,}. Run again to resume.")
                trackers.finish()
                strategy.barrier()  # Or torchrun would end rank 0 while it is still committing.
                raise Interrupted("Interrupted.")

    held_out = tokens.split("validation")
    held_out_rows = Rows(cut(held_out, tokens.max_length), tokens.max_length, packed=packed)
    validation_loss = _mean_loss(strategy, held_out, held_out_rows, micro_batch_size)
    if validation_loss is not None:
        if not math.isfinite(validation_loss):
            raise _diverged(total_steps)
        trackers.log({"validation_loss": validation_loss}, total_steps)
    trackers.finish()
    weights = strategy.weights()
    strategy.barrier()  # The other ranks leave now, and rank 0 must have their shares by then.
    if main:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise _diverged(total_steps)
        export(job, tokens, weights)
        _write_metrics(job, progress, strategy, validation_loss, resumed_from)


def _diverged(step: int) -> UserError:
    return UserError(
        f"train: the loss or its gradient is not finite at step {step:,}, and those weights were not saved. "
        "Lower train.learning_rate, or set train.precision to fp32."
    )


def _mean_loss(strategy: Strategy, shards: Sequence[Shard], rows: Rows, micro_batch_size: int) -> float | None:
    every_row = [rows[number] for number in range(len(rows))]
    local_loss, local_targets = 0.0, 0
    strategy.model.eval()
    with torch.no_grad():
        for batch, _ in local_batches(shards, every_row, strategy.rank, strategy.world_size, micro_batch_size):
            local_loss += strategy.model(**batch.inputs(strategy.device)).double().sum()
            local_targets += len(batch.target_ids)
    global_loss, global_targets = strategy.global_sum(local_loss, local_targets)
    return global_loss / global_targets if global_targets else None


def _write_metrics(
    job: Job, progress: Progress, strategy: Strategy, validation_loss: float | None, resumed_from: int
) -> None:
    table = io.StringIO()
    writer = csv.DictWriter(table, list(progress.steps[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(progress.steps)
    atomic.write_text(job.output / "metrics" / "steps.csv", table.getvalue())
    metrics = {
        "steps": len(progress.steps),
        "input_tokens": progress.input_tokens,
        "tokens_per_second": round(progress.input_tokens / progress.seconds, 1),
        "validation_loss": validation_loss,
        "resumed_from_step": resumed_from,
        "strategy": strategy.name,
        "processes": strategy.world_size,
        "precision": strategy.precision,
    }
    atomic.write_json(job.output / "metrics" / "train.json", metrics)
