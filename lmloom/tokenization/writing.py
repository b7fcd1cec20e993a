"""Writes `artifacts/tokens/`: a shard for each file of train and validation records, the tokenizer and the index."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer, writing
from lmloom.base.parallel import Workers, worker_count
from lmloom.data.records import read_file, record_files, row_groups
from lmloom.params.schema import TokenizeSettings
from lmloom.tokenization.encoder import Encoded, Encoder
from lmloom.tokenization.tokenizer import load_tokenizer, origins, unchanged_files
from lmloom.trainer.data.shards import BASE_FILES, TARGET, Shard

DROPPED = "dropped.jsonl"
_FEW_TASKS = 6  # Fewer are done before a process has started.
_SPLITS = ("train", "validation")
_FIGURES = ("documents", "tokens", "target_tokens", "cut", "dropped", "lost_target_tokens", "unknown_tokens")


@dataclass
class Totals:
    shards: dict[str, list[dict[str, str]]] = field(default_factory=lambda: {split: [] for split in _SPLITS})
    counts: dict[str, Counter[str]] = field(default_factory=lambda: {split: Counter() for split in _SPLITS})
    omitted: Counter[str] = field(default_factory=Counter)
    first_drop: str = ""
    longest: int = 0

    def figures(self, split: str) -> dict[str, int]:
        return {name: self.counts[split][name] for name in _FIGURES}

    def in_all(self, name: str) -> int:
        return sum(counts[name] for counts in self.counts.values())


def write_shards(records: Path, encoder: Encoder, settings: TokenizeSettings, folder: Path) -> Totals:
    groups = {path: row_groups(path) for split in _SPLITS for path in record_files(records / split)}
    tasks = [(path, group) for path, count in groups.items() for group in range(count)]
    count = worker_count(settings.workers, len(tasks) < _FEW_TASKS)
    folder.mkdir()
    with (
        Workers(partial(_encode, encoder, settings.prompt_weight > 0), count) as workers,
        writing(folder / DROPPED),
        (folder / DROPPED).open("w", encoding="utf-8") as listing,
    ):
        return _save(groups, workers.map(tasks), folder, listing)


def _encode(encoder: Encoder, with_prompts: bool, task: tuple[Path, int]) -> Encoded:
    """Encodes one row group, in a worker."""
    # The validation loss is of the answers alone, so that runs with different prompt weights compare.
    encoder.with_prompts = with_prompts and task[0].parent.name == "train"
    return encoder.encode(read_file(*task))


def write_tokenizer(tokenizer: Any, base: Path | None, folder: Path, *, is_the_bases: bool, has_grown: bool) -> None:
    """Saves the tokenizer, and where in the base's vocabulary each changed token comes from."""
    with writing(folder / "tokenizer"):
        tokenizer.save_pretrained(folder / "tokenizer")
    if base and is_the_bases:
        for name, content in unchanged_files(tokenizer, base).items():
            with atomic.replacing(folder / BASE_FILES / name) as aside:
                aside.write_bytes(content)
    changed = {}
    if base and (has_grown or not is_the_bases):
        with suppress(UnusableTokenizer):  # A base without a tokenizer is taken to have been trained with this one.
            changed = origins(tokenizer, load_tokenizer(base))
    atomic.write_text(folder / "origins.json", json.dumps(changed))


def _save(groups: dict[Path, int], results: Iterator[Encoded], folder: Path, listing: IO[str]) -> Totals:
    totals = Totals()
    for path, count in groups.items():
        split, source, pieces = path.parent.name, path.stem.rpartition("-")[0], list(islice(results, count))
        counts = totals.counts[split]
        for encoded in pieces:
            counts.update(encoded.counts, dropped=len(encoded.dropped))
            totals.omitted += encoded.omitted
            totals.longest = max(totals.longest, encoded.longest)
            for _, identity, reason in sorted(encoded.dropped):
                totals.first_drop = totals.first_drop or f"{identity} of sources.{source}: {reason}"
                listing.write(json.dumps({"source": source, "split": split, "id": identity, "reason": reason}) + "\n")
        if any(len(each.shard.records) for each in pieces):
            shard = Shard.joined([(each.shard, len(each.shard.records) + len(each.dropped)) for each in pieces])
            shard.save(folder / split / path.stem)
            totals.shards[split].append({"name": path.stem, "source": source})
            targets = int((shard.mask == TARGET).sum())
            counts.update(documents=len(shard.records), tokens=len(shard.tokens), target_tokens=targets)
    return totals
