"""How the memory and the time of ingest and tokenize grow with the number of records, for docs/distributed.md.

    python benchmarks/scale.py --chats 200000 2000000

The chats are made up and short, so that what each record costs shows. Of every ten, one is a duplicate, one is a near
copy, and one continues an earlier chat, as in a log that is saved once a turn. It needs psutil and Linux.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import psutil
from data import MODELS, STAGE, cpu_of_children

from lmloom.base.processes import child_environment
from lmloom.params.load import dump
from lmloom.trainer.data.dividing import BatchLayout
from lmloom.trainer.data.loader import Loader
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.settings import TrainSettings

_WORDS = sorted(set(re.findall(r"\b[a-z]{3,7}\b", " ".join(topics.values()))))
_STEP_TOKENS, _RANKS = 1 << 14, (1, 8, 64)  # The tokens are each rank's.
_PEAK = re.compile(r"VmHWM:\s*(\d+)")
# What each rank does before its first step, here without torch and a model.
_PACK = """
import pathlib, time
from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.settings import TrainSettings
order_of(Tokens.open(pathlib.Path("artifacts/tokens")), TrainSettings(), 0, packed=True, narrow=True).rows(1)
time.sleep(1)
"""


def chats(count: int) -> Iterator[list[str]]:
    draw, turns = random.Random(0), list[str]()
    for number in range(count):
        fresh = [" ".join(draw.choices(_WORDS, k=length)) for length in (6, 8)]
        variants = {3: turns, 6: [f"{turn}!" for turn in turns], 9: turns + fresh}
        yield (turns := variants.get(number % 10, fresh))


def write_chats(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for turns in chats(count):
            messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(name: str, command: list[str], folder: Path) -> None:
    """Prints a row of the table. The kernel keeps each process's peak memory between the looks at it."""
    peaks, start, cpu_before = dict[int, int](), size_of(folder), cpu_of_children()
    disk, serial = start, 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, cwd=folder, env=child_environment(), stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for each in (process, *process.children(recursive=True)):
                    if peak := _PEAK.search(Path(f"/proc/{each.pid}/status").read_text()):
                        peaks[each.pid] = 1024 * int(peak[1])
                serial, disk = sum(process.cpu_times()[:2]), max(disk, size_of(folder))
            time.sleep(0.25)
        output.seek(0)
        if process.returncode:
            sys.exit(f"{name} failed:\n{output.read()[-3000:]}")
    own, end = peaks.pop(process.pid), size_of(folder)
    sizes = (own, max(peaks.values(), default=0), end - start, max(disk, end) - start)
    times = (cpu_of_children() - cpu_before, serial)
    cells = [name, *(f"{each:,.1f} s" for each in times), *(f"{each / 1e6:,.0f} MB" for each in sizes)]
    print(f"| {' | '.join(cells)} |", flush=True)


def planning_seconds(tokens: Tokens, ranks: int, *, shared: bool) -> float:
    """The CPU time in which one of this many ranks prepares a step's batches."""
    settings = TrainSettings(global_batch_size=ranks * _STEP_TOKENS // tokens.max_length)
    job: Any = SimpleNamespace(train=settings, start=SimpleNamespace(seed=0, rules=SimpleNamespace(narrow_rows=False)))
    world: Any = SimpleNamespace(rank=0, size=ranks)
    loader, times = Loader(job, tokens, world, packed=True, layout=BatchLayout(flat=True, shared=shared)), []
    for step in range(1, 4):
        started = time.process_time()
        loader._step(step, _STEP_TOKENS // tokens.max_length)
        times.append(time.process_time() - started)
    return statistics.median(times)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(counts: list[int], workers: int, model: str) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory(prefix="lmloom-benchmark-") as name:
            write_chats((folder := Path(name)) / "chats.jsonl", count)
            print(f"\n{count:,} chats in {size_of(folder) / 1e6:,.0f} MB\n")
            print("| Step | CPU time | In the main process | Main process | Largest worker | Output | Peak on disk |")
            print("|---" * 7 + "|")
            params = {"sources": {"chats": {"path": "chats.jsonl"}}, "model": {"base": model}}
            params |= {"ingest": {"workers": workers}, "tokenize": {"workers": workers}}
            (folder / "params.yaml").write_text(dump(params))
            for stage in ("snapshot", "ingest", "tokenize"):
                measure(stage, [*STAGE, stage], folder)
            measure("packing", [sys.executable, "-c", _PACK], folder)
            for stage, part in {"ingest": "sources", "tokenize": "train"}.items():
                print(json.loads((folder / f"artifacts/metrics/{stage}.json").read_text())[part])
            tokens = Tokens.open(folder / "artifacts/tokens")
            print(f"{len(tokens.shards['train'])} train shards")
            for ranks in _RANKS if count == counts[0] else ():
                shared, plain = (planning_seconds(tokens, ranks, shared=each) for each in (True, False))
                print(f"A step of {ranks} x {_STEP_TOKENS:,} tokens: {shared:.3f} s, or {plain:.3f} s without sharing")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--workers", type=int, default=2, help="At least two, so that there are worker processes.")
    parser.add_argument("--model", default=MODELS["chats"], help="Only its tokenizer is used.")
    arguments = parser.parse_args()
    main(arguments.chats, arguments.workers, arguments.model)
