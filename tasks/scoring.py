"""Scores a model on the test records, with its own tokenizer, and keeps each document's score."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.hashing import hash_folder, hash_value
from lmloom.data.conversations import answer_text, trained_turns
from lmloom.data.records import Record, read_file, record_files
from lmloom.tasks.fingerprint import code_hash
from lmloom.tasks.models import length_limit
from lmloom.tasks.stage import Context

_SCHEMA = pa.schema(
    {"id": pa.string(), "source": pa.string(), "loss": pa.float64(), "tokens": pa.int64(), "bytes": pa.int64()},
    {"lmloom_format_version": "1"},
)


class Protocol(NamedTuple):
    window: int
    stride: int
    turns: str
    add_eos: bool


def score(folder: Path, protocol: Protocol, context: Context) -> pa.Table:
    """A row for each test record. `loss` is its sum in nats, and `tokens` is 0 if the model could not read it."""
    from lmloom.data.encoder import Encoder
    from lmloom.data.tokenizer import load_tokenizer
    from lmloom.trainer.score import Scorer

    encoder = Encoder(load_tokenizer(folder), turns=protocol.turns, add_eos=protocol.add_eos)
    scorer = Scorer(folder, context.events)
    window = min(protocol.window, length_limit(folder) or protocol.window)
    tables = []
    for path in record_files(context.workspace.artifacts / "records" / "test"):
        records = read_file(path)
        shard = encoder.encode(records).shard
        losses, tokens = np.zeros(len(records)), np.zeros(len(records), np.int64)
        losses[shard.records], tokens[shard.records] = scorer.score(shard, window, protocol.stride)
        ids, sources = [each.id for each in records], [each.source for each in records]
        sizes = [_scored_bytes(each, protocol.turns) for each in records]
        tables.append(pa.table([ids, sources, losses, tokens, sizes], schema=_SCHEMA))
    return pa.concat_tables(tables)


def score_once(identity: Any, find: Callable[[], Path], protocol: Protocol, context: Context) -> pa.Table:
    """`score`, for a model that later runs will meet again: the base, or production."""
    workspace = context.workspace
    key = hash_value([identity, protocol, hash_folder(workspace.artifacts / "records" / "test"), code_hash("scoring")])
    path = workspace.state / "scores" / f"{key[:32]}.parquet"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            pq.write_table(score(find(), protocol, context), Path(folder) / path.name)
            shutil.move(Path(folder) / path.name, path)
    return pq.read_table(path)


def summarize(scores: pa.Table) -> dict[str, Any]:
    """Token-weighted: the exponential of the total loss over the total of scored tokens."""
    scored = scores["tokens"].to_numpy() > 0
    loss, tokens, size = (scores[name].to_numpy()[scored].sum().item() for name in ("loss", "tokens", "bytes"))
    measured = tokens > 0 and math.isfinite(loss)
    return {
        "perplexity": math.exp(min(loss / tokens, 700)) if measured else None,
        "scored_tokens": tokens,
        "bits_per_byte": loss / math.log(2) / size if measured else None,
        "documents": int(scored.sum()),
    }


def _scored_bytes(record: Record, turns: str) -> int:
    """The same for every tokenizer, which is what lets bits per byte compare two models."""
    if record.messages is None:
        return len((record.text or "").encode())
    return sum(len(answer_text(turn).encode()) for turn in trained_turns(json.loads(record.messages), turns))
