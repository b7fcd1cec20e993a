"""What each stage gives for a fixed input. `python -m tests.golden.make` records that for a new stage version."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from lmloom.base.hashing import hash_value
from lmloom.base.workspace import SPLITS
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.model.loading import save_pretrained
from tests import samples
from tests.projects import Project

GOLDEN = Path(__file__).with_name("outputs.json")
CASES = {"full": {}, "lora": {"model.lora": {"r": 2, "dropout": 0.0}, "tokenize.turns": "last", "train.epochs": 1}}


def outputs(folder, overrides):
    """By stage. Text stays exact on any machine, and a number is compared within rounding."""
    project = Project.create(folder / "project", _base(folder / "base"))
    texts = [*samples.texts(40), *samples.texts(3), {"text": "Write to ann@example.com about 4111 1111 1111 1111."}]
    samples.write_jsonl(project.root / "data.jsonl", texts)
    longer = [{"messages": samples.chat(f"{n}?", "Wool.", "And?", samples.sentences(n, 1))} for n in range(10)]
    samples.write_jsonl(project.root / "chats.jsonl", [*samples.chats(20), *longer])
    rows = (f"{n};Who is {n}?;{samples.sentences(n, 1)}\n" for n in range(20))
    (project.root / "table.csv").write_text("id;prompt;completion\n" + "".join(rows))
    (project.root / "prose.txt").write_text("\n\n".join(samples.sentences(n, 3) for n in range(100, 110)))
    sources = {name: {"path": name + suffix} for name, suffix in [("chats", ".jsonl"), ("table", ".csv")]}
    sources |= {"prose": {"path": "prose.txt"}, "notes": {"path": "data.jsonl", "filters": [{"redact": ["email"]}]}}
    project.set({"ingest.workers": 1, "tokenize.workers": 1})  # Four sources would start a process for each core.
    project.set({"sources": sources, "model.max_length": 64, **overrides}).stages("evaluate")
    tokens, scores = Tokens.open(project.artifacts / "tokens"), project.metrics("evaluate")
    arrays = {split: [[each.tolist() for each in shard] for shard in _arrays(tokens, split)] for split in SPLITS[:2]}
    figures = ("perplexity", "bits_per_byte", "word_perplexity", "scored_tokens", "documents")
    return {
        "ingest": {split: hash_value(project.records(split)) for split in SPLITS},
        "tokenize": {split: hash_value([each, tokens.max_length, tokens.stop_ids]) for split, each in arrays.items()},
        "train": {
            f"{name} {row['step']:g}": row[name] for row in project.steps() for name in ("loss", "learning_rate")
        },
        "evaluate": {name: scores["base"][name] for name in figures} | scores["base"]["answers"],
    }


def _arrays(tokens, split):
    return [(shard.tokens, shard.mask, shard.bounds, shard.records) for shard in tokens.split(split)]


def _base(folder):
    """Its weights come from NumPy, whose draws are the same on every CPU."""
    model, draw = samples.model("llama"), np.random.RandomState(0).normal
    for name, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(draw("norm" in name, 0.05, weight.shape), dtype=torch.float32)
    samples.save_model("llama", folder)
    save_pretrained(model, folder)
    return folder


if __name__ == "__main__":
    golden = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}
    with tempfile.TemporaryDirectory() as name:
        found = {case: outputs(Path(name, case), overrides) for case, overrides in CASES.items()}
    raised = [stage for stage, version in STAGE_VERSIONS.items() if golden.get(stage, {}).get("version") != version]
    for stage in raised:
        golden[stage] = {"version": STAGE_VERSIONS[stage], **{case: found[case][stage] for case in CASES}}
    GOLDEN.write_text(json.dumps(golden, indent=2) + "\n")
    print(f"Recorded: {', '.join(raised) or 'nothing, since no version in lmloom/stored/stages.py was raised'}.")
