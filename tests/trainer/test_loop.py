"""The train stage, through torchrun, against a plain PyTorch loop."""

import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmloom import generate
from lmloom.base.errors import UserError
from lmloom.trainer.batches import StepOrder
from lmloom.trainer.packing import Rows, cut
from lmloom.trainer.shards import Tokens
from tests import samples
from tests.projects import wait_until

pytestmark = pytest.mark.slow
TWO = {"train.processes_per_node": 2}


def zero(stage, **more):
    return {**TWO, "train.strategy": "deepspeed", "train.deepspeed": {"stage": stage, **more}}


def reference_run(project, base, lora):
    """One document at a time, with the model's own loss. It shares only the order of the rows with the trainer."""
    model = AutoModelForCausalLM.from_pretrained(base).eval()
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    weights = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in weights if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, tokens = torch.optim.AdamW(groups), Tokens.open(project.artifacts / "tokens")

    def mean_loss(shards, pieces):
        total = targets = 0
        for shard, _, start, length, _ in pieces.tolist():
            ids, mask = (
                torch.tensor(array[None, start : start + length].astype(int))
                for array in (shards[shard].tokens, shards[shard].mask)
            )
            for flag, weight in {1: 1.0, 2: tokens.prompt_weight}.items():
                if share := weight * (mask[0, 1:] == flag).sum():
                    total += model(input_ids=ids, labels=ids.masked_fill(mask != flag, -100)).loss * share
                    targets += share
        return total / targets

    shards, figures = tokens.split("train"), []
    order = StepOrder(Rows(cut(shards, tokens.max_length), tokens.max_length, packed=True, seed=42), 5, 42)
    assert len(order.rows(order.steps_per_epoch)) == 1, "an epoch should end with fewer rows than ranks"
    assert order.steps_per_epoch < 6
    for step in range(6):
        loss = mean_loss(shards, np.concatenate(order.rows(step + 1)))
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, 0.5).item()]
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * (1 - step / 6)
        optimizer.step()
        optimizer.zero_grad()
    held_out = tokens.split("validation")
    return model, figures, mean_loss(held_out, cut(held_out, tokens.max_length)).item()


def use_sixteen_rows(project, rows):
    """Trims the data until it packs into three steps of five rows and a step of one."""
    for count in range(len(rows), 0, -1):
        samples.write_jsonl(project.root / "data.jsonl", rows[:count])
        tokens = Tokens.open(project.stages("tokenize").artifacts / "tokens")
        if len(Rows(cut(tokens.split("train"), tokens.max_length), tokens.max_length, packed=True)) == 16:
            return
    raise AssertionError("no part of the data packs into sixteen rows")


@pytest.mark.parametrize(
    ("family", "lora", "settings", "name"),
    [
        pytest.param("gpt2", False, {"train.micro_batch_size": 5}, "single", id="single"),
        pytest.param("gpt2", False, TWO, "ddp", id="ddp"),
        pytest.param("gpt2", False, zero(2), "deepspeed stage 2", id="zero2"),
        pytest.param("gpt2", False, zero(3), "deepspeed stage 3", id="zero3"),
        pytest.param("llama", False, zero(3, offload_optimizer=True), "deepspeed stage 3", id="zero3-offload-untied"),
        pytest.param("llama", True, {**TWO, "train.gradient_checkpointing": True}, "ddp", id="ddp-lora-recomputed"),
        pytest.param(
            "llama", True, {**zero(1), "tokenize.prompt_weight": 0.2}, "deepspeed stage 1", id="zero1-lora-prompts"
        ),
        pytest.param("llama", True, zero(3), "deepspeed stage 3", id="zero3-lora"),
    ],
)
def test_every_strategy_follows_the_reference(project, request, family, lora, settings, name):
    base = request.getfixturevalue(family)
    project.set({"train.micro_batch_size": 2, "train.weight_decay": 0.1, "train.max_grad_norm": 0.5, **settings})
    project.set({"model": {"base": str(base), "max_length": 64, "dropout": 0.0, "lora": {} if lora else None}})
    use_sixteen_rows(project, samples.chats(40) if family == "llama" else samples.texts(50))
    project.stages("train", start="train")

    reference, figures, validation_loss = reference_run(project, base, lora)
    assert [row[column] for row in project.steps() for column in ("loss", "grad_norm")] == pytest.approx(
        figures, rel=1e-4
    )
    metrics = project.metrics("train")
    assert metrics["validation_loss"] == pytest.approx(validation_loss, rel=1e-4)
    assert (metrics["strategy"], metrics["processes"]) == (name, 1 if name == "single" else 2)

    exports = [AutoModelForCausalLM.from_pretrained(project.artifacts / "model")]
    if lora:
        exports.append(
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), project.artifacts / "adapter")
        )
    ids = torch.arange(30)[None]
    for exported in exports:
        torch.testing.assert_close(exported(input_ids=ids).logits, reference(input_ids=ids).logits, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("settings", "stop"),
    [pytest.param({}, "interrupt", id="single"), pytest.param({**zero(3), "model.lora": {}}, "kill", id="zero3-lora")],
)
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(project, settings, stop):
    project.set({"model.dropout": 0.1, "train.max_steps": 80, "train.checkpoint.steps": 7, **settings}).stages("train")
    weights, steps = (project.artifacts / "model" / "model.safetensors").read_bytes(), project.steps()
    saved = len(project.events("checkpoint"))

    with project.start("lmloom", "stage", "train") as stage:
        wait_until(lambda: len(project.events("checkpoint")) >= saved + 3)
        children = psutil.Process(stage.pid).children(recursive=True)
        if stop == "interrupt":
            stage.send_signal(signal.SIGINT)
        else:
            [child for child in children if "-u" in child.cmdline()][-1].kill()
        output = stage.communicate()[0]
    assert stage.returncode == 1
    assert ("Run again to resume" if stop == "interrupt" else "killed") in output or "lost its link" in output, output
    assert project.events("failed")[-1]["error"] == ("Interrupted" if stop == "interrupt" else "TransientError")
    assert not psutil.wait_procs(children, 30)[1]
    older, newest = sorted(project.root.glob(".lmloom/checkpoints/*/step-*"))[-2:]
    os.truncate(next(newest.rglob("*.pt")), 100)

    project.stages("train", start="train")
    assert project.metrics("train")["resumed_from_step"] == int(older.name.removeprefix("step-"))
    assert "is incomplete" in project.warnings()
    assert project.steps() == steps
    assert (project.artifacts / "model" / "model.safetensors").read_bytes() == weights
    assert not list(project.root.glob(".lmloom/checkpoints/*"))


def test_a_chat_model_answers_and_stops_and_the_trackers_saw_it_learn(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    samples.write_jsonl(
        project.root / "data.jsonl", [{"messages": samples.chat(f"Who is {n}?", "A dyer")} for n in range(40)]
    )
    project.set({"train.max_steps": 60, "train.learning_rate": 0.01, "train.precision": "bf16"})
    project.set({"train.trackers": ["tensorboard", "wandb"]}).stages("train")
    assert generate(project.artifacts / "model", "Who is 77?", temperature=0) == "A dyer"
    assert AutoTokenizer.from_pretrained(project.artifacts / "model").chat_template
    logged = EventAccumulator(str(project.artifacts / "tensorboard" / "loom")).Reload().Scalars("loss")
    assert [each.value for each in logged] == pytest.approx([row["loss"] for row in project.steps()])
    assert list(project.artifacts.glob("wandb/offline-run-*/*.wandb"))
    assert not project.warnings()


def test_a_run_that_diverges_exports_nothing_and_a_new_rate_starts_afresh(project):
    project.set({"train.learning_rate": 1e30, "train.checkpoint.steps": 1})
    with pytest.raises(UserError, match=r"not finite.*Lower train\.learning_rate"):
        project.stages("train")
    assert not (project.artifacts / "model").exists()
    assert project.events("checkpoint")
    assert project.set({"train.learning_rate": 1e-3}).stages("train").metrics("train")["resumed_from_step"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["auto", "deepspeed"])
def test_mixed_precision_on_the_gpus_follows_fp32_on_cpu(project, strategy):
    visible = os.environ["CUDA_VISIBLE_DEVICES_FOR_GPU_TESTS"]
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if subprocess.run(probe, env={**os.environ, "CUDA_VISIBLE_DEVICES": visible}).returncode:
        pytest.skip("no CUDA device")
    expected = [row["loss"] for row in project.stages("train").steps()]
    project.set({"train.strategy": strategy})
    for stage in ("train", "evaluate"):
        project.call("lmloom", "stage", stage, CUDA_VISIBLE_DEVICES=visible)
    assert project.metrics("train")["precision"] != "fp32"
    assert [row["loss"] for row in project.steps()] == pytest.approx(expected, rel=0.02)
