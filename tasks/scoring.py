"""Scores a model on the test records, with its own tokenizer, and keeps each document's score."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.hashing import hash_value
from lmloom.data.conversations import answer_text, trained_turns
from lmloom.data.records import Record, read_file, record_files
from lmloom.params.load import load
from lmloom.tasks.figures import SCHEMA
from lmloom.tasks.fingerprint import code_hash
from lmloom.tasks.models import length_limit
from lmloom.tasks.stage import Context

_PROTOCOL = b"lmloom_protocol"
_MEASURED = ("loss", "tokens", "hits")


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
    return _score(lambda: folder, protocol, context, None)


def score_once(identity: Any, find: Callable[[], Path], protocol: Protocol, context: Context) -> pa.Table:
    """`score`, for a model that later runs will meet again. It is loaded only if some record is new to it."""
    path = _cache_file(identity, protocol, context)
    scores = _score(find, protocol, context, pq.read_table(path) if path.exists() else None)
    remember(identity, scores, context, protocol)
    return scores


def remember(identity: Any, scores: pa.Table, context: Context, protocol: Protocol) -> None:
    path = _cache_file(identity, protocol, context)
    if path.exists():
        known = pq.read_table(path)
        new = scores.filter(pc.invert(pc.is_in(scores["hash"], known["hash"])))
        if not len(new):
            return
        scores = pa.concat_tables([known, new])
    with atomic.replacing(path) as aside:
        pq.write_table(scores, aside)


def protocol_of(scores: pa.Table) -> dict[str, Any]:
    """All that a figure depends on beside the weights."""
    return {**json.loads(scores.schema.metadata[_PROTOCOL]), "data": hash_value(scores["hash"].to_pylist())}


def score_joined(folder: Path, text: str, protocol: Protocol, context: Context) -> pa.Table:
    """The text as one document, which the tokenizer encodes as it would for anyone, with no EOS."""
    from lmloom.data.tokenizer import load_tokenizer
    from lmloom.trainer.shards import TARGET, Shard

    tokenizer = load_tokenizer(folder, "MODEL")
    ids = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    shard = Shard(ids, np.full(len(ids), TARGET, np.uint8), np.array([0, len(ids)]), np.zeros(1, np.int64))
    with _scoring(folder, protocol, context) as scorer:
        measured = scorer.score(shard, protocol.window, protocol.stride, disjoint=True)
    described = _described(tokenizer, protocol) | {"method": "joined"}
    return _table([Record("", hash_value(text), "file", text, None, None)], measured, protocol, described)


def _score(find: Callable[[], Path], protocol: Protocol, context: Context, known: pa.Table | None) -> pa.Table:
    measured: dict[str, tuple[float, int, int]] = {}
    if known is not None:
        measured = dict(zip(*_columns(known), strict=True))
    described = json.loads(known.schema.metadata[_PROTOCOL]) if known is not None else None
    if described is None or any(each.hash not in measured for records in _test_files(context) for each in records):
        described = _measure(find(), protocol, context, measured)
    tables = []
    for records in _test_files(context):
        columns = [[measured[each.hash][at] for each in records] for at in range(len(_MEASURED))]
        tables.append(_table(records, columns, protocol, described))
    return pa.concat_tables(tables)


def _measure(folder: Path, protocol: Protocol, context: Context, measured: dict[str, Any]) -> dict[str, Any]:
    """Adds the records that `measured` lacks, and returns the protocol as this model met it."""
    from lmloom.data.encoder import Encoder
    from lmloom.data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(folder)
    encoder = Encoder(tokenizer, turns=protocol.turns, add_eos=protocol.add_eos)
    window = min(protocol.window, length_limit(folder) or protocol.window)
    protocol = protocol._replace(window=window, stride=min(protocol.stride, window))
    with _scoring(folder, protocol, context) as scorer:
        for records in _test_files(context):
            if new := [each for each in records if each.hash not in measured]:
                shard = encoder.encode(new).shard
                measured |= {each.hash: (0.0, 0, 0) for each in new}
                columns = (each.tolist() for each in scorer.score(shard, protocol.window, protocol.stride))
                measured |= {new[row].hash: values for row, *values in zip(shard.records, *columns, strict=True)}
    return _described(tokenizer, protocol)


def _scoring(folder: Path, protocol: Protocol, context: Context) -> AbstractContextManager[Any]:
    from lmloom.trainer.score import scoring

    settings = load(context.workspace.params_file)[0].evaluate
    return scoring(folder, protocol.precision, protocol.window, settings.batch_size, settings.workers, context.events)


def _described(tokenizer: Any, protocol: Protocol) -> dict[str, Any]:
    from lmloom.data.encoder import adds_bos

    content = [json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.eos_token, tokenizer.chat_template]
    return {"method": "documents", **protocol._asdict(), "bos": adds_bos(tokenizer), "tokenizer": hash_value(content)}


def _test_files(context: Context) -> Iterator[list[Record]]:
    return map(read_file, record_files(context.workspace.artifacts / "records" / "test"))


def _columns(scores: pa.Table) -> tuple[list[str], Iterator[Any]]:
    return scores["hash"].to_pylist(), zip(*(scores[name].to_pylist() for name in _MEASURED), strict=True)


def _table(records: list[Record], measured: Any, protocol: Protocol, described: dict[str, Any]) -> pa.Table:
    texts = [scored_texts(each, protocol.turns) for each in records]
    columns = {name: [getattr(each, name) for each in records] for name in ("id", "hash", "source")}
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
    key = hash_value([identity, protocol, code_hash("scoring")])
    return context.workspace.cached("scores", f"{key[:32]}.parquet")
