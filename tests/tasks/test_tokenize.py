import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BertTokenizer

from lmloom import generate
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_files, hash_folder
from lmloom.params.load import load
from lmloom.trainer.shards import Tokens
from tests import samples
from tests.projects import Project


def decoded(project):
    tokens = Tokens.open(project.artifacts / "tokens")
    (shard,) = tokens.split("train")
    assert isinstance(shard.tokens, np.memmap)
    tokenizer = AutoTokenizer.from_pretrained(tokens.tokenizer_folder)
    return [tokenizer.decode(ids) for ids in np.split(shard.tokens, shard.bounds[1:-1])]


def test_the_shards_hold_each_train_record_whole(project):
    project.stages("tokenize")
    assert decoded(project) == [record["text"] + "<|endoftext|>" for record in project.records("train")]


def test_a_long_conversation_is_cut_at_a_turn_or_dropped_and_counted(project):
    long = samples.sentences(0, 30)
    rows = [samples.chat("a", "b", "c", long), samples.chat(long, "b"), samples.chat("d", "e")]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    with pytest.raises(UserError, match=r"loses 9\d\.\d% of the target tokens.*Raise model\.max_length.*max_lost"):
        project.set({"split": {"test": 0, "validation": 0}, "model.max_length": 48}).stages("tokenize")
    project.set({"tokenize.max_lost": 1}).stages("tokenize")
    assert decoded(project) == [f"Human: \n{q}\n\nAssistant: \n{a}<|endoftext|>" for q, a in ("ab", "de")]
    counts = project.metrics("tokenize")["train"]
    assert (counts["cut"], counts["dropped"], counts["target_tokens"]) == (1, 1, 4)
    assert "1 train conversations were cut to 48 tokens and 1 records dropped" in project.warnings()
    assert "starts after model.max_length" in (project.artifacts / "tokens" / "dropped.jsonl").read_text()
    with pytest.raises(UserError, match="Every train record was dropped"):
        project.set({"model.max_length": 8}).stages("tokenize")


def test_the_row_length_respects_the_model(project):
    assert project.set({"model.max_length": "auto"}).stages("tokenize").metrics("tokenize")["max_length"] == 64
    with pytest.raises(UserError, match="at most 64 tokens, not 65"):
        project.set({"model.max_length": 65}).stages("tokenize")


def test_a_model_without_its_tokenizer_is_refused(project, gpt2):
    shutil.copytree(gpt2, project.root / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="saved with its tokenizer"):
        project.set({"model.base": "bare"}).stages("tokenize")


def test_a_trained_tokenizer_and_its_shards_are_the_same_bytes_in_any_folder(project, tmp_path):
    project.set({"model.base": "scratch:tiny"})
    elsewhere = Project(shutil.copytree(project.root, tmp_path / "elsewhere"))
    for output in ("snapshot", "records", "tokens"):
        assert len({hash_folder(each.stages("tokenize").artifacts / output) for each in (project, elsewhere)}) == 1


def exported_tokenizer(project):
    """Loaded as a user would, beside the base's config, whose model type could overrule the tokenizer's class."""
    folder = project.artifacts / "tokens" / "tokenizer"
    shutil.copy(f"{load(project.root / 'params.yaml')[0].model.base}/config.json", folder)
    return AutoTokenizer.from_pretrained(folder)


def first_ids(project):
    (shard,) = Tokens.open(project.artifacts / "tokens").split("train")
    return shard.tokens[: shard.bounds[1]].tolist(), project.records("train")[0]["text"]


@pytest.fixture
def bert(project):
    words = sorted(set(samples.sentences(0, 300).lower().replace(".", " ").split()))
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        ".",
        *"0123456789",
        *(f"##{n}" for n in range(10)),
        *words,
    ]
    (project.root / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    tokenizer = BertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(project.root / "bert")
    return tokenizer


@pytest.mark.parametrize("reference", ["bert", "vocab.txt", "bert/tokenizer.json"])
def test_berts_tokenizer_gives_its_own_ids_and_ends_a_text_with_sep(project, bert, reference):
    ids, text = first_ids(project.set({"tokenize.tokenizer": reference}).stages("tokenize"))
    assert ids == bert(text)["input_ids"]
    assert dict(exported_tokenizer(project)(text)) == {"input_ids": ids[:-1], "attention_mask": [1] * (len(ids) - 1)}


def test_vocab_and_merges_files_give_the_ids_of_the_tokenizer_that_they_came_from(project):
    expected = first_ids(project.stages("tokenize"))
    samples.tokenizer().backend_tokenizer.model.save(str(project.root))
    assert first_ids(project.set({"tokenize.tokenizer": "vocab.json"}).stages("tokenize")) == expected
    (project.root / "merges.txt").rename(project.root / "other.bpe")
    with pytest.raises(UserError, match="needs its merges file"):
        project.stages("tokenize")
    assert first_ids(project.set({"tokenize.merges": "other.bpe"}).stages("tokenize")) == expected


def test_a_new_tokenizer_learns_from_the_train_split_alone(project):
    samples.write_jsonl(project.root / "test.jsonl", [{"text": "zyzzyva " * 500}])
    project.set({"sources.notes.path": {"train": "data.jsonl", "test": "test.jsonl"}, "tokenize.tokenizer": "train"})
    tokenizer = exported_tokenizer(project.stages("tokenize"))
    assert (len(tokenizer.tokenize(" weaver")), len(tokenizer.tokenize("zyzzyva"))) == (1, 7)


@pytest.mark.parametrize(
    ("family", "settings", "start", "end"),
    [
        ("gpt2", {"add_bos": True}, "<s>", "<|endoftext|>"),
        ("gpt2", {"add_bos": True, "bos_token": "<go>", "eos_token": "<stop>", "pad_token": "<pad>"}, "<go>", "<stop>"),
        ("llama", {"add_bos": False, "add_eos": False}, "", ""),
        ("llama", {"bos_token": "<go>"}, "<go>", "<|endoftext|>"),
    ],
)
def test_bos_and_eos_are_the_chosen_ones_in_training_and_in_the_export(project, request, family, settings, start, end):
    project.set({"model.base": str(request.getfixturevalue(family)), "tokenize": settings}).stages("tokenize")
    (ids, text), tokenizer = first_ids(project), exported_tokenizer(project)
    assert tokenizer.decode(ids) == start + text + end
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == start + text
    assert tokenizer.pad_token == settings.get("pad_token", "<|endoftext|>")


def test_an_added_token_is_one_token_in_text_and_a_special_one_stays_text(project):
    samples.write_jsonl(project.root / "data.jsonl", [{"text": "a<sku>b<|mark|>"}])
    project.set(
        {"tokenize": {"added_tokens": ["<sku>"], "special_tokens": ["<|mark|>"]}, "split": {"test": 0, "validation": 0}}
    )
    ids, tokenizer = first_ids(project.stages("tokenize"))[0], exported_tokenizer(project)
    assert [tokenizer.convert_tokens_to_ids(token) in ids for token in ("<sku>", "<|mark|>")] == [True, False]


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}", "no token ends an answer"),
        (samples.CHATML.partition("{% if add")[0], "ignores add_generation_prompt"),
        (samples.CHATML.replace("in messages", "in messages if m.role != 'system'"), "leaves out system turns, in 3"),
    ],
)
def test_the_run_says_what_a_template_cannot_do(project, template, warning):
    rows = [[{"role": "system", "content": "Be brief."}, *samples.chat("a", str(n))] for n in range(3)]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    (project.root / "chat.jinja").write_bytes(template.encode("utf-8-sig"))
    project.set({"tokenize.template": "chat.jinja", "model.max_length": 64, "split": {"test": 0, "validation": 0}})
    assert warning in project.stages("tokenize").warnings()
    assert exported_tokenizer(project).chat_template == template


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "chatmll"}, "Did you mean `chatml`"),
        ({"template": "data.jsonl"}, "not a Jinja template"),
        ({"tokenizer": "missing.json"}, "there is no file"),
        ({"tokenizer": "data.jsonl"}, "does not load"),
        ({"tokenizer": "train", "add_bos": True}, "has no BOS"),
    ],
)
def test_a_tokenizer_or_template_that_cannot_be_used_is_named(project, settings, message):
    with pytest.raises(UserError, match=message):
        project.set({"tokenize": settings}).stages("tokenize")


@pytest.mark.slow
def test_gpt2_trains_with_berts_tokenizer_and_can_make_only_its_tokens(project, bert):
    project.set({"tokenize.tokenizer": "bert", "train.max_steps": 20}).stages()
    folder = project.artifacts / "model"
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.get_output_embeddings().out_features == model.config.vocab_size == len(bert)
    assert model.generation_config.eos_token_id == model.config.eos_token_id == bert.sep_token_id
    assert project.metrics("evaluate")["perplexity"] < len(bert) / 2
    assert generate(folder, "The weaver", max_new_tokens=3).startswith("the weaver")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.exhaustive
def test_lora_learns_new_tokens_and_its_adapter_and_merged_model_agree(project, request, family):
    base = request.getfixturevalue(family)
    (project.root / "chat.jinja").write_text(samples.CHATML.replace("im_", "turn_"))
    samples.write_jsonl(project.root / "data.jsonl", [samples.chat(f"{n}?", "<sku>") for n in range(60)])
    project.set({"model": {"base": str(base), "lora": {}}, "train": {"max_steps": 40, "learning_rate": 0.03}})
    project.set({"tokenize": {"template": "chat.jinja", "added_tokens": [*(f"<{n}>" for n in range(9)), "<sku>"]}})
    project.stages("train")

    merged, tokenizer = (
        kind.from_pretrained(project.artifacts / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(samples.chat("77?"), add_generation_prompt=True, return_tensors="pt")
    reply = merged.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "<sku><|turn_end|>"
    original = AutoModelForCausalLM.from_pretrained(base)
    original.resize_token_embeddings(len(tokenizer))
    adapted = PeftModel.from_pretrained(original, project.artifacts / "adapter").eval()
    torch.testing.assert_close(adapted(**prompt).logits, merged(**prompt).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_base_without_a_tokenizer_trains_with_a_given_one_and_goes_unscored(project, gpt2):
    shutil.copytree(gpt2, project.root / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    project.set({"model.base": "bare", "tokenize.tokenizer": str(gpt2)}).stages("evaluate")
    assert project.metrics("evaluate")["base"] is None
    assert "The base is not scored" in project.warnings()


def test_the_tokens_do_not_depend_on_whether_the_hub_is_switched_off(project, monkeypatch):
    offline = hash_files(project.stages("tokenize").artifacts / "tokens")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # The base is a folder.
    assert hash_files(project.stages("tokenize").artifacts / "tokens") == offline
