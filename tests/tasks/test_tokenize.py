import shutil

import numpy as np
import pytest
from transformers import AutoTokenizer

from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder
from lmloom.trainer.shards import Tokens
from tests import samples
from tests.projects import Project


def decoded(project):
    tokens = Tokens(project.artifacts / "tokens")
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
    project.set({"split": {"test": 0, "validation": 0}, "model.max_length": 48}).stages("tokenize")
    assert decoded(project) == [f"Human: \n{q}\n\nAssistant: \n{a}<|endoftext|>" for q, a in ("ab", "de")]
    counts = project.metrics("tokenize")["train"]
    assert (counts["cut"], counts["dropped"], counts["target_tokens"]) == (1, 1, 4)
    assert "raise model.max_length" in project.warnings()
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
