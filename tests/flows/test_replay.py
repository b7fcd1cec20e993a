"""Retrainings that train on the new records and a sample of the old ones. The stages run in this process."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lmloom
from lmloom.base.workspace import Workspace
from lmloom.data.records import read_file
from lmloom.params.load import load
from lmloom.trainer.data.shards import Tokens
from tests import samples
from tests.flows.test_retrain import attempt, rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


def tokenized(run):
    """The number of tokens of each record that the run trains on, by its id."""
    tokens, found = Tokens.open(run.artifacts / "tokens"), {}
    for entry, shard in zip(tokens.shards["train"], tokens.split("train"), strict=True):
        records = read_file(run.artifacts / "records" / "train" / f"{entry['name']}.parquet")
        found |= {records[row].id: int(size) for row, size in zip(shard.records, np.diff(shard.bounds), strict=True)}
    return found


def train_ids(run):
    return {each["id"] for each in run.records("train")}


def retokenized(project, changes):
    """Starts a retraining, and leaves no memory of it."""
    run = project.workspace("night")
    (run.root / "params.yaml").write_text((project.set(changes).root / "params.yaml").read_text())
    return tokenized(run.stages("tokenize"))


@pytest.fixture
def night(project):
    """The workspace of a first retraining, which has trained on all records."""
    samples.write_jsonl(project.root / "data.jsonl", rows(range(200)))
    project.set({"retrain.replay": 1.0, "publish.promote": "always", "train.max_steps": 10})
    assert attempt(project, "publish") is None
    run = project.workspace("night")
    assert set(tokenized(run)) == train_ids(run)
    return run


def test_nights_train_on_what_is_new_until_a_record_is_forgotten(project, night):
    data, registry, seen = project.root / "data.jsonl", lmloom.Registry(project.root), train_ids(night)
    edited, samples_drawn = min(seen), []
    for version, count in ((2, 215), (3, 230)):
        samples.write_jsonl(data, rows(range(count), edited=[int(edited)]))
        assert attempt(project, "publish") is None
        new, trained = train_ids(night) - seen | ({edited} if version == 2 else set()), tokenized(night)
        old = {name: size for name, size in trained.items() if name not in new}
        new_tokens = sum(trained[name] for name in new)
        assert new_tokens <= sum(old.values()) < new_tokens + max(old.values())
        assert night.metrics("tokenize")["replay"] == {
            "version": version - 1,
            "new_records": len(new),
            "new_tokens": new_tokens,
            "old_records": len(old),
            "old_tokens": sum(old.values()),
            "left_out": len(train_ids(night)) - len(trained),
        }
        assert registry.show()["base"]["reference"] == f"registry:loom@{version - 1}"
        folder = project.root / "registry" / "loom" / "versions" / str(version)
        assert f"on {len(trained)} records" in (card := (folder / "README.md").read_text()) and "is 70% its" in card
        assert "retrain.blend: 0.7" in (folder / "report.html").read_text()
        assert night.metrics("train")["steps"] == 2  # Of `max_steps: 10`, for a seventh of the text.
        assert night.metrics("evaluate")["documents"] == len([e for e in night.records("test") if not e["near_copy"]])
        seen = train_ids(night)
        samples_drawn.append(set(old))
    assert len(samples_drawn[0] & samples_drawn[1]) < len(samples_drawn[0]) / 2
    again = lmloom.reproduce(3, project=project.root)
    assert (again["identical"], again["same_tokens"]) == (True, True)

    samples.write_jsonl(data, rows(range(5, 230), edited=[int(edited)]))
    assert "No train record is new to version 3" in attempt(project, "publish")

    # Version 3 has this record only from its ancestors.
    lmloom.forget(max(seen - set(trained) - {str(n) for n in range(5)}), project=project.root)
    assert attempt(project, "publish") is None
    assert set(tokenized(night)) == train_ids(night)
    assert registry.show()["base"]["reference"] == load(project.root / "params.yaml")[0].model.base

    registry.promote(3)
    with pytest.raises(lmloom.UserError, match="loom@3 has learnt from forgotten records, so no retraining goes on"):
        attempt(project.set({"model.base": "registry:loom"}))


@pytest.mark.preloaded
def test_the_sample_follows_the_seed_the_ratio_and_the_mixture_and_not_the_files_order(project, night):
    seen = train_ids(night)
    data = samples.write_jsonl(project.root / "data.jsonl", rows(range(215)))
    first = retokenized(project, {})
    new = train_ids(night) - seen
    samples.write_jsonl(data, rows(range(215))[::-1])
    assert retokenized(project, {}) == first
    shutil.rmtree(night.artifacts / "tokens")
    night.call("lmloom", "stage", "tokenize")  # Python hashes strings differently in each process.
    assert tokenized(night) == first
    assert set(retokenized(project, {"retrain.replay": 2})) > set(first)
    assert set(retokenized(project, {"retrain.replay": 0})) == new
    assert set(retokenized(project, {"retrain.replay": 100})) == train_ids(night)
    assert new < set(retokenized(project, {"retrain.replay": 1, "seed": 7})) != set(first)

    sources = {name: {"path": f"{name}.jsonl"} for name in ("notes", "more", "unused")}
    for name, numbers in zip(sources, ([*range(100), *range(200, 260)], range(100, 190), range(190, 200)), strict=True):
        samples.write_jsonl(project.root / f"{name}.jsonl", rows(numbers))
    mixed = retokenized(project, {"sources": sources, "train.mixture": {"notes": 1, "more": 3, "unused": 0}})
    notes, more, unused, new_tokens = (
        sum(size for name, size in mixed.items() if low <= int(name) < high)
        for low, high in ((0, 100), (100, 190), (190, 200), (200, 260))
    )
    assert 0 <= notes - new_tokens / 4 < max(mixed.values()) > more - 3 * new_tokens / 4 >= 0 == unused
    assert "mixture" not in json.loads(Workspace.at(night.root).pinned("train").read_text())["train"]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "a new adapter"])
def test_the_new_model_lies_between_production_and_the_trained_model(project, night, lora):
    def weights(changes):
        (night.root / "params.yaml").write_text((project.set(changes).root / "params.yaml").read_text())
        folder = night.stages("train").artifacts
        return load_file(folder / ("model/model.safetensors" if lora is None else "adapter/adapter_model.safetensors"))

    samples.write_jsonl(project.root / "data.jsonl", rows(range(215)))
    production = load_file(night.artifacts / "model" / "model.safetensors")
    blended, trained = weights({"model.lora": lora}), weights({"retrain.blend": 1})
    for name, ended in trained.items():
        if lora is None or "lora_B" in name:
            begun = production[name] if lora is None else torch.zeros_like(ended)
            torch.testing.assert_close(blended[name], 0.3 * begun + 0.7 * ended, atol=1e-6, rtol=0)
        else:  # The export draws the same first values as the run did, and two steps move none by more than this.
            torch.testing.assert_close(blended[name], ended, atol=0.3 * 2 * 0.003, rtol=0)
    assert max((blended[name] - trained[name]).abs().max() for name in trained) > 1e-3


def test_a_night_whose_new_records_are_all_dropped_is_skipped(project, night):
    long = [{"_id": n, "messages": samples.chat("Why? " * 30, f"{n}.")} for n in range(200, 204)]
    samples.write_jsonl(project.root / "data.jsonl", rows(range(200)) + long)
    assert "Every train record that is new to version 1 was dropped" in attempt(project, "publish")
    assert "its first answer starts after model.max_length" in night.warnings()
    with pytest.raises(lmloom.UserError, match="new to version 1 was dropped"):
        night.stages("train", start="train")


def test_replay_means_starting_from_production(project):
    assert load(project.root / "params.yaml", {"retrain.replay": 0})[0].retrain.start_from == "production"
    assert load(project.root / "params.yaml")[0].retrain.start_from == "base"
    with pytest.raises(lmloom.UserError, match=r"retrain\.replay: a replay goes on from production"):
        project.set({"retrain": {"replay": 1, "start_from": "base"}})
