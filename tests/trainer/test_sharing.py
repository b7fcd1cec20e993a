"""Whole runs with and without shared prefixes."""

from dataclasses import replace

import pytest

from lmloom.base.errors import Interrupted
from lmloom.trainer import loop
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.model.costs import Costs
from tests import samples
from tests.projects import Project
from tests.trainer.ranks import on_ranks, retrained, train_and_record, variant
from tests.trainer.test_strategies import STRATEGIES
from tests.trainer.trees import random_trees

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
SETTINGS = {"train.max_steps": 3, "train.global_batch_size": 6, "train.learning_rate": 0.003, "model.max_length": 64}
ON_TWO_RANKS = [name for name in list(STRATEGIES)[3:] if "compiled" not in name]


def with_trees(folder, base, seed, settings):
    """A project whose tokens have been replaced by random trees."""
    project = Project.create(folder, base).set(SETTINGS | settings)
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(40))
    tokens = Tokens.open(project.stages("tokenize").artifacts / "tokens")
    for split, count in {"train": 40, "validation": 12}.items():
        (shard,) = tokens.shards[split]
        samples.shard(random_trees(seed, longest=64, count=count)).save(tokens.folder / split / shard["name"])
    return project


def figures(project):
    steps = [row[name] for row in project.steps() for name in ("loss", "grad_norm", "token_accuracy")]
    return [*steps, project.metrics("train")["validation_loss"]]


@pytest.mark.parametrize(
    ("strategies", "seeds"),
    [(["ddp", "fsdp-recomputed"], [0, 1]), pytest.param(ON_TWO_RANKS, [2, 3], marks=pytest.mark.exhaustive)],
)
def test_every_strategy_trains_random_trees_as_it_trains_documents_apart(tmp_path, llama, strategies, seeds):
    apart, shared, calls = {}, [], []
    for seed in seeds:
        lora = {"model.lora": {} if seed % 2 else None, "train.micro_batch_size": 1 + seed % 2}
        project = with_trees(tmp_path / f"trees{seed}", llama, seed, lora)
        apart[seed], job = variant(project, "apart", {"train.share_prefixes": False})
        calls.append((train_and_record, job))
        for name in strategies:
            other, job = variant(project, name, STRATEGIES[name])
            shared.append((seed, other))
            calls.append((train_and_record, job))
    on_ranks(2, calls)
    for seed, project in shared:
        assert figures(project) == pytest.approx(figures(apart[seed]), rel=1e-4), project.root.name
        ours, theirs = project.metrics("train"), apart[seed].metrics("train")
        assert ours["computed_tokens"] < 0.9 * ours["input_tokens"]
        assert theirs["computed_tokens"] == theirs["input_tokens"] == ours["input_tokens"]


@pytest.mark.parametrize("began_with", ["auto", False])
def test_a_resumed_run_shares_as_it_began(tmp_path, llama, in_process, began_with):
    project = Project.create(tmp_path / "project", llama).set(SETTINGS | {"model.dropout": 0.1})
    project.set({"train.share_prefixes": began_with, "train.checkpoint.steps": 2, "train.micro_batch_size": 2})
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(40))
    unbroken, metrics = project.stages("train").steps(), project.metrics("train")
    assert (
        (metrics["computed_tokens"] < metrics["input_tokens"]) == metrics["rules"]["share_prefixes"] == bool(began_with)
    )

    def cut_off(run, step, data, take=loop._Run._step):
        if step == 3:
            raise Interrupted("Interrupted.")
        return take(run, step, data)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(loop._Run, "_step", cut_off)
        retrained(project)
    retrained(project, {"train.share_prefixes": not began_with})
    assert project.metrics("train")["resumed_from_step"] == 2
    assert project.steps() == unbroken
    assert "shared prefixes, as it began" in project.messages("info")


def test_micro_batches_grow_to_hold_a_shared_prefix_and_the_estimate_counts_the_saving(
    tmp_path, llama, in_process, monkeypatch
):
    monkeypatch.setattr("lmloom.trainer.model.costs._ENOUGH_TOKENS", {("cpu", "full"): 1})
    project = Project.create(tmp_path / "project", llama).set(SETTINGS | {"train.packing": False})
    system = {"role": "system", "content": samples.sentences(0, 2)}
    chats = [{"messages": [system, *samples.chat(f"{number}?", "a shawl")]} for number in range(60)]
    samples.write_jsonl(project.root / "data.jsonl", chats)
    metrics, job = project.stages("train").metrics("train"), variant(project, "same", {})[1]
    shared = Costs.of(job.start, job.train, Tokens.open(job.tokens), 1)
    start = replace(job.start, rules=replace(job.start.rules, share_prefixes=False))
    apart = Costs.of(start, job.train, Tokens.open(job.tokens), 1)
    assert apart.micro_batch_size == 1 < shared.micro_batch_size == metrics["micro_batch_size"] < 6
    assert shared.computed_share == pytest.approx(metrics["computed_tokens"] / metrics["input_tokens"], rel=0.05)
    assert shared.tokens_per_second(1e9, 0.1) > 1.5 * apart.tokens_per_second(1e9, 0.1)
