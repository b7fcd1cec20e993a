"""Stage 3: the train and validation records to token shards. Each model tokenizes the test records itself."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer, UserError, writing
from lmloom.base.parallel import Workers, worker_count
from lmloom.catalog import models, starts
from lmloom.catalog.tokenizers import starting_tokenizer
from lmloom.data.records import has_conversations, read_split, record_files, row_groups
from lmloom.params.load import load
from lmloom.params.schema import TokenizeSettings
from lmloom.params.validate import validate
from lmloom.tasks.stage import Context
from lmloom.tokenization.encoder import Encoder
from lmloom.tokenization.omissions import PARTS
from lmloom.tokenization.shard_worker import Piece, ShardWorker
from lmloom.tokenization.tokenizer import (
    add_generation_prompt,
    customized,
    load_tokenizer,
    origins,
    remove_limits,
    unchanged_files,
)
from lmloom.trainer.data.layout import AUTO_TEXT_LENGTH
from lmloom.trainer.data.shards import BASE_FILES, TARGET, Index, Shard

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
    too_long: bool = False
    has_dialogues: bool = False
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
    is_first_format = (
        pinned["format_version"] == 1
    )  # Its tokens must come out as they did, to be resumed or reproduced.
    if not is_first_format:
        remove_limits(tokenizer)
    size_before = len(tokenizer)
    tokenizer = customized(tokenizer, settings, template, context.events.info)
    encoder = Encoder(
        tokenizer,
        turns=settings.turns,
        add_eos=settings.add_eos,
        chat_limit=wanted or limit,
        may_omit=settings.may_omit,
    )
    stops = encoder.chat().probed.stops if template else []
    if template and not is_first_format and (cue := encoder.chat().probed.cue):
        add_generation_prompt(tokenizer, cue)
        context.events.info(f"The chat template ignores add_generation_prompt, so the exported one adds {cue!r}.")

    groups = {path: row_groups(path) for split in _SPLITS for path in record_files(records / split)}
    tasks = [(path, group) for path, count in groups.items() for group in range(count)]
    count = worker_count(load(workspace.params_file)[0].tokenize.workers, len(tasks) < _FEW_TASKS)
    folder.mkdir()
    with (
        Workers(ShardWorker(encoder, settings.prompt_weight > 0), count) as workers,
        writing(folder / "dropped.jsonl"),
        (folder / "dropped.jsonl").open("w", encoding="utf-8") as listing,
    ):
        totals = _write_shards(groups, workers.map(tasks), folder, listing)
    _review(totals, settings, encoder, context)
    if not is_first_format:
        _review_tokenizer(totals, settings, encoder, context)

    with writing(folder / "tokenizer"):
        tokenizer.save_pretrained(folder / "tokenizer")
    if base and not settings.tokenizer:
        for name, content in unchanged_files(tokenizer, base).items():
            with atomic.replacing(folder / BASE_FILES / name) as aside:
                aside.write_bytes(content)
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


def _review(totals: _Totals, settings: TokenizeSettings, encoder: Encoder, context: Context) -> None:
    train, dropped = totals.counts["train"], sum(counts["dropped"] for counts in totals.counts.values())
    example = (
        f" The first dropped is {totals.first_drop}.{context.listed_in('tokens/dropped.jsonl')}" if dropped else ""
    )
    fix = _fix(totals, settings)
    if not train["documents"]:
        message = f"Every train record was dropped. {fix}"
        raise UserError(message + example, public=message)
    lost = train["lost_target_tokens"] / (train["lost_target_tokens"] + train["target_tokens"])
    cut = f"{train['cut']:,} train conversations were cut to {encoder.chat_limit} tokens and " if train["cut"] else ""
    message = f"{cut}{train['dropped']:,} records dropped, which loses {lost:.1%} of the target tokens."
    if lost > settings.max_lost:
        message += f" {fix} You can also filter those records out, or allow the loss with tokenize.max_lost."
        context.refuse(message + example, public=message)
    elif lost or dropped:
        message += f" {fix}" if totals.omitted else ""
        context.events.warn(message + example, public=message if example else None)


def _fix(totals: _Totals, settings: TokenizeSettings) -> str:
    """Sentences that name each cause of the losses, with its cure."""
    fixes = []
    if totals.counts["train"]["cut"] or totals.too_long:
        fixes.append("Raise model.max_length.")
    if totals.omitted:
        kinds = ", ".join(f"{kind} ({count:,} conversations)" for kind, count in totals.omitted.most_common())
        parts = [PARTS.get(kind) for kind in totals.omitted]
        # The built-in templates show everything but a separate field of reasoning.
        other = "a Jinja file that shows them, such as Qwen3's" if "reasoning" in parts else "chatml or plain"
        fixes.append(f"The chat template leaves out {kinds}. To keep them, set tokenize.template to {other}.")
        if all(parts):
            names = ", ".join(sorted({*settings.may_omit, *map(str, parts)}))
            fixes.append(f"To train without them, set tokenize.may_omit to [{names}].")
    return " ".join(fixes) or "Set tokenize.template to plain."


def _review_tokenizer(totals: _Totals, settings: TokenizeSettings, encoder: Encoder, context: Context) -> None:
    # With no weight on prompts, EOS is all that such a model learns to write after an answer.
    if totals.has_dialogues and settings.prompt_weight and not encoder.chat().probed.stop:
        context.refuse(
            "tokenize.template: no token ends an answer in this template, so with tokenize.prompt_weight the model "
            "would learn to write the next turn too. Write {{ eos_token }} after each answer, or use `chatml`."
        )
    train = totals.counts["train"]
    if (share := train["unknown_tokens"] / train["tokens"]) > min(_UNKNOWN_SHARE, settings.max_lost):
        message = (
            f"{share:.1%} of the train tokens are the tokenizer's unknown token, so their text is lost. Use a "
            "tokenizer that knows this data's script, or `tokenize.tokenizer: train`"
        )
        if share > settings.max_lost:
            context.refuse(f"{message}, or allow the loss with tokenize.max_lost.")
        else:
            context.events.warn(f"{message}.")
