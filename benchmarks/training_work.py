"""A piece of training work, and the runners through which lmloom and its peers do it on the same tokens."""

import csv
import json
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from turns import GPU, Runner

from lmloom.base.events import EventReader
from lmloom.base.processes import child_environment
from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.packing import cut
from lmloom.trainer.data.prefixes import Trie
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Start
from lmloom.trainer.launch import devices
from lmloom.trainer.model.costs import Costs
from lmloom.trainer.settings import LoraSettings, ModelSettings, TrainSettings

HERE = Path(__file__).resolve().parent
PEERS = [sys.executable, str(HERE / "training_peers.py")]
IS_BARE = not all(map(find_spec, ("pydantic", "typer", "orjson", "pyarrow", "ruamel", "dotenv")))
STAGE = [sys.executable, str(HERE / "training_bare.py")] if IS_BARE else [sys.executable, "-m", "lmloom", "stage"]
ON_PATH = {"PYTHONPATH": str(HERE.parent)}  # A bare node has the checkout, and has not installed it.
Example = dict[str, list[int]]


@dataclass(frozen=True)
class Peer:
    library: str
    """`trl`, `trainer` or `loop`."""
    micro_batch: int
    tuned: bool = True
    """It gets text in full rows, no cache, the fused GELU and, unless `own_allocator`, lmloom's allocator settings."""
    own_allocator: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Work:
    folder: Path
    model: Path
    files: dict[str, str]
    lora: bool
    length: int
    rows: int
    steps: int
    dropout: float | None
    params: dict[str, Any] = field(default_factory=dict)
    """Further sections of params.yaml."""

    def prepare(self) -> None:
        self._write_params(self.folder, {})
        _tokenize(self.folder)

    def ours(self, folder: Path, name: str = "lmloom", checkout: Path = HERE.parent, **train: Any) -> Runner:
        params, on_path = self._write_params(folder, train), {"PYTHONPATH": str(checkout)}
        _tokenize(folder, on_path)

        def marks() -> dict[int, float]:
            events = EventReader(folder / "artifacts" / "events.jsonl", from_start=True).read()
            return {each["done"]: each["time"] for each in events if each["kind"] == "progress"}

        return Runner(name, [*STAGE, "train"], folder, params["train"]["max_steps"], marks, on_path)

    def theirs(self, folder: Path, name: str, peer: Peer, steps: int) -> Runner:
        examples = self._examples(in_rows=peer.tuned)
        units = self.rows * self.steps if peer.settings.get("packing") else len(examples)
        task = {
            **vars(peer),
            **{key: getattr(self, key) for key in ("lora", "length", "dropout")},
            "model": str(self.model),
            "examples": examples,
            "steps": steps,
            "accumulation": max(1, round(units / self.steps / peer.micro_batch)),
            "learning_rate": self._learning_rate,
        }
        folder.mkdir(parents=True)
        (folder / "task.json").write_text(json.dumps(task))
        keeps = peer.tuned and not peer.own_allocator and not GPU
        allocator = {"GLIBC_TUNABLES": devices.KEEPING_ALLOCATOR} if keeps else {}

        def marks() -> dict[int, float]:
            return {each["step"]: each["time"] for each in _marks(folder)}

        return Runner(name, [*PEERS, "train"], folder, steps, marks, allocator)

    def losses(self, runners: list[Runner], documents: int) -> list[float]:
        """Of the base model and of each runner's, on validation documents that are spread over the file."""
        shards = self.tokens.split("validation")
        pieces = cut(shards, self.length)
        examples = [_example(shards, [piece]) for piece in pieces[:: max(1, len(pieces) // documents)][:documents]]
        (self.folder / "validation.json").write_text(json.dumps(examples))
        # Adapters are held against adapters. A merged model is rounded to the base's dtype, whoever merges it.
        models = [
            next(each.folder.glob("**/adapter_config.json" if self.lora else "**/model/config.json")).parent
            for each in runners
        ]
        command = [*PEERS, "validate", self.folder / "validation.json", self.model, self.model, *models]
        return json.loads(_output(command, self.folder).splitlines()[-1])

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens.open(self.folder / "artifacts" / "tokens")

    @cached_property
    def costs(self) -> Costs:
        model = ModelSettings(base=str(self.model), lora=LoraSettings() if self.lora else None)
        return Costs.of(Start(seed=42, model=model, base_folder=self.model), self._train, self.tokens, 1)

    def flops(self) -> float:
        """What a real token needs: no padding, no recomputation, and each step's shared prefixes once."""
        steps = [np.concatenate(self._order.rows(step + 1)) for step in range(self.steps)]
        tries = [Trie.of(self.tokens.split("train"), pieces) for pieces in steps]
        computed, tokens = sum(each.size for each in tries), sum(int(each["length"].sum()) for each in steps)
        context = sum(int((each.lengths**2 - each.shared**2).sum()) for each in tries) / 2 / computed
        return computed / tokens * self.costs.shape.training_flops(self.target_share() * tokens / computed, context)

    def searching_seconds(self) -> float:
        """What looking for shared prefixes adds to a step."""

        def seconds(*, shared: bool) -> float:
            divider = Divider(self.tokens.split("train"), BatchLayout(flat=True, shared=shared), self.length)
            return timeit(partial(divider.divide, self._order.rows(1), 1, 1), number=100) / 100

        return seconds(shared=True) - seconds(shared=False)

    def target_share(self) -> float:
        examples = self._examples(in_rows=True)
        return float(np.mean([label != -100 for each in examples for label in each["labels"]]))

    def padding(self) -> float:
        """The share of an epoch's rows that is empty."""
        pieces = cut(self.tokens.split("train"), self.length)
        return 1 - pieces["length"].sum() / (self._order.row_count * self.length)

    @cached_property
    def _order(self) -> Any:
        return order_of(self.tokens, self._train, 42, packed=True)

    @property
    def _train(self) -> TrainSettings:
        return TrainSettings(global_batch_size=self.rows, **self.params.get("train", {}))

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        return [row for step in range(self.steps) for row in self._order.rows(step + 1)]

    @property
    def _learning_rate(self) -> float:
        return 2e-4 if self.lora else 5e-5

    def _examples(self, *, in_rows: bool) -> list[Example]:
        """The tokens of lmloom's steps, in their order: as chats, as full rows of text, or as wikitext's lines."""
        shards = self.tokens.split("train")
        if self.lora:
            return [_example(shards, [piece]) for row in self._rows for piece in row]
        rows = [_example(shards, row) for row in self._rows]
        if in_rows:
            return rows
        tokenizer, lines = AutoTokenizer.from_pretrained(self.model), []
        for ids in (row["input_ids"] for row in rows):
            ends = [at + 1 for at, token in enumerate(ids) if "\n" in tokenizer.decode(token)]
            lines += [ids[start:end] for start, end in pairwise([0, *ends, len(ids)]) if end - start > 2]
        return [{"input_ids": line, "labels": line} for line in lines]

    def _write_params(self, folder: Path, train: dict[str, Any]) -> dict[str, Any]:
        model = {"base": str(self.model), "max_length": self.length, "dropout": self.dropout}
        own = {"max_steps": self.steps, "global_batch_size": self.rows, "learning_rate": self._learning_rate}
        params = {
            **self.params,
            "sources": {"data": {"path": self.files}},
            "split": {"test": 0},
            "model": model | ({"lora": {}} if self.lora else {}),
            "train": own | {"validation": {"max_rows": 1}} | self.params.get("train", {}) | train,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "params.yaml").write_text(json.dumps(params))
        return params


def speeds(runner: Runner) -> list[float]:
    """Real tokens per second between its marks. The first step warms up, and does not count."""
    if (table := runner.folder / "artifacts" / "metrics" / "steps.csv").exists():
        tokens = [int(row["input_tokens"]) for row in csv.DictReader(table.read_text().splitlines())]
    else:
        tokens = [each["tokens"] for each in _marks(runner.folder)]
    pairs = pairwise(runner.marks().items())
    return [sum(tokens[one:two]) / (runner.clock(end) - runner.clock(start)) for (one, start), (two, end) in pairs]


def peak_bytes(runner: Runner) -> int:
    if not GPU:
        return sum(runner.peaks.values())
    if marks := _marks(runner.folder):
        return marks[-1]["gpu_bytes"]
    return json.loads((runner.folder / "artifacts" / "metrics" / "train.json").read_text())["peak_gpu_bytes"]


def _tokenize(folder: Path, on_path: dict[str, str] = ON_PATH) -> None:
    for stage in ["tokenize"] if IS_BARE else ["snapshot", "ingest", "tokenize"]:
        _output([*STAGE, stage], folder, on_path)


def _marks(folder: Path) -> list[dict[str, Any]]:
    return EventReader(folder / "marks.jsonl", from_start=True).read()


def _example(shards: Any, pieces: Any) -> Example:
    places = [(shards[piece["shard"]], slice(piece["start"], piece["start"] + piece["length"])) for piece in pieces]
    ids, mask = (np.concatenate([getattr(shard, name)[at] for shard, at in places]) for name in ("tokens", "mask"))
    return {"input_ids": ids.tolist(), "labels": np.where(mask, ids.astype(int), -100).tolist()}


def _output(command: list[Any], folder: Path, on_path: dict[str, str] = ON_PATH) -> str:
    done = subprocess.run(command, cwd=folder, env=child_environment() | on_path, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout
