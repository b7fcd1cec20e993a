"""QLoRA against PEFT with bitsandbytes, as transformers loads it."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import lmloom
from lmloom import UserError
from lmloom.stored.checkpoints import Checkpoint, folder_of
from lmloom.trainer.data.order import StepOrder
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.model import lora, quantizing
from lmloom.trainer.model.loading import skeleton
from lmloom.trainer.settings import LoraSettings
from tests import samples
from tests.projects import Project
from tests.trainer.ranks import on_ranks, train_and_record, variant
from tests.trainer.test_supervision import TWO, ranks_among, wait_for_checkpoints, working_in

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
STEPS = 6
QLORA = {
    "model.lora": {},
    "train.schedule": "constant",
    "train.warmup_steps": 0,
    "train.max_grad_norm": 0,
    "train.validation.steps": 2,
    "train.validation.max_rows": 2,
    "train.samples.prompts": ["The weaver"],
}


def quantized_project(root, family, bits):
    """The model is wide enough for bitsandbytes to repack its weights on a CPU with AVX512-BF16."""
    samples.model(family, hidden_size=64, max_position_embeddings=128).save_pretrained(root / "base")
    samples.tokenizer().save_pretrained(root / "base")
    return Project.create(root, root / "base").set(QLORA | {"model.quantize": bits})


def peft_figures(project, bits):
    """Each step's loss and gradient norm, one document at a time, in a loop that never validates."""
    quantizing.import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**nf4 if bits == "4bit" else {"load_in_8bit": True})
    model = AutoModelForCausalLM.from_pretrained(project.root / "base", quantization_config=config, device_map="cpu")
    torch.manual_seed(42)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer, figures = torch.optim.AdamW(weights, 0.003, weight_decay=0), []
    shards = Tokens.open(project.artifacts / "tokens").split("train")
    order = StepOrder(Rows(cut(shards, 32), 32, packed=True, seed=42), 5, 42)
    for step in range(1, STEPS + 1):
        pieces = np.concatenate(order.rows(step)).tolist()
        documents = [torch.tensor(shards[at].tokens[None, start:][:, :n].astype(int)) for at, _, start, n, _ in pieces]
        loss = sum(model(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) for ids in documents)
        (loss := loss / sum(ids.shape[1] - 1 for ids in documents)).backward()
        figures += [loss.item(), torch.nn.utils.get_total_norm([each.grad for each in weights]).item()]
        optimizer.step()
        optimizer.zero_grad()
    return figures


def figures_of(project):
    return [row[name] for row in project.steps() for name in ("loss", "grad_norm")]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("family", "bits"), [("llama", "4bit"), ("llama", "8bit"), pytest.param("gpt2", "4bit", marks=exhaustive)]
)
def test_losses_and_norms_match_peft_also_after_validations_and_samples(tmp_path, family, bits):
    project = quantized_project(tmp_path, family, bits).stages("train")
    assert [row["step"] for row in project.steps("validation")] == [0, 2, 4, 6]
    assert f"frozen matrices in {bits[0]} bits" in project.messages("info")
    ours = figures_of(project)
    assert ours == pytest.approx(peft_figures(project, bits), rel=2e-5)
    project.set({"model.quantize": None, "train.validation.steps": None, "train.samples.prompts": []})
    assert ours != pytest.approx(figures_of(project.stages("train")), rel=2e-5)


@pytest.mark.usefixtures("in_process")
def test_the_export_is_merged_into_the_unquantized_base_and_is_what_is_scored(tmp_path):
    project = quantized_project(tmp_path, "llama", "4bit").set({"model.max_length": 128}).stages()
    from peft import PeftModel

    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = PeftModel.from_pretrained(base, project.artifacts / "adapter").merge_and_unload()
    torch.testing.assert_close(load_file(project.artifacts / "model" / "model.safetensors"), dict(merged.state_dict()))
    assert "quantization_config" not in json.loads((project.artifacts / "model" / "config.json").read_text())
    encode = samples.tokenizer().encode
    documents = [torch.tensor([[*encode(each["text"]), 0]]) for each in project.records("test")]
    total = sum(merged(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in documents)
    loss = total / sum(each.shape[1] - 1 for each in documents)
    assert np.log(project.metrics("evaluate")["perplexity"]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.usefixtures("in_process")
@exhaustive
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_bf16_and_gradient_checkpointing_give_nearly_the_same_figures(tmp_path, bits):
    project = quantized_project(tmp_path, "llama", bits).set({"train.max_steps": 2})
    exact = figures_of(project.stages("train"))
    project.set({"train.precision": "bf16", "train.gradient_checkpointing": True})
    assert figures_of(project.stages("train")) == pytest.approx(exact, rel=0.02)


@pytest.mark.usefixtures("in_process")
@pytest.mark.preloaded
def test_a_run_under_ddp_is_killed_and_then_resumes_exactly(tmp_path):
    """test_supervision.py has the variants that are killed again and again, and that resume under DDP."""
    project = quantized_project(tmp_path, "llama", "4bit")
    project.set({"train.max_steps": 16, "train.checkpoint": {"steps": 2, "keep": "all"}})
    project.set({"train.validation.steps": 4, "train.samples.prompts": []}).stages("train")
    weights, figures, saved = project.weights(), figures_of(project), project.checkpoints()[4]
    kept = shutil.copytree(saved, tmp_path / "kept" / saved.name)
    with project.set(TWO).start("lmloom", "stage", "train") as stage:
        wait_for_checkpoints(project, stage, 1)
        ranks_among(working_in(project.root))[0].kill()
        output = stage.communicate()[0]
    assert "ddp on 2 x cpu" in output
    assert project.events("failed")[-1]["error"] == "TransientError", output
    last_whole = max(project.checkpoints())
    project.set({"train.processes_per_node": 1}).stages("train", start="train")
    assert project.metrics("train")["resumed_from_step"] == last_whole
    assert figures_of(project) == pytest.approx(figures, rel=2e-5)

    # On the same number of processes not a bit differs.
    project.set({"train.resume_from": str(kept)})
    assert (project.stages("train").weights(), figures_of(project)) == (weights, figures)


def train_from_step_two(job, earlier):
    train_and_record(replace(job, resume_from=Checkpoint.named(folder_of(earlier.checkpoints, 2), "test")))


@exhaustive
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_ddp_matches_peft_and_resumes_to_the_same_bytes(tmp_path, bits):
    (root := tmp_path / "project").mkdir()
    project = quantized_project(root, "llama", bits).set({"train.checkpoint": {"steps": 2, "keep": "all"}})
    project.stages("tokenize")
    (whole, first), (resumed, second) = (variant(project, name, TWO) for name in ("whole", "resumed"))
    on_ranks(2, [(train_and_record, first), (train_from_step_two, second, first)])
    assert (resumed.metrics("train")["strategy"], resumed.metrics("train")["resumed_from_step"]) == ("ddp", 2)
    assert resumed.weights() == whole.weights()
    assert figures_of(whole) == pytest.approx(peft_figures(project, bits), rel=2e-5)


def test_lora_never_lets_bitsandbytes_ask_the_hub_for_a_kernel(tmp_path, monkeypatch):
    """PEFT imports bitsandbytes wherever that is installed. The stand-in does what it does with AVX512-BF16."""
    asking = "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None"
    (tmp_path / "bitsandbytes.py").write_text(asking)
    lora.add(samples.model("gpt2"), LoraSettings(), [])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setitem(sys.modules, "kernels", kernels := SimpleNamespace(get_kernel="from the Hub"))
    lora._import_peft()
    assert (sys.modules["bitsandbytes"].get_kernel, sys.modules["kernels"]) == (None, kernels)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_bytes_that_are_counted_are_those_that_are_stored(family, bits):
    model = samples.model(family, hidden_size=256)
    counted = quantizing.stored_bytes(skeleton(model.config), bits)
    quantizing.quantize(model, bits, torch.device("cpu"), torch.float32)
    stored = {name: each for name, each in model.named_parameters() if not each.is_floating_point()}
    assert stored.keys() == counted.keys()
    assert len(stored) == 2 * {"gpt2": 4, "llama": 7}[family]
    for name, each in stored.items():
        scales = [each.SCB] if bits == "8bit" else [each.quant_state.absmax, each.quant_state.state2.absmax]
        assert counted[name] == each.nbytes + sum(scale.nbytes for scale in scales)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("settings", "missing", "message"),
    [
        ({"train.strategy": "fsdp"}, None, "the strategy `fsdp` cannot share out quantized weights"),
        ({"train.strategy": "deepspeed"}, None, "the strategy `deepspeed` cannot share out"),
        ({}, "bitsandbytes", "bitsandbytes is not installed. Install lmloom with its `quantize` extra"),
    ],
)
def test_a_run_that_cannot_start_is_refused_by_check_and_by_the_snapshot(
    project, monkeypatch, settings, missing, message
):
    monkeypatch.setattr("lmloom.base.installed.find_spec", lambda name: None if name == missing else name)
    project.set({"model.lora": {}, "model.quantize": "4bit"} | settings)
    (problem,) = (each for each in lmloom.check(project.root) if each.error)
    assert f"model.quantize: {message}" in problem.message
    with pytest.raises(UserError, match=message):
        project.stages("snapshot")


def test_a_base_that_is_already_quantized_is_refused(tmp_path):
    project, path = quantized_project(tmp_path, "llama", "4bit"), tmp_path / "base" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(UserError, match="is already quantized, with awq"):
        project.stages("snapshot")
    assert any("is already quantized" in each.message for each in lmloom.check(project.root))


def test_an_8_bit_layer_does_not_keep_its_input_for_the_backward_pass():
    plain = torch.nn.Linear(64, 64).requires_grad_(False)
    layer = quantizing._quantized_layer(
        quantizing.import_bitsandbytes(), plain, "8bit", torch.device("cpu"), torch.float32
    )
    start = torch.ones(4, 64, requires_grad=True)
    given = start + 1
    kept, result = StorageWeakRef(given.untyped_storage()), layer(given)
    del given
    assert kept.expired()
    result.sum().backward()
    torch.testing.assert_close(start.grad[0], plain.weight.sum(0), rtol=0, atol=0.02)
