"""LoRA and precision in a mixture of experts, and LoRA beside a vision tower."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from lmloom import UserError
from lmloom.base.workspace import Workspace
from lmloom.stored import snapshot
from lmloom.trainer.model import experts, lora, pages, quantizing
from lmloom.trainer.model.loading import load_pretrained, skeleton
from lmloom.trainer.settings import LoraSettings
from tests import samples
from tests.trainer.ranks import on_ranks, train_and_record, variant
from tests.variants import variants

pytestmark = pytest.mark.slow
IDS = torch.arange(24)[None]
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


def mixture(family):
    return samples.model(family, num_experts_per_tok=2, **MIXTURES[family])


def with_tower():
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = shape | {"vocab_size": 400, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}
    vision = shape | {"image_size": 16, "patch_size": 8}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return AutoModelForCausalLM.from_config(config)


def adapted(model, **settings):
    torch.manual_seed(0)
    lora.add(model, LoraSettings(**settings), [])
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_(0, 0.05)
    return model.train()


def gradients(model):
    (loss := model(input_ids=IDS, labels=IDS).loss).backward()
    return [loss, *(each.grad for each in model.parameters() if each.requires_grad)]


def copies_kept(model):
    """The matrices for all experts that the forward pass keeps, other than the weights themselves."""
    own, kept = {each.untyped_storage().data_ptr() for each in model.parameters()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        model(input_ids=IDS)
    stacks = (each for each in kept if each.ndim == 3 and len(each) == 4 and min(each.shape[1:]) >= 32)
    return sum(each.untyped_storage().data_ptr() not in own for each in stacks)


def use_base(project, model):
    model.save_pretrained(project.root / "base")
    samples.tokenizer().save_pretrained(project.root / "base")
    project.set({"train.max_steps": 2, "train.validation.max_rows": 2})
    return project.set({"model.base": str(project.root / "base"), "model.lora": {}})


def changed_weights(project):
    ours, theirs = (load_pretrained(each).state_dict() for each in (project.artifacts / "model", project.root / "base"))
    return [name for name in theirs if not torch.equal(ours[name], theirs[name])]


@pytest.mark.parametrize("family", MIXTURES)
def test_adapted_experts_are_counted_and_keep_no_merged_copy(family):
    model = adapted(mixture(family))
    trained = {name: each.numel() for name, each in model.named_parameters() if each.requires_grad}
    assert sum(".experts." in name for name in trained) == 2 * 2 * 2
    assert lora.size(skeleton(model.config), LoraSettings()) == sum(trained.values())
    experts.tune(tuned := copy.deepcopy(model))
    assert (copies_kept(model), copies_kept(tuned)) == (4, 0)
    torch.testing.assert_close(gradients(tuned), gradients(model))


@pytest.mark.parametrize("family", MIXTURES)
def test_a_forward_pass_keeps_the_order_of_the_weights(family):
    """Otherwise DDP would fill the other ranks' experts with the wrong weights, in silence."""
    model = adapted(mixture(family))
    before = list(dict(model.named_parameters()))
    model(input_ids=IDS)
    assert list(dict(model.named_parameters())) == before


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize(
    ("names", "stacks"),
    [(["q_proj"], 0), (["experts"], 4), (["q_proj", "gate_proj", "up_proj"], 2), (["down_proj"], 2)],
)
def test_target_modules_can_name_the_experts_or_leave_them_out(family, names, stacks):
    found = [name for name, _ in adapted(mixture(family), target_modules=names).named_parameters() if "lora_A" in name]
    assert sum(".experts." in name for name in found) == stacks
    assert len(found) == stacks + 2 * ("q_proj" in names)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantized_experts_compute_what_their_rounded_weights_do(family, bits):
    model = adapted(mixture(family))
    rounded = copy.deepcopy(model)
    quantizing.quantize(model, bits, torch.device("cpu"), torch.float32)
    functional = quantizing.import_bitsandbytes().functional
    for name in quantizing.stored_bytes(rounded, bits):
        assert not model.get_parameter(name).is_floating_point()
        weight = rounded.get_parameter(name).data
        if bits == "4bit":
            packed = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            weight.copy_(functional.dequantize_4bit(*packed))
        else:
            packed = functional.int8_vectorwise_quant(weight.flatten(0, -2).half())[:2]
            weight.copy_(functional.int8_vectorwise_dequant(*packed).view(weight.shape))
    experts.tune(model)
    assert len(experts.stacks(model)) == 4
    assert copies_kept(model) == 0
    torch.testing.assert_close(gradients(model), gradients(rounded))


LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@pytest.mark.parametrize(
    ("family", "changes", "targets"),
    [
        ("deepseek_v3", LATENT | {"num_key_value_heads": 2}, None),  # One layer's input has four dimensions.
        ("phimoe", {"num_local_experts": 4}, None),  # Its router is a linear layer that returns a tuple.
        ("mamba", {}, ["in_proj"]),  # It reads the weights of its layers itself.
    ],
)
def test_models_with_unusual_linear_layers_are_adapted_and_quantized(family, changes, targets, bits):
    model = adapted(samples.model(family, **changes), target_modules=targets).eval()
    exact = gradients(copy.deepcopy(model))
    quantizing.quantize(model, bits, torch.device("cpu"), torch.float32)
    experts.tune(model)
    ours, theirs = (torch.cat([each.flatten() for each in both[1:]]) for both in (gradients(model), exact))
    assert 0 < (ours - theirs).norm() < {"4bit": 0.4, "8bit": 0.1}[bits] * theirs.norm()


@pytest.mark.parametrize("family", MIXTURES)
def test_experts_that_are_trained_whole_compute_in_bf16(family):
    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments, options=None):
            if "grouped_mm" in str(operation):
                types.add(arguments[1].dtype)
            return operation(*arguments, **options or {})

    model, types = mixture(family), set()
    exact = gradients(copy.deepcopy(model))
    experts.tune(model)
    with torch.autocast("cpu", torch.bfloat16), Matmuls():
        ours = gradients(model)
    assert types == {torch.bfloat16}
    assert {each.grad.dtype for each in experts.stacks(model).values()} == {torch.float32}
    torch.testing.assert_close(ours, exact, atol=0.02, rtol=0.02)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("family", "quantize"), [("gpt_oss", "4bit"), pytest.param("qwen3_moe", None, marks=pytest.mark.exhaustive)]
)
def test_a_mixture_trains_with_dropout_and_its_export_has_the_changed_experts(project, family, quantize):
    use_base(project, mixture(family)).set({"model.quantize": quantize})
    plain = project.stages("train").steps()
    assert project.set({"model.lora.dropout": 0.5}).stages("train").steps()[1]["loss"] != plain[1]["loss"]
    assert sum(".experts." in name for name in changed_weights(project)) == 4


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("is_large", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_gpt_oss_trains_from_the_mxfp4_files_in_which_it_is_published(project, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(pages, "LARGE_MODEL", 0)
    base = use_base(project, mixture("gpt_oss").bfloat16()).root / "base"
    weights = load_file(base / "model.safetensors")
    for name in [each for each in weights if each.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((count, outputs, inputs // 32, 16), 0x2A, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((count, outputs, inputs // 32), 127 - 6, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(config))
    exported = AutoModelForCausalLM.from_pretrained(project.stages("evaluate").artifacts / "model")
    assert not hasattr(exported.config, "quantization_config")
    for stack in experts.stacks(exported).values():  # The two halves of 0x2A are -1 and 1.
        assert 0 < (stack.abs() - 2**-6).abs().mean() < 2**-8


def test_a_name_that_only_the_vision_tower_has_is_refused():
    with pytest.raises(UserError, match="no inner layer is named `fc1`"):
        lora.check_names(with_tower(), LoraSettings(target_modules=["fc1"]))


@pytest.mark.usefixtures("in_process")
def test_a_vision_tower_gets_no_adapter_and_an_earlier_run_keeps_its_own(project):
    def in_tower():
        names = load_file(project.artifacts / "adapter" / "adapter_model.safetensors")
        return sum("vision_tower" in name for name in names)

    use_base(project, with_tower()).set({"train.checkpoint": {"steps": 1}}).stages("train")
    assert in_tower() == 0
    assert len(changed_weights(project)) == 2 * 7

    workspace = Workspace.at(project.set({"seed": 1}).stages("tokenize").root)
    snapshot.write(workspace, "train", snapshot.read(workspace, "train") | {"rules": {"narrow_rows": False}})
    earlier = project.stages("train", start="train").weights()
    assert in_tower() == 30
    first = project.checkpoints()[1]
    assert project.set({"train.resume_from": str(first)}).stages("train").weights() == earlier
    project.set({"train.resume_from": None, "model.base": str(first)}).stages("train")
    assert in_tower() == 30


@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("adapter", "names"),
    [(None, ["zero3"]), *variants((None, ["ddp", "fsdp"]), ({}, ["ddp", "fsdp", "zero3"]))],
    ids=["full, zero3", "full, others", "lora"],
)
def test_every_strategy_trains_experts_alike(project, adapter, names):
    use_base(project, mixture("gpt_oss")).set({"model.lora": adapter}).stages("tokenize")
    zero = {"train.strategy": "deepspeed", "train.deepspeed.stage": 3}
    strategies = {"ddp": {"train.strategy": "ddp"}, "fsdp": {"train.strategy": "fsdp"}, "zero3": zero}
    runs = [variant(project, name, strategies[name]) for name in names]
    on_ranks(2, [(train_and_record, job) for _, job in runs])
    runs.append(variant(project, "alone", {}))
    train_and_record(runs[-1][1])
    *others, expected = ([row[name] for row in run.steps() for name in ("loss", "grad_norm")] for run, _ in runs)
    assert others == [pytest.approx(expected, rel=1e-4)] * len(names)
