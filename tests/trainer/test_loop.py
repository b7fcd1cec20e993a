"""What a run does beside its steps: validation, samples, trackers, checkpoints and their use."""

import json
import math
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom import UserError
from lmloom.base.errors import Interrupted
from lmloom.base.hashing import hash_files
from lmloom.params.load import load
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.launch.world import World
from lmloom.trainer.logging import trackers
from lmloom.trainer.model.preparing import prepare
from lmloom.trainer.objectives import OBJECTIVES, Sft
from lmloom.trainer.validation import Validator
from tests import samples
from tests.trainer.ranks import retrained, variant
from tests.trainer.reference import use_sixteen_rows
from tests.variants import variants

pytestmark = pytest.mark.usefixtures("in_process")


def stopped_after(project, step, monkeypatch):
    answers = iter([False] * (step - 1) + [True])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(heartbeat.stop_requested, "is_set", lambda: next(answers))
        retrained(project)
    return project


@pytest.mark.parametrize(("step", "precision"), [(6, "fp32"), (8, "fp32"), (7, "fp16"), *variants((7, "bf16"))])
def test_a_run_stopped_inside_an_epoch_or_at_its_end_is_an_unbroken_one(project, monkeypatch, step, precision):
    project.set({"model.max_length": 64, "model.dropout": 0.1, "train.max_steps": None, "train.epochs": 3})
    use_sixteen_rows(project.set({"train.precision": precision}), samples.texts(25))
    unbroken = retrained(project).weights(), project.steps(), project.steps("validation")
    assert [row["step"] for row in unbroken[2]] == [4, 8, 12]
    assert len({sum(row["target_tokens"] for row in unbroken[1][at : at + 4]) for at in (0, 4, 8)}) == 1
    retrained(stopped_after(project, step, monkeypatch))
    assert project.metrics("train")["resumed_from_step"] == step
    assert (project.weights(), project.steps(), project.steps("validation")) == unbroken


def test_fp16_skips_the_steps_that_overflow_and_keeps_its_scale(project, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **more: scaler(*args, init_scale=2.0**24, **more))
    exact = project.set({"train.max_steps": 1}).stages("train").steps()
    rounded = retrained(project, {"train.max_steps": 16, "train.precision": "fp16"}).steps()
    skipped = sum("grad_norm" not in row for row in rounded)
    assert 1 < skipped < 12
    assert project.stages(start="evaluate").metrics("publish")["version"] == 1, "the report reads those steps too"
    assert all(row["grad_norm"] > 0 for row in rounded if "grad_norm" in row)
    assert project.warnings().count("is skipped, because its gradient overflowed in fp16") == 1
    assert f"fp16 overflowed in {skipped} of 16 steps" in project.warnings()
    assert rounded[0]["loss"] == pytest.approx(exact[0]["loss"], rel=1e-3)
    assert rounded[-1]["loss"] < rounded[0]["loss"] - 0.2
    state = read_state(Checkpoint.whole(project.checkpoints()[16]))
    assert (state["scaler"]["scale"], set(state["updates"].values())) == (2.0 ** (24 - skipped), {16 - skipped})
    assert retrained(stopped_after(project, 2, monkeypatch)).steps() == rounded


def test_the_start_is_described_and_the_log_file_has_every_step(project):
    samples.write_jsonl(project.root / "data.jsonl", [{"messages": samples.chat(f"{n}?", "A dyer")} for n in range(40)])
    said = project.set({"train.max_steps": None, "model.lora": {}}).stages("train").messages("info")
    assert "Special tokens: bos <s> (1), eos <|endoftext|> (0)" in said
    assert r"?\n\nAssistant: \n[[A dyer<|endoftext|>]]" in project.messages("example")
    assert "dyer" not in said
    assert "Training 8,192 of 48,512 parameters: single on 1 x cpu, fp32" in said
    assert "Using strategy single, micro-batches of 5 and no gradient checkpointing." in said
    assert f"{len(project.steps())} steps of 5 x 32 tokens" in said
    assert "raise train.epochs or lower train.global_batch_size, or set train.packing to false" in project.warnings()
    log = (project.artifacts / "logs" / "training.log").read_text()
    assert all(f"loss {row['loss']:.4f}  token accuracy {row['accuracy']:.1%}" in log for row in project.steps())

    unpacked = project.set({"train.packing": False, "train.global_batch_size": 1}).stages("train").steps()
    assert len(unpacked) == project.metrics("tokenize")["train"]["documents"]


def test_the_loop_takes_its_loss_count_and_figures_from_the_objective(project, monkeypatch):
    def loss(self, model, batch, scale):
        return Sft.loss(self, model, batch, scale)[0], torch.tensor(float(batch.pieces["length"].sum()))

    by_token = project.set({"split.validation": 0, "train.max_steps": 1}).stages("train").steps()[0]
    by_piece = {"FIGURES": {"piece_length": ".2f"}, "count": lambda self, step: len(step.pieces), "loss": loss}
    monkeypatch.setitem(OBJECTIVES, "sft", type("ByPiece", (Sft,), by_piece))
    step = retrained(project, {"train.micro_batch_size": 2}).steps()[0]
    targets_of_a_piece = step["piece_length"] - 1  # Nothing predicts its first token.
    for name in ("loss", "grad_norm"):
        assert step[name] == pytest.approx(by_token[name] * targets_of_a_piece, rel=1e-5)
    assert "token_accuracy" not in step
    assert f"piece length {step['piece_length']:.2f}" in (project.artifacts / "logs" / "training.log").read_text()


def test_validation_takes_its_loss_count_and_figures_from_the_objective(project):
    def measure(model, batch):
        lengths = torch.tensor(batch.pieces["length"].tolist())
        by_piece = model(batch)[0].split((lengths - 1).tolist())
        return torch.stack([each.sum() for each in by_piece]), lengths

    def validated(objective):
        validator = Validator(
            objective, Tokens.open(job.tokens), job.train.validation, packed=True, layout=paths.layout
        )
        return validator.measure(strategy, 0, 2)

    _, job = variant(project.set({"split.validation": 0.3}).stages("tokenize"), "pieces", {})
    strategy, paths = prepare(job, World(), None)
    strategy.model.eval()
    by_token = validated(Sft(job, Tokens.open(job.tokens)))
    functions = {"count": lambda step: len(step.pieces), "measure": measure, "of_loss": lambda loss: {"half": loss / 2}}
    by_piece = validated(SimpleNamespace(FIGURES={"piece_length": ".2f"}, **functions))
    assert list(by_token) == ["step", "loss", "perplexity", "token_accuracy", "parts"]
    assert list(by_piece) == ["step", "loss", "half", "piece_length", "parts"]
    assert by_piece["loss"] == 2 * by_piece["half"] == pytest.approx(by_token["loss"] * (by_piece["piece_length"] - 1))


def test_early_stopping_exports_the_best_step(project, monkeypatch):
    words = "abcdefghijklmnopqrstuvwxyz"
    noise = [{"text": " ".join(words[hash((n, at)) % 26] for at in range(12))} for n in range(40)]
    samples.write_jsonl(project.root / "data.jsonl", noise)
    project.set({"train.max_steps": 300, "train.learning_rate": 0.01, "train.schedule": "constant"})
    project.set({"train.validation": {"steps": 3, "patience": 3}, "train.checkpoint": {"steps": 2, "keep": 1}})
    metrics, curve = project.stages("train").metrics("train"), project.steps("validation")
    best = min(curve, key=lambda row: row["loss"])
    assert metrics["steps"] == best["step"] + 9 == curve[-1]["step"] < 300
    assert (metrics["exported_step"], metrics["validation_loss"]) == (best["step"], best["loss"])
    assert metrics["validation_perplexity"] == pytest.approx(math.exp(best["loss"]))
    assert list(project.checkpoints()) == [best["step"], metrics["steps"]]
    weights = project.weights()
    exported = lmloom.export(project.checkpoints()[best["step"]], project.root / "best", project=project.root)
    assert (exported / "model.safetensors").read_bytes() == weights

    stopped_after(project, int(best["step"]) + 4, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):  # Once more, after it has stopped early.
        patch.setattr("lmloom.trainer.loop.export", Mock(side_effect=Interrupted("Interrupted.")))
        retrained(project)
    assert retrained(project).metrics("train")["resumed_from_step"] == metrics["steps"]
    assert (project.weights(), project.steps("validation")) == (weights, curve)
    project.set({"train.resume_from": str(project.checkpoints()[metrics["steps"]])})
    assert retrained(project).metrics("train")["steps"] >= metrics["steps"] + 9, "its patience starts anew"
    assert "has risen" not in project.warnings()
    project.set({"train": {"resume_from": None, "learning_rate": 3, "max_steps": 5}})
    assert "The validation loss has risen" in retrained(project).warnings()
    with pytest.raises(UserError, match="need validation records"):
        project.set({"split.validation": 0}).stages("train")


def test_a_capped_validation_takes_the_same_rows_for_every_seed(project):
    def first_loss(settings):
        return project.set(settings).stages("train").steps("validation")[0]["loss"]

    whole = first_loss({"train.max_steps": 1, "train.validation.steps": 1})
    assert first_loss({"train.validation.max_rows": 2}) == first_loss({"seed": 1}) != whole


@pytest.mark.preloaded
def test_checkpoints_come_by_steps_epochs_and_minutes_and_old_runs_lose_theirs(project):
    use_sixteen_rows(project.set({"model.max_length": 64, "train.max_steps": 10}), samples.texts(25))
    project.set({"train.checkpoint": {"steps": 3, "epochs": 1, "keep": "all"}})
    assert list(retrained(project).checkpoints()) == [3, 4, 6, 8, 9, 10]
    project.set({"seed": 1, "train.max_steps": 5, "train.checkpoint": {"steps": 100, "minutes": 1e-9, "keep": 3}})
    assert list(project.stages("train").checkpoints()) == [3, 4, 5]
    assert len(lmloom.checkpoints(project.root)) == 9
    project.set({"seed": 2}).stages("train")
    assert len(lmloom.checkpoints(project.root)) == 6
    assert project.call("lmloom", "checkpoints").count("finished") == 6
    retrained(project, {"train.checkpoint.keep_runs": 0})
    assert not list(project.root.glob(".lmloom/checkpoints/*"))


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_a_named_checkpoint_is_resumed_exported_or_started_from(project, lora):
    project.set({"model.lora": lora, "train.schedule": "constant", "train.warmup_steps": 0})
    weights, steps = project.set({"train.max_steps": 9}).stages("train").weights(), project.steps()
    last = retrained(project, {"train.max_steps": 4}).checkpoints()[4]
    first = load(project.root / "params.yaml")[1] | {"train.validation": None}
    exported = lmloom.export(last, project.root / "out", project=project.root)
    assert (exported / "model.safetensors").read_bytes() == project.weights()
    assert lmloom.generate(last, "The", project=project.root) == lmloom.generate(exported, "The")
    with pytest.raises(UserError, match="is not empty"):
        lmloom.export(last, project.root / "out", project=project.root)
    ended_at = project.metrics("train")["validation_loss"]

    retrained(project, {"train.resume_from": str(last), "train.max_steps": 9, "train.checkpoint.keep_runs": 0})
    assert (project.weights(), project.steps(), project.metrics("train")["resumed_from_step"]) == (weights, steps, 4)
    with pytest.raises(UserError, match="ends at 3"):
        retrained(project, {"train.max_steps": 3})
    with pytest.raises(UserError, match="differs from this one in: global_batch_size"):
        retrained(project, {"train.global_batch_size": 2})

    project.set({"train.resume_from": None, "model.base": str(last), "train.validation.steps": 3}).stages("train")
    assert project.steps("validation")[0]["loss"] == pytest.approx(ended_at, rel=1e-6)
    before = hash_files(last)
    project.set({**first, "train.checkpoint.keep_runs": 0}).stages("train")
    assert hash_files(last) == before, "neither retention nor its own run's repeat takes a checkpoint that is in use"
    with pytest.raises(UserError, match="this base is a checkpoint"):
        project.set({"model.base": str(last), "model.lora.export": "adapter"}).stages("snapshot")
    shutil.rmtree(last / "vocabulary")
    with pytest.raises(UserError, match="incomplete checkpoint"):
        project.stages("snapshot")


def test_a_mixture_gives_each_source_its_share_and_logs_its_epochs(project):
    samples.write_jsonl(project.root / "few.jsonl", samples.texts(12, start=100))
    samples.write_jsonl(project.root / "none.jsonl", samples.texts(12, start=200))
    project.set({"sources.few": {"path": "few.jsonl"}, "sources.none": {"path": "none.jsonl"}, "train.max_steps": 20})
    epochs = (
        project.set({"train.mixture": {"notes": 1, "few": 3, "none": 0}}).stages("train").metrics("train")["epochs"]
    )
    assert epochs.keys() == {"notes", "few"}
    assert epochs["few"] > 3 > 1 > epochs["notes"]
    assert f"Epochs: few {epochs['few']:.2f}, notes {epochs['notes']:.2f}" in project.messages("info")
    with pytest.raises(
        UserError, match=r"train\.mixture\.fev: there is no such source to train on\. Did you mean `few`\?$"
    ):
        project.set({"train.mixture.fev": 1})
    with pytest.raises(UserError, match="`few` has no share"):
        project.set({"train.mixture.few": None})


def test_trackers_continue_their_run_after_a_crash_and_get_the_test_figures(project, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = [{"messages": samples.chat(f"Who is {n}?", "A dyer")} for n in range(40)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    project.set({"train.max_steps": 40, "train.learning_rate": 0.01, "train.checkpoint.steps": 10})
    project.set({"train.samples": {"prompts": ["Who is <b>7</b>?", "Who is 77?"], "steps": 20, "temperature": 0}})
    project.set({"train.samples.max_new_tokens": 40})
    project.set({"train.trackers": ["tensorboard", "wandb"], "train.wandb": {"name": "my-run", "group": "my-group"}})
    project.set({"model.max_length": 48}).stages("tokenize")
    shutil.rmtree(stopped_after(project, 25, monkeypatch).checkpoints()[25])
    project.stages("evaluate")
    assert not project.warnings()
    last = json.loads((project.artifacts / "logs" / "samples.jsonl").read_text().splitlines()[-1])
    assert last == {"step": 40, "prompt": "Who is 77?", "text": "A dyer"}
    assert "'Who is 77?' -> 'A dyer'" in project.messages("example")
    assert "dyer" not in project.messages("info")

    (folder,) = project.artifacts.glob("tensorboard/*")
    board = EventAccumulator(str(folder)).Reload()
    assert [each.step for each in board.Scalars("loss")] == list(range(1, 41))
    assert [each.value for each in board.Scalars("loss")] == pytest.approx([row["loss"] for row in project.steps()])
    assert board.Scalars("validation_loss")[-1].value == pytest.approx(project.metrics("train")["validation_loss"])
    assert board.Scalars("test_perplexity")[0].value == pytest.approx(project.metrics("evaluate")["perplexity"])
    assert b"&lt;b&gt;7" in board.Tensors("samples/1/text_summary")[0].tensor_proto.string_val[0]

    parts = sorted(project.artifacts.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in parts} == {f"run-{project.metrics('train')['run_id']}.wandb"}
    sent = b"".join(path.read_bytes() for path in parts)
    assert all(
        word in sent for word in (b"my-run", b"my-group", b"max_grad_norm", b"token_accuracy", b"test_perplexity")
    )
    table = json.loads(sorted(project.artifacts.glob("wandb/offline-run-*/files/media/table/samples*"))[-1].read_text())
    assert table["data"][-1] == [40, "Who is 77?", "A dyer"]


def test_a_tracker_that_fails_or_hangs_does_not_stop_training(project, monkeypatch):
    import threading

    release = threading.Event()
    monkeypatch.setitem(trackers._TRACKERS, "wandb", lambda run: release.wait())
    monkeypatch.setattr(trackers, "_FINISH_SECONDS", 5)
    project.set({"train.trackers": ["tensorboard", "wandb"]}).stages("tokenize")
    (project.artifacts / "tensorboard").write_text("a file, where it wants a folder")
    try:
        assert retrained(project).metrics("train")["steps"] == 6
    finally:
        release.set()
    assert "tensorboard failed" in project.warnings()
    assert "wandb did not answer" in project.warnings()


def test_a_base_model_that_was_taught_chatml_answers_and_stops(project):
    rows = [{"messages": samples.chat(f"Who is {n}?", "A dyer")} for n in range(40)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    project.set({"tokenize.template": "chatml", "train.max_steps": 40, "train.learning_rate": 0.01})
    folder = project.set({"model.dtype": "bfloat16"}).stages("train").artifacts / "model"
    assert project.metrics("train")["precision"] == "bf16"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.dtype == torch.float32
    inputs = tokenizer.apply_chat_template(samples.chat("Who is 77?"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs)[0]).endswith("assistant\nA dyer<|im_end|>")
    assert lmloom.generate(folder, "Who is 77?", temperature=0) == "A dyer"
