"""When a run stops early, which step is exported, and so which step's weights must be kept until its end."""

import math
from pathlib import Path
from statistics import fmean, stdev

from lmloom.stored import checkpoints
from lmloom.stored.checkpoints import Checkpoint, History, Validation
from lmloom.trainer.job import Job

# Rises of the validation loss. Each is about the share by which the perplexity rises.
_NEGLIGIBLE_RISE, _PLAIN_RISE = 0.01, 0.1
_STANDARD_ERRORS = 2


def should_stop_early(job: Job, history: History) -> bool:
    """Whether early stopping is due. Only this run's own validations use up its patience."""
    settings, best, waited = job.train.validation, math.inf, 0
    for each in history.validations:
        if each["step"]:  # The first steps often make a model worse than it started.
            is_better = each["loss"] < best - settings.min_delta
            best, waited = (each["loss"], 0) if is_better else (best, waited + (each["step"] > job.first_step))
    return settings.patience is not None and waited >= settings.patience


def candidates(job: Job, history: History) -> list[int]:
    """The steps that may be exported in place of the last, the best first. Step 0 is never among them."""
    ranking = [each["step"] for each in sorted(history.validations, key=lambda each: each["loss"]) if each["step"]]
    if not job.start.rules.undo_overfitting:
        return ranking if job.train.validation.keeps_best else []
    return [] if job.train.validation.keep_best is False else [step for step in ranking if step >= job.first_step]


def outdated(job: Job, history: History, folders: list[Path]) -> list[Path]:
    """Those of the run's checkpoints that go. The newest stay, and the best step's."""
    run, keep = job.checkpoints, job.train.checkpoint.keep
    weights_only = [each for each in folders if each.match("best-*")]
    so_far = [each for each in folders if each not in weights_only and each <= checkpoints.folder_of(run, history.step)]
    best = [
        checkpoints.folder_of(run, step, with_optimizer=with_optimizer)
        for step in candidates(job, history)[:1]
        for with_optimizer in (True, False)
    ]
    old = [*weights_only, *([] if keep == "all" else sorted(so_far, reverse=True)[keep:])]
    return [each for each in old if each not in best]


def to_export(job: Job, history: History) -> Checkpoint:
    """Chooses the best checkpoint that is still there, and says so if it is not the last."""
    wanted = candidates(job, history)
    keeps_best = job.train.validation.keeps_best
    if wanted and not (keeps_best or is_clearly_worse(history.validations[-1], history.validated[wanted[0]])):
        wanted = []
    wanted.append(history.step)
    folders = [*checkpoints.weights_only(job.checkpoints), *checkpoints.newest_first(job.checkpoints)]
    kept = {each.step: each for each in (job.resume_from, *map(Checkpoint.whole, folders)) if each}
    stored = {_step_of(each): each for each in job.remote.folders(job.checkpoints)} if job.remote else {}
    chosen = next(step for step in wanted if step in kept or step in stored)
    if chosen != wanted[0]:
        job.events.warn(f"Step {wanted[0]:,} had the lowest validation loss, but its checkpoint is gone.")
    if chosen != history.step:
        job.events.info(
            f"Exporting step {chosen:,}, whose validation loss is below the last step's. To export the last step, set "
            "`train.validation.keep_best: false`."
        )
    return job.remote.fetch(stored[chosen]) if job.remote and chosen not in kept else kept[chosen]


def _step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def is_clearly_worse(later: Validation, earlier: Validation) -> bool:
    """Whether the loss has risen beyond noise. A small rise must show throughout the validation split's parts."""
    rise = later["loss"] - earlier["loss"]
    rises = [ours - theirs for ours, theirs in zip(later["parts"], earlier["parts"], strict=False)]
    is_beyond_noise = len(rises) > 1 and fmean(rises) > _STANDARD_ERRORS * stdev(rises) / math.sqrt(len(rises))
    return rise > _PLAIN_RISE or (rise > _NEGLIGIBLE_RISE and is_beyond_noise)
