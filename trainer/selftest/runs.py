"""Makes a case's random model and tokens, and has lmloom's own loop train on them."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from lmloom.base import atomic
from lmloom.base.events import Events
from lmloom.stored import checkpoints
from lmloom.stored.checkpoints import Origin
from lmloom.stored.metrics import TrainMetrics
from lmloom.stored.pins import ModelPin
from lmloom.trainer import loop
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.data.shards import TARGET, Index, Shard, Tokens
from lmloom.trainer.job import Job, Start
from lmloom.trainer.launch.world import World
from lmloom.trainer.model import building, lora
from lmloom.trainer.model.loading import save_pretrained
from lmloom.trainer.selftest.cases import Case
from lmloom.trainer.settings import LoraSettings, ModelSettings, TrainSettings

_DOCUMENTS = 4000
TREES, ALL_TRAINED = "trees", "all-trained"
"""Beside `tokens`, the folder of documents that share their beginnings."""


@dataclass
class TrainingResult:
    """How a training went, whoever trained."""

    losses: list[float]
    norms: list[float | None]
    """Each step's gradient norm. A step that has overflowed in fp16 has none, and is skipped."""
    moments: dict[str, Tensor]
    """AdamW's running mean of each weight's gradient, which shows an error that leaves the norm as it is."""


@dataclass
class Run:
    """What rank 0 hears of a training by lmloom."""

    job: Job
    metrics: TrainMetrics | None = None
    fast_paths: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    ends: dict[int, float] = field(default_factory=dict)
    """When some of the steps ended."""

    def hear(self, event: Any) -> None:
        if event["kind"] == "progress":
            self.ends[event["done"]] = time.perf_counter()
        elif event["message"]:
            self.messages.append(event["message"])
        self.fast_paths = event.get("fast_paths", self.fast_paths)

    def outcome(self) -> TrainingResult:
        last = checkpoints.latest(self.job.checkpoints, self.messages.append)
        assert last, "a training ends with a checkpoint"
        steps = last.history().steps
        losses, norms = [each["loss"] for each in steps], [each.get("grad_norm") for each in steps]
        return TrainingResult(losses, norms, read_state(last)["exp_avg"])


def job_of(folder: Path, case: Case, model: dict[str, Any] | None = None, **train: Any) -> Job:
    """Every rank calls this. The first job of a case makes its files."""
    home = folder / case.name
    if not World().from_main(home.exists):
        World().from_main(lambda: _make(home, case))
    settings = {"learning_rate": case.learning_rate, "schedule": "constant", "warmup_steps": 0, **train}
    start = _start(home, case, model or {})
    return Job(
        name=case.name,
        run_id="selftest",
        start=replace(start, adapter=home / "adapter") if case.lora else start,
        train=TrainSettings(**settings),
        origin=cast(Origin, {}),
        tokens=home / "tokens",
        output=folder / "run",
        checkpoints=folder / "run" / "checkpoints",
        events=Events("selftest", print),
    )


@contextmanager
def training(job: Job, *, resumes: bool = False, hear: Callable[[Any], None] = lambda event: None) -> Iterator[Run]:
    """Trains, and keeps the run's files for the block. Every rank calls this."""
    world, run = World(), Run(job)
    if not resumes:
        world.from_main(lambda: atomic.remove(job.output))
    job.checkpoints.mkdir(parents=True, exist_ok=True)

    def sink(event: Any) -> None:
        run.hear(event)
        hear(event)

    as_new()
    run.metrics = loop.train(replace(job, events=Events("selftest", sink)))
    yield run
    world.from_main(lambda: atomic.remove(job.output))


def as_new() -> None:
    """Undoes what an earlier training has set for the whole process."""
    torch.set_float32_matmul_precision("highest")
    torch.compiler.set_stance("default")
    torch.compiler.reset()
    if torch.cuda.is_initialized():
        gc.collect()  # A model is full of cycles.
        torch.cuda.empty_cache()


def _start(home: Path, case: Case, model: dict[str, Any]) -> Start:
    adapter = LoraSettings(dropout=model.get("dropout", 0.0), export="adapter") if case.lora else None
    settings = ModelSettings(base=case.name, lora=adapter, **model)
    return Start(seed=0, model=settings, base_folder=home / "base", base_pin=cast(ModelPin, {"reference": case.name}))


@torch.no_grad()
def _make(home: Path, case: Case) -> None:
    config = AutoConfig.for_model(**case.config, bos_token_id=0, eos_token_id=0)
    with atomic.building(home) as aside:
        _write_tokens(aside / "tokens", case, config.vocab_size)
        _write_tokens(aside / TREES, case, config.vocab_size, as_trees=True)
        _write_tokens(aside / ALL_TRAINED, case, config.vocab_size, has_prompts=False)
        torch.manual_seed(0)
        with World().device:
            model = AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            if weight.ndim == 1:  # A norm of all ones, or a bias of zeros, would hide a path that leaves it out.
                weight += 0.1 * torch.randn_like(weight)
        save_pretrained(model.to(torch.bfloat16 if case.lora else torch.float32), aside / "base")
        if case.lora:
            _write_adapter(aside, case)


def _write_adapter(home: Path, case: Case) -> None:
    """Every run starts from this adapter. A new one would add zeros, and any way of adding those would pass."""
    start = _start(home, case, {})
    model, adapter = building.build(start, Tokens.open(home / "tokens"))
    for name, weight in building.trainable(model).items():
        if ".lora_B." in name:
            weight.normal_(0, 0.02)
    lora.save(adapter, start, home / "adapter", in_fp32=False)
    model.generation_config.save_pretrained(home / "adapter")


def _write_tokens(
    folder: Path, case: Case, vocab_size: int, *, as_trees: bool = False, has_prompts: bool = True
) -> None:
    """As in real text, a few tokens are common, so there is something to learn."""
    random = np.random.default_rng(0)
    lengths = random.integers(6, case.row_length // 2 if case.lora else 2 * case.row_length, _DOCUMENTS)
    tokens = (vocab_size ** random.random(lengths.sum())).astype(np.uint32)
    starts = np.cumsum(lengths) - lengths
    for number in range(3, _DOCUMENTS) if as_trees else ():  # Each begins as an earlier one does, often with targets.
        other = random.integers(min(number, 6))
        common = random.integers(min(lengths[number], lengths[other]) // 2, min(lengths[number], lengths[other]) + 1)
        tokens[starts[number] :][:common] = tokens[starts[other] :][:common]
    masks = [TARGET * (np.arange(length) >= (length // 3 if case.lora and has_prompts else 1)) for length in lengths]
    shard = Shard(tokens, np.concatenate(masks).astype(np.uint8), np.cumsum([0, *lengths]), np.arange(_DOCUMENTS))
    shard.save(folder / "train" / "random")
    (folder / "tokenizer").mkdir()
    atomic.write_json(folder / "origins.json", {})
    shards = {"train": [{"name": "random", "source": "random"}], "validation": []}
    Index(case.row_length, vocab_size, [0], {"bos_token_id": 0, "eos_token_id": 0}, 0.0, shards).save(folder)
