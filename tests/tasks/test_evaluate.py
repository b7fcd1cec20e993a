import math
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import samples


def evaluated(project, model):
    """Puts a ready model where the train stage would."""
    project.stages("tokenize")
    shutil.copytree(model, project.artifacts / "model")
    (project.artifacts / "metrics" / "train.json").write_text("{}")
    return project.stages("evaluate", start="evaluate").metrics("evaluate")


@torch.no_grad()
def token_by_token(model, ids, first, window, stride):
    """One forward pass for each token, from the start of the first window that reaches it."""
    total = 0.0
    for at in range(first, len(ids)):
        start = next(start for start in range(0, at, min(stride, window - 1)) if at < start + window)
        total -= model(torch.tensor([ids[start:at]])).logits[0, -1].log_softmax(0)[ids[at]].item()
    return total


@pytest.mark.parametrize("stride", [5, 16])
def test_perplexity_is_token_weighted_over_sliding_windows(project, tmp_path, stride):
    model, tokenizer = samples.model("gpt2", initializer_range=0.3), samples.tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "sharp")
    metrics = evaluated(project.set({"evaluate": {"max_length": 16, "stride": stride}}), tmp_path / "sharp")

    texts = [record["text"] for record in project.records("test")]
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    losses = [token_by_token(model, ids, 1, 16, stride) for ids in documents]
    assert max(map(len, documents)) > 32
    assert pq.read_table(project.artifacts / "scores" / "model.parquet")["loss"].to_pylist() == pytest.approx(
        losses, rel=1e-5
    )
    assert metrics["scored_tokens"] == metrics["base"]["scored_tokens"] == sum(len(ids) - 1 for ids in documents)
    assert metrics["perplexity"] == pytest.approx(math.exp(sum(losses) / metrics["scored_tokens"]), rel=1e-5)
    assert metrics["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / len("".join(texts)), rel=1e-5)
    assert metrics["base"]["perplexity"] == pytest.approx(400, rel=0.1)  # The base guesses among 400 tokens.


def test_a_chat_is_scored_on_its_answer_in_the_models_own_template(project, llama):
    rows = samples.chats(40)
    samples.write_jsonl(project.root / "data.jsonl", rows)
    samples.write_jsonl(project.root / "test.jsonl", rows[:3])
    project.set({"model.max_length": 64, "sources.notes.path": {"train": "data.jsonl", "test": "test.jsonl"}})
    metrics = evaluated(project, llama)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    loss = count = 0
    for row in rows[:3]:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]  # A newline follows the end token.
        loss, count = loss + token_by_token(model, ids, len(prompt), 64, 32), count + len(ids) - len(prompt)
    assert metrics["scored_tokens"] == count
    assert metrics["perplexity"] == pytest.approx(math.exp(loss / count), rel=1e-5)
