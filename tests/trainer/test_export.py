"""An export keeps what was learnt, and loads wherever its base does."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

import lmloom
from lmloom import UserError
from lmloom.base.errors import LmloomError
from lmloom.trainer.export.exporters import EXPORTERS
from tests import samples
from tests.variants import variants

pytestmark = pytest.mark.usefixtures("in_process")
IDS = torch.arange(30)[None]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.fixture
def project(project):
    """Two steps are enough to have something to export."""
    return project.set({"train.max_steps": 2})


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def read(path):
    return json.loads(path.read_text())


def first_loss(project):
    return project.set({"train.validation.steps": 100}).stages("train").steps("validation")[0]["loss"]


def save_base(project, model):
    model.save_pretrained(project.root / "base")
    samples.tokenizer().save_pretrained(project.root / "base")
    project.set({"model.base": "base"})
    return project.root / "base"


@pytest.mark.parametrize("lora", [None, {"modules_to_save": ["lm_head"]}, *variants({"export": "adapter"})])
def test_a_change_that_16_bits_would_lose_is_exported_in_fp32(project, lora):
    base = save_base(project, samples.model("llama").bfloat16())
    project.set({"model.lora": lora, "train.max_steps": 6, "train.learning_rate": 1e-6, "publish.promote": "always"})
    project.stages()
    last, trained = project.checkpoints()[6], load(base, dtype=torch.float32)
    if lora:
        trained = PeftModel.from_pretrained(trained, project.artifacts / "adapter").merge_and_unload()
    else:
        trained.load_state_dict(torch.load(last / "state-0.pt")["weight"])
    exported = lmloom.export(last, project.root / "out", project=project.root)
    models = [lmloom.load(project=project.root)[0], *([] if lora == {"export": "adapter"} else [load(exported)])]
    for model in models:
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=1e-8)
    assert "rounding" not in project.warnings()


@pytest.mark.parametrize("lora", [None, {}])
def test_a_change_that_16_bits_can_hold_is_exported_in_them(project, lora):
    save_base(project, samples.model("llama").bfloat16())
    project.set({"model.lora": lora, "train.max_steps": 6}).stages("train")
    assert load(project.artifacts / "model").dtype == torch.bfloat16


def test_the_modules_of_an_adapter_are_not_written_in_the_order_of_their_hashes(project):
    save_base(project, samples.model("llama"))
    config = read(project.set({"model.lora": {}}).stages("train").artifacts / "adapter" / "adapter_config.json")
    assert len(config["target_modules"]) >= 7
    assert config["target_modules"] == sorted(config["target_modules"])


@pytest.mark.parametrize(
    ("settings", "is_base_old"),
    [({}, True), ({"model.lora": {}}, True), ({"model.weights": "base/model.safetensors"}, True), ({}, False)],
)
def test_the_config_has_the_names_that_transformers_4_reads(project, settings, is_base_old):
    scaling = {"rope_type": "linear", "factor": 2.0}
    base = save_base(project, samples.model("llama", rope_parameters={**scaling, "rope_theta": 1e5}).bfloat16())
    older = {"rope_theta": 1e5, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    if is_base_old:
        config = {
            key: each for key, each in read(base / "config.json").items() if key not in ("dtype", "rope_parameters")
        }
        (base / "config.json").write_text(json.dumps(config | older))
    project.set({**settings, "tokenize.added_tokens": [f"<{n}>" for n in range(20)], "train.learning_rate": 1e-6})
    folder = project.stages("train").artifacts / "model"
    config, weights = read(folder / "config.json"), load_file(folder / "model.safetensors")["lm_head.weight"]
    assert (config["rope_theta"], config["rope_scaling"]) == (1e5, scaling)
    assert (f"torch.{config['torch_dtype']}", config["vocab_size"]) == (str(weights.dtype), len(weights))
    assert AutoConfig.from_pretrained(folder).rope_parameters == AutoConfig.from_pretrained(base).rope_parameters


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"tokenize.added_tokens": ["red wool"]}, "GPT2Tokenizer"),
        ({"tokenize.added_tokens": ["red wool"], "model.lora": {}}, "GPT2Tokenizer"),
        ({"tokenize.template": "plain"}, "GPT2Tokenizer"),
        ({"tokenize.pad_token": "<pad>"}, "PreTrainedTokenizerFast"),
    ],
)
def test_a_changed_tokenizer_is_spelt_as_transformers_4_reads_it(project, settings, kind):
    base = save_base(project, samples.model("llama"))
    Tokenizer.from_file(str(base / "tokenizer.json")).model.save(str(base))
    markers = ["<|im_start|>", "<|im_end|>"]
    GPT2Tokenizer(str(base / "vocab.json"), str(base / "merges.txt"), extra_special_tokens=markers).save_pretrained(
        base
    )
    own = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": markers, "chat_template": samples.CHATML}
    (base / "tokenizer_config.json").write_text(json.dumps(own))
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(40))
    folder = project.set({"model.max_length": 64, **settings}).stages("train").artifacts / "model"

    config = read(folder / "tokenizer_config.json")
    trained, exported = map(AutoTokenizer.from_pretrained, (project.artifacts / "tokens" / "tokenizer", folder))
    assert (config["tokenizer_class"], config["chat_template"]) == (kind, trained.chat_template)
    assert not isinstance(config.get("extra_special_tokens"), list)
    assert {
        each["content"]: int(at) for at, each in config["added_tokens_decoder"].items()
    } == trained.get_added_vocab()
    assert all((folder / name).read_bytes() == (base / name).read_bytes() for name in ("vocab.json", "merges.txt"))
    chat = samples.chat("Who sells red wool?", "A dyer")
    assert exported.apply_chat_template(chat) == trained.apply_chat_template(chat)
    assert (exported("red wool"), exported.special_tokens_map) == (trained("red wool"), trained.special_tokens_map)


@pytest.mark.parametrize("lora", [None, {}])
def test_an_adapter_beside_the_merged_weights_is_not_applied_again(project, lora):
    adapted = get_peft_model(samples.model("llama"), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(project.root / "adapter")
    base = save_base(project, adapted.merge_and_unload())
    alone = first_loss(project.set({"model.lora": lora})), project.weights()
    shutil.copytree(project.root / "adapter", base, dirs_exist_ok=True)
    assert (first_loss(project), project.weights()) == alone
    assert not list(project.artifacts.glob("model/adapter*"))
    (base / "model.safetensors").unlink()
    with pytest.raises(UserError, match="adapter that is not merged"):
        project.stages("snapshot")


@pytest.mark.parametrize("lora", [None, {"export": "adapter"}, *variants({})])
def test_a_stored_head_that_the_config_calls_tied_outlives_added_tokens(project, lora):
    model = samples.model("llama")
    base = save_base(project, model)
    (base / "config.json").write_text(json.dumps(read(base / "config.json") | {"tie_word_embeddings": True}))
    project.set({"model.lora": lora, "tokenize.added_tokens": [f"<{n}>" for n in range(20)]})
    project.set({"train.learning_rate": 1e-7, "publish.promote": "always"}).stages()
    exported = lmloom.load(project=project.root)[0]
    torch.testing.assert_close(exported(IDS).logits[..., :390], model(IDS).logits[..., :390], rtol=0, atol=1e-4)
    assert not exported.config.tie_word_embeddings


@pytest.mark.parametrize("rename", ["_orig_mod.{}".format, lambda name: name.replace(".mlp.", "._orig_mod.mlp.")])
def test_the_weights_of_a_compiled_model_load_and_are_exported_under_plain_names(project, rename):
    path = save_base(project, samples.model("llama")) / "model.safetensors"
    plain = project.stages("train").weights()
    save_file({rename(name): each.clone() for name, each in load_file(path).items()}, path)
    assert project.stages("train").weights() == plain


@pytest.mark.parametrize("lora", [{}, *variants(None)])
def test_an_added_exporter_finds_the_whole_model_and_its_failure_leaves_nothing(project, monkeypatch, lora):
    def write_size(saved, folder):
        (folder / "size").write_text(str(load(saved.exports["model"]).num_parameters()))

    last = project.set({"model.lora": lora}).stages("train").checkpoints()[2]
    monkeypatch.setitem(EXPORTERS, "sized", write_size)
    model = lmloom.export(last, project.root / "out", project=project.root)
    assert sorted(path.name for path in model.parent.iterdir()) == [".gitignore", "adapter", "model", "sized"]
    assert int((model.parent / "sized" / "size").read_text()) == load(model).num_parameters()
    monkeypatch.setitem(EXPORTERS, "sized", lambda saved, folder: 1 / 0)
    with pytest.raises(LmloomError, match="ZeroDivisionError"):
        project.set({"seed": 1}).stages("train")
    assert not [path for pattern in ("model", "adapter", ".*.partial") for path in project.artifacts.glob(pattern)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text(POINTER), "is a Git LFS pointer.*Run `git lfs pull`"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: path.unlink(), "is missing"),
    ],
)
def test_weights_that_would_not_load_are_named_by_check_and_by_the_first_stage(project, damage, message):
    base = save_base(project, samples.model("llama"))
    (base / "model.safetensors").unlink()
    samples.model("llama").save_pretrained(base, max_shard_size="100kB")
    (base / "pytorch_model.bin").write_text(POINTER)
    project.stages("snapshot")
    damage(shard := max(base.glob("model-*.safetensors")))
    with pytest.raises(UserError, match=f"model.base: .*{shard.name} {message}") as caught:
        project.stages("snapshot")
    assert [each.message for each in lmloom.check(project.root) if each.error] == [str(caught.value)]
