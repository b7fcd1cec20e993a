"""Trains two steps with lmloom and with plain transformers, and compares the losses and the gradients."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.inference.score import scoring
from lmloom.trainer.job import Job
from lmloom.trainer.kernels import cpu
from lmloom.trainer.launch.world import local_device
from lmloom.trainer.selftest import plain
from lmloom.trainer.selftest.cases import Case
from lmloom.trainer.selftest.report import Result
from lmloom.trainer.selftest.runs import TREES, TrainingResult, as_new, job_of, training
from lmloom.trainer.strategies.strategy import resolve_precision


class Errors(NamedTuple):
    """Each is relative, and the largest over the steps."""

    loss: float
    gradient_norm: float
    gradient: float

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value:.1e}" for name, value in self._asdict().items())


# On a CPU, rounding to bf16 changes the gradient of a Llama with 16 layers by 0.06. A wrong kernel changes it by 1.
_IN_32_BITS, _IN_16_BITS = Errors(2e-5, 2e-4, 1e-3), Errors(5e-3, 5e-2, 0.2)
_IN_8_BITS = Errors(1e-2, 0.1, 0.4)  # Activations are rounded too, in a way that depends on the rest of the batch.
# Five rows are several micro-batches on each of two ranks, and do not divide evenly.
SETTINGS: dict[str, Any] = {
    "max_steps": 2,
    "global_batch_size": 5,
    "micro_batch_size": 2,
    "strategy": "single",
    "compile": False,
    "gradient_checkpointing": False,
}
_MOST_COMPUTED = 0.8  # Of the tokens of documents that share their beginnings.
_SCORED = 8  # Documents.
_RARELY = 1e-12  # With this rate, the code for dropout runs and drops nothing.


def check(
    folder: Path, case: Case, *, drops: bool = False, bits: str | None = None, trees: bool = False, **settings: Any
) -> Result | None:
    """Every rank calls this, and rank 0 gets the result."""
    if resolve_precision(settings.get("precision", "auto")) == "fp16" and not case.lora:
        settings["max_steps"] = 4  # The first steps may overflow.
    job = job_of(folder, case, {"dropout": _RARELY} if drops else {"quantize": bits}, **SETTINGS | settings)
    job = replace(job, tokens=job.tokens.with_name(TREES)) if trees else job
    with training(job) as run:
        if not run.metrics:
            return None
        ours, precision = run.outcome(), run.metrics["precision"]
        skipped = [step for step, norm in enumerate(ours.norms) if norm is None]
        if len(skipped) == len(ours.norms):
            return Result(False, "every step overflowed in fp16")
        most = _IN_8_BITS if bits == "8bit" else tolerance(precision)
        result = compare(
            ours, _reference(folder, job, skipped), most, "PEFT with bitsandbytes" if bits else "plain transformers"
        )
        faults = [] if result.passed else [result.detail]
        if missing := [each for each in _expected(job, precision) if each not in run.fast_paths]:
            faults.append(f"it went without these fast paths: {', '.join(missing)}")
        if trees and run.metrics["computed_tokens"] > _MOST_COMPUTED * run.metrics["input_tokens"]:
            faults.append("it computed the shared prefixes for each document")
        if drops and not _drops_rightly():
            faults.append("dropout drops the wrong share, or changes the mean")
        used = {"precision": precision, "strategy": run.metrics["strategy"], "fast_paths": run.fast_paths}
        log = "\n".join(run.messages) if faults else ""
        return Result(not faults, "; ".join(faults) or result.detail, result.figures | used, log)


def scores(folder: Path, case: Case) -> Result:
    """Holds the losses that the evaluate stage would get against those of plain transformers."""
    job = job_of(folder, case)
    (whole,), base = Tokens.open(job.tokens.with_name(TREES)).split("train"), job.start.base_folder
    shard = replace(whole, bounds=whole.bounds[: _SCORED + 1], records=whole.records[:_SCORED])
    assert base
    as_new()
    with scoring(base, "fp32", case.row_length, "auto", job.events) as scorer:
        found = scorer.score(shard, case.row_length, case.row_length)
    expected = plain.scores(base, shard)
    error = _largest([abs(one / two - 1) for one, two in zip(found.loss / found.tokens, expected, strict=True)])
    return Result(bool(error <= _IN_32_BITS.loss), f"differs from plain transformers by: loss {error:.1e}")


def tolerance(precision: str) -> Errors:
    return _IN_32_BITS if precision == "fp32" else _IN_16_BITS


def compare(ours: TrainingResult, theirs: TrainingResult, most: Errors, other: str) -> Result:
    if len(ours.losses) != len(theirs.losses) or ours.moments.keys() != theirs.moments.keys():
        return Result(False, f"it trained other steps or weights than {other}")
    losses = [abs(one / two - 1) for one, two in zip(ours.losses, theirs.losses, strict=True)]
    norms = [abs(one / two - 1) for one, two in zip(ours.norms, theirs.norms, strict=True) if one is not None and two]
    errors = Errors(_largest(losses), _largest(norms), _largest(_gradient_errors(ours, theirs)))
    passed = all(error <= limit for error, limit in zip(errors, most, strict=True))
    detail = f"differs from {other} by: {errors}" + ("" if passed else f". The limits are: {most}")
    figures = {f"{name}_error": error if math.isfinite(error) else None for name, error in errors._asdict().items()}
    return Result(passed, detail, figures)


def _gradient_errors(ours: TrainingResult, theirs: TrainingResult) -> list[float]:
    """One for each kind of weight, over all layers. In the whole gradient, that of the queries would be lost."""
    device, wrong, whole = local_device(), defaultdict[str, float](float), defaultdict[str, float](float)
    for name, moment in theirs.moments.items():
        kind, expected = re.sub(r"\.\d+\.", ".", name), moment.to(device).flatten()
        wrong[kind] += float((ours.moments[name].to(device).flatten() - expected).square().sum())
        whole[kind] += float(expected.square().sum())
    return [math.sqrt(wrong[kind] / whole[kind]) for kind in whole]


def _largest(errors: list[float]) -> float:
    """`max` would pass over a NaN."""
    return max(errors) if errors and all(map(math.isfinite, errors)) else math.inf


def _reference(folder: Path, job: Job, skipped: list[int]) -> TrainingResult:
    """Most settings must not change the result, so most parts share one reference."""
    path = (
        folder / job.name / f"reference-{job.tokens.name}-{job.start.model.quantize}-{job.train.max_steps}-{skipped}.pt"
    )
    if not path.exists():
        torch.save(vars(plain.reference(job, skipped)), aside := path.with_suffix(".partial"))
        aside.replace(path)
    return TrainingResult(**torch.load(path, weights_only=True, mmap=True))


def _expected(job: Job, precision: str) -> list[str]:
    """The fast paths that these models must get on this device. A run drops one that fails its probe, and goes on."""
    has_flash_attention = (
        torch.cuda.is_available() and torch.version.cuda and torch.cuda.get_device_capability()[0] >= 8
    )
    on_device = dict.fromkeys(("one_kernel", "tree_kernel"), bool(has_flash_attention) and precision != "fp32")
    on_device |= {"compiled": bool(job.train.compile), "trimmed": not job.train.compile}
    return ["chunked", "packed", "flat", "shared", "forms", *(name for name, is_due in on_device.items() if is_due)]


def _drops_rightly() -> bool:
    """Its draws differ from those of transformers, so it is held against what the rate means."""
    kept = cpu.dropout(nn.Dropout(0.25), torch.ones(1 << 20))
    return abs(float((kept == 0).float().mean()) - 0.25) < 0.005 and abs(float(kept.mean()) - 1) < 0.005
