"""What a run can start from, and what it exports."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom import UserError
from tests import samples
from tests.trainer.ranks import retrained
from tests.variants import variants

pytestmark = pytest.mark.usefixtures("in_process")
IDS = torch.arange(30)[None]


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def first_loss(project):
    return project.set({"train.validation.steps": 100}).stages("train").steps("validation")[0]["loss"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_neo", {}), ("bloom", {}), ("gemma2", {}), ("mixtral", {"num_local_experts": 4}), ("mamba", {})],
)
def test_other_architectures_train_in_their_own_dtype(project, tmp_path, family, changes):
    samples.model(family, **changes).bfloat16().save_pretrained(tmp_path / "base")
    samples.tokenizer().save_pretrained(tmp_path / "base")
    before = first_loss(project.set({"model.base": str(tmp_path / "base")}))
    assert project.metrics("train")["validation_loss"] < before - 0.1
    ours, theirs = (load_file(each / "model.safetensors") for each in (project.artifacts / "model", tmp_path / "base"))
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in theirs.items()}


def test_a_config_file_gives_a_new_model_of_that_architecture(project, llama):
    shutil.copy(llama / "config.json", project.root / "small.json")
    project.set({"model.base": None, "model.config": "small.json", "model.dtype": "bf16", "tokenize.vocab_size": 300})
    model = load(project.stages("evaluate").artifacts / "model")
    assert (type(model).__name__, model.config.vocab_size, model.dtype) == ("LlamaForCausalLM", 300, torch.bfloat16)
    assert project.metrics("evaluate")["base"] is None
    with pytest.raises(UserError, match="at most 64 tokens"):
        project.set({"model.max_length": 128}).stages("tokenize")
    (project.root / "small.json").write_text('{"model_type": "lama"}')
    with pytest.raises(UserError, match="knows no model_type `lama`"):
        project.stages("train")


@pytest.mark.parametrize("name", ["own.pt", "own.safetensors", *variants("own.bin")])
def test_a_state_dict_is_put_into_the_base(project, gpt2, name):
    trained = load(project.stages("train").artifacts / "model").state_dict()
    ended_at = project.metrics("train")["validation_loss"]
    if name == "own.pt":
        torch.save({"model": {f"module.{key}": each for key, each in trained.items()}, "epoch": 3}, project.root / name)
    elif name == "own.bin":
        torch.save(trained, project.root / name)
    else:
        save_file({key: each for key, each in trained.items() if key != "lm_head.weight"}, project.root / name)
    assert first_loss(project.set({"model.weights": name, "train.max_steps": 1})) == pytest.approx(ended_at, rel=1e-6)
    by_config = {"model.base": None, "model.config": str(gpt2 / "config.json"), "tokenize.tokenizer": str(gpt2)}
    assert first_loss(project.set(by_config)) == pytest.approx(ended_at, rel=1e-6)
    with pytest.raises(UserError, match=r"in the shape \[400, 32\], but the model expects \[400, 128\]"):
        project.set({"model.config": None, "model.scratch": "tiny"}).stages("train")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_never_runs(project, gpt2):
    base = shutil.copytree(gpt2, project.root / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({**load(gpt2).state_dict(), "trap": Trap(project.root / "sprung")}, base / "pytorch_model.bin")
    for settings in ({"model.weights": "base/pytorch_model.bin"}, {"model.weights": None, "model.base": "base"}):
        with pytest.raises(UserError, match="could run code"):
            project.set(settings).stages("train")
    assert not (project.root / "sprung").exists()
    torch.save(load(gpt2).state_dict(), base / "pytorch_model.bin")
    assert project.stages("train").metrics("train")["steps"] == 6


def test_a_models_own_code_runs_only_when_trusted(project, gpt2):
    samples.save_faulty_model(gpt2, project.root / "base")
    with pytest.raises(UserError, match=r"Python code of its own.*model\.trust_remote_code"):
        project.set({"model.base": "base"}).stages("train")
    project.set({"model.trust_remote_code": True}).stages()
    assert type(load(project.artifacts / "model", trust_remote_code=True)).__name__ == "FaultyModel"
    for model in ("registry:loom", project.checkpoints()[6]):
        with pytest.raises(UserError, match="--trust-remote-code"):
            lmloom.generate(model, "The", project=project.root)
        assert lmloom.generate(model, "The", project=project.root, trust_remote_code=True).startswith("The")


@pytest.mark.filterwarnings("error:.*(tying|tied)")
@pytest.mark.parametrize(
    ("family", "whole"),
    [("gpt2", ["lm_head"]), ("llama", None), *variants(("gpt2", None), ("gpt2", ["wte"]), ("llama", ["lm_head"]))],
)
def test_lora_learns_a_new_token_and_its_export_is_the_model_that_was_trained(project, request, family, whole):
    base = request.getfixturevalue(family)
    samples.write_jsonl(project.root / "data.jsonl", [{"text": f"{n} The weaver<shuttle>"} for n in range(60)])
    added = [*(f"<spare{n}>" for n in range(10)), "<shuttle>"]  # More than the model has rows to spare.
    project.set({"model.base": str(base), "tokenize.added_tokens": added, "split.test": 0})
    project.set({"model.lora": {"modules_to_save": whole}, "train.max_steps": 50, "train.learning_rate": 0.02})
    ended_at = project.stages("train").metrics("train")["validation_loss"]
    merged, tokenizer = load(project.artifacts / "model"), AutoTokenizer.from_pretrained(project.artifacts / "model")
    assert "<shuttle>" in lmloom.generate(project.artifacts / "model", "77 The weaver", temperature=0, raw=True)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == (family == "gpt2")
    resized = load(base)
    resized.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = tokenizer("7 The weaver<shuttle> spins", return_tensors="pt").input_ids
    apart = PeftModel.from_pretrained(resized, project.artifacts / "adapter")
    torch.testing.assert_close(merged(ids).logits, apart(ids).logits, rtol=0, atol=1e-4)

    project.stages(start="evaluate").set({"model.base": "registry:loom@1", "model.lora": None})
    project.set({"model.lora": {}, "train.max_steps": 1})
    assert first_loss(project) == pytest.approx(ended_at, rel=1e-5)
    assert first_loss(project.set({"model.lora": None})) == pytest.approx(ended_at, rel=1e-4)


def test_a_lora_version_is_continued_on_its_original_base(project, gpt2):
    base = shutil.copytree(gpt2, project.root / "base")
    lora = {"r": 4, "target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}
    project.set({"model.base": "base", "model.lora": lora, "tokenize.added_tokens": ["red wool"]}).stages()
    ended_at, first = project.metrics("train")["validation_loss"], project.root / "registry/loom/versions/1/adapter"
    project.set({"model.base": "registry:loom@1", "model.lora": None})
    project.set({"model.lora": {}, "tokenize.added_tokens": ["<unused>"], "train.learning_rate": 1e-6})
    assert first_loss(project) == pytest.approx(ended_at, abs=0.005)  # One more token takes a little probability.
    config = json.loads((project.artifacts / "adapter" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == ("base", 4)
    assert config["trainable_token_indices"] == {"transformer.wte": [392, 393]}
    before, after = (load_file(each / "adapter_model.safetensors") for each in (first, project.artifacts / "adapter"))
    for name, weight in before.items():
        torch.testing.assert_close(after[name][: len(weight)], weight, rtol=0, atol=1e-4)

    with pytest.raises(UserError, match=r"model\.lora\.r: this run continues the base model's adapter.* is 4"):
        project.set({"model.lora.r": 8}).stages("snapshot")
    project.set({"model.lora.fresh": True, "train.max_steps": 1}).stages("train")
    assert "registry:loom@1" in (project.artifacts / "adapter" / "adapter_config.json").read_text()
    (base / "config.json").write_text("{}")
    with pytest.raises(UserError, match="needs the base that it was trained on, base, which has changed"):
        project.set({"model.lora": None}).set({"model.lora": {}}).stages("train")


def test_lora_exports_the_adapter_the_merged_model_or_both(project):
    logits = load(project.set({"model.lora": {}}).stages("evaluate").artifacts / "model")(IDS).logits
    perplexity, text = project.metrics("evaluate")["perplexity"], lmloom.generate(project.artifacts / "model", "The")
    retrained(project, {"model.lora.export": "merged"})
    assert [path.name for path in (project.artifacts / "adapter").iterdir()] == ["README.md"]

    project.set({"model.lora.export": "adapter"}).stages()
    assert not list(project.root.glob("registry/**/model.safetensors"))
    assert project.metrics("evaluate")["perplexity"] == perplexity
    assert lmloom.generate("registry:loom", "The", project=project.root) == text
    torch.testing.assert_close(load(project.artifacts / "model")(IDS).logits, logits, rtol=0, atol=1e-5)
    assert "version 1" in project.set({"seed": 1}).stages().metrics("publish")["reason"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.modules_to_save": ["lm_hed"]}, "no module is named `lm_hed`. Did you mean `lm_head`?"),
        ({"model.base": "data.jsonl"}, "A state dict goes in model.weights"),
        ({"model.base": "artifacts/model"}, "this run would replace"),
        ({"model.weights": "data.jsonl"}, "model.weights: .* does not load"),
        ({"model.dtype": "bf16", "train.precision": "fp32"}, "Remove either model.dtype or train.precision"),
        ({"train.no_decay": ["layernorm"]}, "no weight's name holds `layernorm`"),
        ({"train.resume_from": "nowhere"}, "does not exist"),
        (
            {"model": {"base": None, "scratch": "tiny", "weights": "own.pt"}},
            "name the tokenizer that the weights were trained with",
        ),
        ({"train.samples.prompts": ["wool " * 40]}, r"prompts\.0 is 42 tokens long, but the model reads only 32"),
        ({"train.betas": [0.9]}, "two numbers"),
    ],
)
def test_a_mistake_is_explained(project, settings, message):
    with pytest.raises(UserError, match=message):
        project.set(settings).stages("train")
