"""Every strategy against a plain PyTorch loop, from the start and from each other's checkpoints."""

import json
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lmloom.stored.checkpoints import Checkpoint, folder_of
from tests import samples
from tests.projects import Project
from tests.trainer.ranks import on_ranks, train_and_record, variant
from tests.trainer.reference import SETTINGS, STEPS, reference_run, use_sixteen_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("strategies"), pytest.mark.preloaded]


def zero(stage, **more):
    return {"train.strategy": "deepspeed", "train.deepspeed": {"stage": stage, **more}}


STRATEGIES = {
    "single": {"train.micro_batch_size": 5},
    "accumulated": {},
    "compiled": {"train.compile": True},
    "ddp": {},
    "ddp-compiled": {"train.compile": True},
    "ddp-recomputed": {"train.gradient_checkpointing": True},
    "fsdp": {"train.strategy": "fsdp"},
    "fsdp-recomputed": {"train.strategy": "fsdp", "train.gradient_checkpointing": True},
    "zero1": zero(1),
    "zero2": zero(2),
    "zero3": zero(3),
    "zero2-offload": zero(2, offload_optimizer=True),
    "zero3-offload": zero(3, offload_optimizer=True, offload_params=True),
}
NAMES = {
    "accumulated": "single",
    "compiled": "single",
    **{f"zero{stage}": f"deepspeed stage {stage}" for stage in (1, 2, 3)},
}


class Run(NamedTuple):
    strategy: str
    processes: int
    after: "Run | None" = None
    """It resumes from that run's checkpoint."""
    step: int = 0

    def __str__(self):
        return f"{self.strategy}-x{self.processes}" + (f"-from-{self.after}-step{self.step}" if self.after else "")


ALONE = [Run(name, 1) for name in ("single", "accumulated", "compiled", "fsdp", "zero2", "zero3")]
TWO = [Run(name, 2) for name in list(STRATEGIES)[3:]]
PAIRS = [("accumulated", "ddp"), ("fsdp", "fsdp"), ("zero2", "zero2"), ("zero3", "zero3"), ("fsdp", "zero3-offload")]
# Step 6 is inside the second epoch, and step 8 its end.
GROWN = [Run(two, 2, Run(one, 1), 6) for one, two in PAIRS]
SHRUNK = [Run(one, 1, Run(two, 2), 8) for one, two in PAIRS]
THREE = [Run(name, 3, Run(name, 2), 6) for name in ("ddp", "fsdp", "zero1", "zero3")]
LAUNCHES = [ALONE, TWO + GROWN, SHRUNK, THREE]
QUICK = {
    ("gpt2", False): [Run("accumulated", 1), Run("compiled", 1), Run("fsdp", 2), Run("zero2", 2), GROWN[0]],
    ("llama", True): [Run("single", 1), Run("ddp-recomputed", 2), Run("zero3", 2)],
    ("llama", False): [Run("ddp", 2)],  # Its head is not tied, so only the chunked loss gives that a gradient.
}


def cases():
    for family, lora in [*QUICK, ("gpt2", True)]:
        for run in (run for launch in LAUNCHES for run in launch):
            marks = [] if run in QUICK.get((family, lora), ()) else [pytest.mark.exhaustive]
            yield pytest.param(family, lora, run, id=f"{family}-{'lora' if lora else 'full'}-{run}", marks=marks)


def train_and_count_graphs(job):
    """Returns how many graphs torch.compile has made of the job's model."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    train_and_record(job)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """Runs the cases that were selected, and those that they resume from."""
    items = (item for item in request.session.items if item.originalname == "test_a_run_follows_the_reference")
    wanted = {tuple(item.callspec.params[name] for name in ("family", "lora", "run")) for item in items}
    wanted |= {(family, lora, run.after) for family, lora, run in wanted if run.after}
    projects, references, results, jobs, graphs = {}, {}, {}, {}, {}
    for family, lora in sorted({case[:2] for case in wanted}):
        base = request.getfixturevalue(family)
        project = Project.create(tmp_path_factory.mktemp("strategies") / "project", base).set(SETTINGS)
        project.set({"model.max_length": 64, "model.lora": {} if lora else None, "train.micro_batch_size": 2})
        project.set({"train.checkpoint": {"steps": 6, "epochs": 2, "keep": "all"}, "train.validation.steps": 6})
        project.set({"tokenize.prompt_weight": 0.2 if lora else 0})
        use_sixteen_rows(project, samples.chats(36) if family == "llama" else samples.texts(25))
        projects[family, lora], references[family, lora] = project, reference_run(project, base, lora)
    for launch in LAUNCHES:
        cases = [(*model, run) for model in projects for run in launch if (*model, run) in wanted]
        for family, lora, run in cases:
            results[family, lora, run], job = variant(projects[family, lora], str(run), STRATEGIES[run.strategy])
            checkpoint = run.after and folder_of(jobs[family, lora, run.after].checkpoints, run.step)
            jobs[family, lora, run] = replace(job, resume_from=checkpoint and Checkpoint.whole(checkpoint))
        if cases:
            counts = on_ranks(launch[0].processes, [(train_and_count_graphs, jobs[case]) for case in cases])
            graphs.update(zip(cases, counts, strict=True))
    return references, results, graphs


@pytest.mark.parametrize(("family", "lora", "run"), list(cases()))
def test_a_run_follows_the_reference(trained, request, family, lora, run):
    reference, project = trained[0][family, lora], trained[1][family, lora, run]
    steps, metrics = project.steps(), project.metrics("train")
    assert [row["step"] for row in steps] == list(range(1, STEPS + 1))
    assert [row[name] for row in steps for name in ("loss", "grad_norm")] == pytest.approx(reference.figures, rel=1e-4)
    assert [row["token_accuracy"] for row in steps] == pytest.approx(reference.accuracies, rel=1e-4)
    assert (metrics["validation_loss"], metrics["validation_token_accuracy"]) == pytest.approx(
        reference.validation, rel=1e-4
    )
    assert [row["step"] for row in project.steps("validation")] == [0, 6, STEPS]
    if "compiled" in run.strategy:
        assert "not compiled" not in project.messages("info")
        assert trained[2][family, lora, run] > 0
    kind = run.strategy.partition("-")[0]
    assert (metrics["strategy"], metrics["processes"]) == (NAMES.get(kind, kind), run.processes)
    assert metrics["resumed_from_step"] == run.step

    exports = [AutoModelForCausalLM.from_pretrained(project.artifacts / "model")]
    if lora:
        base = AutoModelForCausalLM.from_pretrained(request.getfixturevalue(family))
        exports.append(PeftModel.from_pretrained(base, project.artifacts / "adapter"))
        assert all(each.any() for name, each in exports[1].named_parameters() if "lora_B" in name)
    ids = torch.arange(30)[None]
    for exported in exports:
        torch.testing.assert_close(exported(ids).logits, reference.model(ids).logits, rtol=0, atol=5e-4)

    lines = (project.artifacts / "logs" / "samples.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == reference.samples
