"""Times DPO beside TRL's DPOTrainer, with the reference pass, and prints a table of docs/reference/performance.md.

    python benchmarks/preferences.py PAIRS.jsonl

The file is in OpenAI's preference format. Everyone trains on the same pairs in the same order, for one epoch.
All trainers are in memory at once, so `--search` with every setting needs more than 24 GB.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from training import fetched
from training_work import HERE, ON_PATH, STAGE, peak_bytes
from turns import GPU, Runner, race

from lmloom.base.events import EventReader
from lmloom.base.processes import child_environment
from lmloom.data.preferences import answers_in
from lmloom.data.records import read_split
from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch import devices
from lmloom.trainer.settings import TrainSettings

STEP_PAIRS = 8
BEST = {"per_device_train_batch_size": STEP_PAIRS if GPU else 1, "precompute_ref_log_probs": True}
OTHERS = {
    "no precomputing": {"precompute_ref_log_probs": False},
    "two pairs at once": {"per_device_train_batch_size": 2},
    "gradient checkpointing": {"gradient_checkpointing": True},
    "stock allocator": {"own_allocator": True},
}
TEMPLATE = (
    "{% for each in messages %}{{ each.role }}:\n{{ each.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
HEAD = (
    "| Weights | Who | Reference pass and steps | Against lmloom | Whole command | Peak memory | Last loss |\n|"
    + "---|" * 7
)


def ours(folder: Path, file: Path, model: Path, *, lora: bool) -> Runner:
    train = {"objective": "dpo", "global_batch_size": STEP_PAIRS, "schedule": "constant", "warmup_steps": 0}
    params = {
        "sources": {"pairs": {"path": str(file)}},
        "split": {"validation": 0, "test": 0},
        "model": {"base": str(model), **({"lora": {}} if lora else {})},
        "train": train | {"learning_rate": _learning_rate(lora)},
    }
    folder.mkdir(parents=True)
    (folder / "params.yaml").write_text(json.dumps(params))
    for stage in ("snapshot", "ingest", "tokenize"):
        subprocess.run([*STAGE, stage], cwd=folder, env=child_environment() | ON_PATH, check=True, capture_output=True)

    def marks() -> dict[int, float]:
        return {each["done"]: each["time"] for each in _events(folder) if each["kind"] == "progress"}

    return Runner("lmloom", [*STAGE, "train"], folder, -(-len(pairs_of(folder)) // STEP_PAIRS), marks, ON_PATH)


def pairs_of(folder: Path) -> list[dict[str, Any]]:
    """In TRL's form, and in the order of lmloom's steps."""
    tokens, records = Tokens.open(folder / "artifacts/tokens"), list(read_split(folder / "artifacts/records/train"))
    order, pairs = order_of(tokens, TrainSettings(global_batch_size=STEP_PAIRS), 42, packed=False), []
    pieces = np.concatenate([row for step in range(order.steps_per_epoch) for row in order.rows(step + 1)])
    for row in tokens.split("train")[0].records[pieces["document"]]:
        chosen, rejected = (each.messages for each in answers_in(records[row].chat().messages))
        prompt = [{"role": each["role"], "content": each["content"]} for each in chosen[:-1]]
        pairs.append({"prompt": prompt, "chosen": chosen[-1:], "rejected": rejected[-1:]})
    return pairs


def theirs(folder: Path, name: str, settings: dict[str, Any], like: Runner, model: Path, *, lora: bool) -> Runner:
    settings = {"gradient_checkpointing": False, "learning_rate": _learning_rate(lora)} | BEST | settings
    settings["gradient_accumulation_steps"] = STEP_PAIRS // settings["per_device_train_batch_size"]
    allocator = {} if settings.pop("own_allocator", GPU) else {"GLIBC_TUNABLES": devices.KEEPING_ALLOCATOR}
    task = {"model": str(model), "lora": lora, "dropout": 0.0, "tuned": True, "examples": pairs_of(like.folder)}
    folder.mkdir(parents=True)
    (folder / "task.json").write_text(json.dumps(task | {"settings": settings}))

    def marks() -> dict[int, float]:
        return {each["step"]: each["time"] for each in _marks(folder) if each["step"]}

    return Runner(name, [sys.executable, str(HERE / "training_peers.py"), "dpo"], folder, like.steps, marks, allocator)


def report(label: str, runners: list[Runner]) -> None:
    race(runners)
    first, *peers = runners
    began = next(each["time"] for each in _events(first.folder) if "the reference model has" in each.get("message", ""))
    starts = [began, *(_marks(each.folder)[0]["time"] for each in peers)]
    seconds = [it.clock(max(it.marks().values())) - it.clock(start) for it, start in zip(runners, starts, strict=True)]
    with (first.folder / "artifacts/metrics/steps.csv").open() as file:
        losses = [float(list(csv.DictReader(file))[-1]["loss"])]
    losses += [float((each.folder / "loss.txt").read_text()) for each in peers]
    for runner, took, loss in zip(runners, seconds, losses, strict=True):
        cells = [label, runner.name, f"{took:.1f} s", f"{took / seconds[0]:.2f}x", f"{runner.clock():.1f} s"]
        print(f"| {' | '.join(cells)} | {peak_bytes(runner) / 1e9:.2f} GB | {loss:.4f} |", flush=True)
    own = json.loads((first.folder / "artifacts/metrics/train.json").read_text())
    tokens = f"{own['computed_tokens']:,} of {own['input_tokens']:,} tokens"
    print(f"{label}: {len(pairs_of(first.folder))} pairs, and lmloom computed {tokens}.", flush=True)


def _with_template(model: Path, copy: Path) -> Path:
    """A base model has no chat template, and both trainers need the same one."""
    if (model / "chat_template.jinja").exists() or "chat_template" in (model / "tokenizer_config.json").read_text():
        return model
    (shutil.copytree(model, copy) / "chat_template.jinja").write_text(TEMPLATE)
    return copy


def _learning_rate(lora: bool) -> float:
    return 5e-5 if lora else 1e-6


def _events(folder: Path) -> list[Any]:
    return EventReader(folder / "artifacts" / "events.jsonl", from_start=True).read()


def _marks(folder: Path) -> list[Any]:
    return EventReader(folder / "marks.jsonl", from_start=True).read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("file", type=Path)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--weights", nargs="+", choices=("LoRA", "all"), default=("LoRA", "all"))
    add("--pairs", type=int, help="How many, at even distances through the file.")
    add("--search", nargs="*", choices=OTHERS, help="Also race these of TRL's other settings, or all of them.")
    options = parser.parse_args()
    lines, model = options.file.read_text(encoding="utf-8").splitlines(), fetched(options.model)
    count = min(options.pairs or len(lines), len(lines))
    others = () if options.search is None else options.search or OTHERS
    peers = {"TRL, best": {}} | {f"TRL, {name}": OTHERS[name] for name in others}
    print(HEAD)
    with tempfile.TemporaryDirectory(prefix="lmloom-benchmark-") as name:
        file, model = Path(name, "pairs.jsonl"), _with_template(model, Path(name, "model"))
        file.write_text("".join(lines[at * len(lines) // count] + "\n" for at in range(count)), encoding="utf-8")
        for label in options.weights:
            folder, lora = Path(name, label), label == "LoRA"
            first = ours(folder / "ours", file, model, lora=lora)
            rest = (theirs(folder / str(at), *each, first, model, lora=lora) for at, each in enumerate(peers.items()))
            report(label, [first, *rest])


if __name__ == "__main__":
    main()
