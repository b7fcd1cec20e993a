"""Stage 3: the train and validation records to token shards. Each model tokenizes the test records itself."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer, UserError
from lmloom.base.parallel import Workers, worker_count
from lmloom.data.encoder import Encoder
from lmloom.data.records import has_conversations, read_split, record_files, row_groups
from lmloom.data.shard_worker import Piece, ShardWorker
from lmloom.data.tokenizer import customized, load_tokenizer, origins, unchanged_files
from lmloom.params.load import load
from lmloom.params.schema import TokenizeSettings
from lmloom.params.validate import validate
from lmloom.tasks import models, starts
from lmloom.tasks.stage import Context
from lmloom.tasks.tokenizers import starting_tokenizer
from lmloom.trainer.shards import BASE_FILES, TARGET, Index, Shard

_AUTO_TEXT_LENGTH = 2048  # Long text continues in the next row, so longer rows would only cost memory.
_FEW_TASKS = 6  # Fewer are done before a process has started.
_UNKNOWN_SHARE = 0.01
_SPLITS = ("train", "validation")
_FIGURES = ("documents", "tokens", "target_tokens", "cut", "dropped", "lost_target_tokens", "unknown_tokens")


@dataclass
class _Totals:
    shards: dict[str, list[dict[str, str]]] = field(default_factory=lambda: {split: [] for split in _SPLITS})
    counts: dict[str, Counter[str]] = field(
        default_factory=lambda: {split: Counter(dict.fromkeys(_FIGURES, 0)) for split in _SPLITS}
    )
    omitted: Counter[str] = field(default_factory=Counter)
    first_drop: str = ""
    longest: int = 0


def run(context: Context) -> str:
    pinned, workspace = context.pinned(), context.workspace
    settings = validate(TokenizeSettings, pinned["tokenize"])
    records, folder = workspace.artifacts / "records", workspace.artifacts / "tokens"
    base = starts.fetch(pinned["base"], workspace, weights=False) if pinned["base"] else None
    wanted = None if pinned["max_length"] == "auto" else pinned["max_length"]
    limit = models.length_limit(base) if base else pinned["limit"]
    if wanted and limit and wanted > limit and not pinned["grows"]:
        reference = pinned["base"]["reference"] if base else "the model of model.config"
        raise UserError(f"model.max_length: {reference} reads at most {limit} tokens, not {wanted}. Lower it.")

    has_chats = any(map(has_conversations, records.glob("*/*.parquet")))
    template = pinned["files"]["template"] if has_chats or settings.template != "auto" else None
    tokenizer = starting_tokenizer(settings, pinned["files"], base, workspace, lambda: read_split(records / "train"))
    size_before = len(tokenizer)
    tokenizer = customized(tokenizer, settings, template, context.events.info)
    encoder = Encoder(tokenizer, turns=settings.turns, add_eos=settings.add_eos, chat_limit=wanted or limit)
    stops = encoder.chat().probed.stops if template else []

    groups = {path: row_groups(path) for split in _SPLITS for path in record_files(records / split)}
    tasks = [(path, group) for path, count in groups.items() for group in range(count)]
    count = worker_count(load(workspace.params_file)[0].tokenize.workers, len(tasks) < _FEW_TASKS)
    folder.mkdir()
    with (
        Workers(ShardWorker(encoder, settings.prompt_weight > 0), count) as workers,
        (folder / "dropped.jsonl").open("w", encoding="utf-8") as listing,
    ):
        totals = _write_shards(groups, workers.map(tasks), folder, listing)
    _review(totals, settings, encoder, has_chats, context)

    tokenizer.save_pretrained(folder / "tokenizer")
    if base and not settings.tokenizer:
        for path in unchanged_files(tokenizer, base):
            (folder / BASE_FILES).mkdir(exist_ok=True)
            shutil.copyfile(path, folder / BASE_FILES / path.name)
    changed = {}
    if base and (settings.tokenizer or len(tokenizer) > size_before):
        with suppress(UnusableTokenizer):  # A base without a tokenizer is taken to have been trained with this one.
            changed = origins(tokenizer, load_tokenizer(base))
    index = Index(
        max_length=wanted or min(-(-totals.longest // 64) * 64, limit or totals.longest),
        vocab_size=encoder.vocab_size,
        stop_ids=tokenizer.convert_tokens_to_ids(list(dict.fromkeys([*stops, tokenizer.eos_token]))),
        special_ids={f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")},
        prompt_weight=settings.prompt_weight,
        shards=totals.shards,
    )
    index.save(folder)
    atomic.write_text(folder / "origins.json", json.dumps(changed))
    context.write_metrics({"max_length": index.max_length, "vocab_size": index.vocab_size, **totals.counts})
    train = totals.counts["train"]
    return (
        f"{train['tokens']:,} train tokens, {train['target_tokens']:,} of them targets, in rows of {index.max_length}"
    )


def _write_shards(groups: dict[Path, int], results: Iterator[Piece], folder: Path, listing: IO[str]) -> _Totals:
    """A shard for each file of records."""
    totals = _Totals()
    for path, count in groups.items():
        split, pieces = path.parent.name, list(islice(results, count))
        counts = totals.counts[split]
        for encoded, _, source, dropped_ids in pieces:
            counts.update(encoded.counts)
            counts["dropped"] += len(dropped_ids)
            totals.omitted += encoded.omitted
            totals.longest = max(totals.longest, encoded.longest_chat, min(encoded.longest_text, _AUTO_TEXT_LENGTH))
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


def _review(totals: _Totals, settings: TokenizeSettings, encoder: Encoder, has_chats: bool, context: Context) -> None:
    train, warn = totals.counts["train"], context.events.warn
    for what, count in totals.omitted.items():
        warn(
            f"The chat template leaves out {what}, in {count:,} conversations. `tokenize.template: plain` may keep it."
        )
    if has_chats and not encoder.chat().probed.stop:
        warn(
            "In this chat template no token ends an answer, so the model learns to stop only after a conversation's "
            "last, where EOS is added. Write {{ eos_token }} after each answer, or use `plain` or `chatml`."
        )
    if has_chats and (cue := encoder.chat().probed.cue):
        warn(f"The chat template ignores add_generation_prompt, so a server's prompts will lack {cue!r}. Add that.")
    if train["unknown_tokens"] > _UNKNOWN_SHARE * train["tokens"]:
        warn(
            f"{train['unknown_tokens'] / train['tokens']:.1%} of the train tokens are the tokenizer's unknown token. "
            "Use one that knows this data's script, or `tokenize.tokenizer: train`."
        )

    dropped = sum(counts["dropped"] for counts in totals.counts.values())
    example = (
        f" The first dropped is {totals.first_drop}.{context.listed_in('tokens/dropped.jsonl')}" if dropped else ""
    )
    too_long = train["cut"] or "max_length" in totals.first_drop
    fix = "Raise model.max_length" if too_long else "Set tokenize.template to plain"
    if not train["documents"]:
        raise UserError(f"Every train record was dropped.{example} {fix}.")
    lost = train["lost_target_tokens"] / (train["lost_target_tokens"] + train["target_tokens"])
    message = (
        f"{train['cut']:,} train conversations were cut to {encoder.chat_limit} tokens and {train['dropped']:,} "
        f"records dropped, which loses {lost:.1%} of the target tokens.{example}"
    )
    if lost > settings.max_lost:
        context.refuse(f"{message} {fix}, filter those records out, or allow the loss with tokenize.max_lost.")
    elif lost or dropped:
        warn(message)
