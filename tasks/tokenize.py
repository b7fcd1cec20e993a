"""Stage 3: the train and validation records to token shards. Each model tokenizes the test records itself."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.data.records import read_file, read_split, record_files
from lmloom.data.tokenizer import Dropped, Encoder, load_tokenizer, train_tokenizer
from lmloom.params.schema import TokenizeSettings
from lmloom.params.validate import validate
from lmloom.tasks import models
from lmloom.tasks.stage import Context
from lmloom.trainer.shards import Document, Shard, write_index

_AUTO_TEXT_LENGTH = 2048  # Long text continues in the next row, so longer rows would only cost memory.
_SCRATCH_LIMIT = 1024
_FIGURES = ("documents", "tokens", "target_tokens", "cut", "dropped", "lost_target_tokens")


def run(context: Context) -> str:
    pinned, artifacts = context.pinned(), context.workspace.artifacts
    settings, folder = validate(TokenizeSettings, pinned["tokenize"]), artifacts / "tokens"
    wanted = None if pinned["max_length"] == "auto" else pinned["max_length"]
    if pinned["base"]:
        base = models.fetch(pinned["base"], context.workspace, weights=False)
        limit = models.length_limit(base)
        if wanted and limit and wanted > limit:
            raise UserError(
                f"model.max_length: {pinned['base']['reference']} reads at most {limit} tokens, not {wanted}. Lower it."
            )
        tokenizer = load_tokenizer(base)
    else:
        tokenizer, limit = (
            train_tokenizer(read_split(artifacts / "records" / "train"), settings.vocab_size),
            _SCRATCH_LIMIT,
        )

    writer = _ShardWriter(Encoder(tokenizer, settings.template), wanted or limit, folder)
    for split in ("train", "validation"):
        writer.write_split(split, artifacts / "records" / split)
    atomic.write_text(folder / "dropped.jsonl", "".join(json.dumps(each) + "\n" for each in writer.dropped))
    _review(writer, context)

    max_length = wanted or min(-(-writer.longest // 64) * 64, limit or writer.longest)
    stops = [writer.encoder.chat.stop] if writer.has_chats else []
    stop_ids = tokenizer.convert_tokens_to_ids(list(dict.fromkeys([*stops, tokenizer.eos_token])))
    tokenizer.save_pretrained(folder / "tokenizer")
    write_index(folder, max_length, len(tokenizer), stop_ids, writer.shards)
    context.write_metrics({"max_length": max_length, "vocab_size": len(tokenizer), **writer.counts})
    train = writer.counts["train"]
    return f"{train['tokens']:,} train tokens, {train['target_tokens']:,} of them targets, in rows of {max_length}"


class _ShardWriter:
    """Writes a shard for each file of records, and counts what it cuts and drops."""

    def __init__(self, encoder: Encoder, chat_limit: int | None, folder: Path) -> None:
        self.encoder, self.chat_limit, self._folder = encoder, chat_limit, folder
        self.shards: dict[str, list[dict[str, str]]] = {}
        self.counts: dict[str, Counter[str]] = {}
        self.dropped: list[dict[str, Any]] = []
        self.longest, self.has_chats = 0, False

    def write_split(self, split: str, records_folder: Path) -> None:
        self.shards[split] = []
        counts = self.counts[split] = Counter(dict.fromkeys(_FIGURES, 0))
        for path in record_files(records_folder):
            records, documents = read_file(path), []
            for record, result in zip(records, self.encoder.encode(records), strict=True):
                is_chat = record.messages is not None
                self.has_chats |= is_chat
                if is_chat and isinstance(result, Document):
                    result = self._fitted(result, counts)
                if isinstance(result, Dropped):
                    counts["dropped"] += 1
                    self.dropped.append({"source": record.source, "id": record.id, "reason": result.reason})
                    continue
                documents.append(result)
                self.longest = max(
                    self.longest, len(result.tokens) if is_chat else min(len(result.tokens), _AUTO_TEXT_LENGTH)
                )
            if documents:
                shard = Shard.of(documents, len(self.encoder.tokenizer))
                shard.save(self._folder / split / path.stem)
                self.shards[split].append({"name": path.stem, "source": records[0].source})
                counts.update(documents=len(documents), tokens=len(shard.tokens), target_tokens=int(shard.mask.sum()))

    def _fitted(self, chat: Document, counts: Counter[str]) -> Document | Dropped:
        """A conversation stays in one row. A long one ends after the last answer that fits, else in its first."""
        limit = self.chat_limit
        if limit is None or len(chat.tokens) <= limit:
            return chat
        answer_ends = np.flatnonzero(chat.mask[:limit] & ~chat.mask[1 : limit + 1]) + 1
        end = int(answer_ends[-1]) if len(answer_ends) else limit
        lost = int(chat.mask[end:].sum())
        counts["lost_target_tokens"] += lost
        if not chat.mask[:end].any():
            return Dropped(chat.record, f"its first answer starts after model.max_length, which is {limit}")
        counts["cut"] += bool(lost)
        return Document(chat.record, chat.tokens[:end], chat.mask[:end])


def _review(writer: _ShardWriter, context: Context) -> None:
    train, listing = writer.counts["train"], context.workspace.artifacts / "tokens" / "dropped.jsonl"
    if writer.dropped:
        first = writer.dropped[0]
        example = (
            f"The first is {first['id']} of sources.{first['source']}: {first['reason']}. All are listed in {listing}."
        )
        if not train["documents"]:
            raise UserError(
                f"Every train record was dropped. {example} Raise model.max_length, or set tokenize.template to plain."
            )
        context.events.warn(f"Records dropped: {len(writer.dropped):,}. {example}")
    if lost := train["lost_target_tokens"]:
        context.events.warn(
            f"Conversations cut to {writer.chat_limit} tokens: {train['cut']:,}. Cuts and drops lose "
            f"{lost / (lost + train['target_tokens']):.1%} of the target tokens. To keep them, raise model.max_length."
        )
    for what, count in writer.encoder.chat.omitted.items() if writer.has_chats else ():
        context.events.warn(
            f"The chat template leaves out {what} ({count:,}). To keep them, set tokenize.template to plain."
        )
