"""Scores a model on the test records, with its own tokenizer, and keeps each document's score."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.events import Events
from lmloom.base.hashing import hash_value
from lmloom.catalog.models import length_limit
from lmloom.data.conversations import answer_text, trained_turns
from lmloom.data.records import Record, read_file, record_files
from lmloom.evaluation.figures import SCHEMA, read_scores
from lmloom.params.load import load
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.tasks.stage import Context
from lmloom.trainer.launch.ranks import run_on_ranks

_PROTOCOL = b"lmloom_protocol"
_MEASURED = ("loss", "tokens", "hits", "lost", "unscored")


class Protocol(NamedTuple):
    window: int
    stride: int
    precision: str
    turns: str
    add_eos: bool

    @classmethod
    def of(cls, described: dict[str, Any]) -> "Protocol":
        return cls(*(described[name] for name in cls._fields))


def score(folder: Path, protocol: Protocol, context: Context) -> pa.Table:
    """A row for each test record. `tokens` is 0 if the model could not read it."""
    return _score(lambda: folder, protocol, context, None, _test_folder(context))


def score_once(
    identity: Any, find: Callable[[], Path], protocol: Protocol, context: Context, records: Path | None = None
) -> pa.Table:
    """`score`, for a model that later runs will meet again. It is loaded only if some record is new to it.

    `records` is a folder of other records than this run's test split.
    """
    known = _cached(_cache_file(identity, protocol, context))
    scores = _score(find, protocol, context, known, records or _test_folder(context))
    remember(identity, scores, context, protocol)
    return scores


def remember(identity: Any, scores: pa.Table, context: Context, protocol: Protocol) -> None:
    path = _cache_file(identity, protocol, context)
    if (known := _cached(path)) is not None:
        new = scores.filter(pc.invert(pc.is_in(scores["hash"], known["hash"])))
        if not len(new):
            return
        scores = pa.concat_tables([known, new])
    with atomic.replacing(path) as aside:
        pq.write_table(scores.replace_schema_metadata({**scores.schema.metadata, **SCHEMA.metadata}), aside)


def protocol_of(scores: pa.Table) -> dict[str, Any]:
    """All that a figure depends on beside the weights."""
    return {**json.loads(scores.schema.metadata[_PROTOCOL]), "data": hash_value(scores["hash"].to_pylist())}


def score_joined(folder: Path, text: str, protocol: Protocol, context: Context) -> pa.Table:
    """The text as one document, which the tokenizer encodes as it would for anyone, with no EOS."""
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.data.shards import TARGET, Shard

    tokenizer = load_tokenizer(folder, "MODEL")
    ids = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    shard = Shard(ids, np.full(len(ids), TARGET, np.uint8), np.array([0, len(ids)]), np.zeros(1, np.int64))
    with _scoring(folder, protocol, context) as scorer:
        measured = *scorer.score(shard, protocol.window, protocol.stride, disjoint=True), [0], [0.0]
    described = _described(tokenizer, protocol) | {"method": "joined"}
    return _table([Record("", hash_value(text), "file", text, None, None)], measured, protocol, described)


def _score(
    find: Callable[[], Path], protocol: Protocol, context: Context, known: pa.Table | None, folder: Path
) -> pa.Table:
    measured: dict[str, tuple[Any, ...]] = {}
    if known is not None:
        measured = dict(zip(*_columns(known), strict=True))
    described = json.loads(known.schema.metadata[_PROTOCOL]) if known is not None else None
    if described is None or any(each.hash not in measured for records in _files(folder) for each in records):
        described = _measure(find(), protocol, context, measured, folder)
    tables = []
    for records in _files(folder):
        columns = [[measured[each.hash][at] for each in records] for at in range(len(_MEASURED))]
        tables.append(_table(records, columns, protocol, described))
    return pa.concat_tables(tables)


def _measure(
    model: Path, protocol: Protocol, context: Context, measured: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Adds the records that `measured` lacks, and returns the protocol as this model met it."""
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(model)
    encoder = Encoder(tokenizer, turns=protocol.turns, add_eos=protocol.add_eos)
    window = min(protocol.window, length_limit(model) or protocol.window)
    protocol = protocol._replace(window=window, stride=min(protocol.stride, window))
    described = _described(tokenizer, protocol)
    first_token = 0.0 if described["bos"] else math.log(encoder.vocab_size)
    with _scoring(model, protocol, context) as scorer:
        for records in _files(folder):
            if new := [each for each in records if each.hash not in measured]:
                shard = encoder.encode(new).shard
                measured |= {each.hash: (0.0, 0, 0, 0, 0.0) for each in new}
                read = [new[row] for row in shard.records]
                columns = [each.tolist() for each in scorer.score(shard, protocol.window, protocol.stride)]
                columns.append(list(_lost_bytes(read, shard, tokenizer.backend_tokenizer, protocol.turns)))
                columns.append([first_token * (each.messages is None) for each in read])
                measured |= {each.hash: values for each, *values in zip(read, *columns, strict=True)}
    return described


def _lost_bytes(records: list[Record], shard: Any, backend: Any, turns: str) -> Iterator[int]:
    """How many of a text's bytes, or of its answers' bytes, are missing when its tokens are decoded again."""
    for record, (start, end) in zip(records, pairwise(shard.bounds), strict=True):
        ids, texts = shard.tokens[start:end], [record.text or ""]
        if record.messages is not None:
            ids, answers = ids[shard.mask[start:end] > 0], trained_turns(json.loads(record.messages), turns)
            texts = [text for turn in answers for text in (turn.get("reasoning_content", ""), turn["content"])]
            texts += [call["function"]["name"] for turn in answers for call in turn.get("tool_calls", ())]
        decoded = backend.decode(ids.tolist(), skip_special_tokens=True)
        yield (Counter("".join(text.strip() for text in texts).encode()) - Counter(decoded.encode())).total()


def _scoring(folder: Path, protocol: Protocol, context: Context) -> AbstractContextManager[Any]:
    settings = load(context.workspace.params_file)[0].evaluate

    def score(*arguments: Any, **options: Any) -> Any:
        work = partial(_on_rank, (folder, protocol.precision, protocol.window, settings.batch_size), arguments, options)
        return run_on_ranks(work, settings.workers, context.events, context.workspace.log("scoring"))

    return nullcontext(SimpleNamespace(score=score))


def _on_rank(model: tuple[Path, str, int, int | str], arguments: Any, options: Any, events: Events) -> Any:
    from lmloom.trainer.inference.score import scoring

    with scoring(*model, events) as scorer:
        return scorer.score(*arguments, **options)


def _described(tokenizer: Any, protocol: Protocol) -> dict[str, Any]:
    from lmloom.tokenization.encoder import adds_bos

    content = [json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.eos_token, tokenizer.chat_template]
    return {"method": "documents", **protocol._asdict(), "bos": adds_bos(tokenizer), "tokenizer": hash_value(content)}


def _test_folder(context: Context) -> Path:
    return context.workspace.artifacts / "records" / "test"


def _files(folder: Path) -> Iterator[list[Record]]:
    return map(read_file, record_files(folder))


def _cached(path: Path) -> pa.Table | None:
    """A damaged file counts as missing, and is written anew."""
    with suppress(OSError, pa.ArrowInvalid):
        return read_scores(path)
    return None


def _columns(scores: pa.Table) -> tuple[list[str], Iterator[Any]]:
    return scores["hash"].to_pylist(), zip(*(scores[name].to_pylist() for name in _MEASURED), strict=True)


def _table(records: list[Record], measured: Any, protocol: Protocol, described: dict[str, Any]) -> pa.Table:
    texts = [scored_texts(each, protocol.turns) for each in records]
    columns = {name: [getattr(each, name) for each in records] for name in ("id", "hash", "source", "group")}
    columns |= dict(zip(_MEASURED, measured, strict=True))
    columns["bytes"] = [sum(len(text.encode()) for text in each) for each in texts]
    columns["words"] = [sum(len(text.split()) for text in each) for each in texts]
    return pa.table(columns, SCHEMA.with_metadata({**SCHEMA.metadata, _PROTOCOL: json.dumps(described)}))


def scored_texts(record: Record, turns: str) -> list[str]:
    """The same for every tokenizer, which is what lets bits per byte compare two models."""
    if record.messages is None:
        return [record.text or ""]
    return [answer_text(turn) for turn in trained_turns(json.loads(record.messages), turns)]


def _cache_file(identity: Any, protocol: Protocol, context: Context) -> Path:
    key = hash_value([identity, protocol, STAGE_VERSIONS["evaluate"]])
    return context.workspace.cached("scores", f"{key[:32]}.parquet")
