"""DPO and KTO against plain PyTorch and TRL, under every strategy, and resumed."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmloom.base.errors import Interrupted
from lmloom.stored.checkpoints import Checkpoint, folder_of
from lmloom.trainer import loop
from lmloom.trainer.kernels import fast_paths
from lmloom.trainer.objectives.reference import Reference
from tests import samples
from tests.preferences import planted
from tests.preferences.planted import figures_of, pair, plain_run, project_of, rated
from tests.projects import is_gone, wait_until
from tests.trainer.ranks import on_ranks, retrained, train_and_record, variant
from tests.trainer.test_strategies import STRATEGIES
from tests.trainer.test_supervision import working_in

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
# An epoch ends with a step of one record, which leaves a rank idle. Under `kto`, some records are pairs.
ROWS = {"dpo": [pair(n) for n in range(16)], "kto": [(rated if n % 5 else pair)(n) for n in range(16)]}
ALL_ON_TWO = [name for name in list(STRATEGIES)[3:] if "compiled" not in name]


def tokenized(folder, base, objective, settings, rows=None):
    """Its run takes an epoch of four steps, and two steps of the next."""
    project = project_of(
        folder / objective, base, objective, rows or ROWS[objective], {"train.max_steps": 6} | settings
    )
    held_out = [(pair if objective == "dpo" else rated)(n) for n in range(100, 104)]
    samples.write_jsonl(project.root / "held-out.jsonl", held_out)
    paths = {"train": "data.jsonl", "validation": "held-out.jsonl"}
    return project.set({"sources.notes.path": paths, "split.test": 0}).stages("tokenize")


def assert_follows(project, reference):
    figures, drifts, validation = reference
    assert figures_of(project) == pytest.approx(figures, rel=1e-4), project.root.name
    assert [row.get("kl", 0) for row in project.steps()] == pytest.approx(drifts, abs=1e-4), project.root.name
    assert project.metrics("train")["validation_loss"] == pytest.approx(validation, rel=1e-4), project.root.name


@pytest.mark.parametrize(("objective", "lora"), [("dpo", False), ("dpo", True), ("kto", False), ("kto", True)])
def test_one_process_follows_plain_pytorch_however_the_step_is_cut(tmp_path, llama, in_process, objective, lora):
    settings = {"model.lora": {} if lora else None, "train.bad_weight": 1.5 if objective == "kto" else None}
    project = tokenized(tmp_path, llama, objective, settings)
    reference = plain_run(project, llama, objective, lora=lora, bad_weight=1.5)
    assert reference[0][-2] < 0.95 * reference[0][0]
    assert objective == "dpo" or lora or max(reference[1]) > 0.05, "the drift takes part"
    ways = {"whole": {}, "small": {"train.micro_batch_size": 1, "train.gradient_checkpointing": True}}
    for name, way in (ways if lora else ways | {"apart": {"train.share_prefixes": False}}).items():
        other, job = variant(project, name, way)
        train_and_record(job)
        assert_follows(other, reference)


def test_a_model_without_fast_paths_follows_it_too(tmp_path, llama, in_process, monkeypatch):
    project = tokenized(tmp_path, llama, "dpo", {"train.micro_batch_size": 2})
    monkeypatch.setattr(fast_paths, "tune", lambda model, *_, **__: fast_paths.LossModel(model, fast_paths.FastPaths()))
    assert_follows(project.stages("train", start="train"), plain_run(project, llama, "dpo", lora=False))


@pytest.mark.parametrize(
    "cases",
    [
        {("dpo", False): ["ddp", "zero3"], ("kto", False): ["fsdp"], ("kto", True): ["zero2"]},
        pytest.param(
            {(objective, lora): ALL_ON_TWO for objective in ROWS for lora in (False, True)},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["each once", "all"],
)
def test_every_strategy_follows_plain_pytorch_also_from_one_process_checkpoint(tmp_path, llama, cases):
    runs, calls = [], []
    for (objective, lora), names in cases.items():
        settings = {"model.lora": {} if lora else None, "train.micro_batch_size": 1}
        project = tokenized(tmp_path / str(lora), llama, objective, settings)
        reference = plain_run(project, llama, objective, lora=lora)
        train_and_record(short := variant(project, "short", {"train.max_steps": 2})[1])
        for name in names:
            other, job = variant(project, name, STRATEGIES[name])
            if name in ("ddp", "fsdp", "zero1", "zero3-offload"):  # Its checkpoint lacks the later steps' references.
                job = replace(job, resume_from=Checkpoint.whole(folder_of(short.checkpoints, 2)))
            runs.append((other, reference))
            calls.append((train_and_record, job))
    on_ranks(2, calls)
    for project, reference in runs:
        assert project.metrics("train")["processes"] == 2
        assert_follows(project, reference)


def test_a_pairs_prompt_is_computed_once_even_in_the_smallest_micro_batch(tmp_path, llama, in_process):
    rows = [{"prompt": f"{chr(65 + n)} {samples.sentences(n, 3)}", "chosen": "a", "rejected": "b"} for n in range(10)]
    project = tokenized(tmp_path, llama, "dpo", {"train.micro_batch_size": 1, "train.max_steps": 2}, rows)
    metrics = project.stages("train", start="train").metrics("train")
    assert metrics["computed_tokens"] <= metrics["input_tokens"] / 2
    assert metrics["epochs"] == {"notes": 1}


@pytest.mark.parametrize("objective", ROWS)
def test_the_reference_is_scored_once_for_a_resumed_run_and_for_another_learning_rate(
    tmp_path, gpt2, in_process, monkeypatch, objective
):
    project = tokenized(tmp_path, gpt2, objective, {"model.dropout": None, "train.checkpoint.steps": 3})
    unbroken = project.stages("train", start="train").weights(), project.steps()
    assert unbroken[1][0]["loss"] == pytest.approx({"dpo": 0.693147, "kto": 0.5}[objective], abs=1e-5), "no dropout"

    def cut_off(run, step, data, take=loop._Run._step):
        if step == 6:
            raise Interrupted("Interrupted.")
        return take(run, step, data)

    monkeypatch.setattr(Reference, "_computed", None)
    retrained(project, {"train.learning_rate": 0.001, "train.checkpoint.steps": 100})
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(loop._Run, "_step", cut_off)
        retrained(project, {"train.learning_rate": planted.RATE, "train.checkpoint.steps": 3})
    shutil.rmtree(project.root / ".lmloom" / "scores")
    assert retrained(project).metrics("train")["resumed_from_step"] in (3, 4)
    assert (project.weights(), project.steps()) == unbroken


def test_a_killed_run_ends_with_the_same_weights(tmp_path, gpt2, in_process):
    """The run that is killed stalls in its fourth step, so it cannot end first."""
    settings = {"model.trust_remote_code": True, "train": {"micro_batch_size": 5, "checkpoint.steps": 2}}
    project = tokenized(tmp_path, samples.save_faulty_model(gpt2, tmp_path / "faulty"), "dpo", settings)
    unbroken = project.stages("train", start="train").weights(), project.steps()
    shutil.rmtree(project.root / ".lmloom")
    with project.start("lmloom", "stage", "train", FAULT="stall") as stage:
        wait_until(lambda: stage.poll() is not None or list(project.root.glob(".lmloom/checkpoints/*/step-*")))
        stage.kill()
    wait_until(lambda: is_gone(working_in(project.root)))
    shutil.rmtree(project.root / ".lmloom" / "scores")
    assert project.stages("train", start="train").metrics("train")["resumed_from_step"] > 0
    assert (project.weights(), project.steps()) == unbroken


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("objective", ROWS)
def test_losses_and_gradient_norms_are_trls(tmp_path, llama, in_process, monkeypatch, objective, lora):
    """TRL would also train the line break after an answer's end token, so this template writes none."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    base = shutil.copytree(llama, tmp_path / "base")
    template = samples.CHATML.replace("'<|im_end|>\\n'", "'<|im_end|>' + ('' if m.role == 'assistant' else '\\n')")
    samples.tokenizer("{{ bos_token }}" + template, bos=True).save_pretrained(base)
    rows = [(pair if objective == "dpo" else rated)(n) for n in range(20)]
    settings = {"model.lora": {} if lora else None, "train.micro_batch_size": 2, "train.max_steps": planted.STEPS}
    project = tokenized(tmp_path, base, objective, settings, rows).stages("train", start="train")

    steps = planted.steps_of(project)
    if objective == "dpo":
        pairs = (each for step in steps for each in zip(step[:5], step[5:], strict=True))
        data = [{"prompt": good.prompt, "chosen": [good.turn], "rejected": [bad.turn]} for good, bad in pairs]
    else:
        data = [{"prompt": it.prompt, "completion": [it.turn], "label": it.is_good} for step in steps for it in step]
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **_: self)
    config, trainer = (getattr(trl, objective.upper() + name) for name in ("Config", "Trainer"))
    config = partial(config, tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    config = partial(config, beta=planted.BETA, learning_rate=planted.RATE, adam_epsilon=1e-6, logging_steps=1)
    arguments = config(
        max_steps=planted.STEPS,
        per_device_train_batch_size=5,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    peer = trainer(
        planted.with_lora(model) if lora else model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=AutoTokenizer.from_pretrained(base),
    )
    peer.train()
    theirs = [row[name] for row in peer.state.log_history[: planted.STEPS] for name in ("loss", "grad_norm")]
    print("largest relative difference:", max(abs(a / b - 1) for a, b in zip(figures_of(project), theirs, strict=True)))
    assert figures_of(project) == pytest.approx(theirs, rel=1e-4)
