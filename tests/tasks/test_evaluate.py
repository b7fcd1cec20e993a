import json
import math
import shutil
import statistics
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom.trainer.inference.score import Scorer
from lmloom.trainer.model.loading import save_pretrained
from tests import samples
from tests.projects import Project

pytestmark = pytest.mark.usefixtures("in_process")


def evaluated(project, model):
    """Puts a ready model where the train stage would."""
    shutil.rmtree(project.artifacts, ignore_errors=True)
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
    save_pretrained(model, tmp_path / "sharp")
    tokenizer.save_pretrained(tmp_path / "sharp")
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


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharp")
    model = samples.model("gpt2", initializer_range=0.3, max_position_embeddings=1024)
    commonest = statistics.mode(samples.tokenizer().encode(samples.sentences(0, 200)))
    model.transformer.ln_f.bias.data = 4 * model.lm_head.weight.data[commonest]  # So that some guesses are right.
    save_pretrained(model, folder)
    samples.tokenizer().save_pretrained(folder)
    return folder, model, samples.tokenizer()


@torch.no_grad()
def by_windows(model, ids, window, stride):
    """Each token's loss and hit, from the first window that reaches it. A window's first token has none."""
    seen = {}
    for start in range(0, len(ids), stride):
        part = torch.tensor(ids[start : start + window])
        logits = model(part[None]).logits[0, :-1].log_softmax(1)
        for at, (row, target) in enumerate(zip(logits, part[1:], strict=True), start + 1):
            seen.setdefault(at, (-row[target].item(), row.argmax() == target))
    return len(seen), sum(loss for loss, _ in seen.values()), sum(bool(hit) for _, hit in seen.values())


@pytest.mark.parametrize("stride", [1024, 512])
def test_every_token_of_a_document_just_over_the_window_is_scored_once(sharp, tmp_path, stride):
    folder, model, tokenizer = sharp
    text = tokenizer.decode(tokenizer.encode(samples.sentences(0, 200))[:1029])
    ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    count, loss, hits = by_windows(model, ids, 1024, min(stride, 1023))
    figures = lmloom.evaluate(folder, samples.write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), stride=stride)
    assert (len(ids), count, figures["scored_tokens"]) == (1030, 1029, 1029)
    assert figures["perplexity"] == pytest.approx(math.exp(loss / count), rel=1e-5)
    assert figures["word_perplexity"] == pytest.approx(math.exp(loss / len(text.split())), rel=1e-4)
    assert figures["token_accuracy"] == hits / count > 0
    assert figures["protocol"].items() >= {"window": 1024, "stride": stride, "bos": False, "precision": "fp32"}.items()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_figure_depends_on_neither_the_batch_size_nor_the_processes(sharp, tmp_path):
    folder, model, tokenizer = sharp
    rows = samples.texts(7, start=2)
    file, project = samples.write_jsonl(tmp_path / "seven.jsonl", rows), Project(tmp_path)
    counts, losses, _ = zip(
        *(by_windows(model, [*tokenizer.encode(row["text"]), 0], 16, 8) for row in rows), strict=True
    )
    results = [lmloom.evaluate(folder, file, max_length=16, batch_size=size) for size in (1, 3, 100)]
    options = ["--max-length", 16, "--batch-size", 2, "--workers", 2, "--json"]
    with project.start("lmloom", "evaluate", folder, file.name, *options, errors=subprocess.DEVNULL) as command:
        results.append(json.load(command.stdout))
    for figures in results:
        assert (figures["documents"], figures["scored_tokens"]) == (7, sum(counts))
        assert figures["perplexity"] == pytest.approx(math.exp(sum(losses) / sum(counts)), rel=1e-6)
        assert figures["protocol"] == results[0]["protocol"]


@pytest.mark.parametrize("stride", [32, 10])
def test_joined_reads_the_hubs_rows_as_one_stream(sharp, tmp_path, stride):
    folder, model, tokenizer = sharp
    rows = ["", " = The weaver = \n", "", *(f" {samples.sentences(n, 3)} \n" for n in range(5)), ""]
    (tmp_path / "wiki.raw").write_text("".join(row or " \n" for row in rows))
    (tmp_path / "windows.txt").write_text("".join(row or "\n" for row in rows), "utf-16", newline="\r\n")
    pq.write_table(pa.table({"text": rows}), tmp_path / "wiki.parquet")
    count, loss, _ = by_windows(model, tokenizer.encode("\n\n".join(rows)), 32, stride)
    for name in ("wiki.raw", "windows.txt", "wiki.parquet"):
        figures = lmloom.evaluate(folder, tmp_path / name, protocol="joined", max_length=32, stride=stride)
        assert (figures["scored_tokens"], figures["protocol"]["method"]) == (count, "joined")
        assert figures["perplexity"] == pytest.approx(math.exp(loss / count), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nowhere.txt", {}, "^FILE: no file matches"),
        ("empty.txt", {}, "holds nothing that this model can score"),
        ("chats.jsonl", {"protocol": "joined"}, "chats.jsonl:1: it has no text"),
        ("chats.jsonl", {"protocol": "joint"}, "Did you mean `joined`"),
        ("chats.jsonl", {"max_length": 65}, "^--max-length: .* at most 64"),
        ("chats.jsonl", {"stride": 65}, "^--stride: .* would skip tokens"),
        ("chats.jsonl", {"batch_size": 0}, "^--batch-size: expected"),
        ("chats.jsonl", {"source": {"fields.txt": "body"}}, "^--set fields.txt: unknown key"),
    ],
)
def test_a_mistake_in_evaluating_a_file_is_explained(gpt2, tmp_path, name, options, message):
    samples.write_jsonl(tmp_path / "chats.jsonl", samples.chats(2))
    (tmp_path / "empty.txt").touch()
    with pytest.raises(lmloom.UserError, match=message):
        lmloom.evaluate(gpt2, name, project=tmp_path, **options)


def test_a_source_that_is_only_evaluated_has_its_own_figures_and_is_never_trained(project, gpt2):
    before = evaluated(project, gpt2)
    general = samples.write_jsonl(project.root / "general.jsonl", samples.texts(12, start=500))
    project.set({"sources.general": {"path": "general.jsonl", "evaluate_only": True}})
    metrics = evaluated(project, gpt2)
    assert {record["source"] for split in ("train", "validation") for record in project.records(split)} == {"notes"}
    assert metrics["perplexity"] == metrics["sources"]["notes"]["perplexity"] == pytest.approx(before["perplexity"])
    alone = lmloom.evaluate(gpt2, general, max_length=32)
    assert metrics["base"]["sources"]["general"] == pytest.approx(
        {name: alone[name] for name in metrics["sources"]["general"]}
    )
    assert metrics["protocol"]["data"] == metrics["base"]["protocol"]["data"] != before["protocol"]["data"]


def test_a_model_is_scored_only_on_records_that_are_new_to_it(project, gpt2, monkeypatch):
    scored, score = [], Scorer.score
    monkeypatch.setattr(
        Scorer, "score", lambda self, shard, *rest: scored.append(len(shard.records)) or score(self, shard, *rest)
    )
    counts = []
    for rows in (60, 60, 90):
        samples.write_jsonl(project.root / "data.jsonl", samples.texts(rows))
        metrics = evaluated(project, gpt2)
        counts.append(metrics["documents"])
        assert metrics["base"]["perplexity"] == pytest.approx(metrics["perplexity"], rel=1e-6)
    assert scored == [counts[0]] * 2 + [counts[2] - counts[0]] * 2


def test_a_chat_is_scored_on_its_answer_in_the_models_own_template(project, llama):
    rows = samples.chats(40)
    samples.write_jsonl(project.root / "data.jsonl", rows)
    samples.write_jsonl(project.root / "test.jsonl", rows[:3])
    project.set({"model.max_length": 64, "sources.notes.path": {"train": "data.jsonl", "test": "test.jsonl"}})
    metrics = evaluated(project.set({"evaluate.answers.max_new_tokens": 2}), llama)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    loss = count = 0
    for row in rows[:3]:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]  # A newline follows the end token.
        loss, count = loss + token_by_token(model, ids, len(prompt), 64, 32), count + len(ids) - len(prompt)
    assert metrics["scored_tokens"] == count
    assert metrics["perplexity"] == pytest.approx(math.exp(loss / count), rel=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "holds no text"), ('{"text": "a b"}\n{"body": "c"}\n', r"a\.jsonl:2: it has no text"), ("a", "nothing")],
)
def test_a_file_that_cannot_be_joined_is_refused_with_its_line(gpt2, tmp_path, content, message):
    (file := tmp_path / ("a.txt" if content == "a" else "a.jsonl")).write_text(content)
    with pytest.raises(lmloom.UserError, match=message):
        lmloom.evaluate(gpt2, file, protocol="joined")


@pytest.mark.parametrize("prompts", [[], ["What of wool?"]])
def test_the_reports_samples_follow_the_system_prompt_of_the_training(project, llama, prompts):
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(40))
    drawing = {"prompts": prompts, "max_new_tokens": 6, "temperature": 0}
    project.set({"model": {"base": str(llama), "max_length": 64}, "sources.notes.system": "Speak of linen."})
    model = samples.model("llama", initializer_range=0.5)  # Its words depend on all the prompt.
    save_pretrained(model, folder := shutil.copytree(llama, project.root / "sharp"))
    evaluated(project.set({"train.samples": drawing, "evaluate.answers.max_records": 0}), folder)
    sample = json.loads((project.artifacts / "scores" / "samples.json").read_text())["samples"][0]
    tokenizer = AutoTokenizer.from_pretrained(llama)

    def reply(*system):
        turns = [*system, {"role": "user", "content": sample["prompt"]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        new = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    assert sample["model"] == reply({"role": "system", "content": "Speak of linen."}) != reply()
