"""Writes `artifacts/tokens/`: a shard for each file of train and validation records, the tokenizer and the index."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer, writing
from lmloom.base.parallel import Workers, worker_count
from lmloom.data.records import record_files, row_groups
from lmloom.params.schema import TokenizeSettings
from lmloom.tokenization.encoder import Encoder
from lmloom.tokenization.shard_worker import Piece, ShardWorker
from lmloom.tokenization.tokenizer import load_tokenizer, origins, unchanged_files
from lmloom.trainer.data.layout import AUTO_TEXT_LENGTH
from lmloom.trainer.data.shards import BASE_FILES, TARGET, Shard

DROPPED = "dropped.jsonl"
_FEW_TASKS = 6  # Fewer are done before a process has started.
_SPLITS = ("train", "validation")
_FIGURES = ("documents", "tokens", "target_tokens", "cut", "dropped", "lost_target_tokens", "unknown_tokens")


@dataclass
class Totals:
    shards: dict[str, list[dict[str, str]]] = field(default_factory=lambda: {split: [] for split in _SPLITS})
    counts: dict[str, Counter[str]] = field(
        default_factory=lambda: {split: Counter(dict.fromkeys(_FIGURES, 0)) for split in _SPLITS}
    )
    omitted: Counter[str] = field(default_factory=Counter)
    first_drop: str = ""
    too_long: bool = False
    has_dialogues: bool = False
    longest: int = 0


def write_shards(records: Path, encoder: Encoder, settings: TokenizeSettings, folder: Path) -> Totals:
    groups = {path: row_groups(path) for split in _SPLITS for path in record_files(records / split)}
    tasks = [(path, group) for path, count in groups.items() for group in range(count)]
    count = worker_count(settings.workers, len(tasks) < _FEW_TASKS)
    folder.mkdir()
    with (
        Workers(ShardWorker(encoder, settings.prompt_weight > 0), count) as workers,
        writing(folder / DROPPED),
        (folder / DROPPED).open("w", encoding="utf-8") as listing,
    ):
        return _save(groups, workers.map(tasks), folder, listing)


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


def _save(groups: dict[Path, int], results: Iterator[Piece], folder: Path, listing: IO[str]) -> Totals:
    totals = Totals()
    for path, count in groups.items():
        split, pieces = path.parent.name, list(islice(results, count))
        counts = totals.counts[split]
        for encoded, _, source, dropped_ids in pieces:
            counts.update(encoded.counts)
            counts["dropped"] += len(dropped_ids)
            totals.omitted += encoded.omitted
            totals.too_long |= encoded.too_long > 0
            totals.has_dialogues |= encoded.has_dialogues
            totals.longest = max(totals.longest, encoded.longest_chat, min(encoded.longest_text, AUTO_TEXT_LENGTH))
            for identity, (_, reason) in zip(dropped_ids, encoded.dropped, strict=True):
                totals.first_drop = totals.first_drop or f"{identity} of sources.{source}: {reason}"
                listing.write(json.dumps({"source": source, "split": split, "id": identity, "reason": reason}) + "\n")
        if any(len(piece.encoded.shard.records) for piece in pieces):
            shard = Shard.joined([(piece.encoded.shard, piece.records) for piece in pieces])
            shard.save(folder / split / path.stem)
            totals.shards[split].append({"name": path.stem, "source": pieces[0].source})
            targets = int((shard.mask == TARGET).sum())
            counts.update(documents=len(shard.records), tokens=len(shard.tokens), target_tokens=targets)
    return totals
