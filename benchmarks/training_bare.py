"""Stands in for lmloom's stages on a node that has only torch, transformers, accelerate and peft.

    python training_bare.py tokenize|train

It reads the params that the benchmark wrote in the current folder, and launches the same trainer as the train stage.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lmloom.base import atomic
from lmloom.base.events import Events, append
from lmloom.trainer.data.shards import TARGET, Index, Shard
from lmloom.trainer.job import Job, Start
from lmloom.trainer.launch.training import launch
from lmloom.trainer.settings import LoraSettings, ModelSettings, TrainSettings, ValidationSettings

ARTIFACTS = Path("artifacts").resolve()


def documents(path: Path, tokenizer: Any) -> list[tuple[list[int], int]]:
    """Each one's ids, and where its targets start."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".jsonl":
        articles = [each.strip() for each in re.split(r"(?m)^(?= = [^=].* = $)", text) if each.strip()]
        return [([*ids, tokenizer.eos_token_id], 1) for ids in tokenizer(articles, verbose=False)["input_ids"]]
    chats = [json.loads(line)["messages"] for line in text.splitlines()]
    wholes = tokenizer.apply_chat_template(chats)["input_ids"]
    prompts = tokenizer.apply_chat_template([chat[:-1] for chat in chats], add_generation_prompt=True)["input_ids"]
    return [(whole, len(prompt)) for whole, prompt in zip(wholes, prompts, strict=True)]


def tokenize(params: dict[str, Any]) -> None:
    from transformers import AutoTokenizer

    tokenizer, folder = AutoTokenizer.from_pretrained(params["model"]["base"]), ARTIFACTS / "tokens"
    for split, path in params["sources"]["data"]["path"].items():
        ids, starts = zip(*documents(Path(path), tokenizer), strict=True)
        masks = [TARGET * (np.arange(len(each)) >= start) for each, start in zip(ids, starts, strict=True)]
        arrays = np.concatenate(ids), np.concatenate(masks), np.cumsum([0, *map(len, ids)]), np.arange(len(ids))
        Shard(*arrays).save(folder / split / "data")
    tokenizer.save_pretrained(folder / "tokenizer")
    atomic.write_json(folder / "origins.json", {})
    special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    shards = {split: [{"name": "data", "source": "data"}] for split in ("train", "validation")}
    Index(params["model"]["max_length"], len(tokenizer), [tokenizer.eos_token_id], special, 0.0, shards).save(folder)


def train(params: dict[str, Any]) -> None:
    model = ModelSettings(**params["model"] | {"lora": LoraSettings() if "lora" in params["model"] else None})
    settings = TrainSettings(**params["train"] | {"validation": ValidationSettings(**params["train"]["validation"])})
    start = Start(seed=42, model=model, base_folder=Path(str(model.base)), base_pin={"reference": model.base})
    places = {"tokens": ARTIFACTS / "tokens", "output": ARTIFACTS, "checkpoints": Path("checkpoints").resolve()}
    events = Events("train", partial(append, ARTIFACTS / "events.jsonl"))
    job = Job(name="benchmark", run_id="benchmark", start=start, train=settings, origin={}, events=events, **places)
    atomic.write_json(ARTIFACTS / "metrics" / "train.json", launch(job))


if __name__ == "__main__":
    {"tokenize": tokenize, "train": train}[sys.argv[1]](json.loads(Path("params.yaml").read_text()))
