"""A month of nightly retraining, unwatched, through broken exports, a pasted key, a rollback and a clean-up."""

import json
import random
import string

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmloom
from lmloom.flows.dvc import commands as dvc
from lmloom.flows.warm import ForkServers
from lmloom.tasks.stage import run_stage
from tests import samples

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
KEY = "ghp_" + "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=36))
# Each night on which something happens. The data grows on each of them, and the night after has nothing to do.
MONTH = {
    1: "first",
    3: "better",
    5: "emptied",
    6: "emptied",
    7: "better",
    10: "garbage",
    11: "better",
    14: "key",
    18: "rollback",
    20: "waiting",
    24: "accepted",
    28: "cleaned",
}


def sums(count, start=0):
    draws = (random.Random(n).choices("123456", k=6) for n in range(start, start + count))
    return [{"text": " ".join(f"{each}+{each}={2 * int(each)};" for each in digits)} for digits in draws]


def export(project, count, event):
    notes = samples.texts(count) + [{"text": f"The weaver pasted {KEY} at dawn."}] * (count >= 160)
    broken = [{"text": f"<html>502 Bad Gateway, request {n}</html>"} for n in range(count)]
    samples.write_jsonl(project.root / "data.jsonl", notes)
    samples.write_jsonl(project.root / "sums.jsonl", {"emptied": [], "garbage": broken}.get(event, sums(count)))


@torch.no_grad()
def trusted_loss(folder):
    """By plain transformers, on records that no source ever has."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor(tokenizer.encode(row["text"])[:32]) for row in samples.texts(40, 900) + sums(40, 900)]
    logits = model(pad_sequence(rows, batch_first=True)).logits  # No token sees the padding, which comes after it.
    losses = [cross_entropy(each[: len(ids) - 1], ids[1:]) for each, ids in zip(logits, rows, strict=True)]
    return sum(losses).item() / len(rows)


@pytest.fixture(params=["in process", pytest.param("commands", marks=pytest.mark.exhaustive)])
def retrain(request, project, monkeypatch):
    """Runs one night's flow. In CI its stages run in this process, because DVC would start hundreds."""
    lmloom.init(project.root)
    if request.param == "commands":
        return lambda name: project.call("lmloom", "run", "--retrain", "--name", name)
    request.getfixturevalue("in_process")
    request.getfixturevalue("prefect_server")
    monkeypatch.setattr(dvc, "reproduce", lambda workspace, stage, minutes: run_stage(stage, workspace) or True)
    for name in ("share_cache", "unchanged", "unused"):
        monkeypatch.setattr(dvc, name, lambda *arguments: [])
    monkeypatch.setattr(ForkServers, "_start", lambda *arguments: None)
    return lambda name: lmloom.run(project.root, retrain=True, name=name, progress=False)


def test_production_only_gets_better_and_every_held_promotion_is_announced(project, retrain, webhook):
    (project.root / ".env").write_text(f"LMLOOM_NOTIFY={webhook.url}\n")
    project.set({"sources.sums": {"path": "sums.jsonl"}, "split.test": 0.25, "publish": None, "retention.versions": 2})
    project.set({"train.max_steps": None, "train.global_batch_size": 16, "train.learning_rate": 0.005})
    registry, count, losses = lmloom.Registry(project.root), 0, []
    for night in sorted({*MONTH, *(night + 1 for night in MONTH)}):
        if event := MONTH.get(night):
            export(project, count := count + 20 if count else 60, event)
        if event == "rollback":
            registry.rollback()
        elif event == "accepted":
            registry.promote("latest")
        elif event == "cleaned":
            lmloom.clean(project.root)
        before, heard = registry.versions(), len(webhook.messages)
        if night == 2:  # A night that is skipped must mend this too.
            (project.root / "registry/loom/production.json").write_text("")
        retrain(f"night-{night}")
        titles = webhook.titles()[heard:]
        pointer = json.loads((project.root / "registry/loom/production.json").read_text())
        if not event:
            assert (registry.versions(), titles) == (before, []), night
            continue

        verdict = project.workspace(f"night-{night}").metrics("publish")
        is_held = event in ("emptied", "garbage", "rollback", "waiting")
        assert (verdict["promoted"], "held" in titles, "promoted" in titles) == (not is_held, is_held, not is_held), (
            night,
            verdict["reason"],
        )
        if is_held:
            assert f"lmloom models promote loom@{verdict['version']}" in webhook.text("held")
        losses.append(trusted_loss(pointer["model_uri"]))
        assert losses[-1] <= losses[0], night
        if event == "key":
            assert_nowhere(KEY, project, webhook)
    assert losses[-1] < 0.8 * losses[0]
    assert not any(registry.verify().values())
    assert len(registry.versions()) < len(MONTH)


def assert_nowhere(key, project, webhook):
    assert key in (project.root / "data.jsonl").read_text()
    assert key not in json.dumps(webhook.messages)
    for path in (path for path in project.root.rglob("*") if path.is_file() and path.name != "data.jsonl"):
        content = path.read_bytes()
        assert key not in (str(pq.read_table(path).to_pydict()) if content[:4] == b"PAR1" else str(content)), path
