"""A worker's part of ingest: chunks of one source to a spool file of filtered records, each marked with its split."""

from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmloom.data.fields import key_text, required
from lmloom.data.filters import Draft, Step, steps_of
from lmloom.data.filters.redaction import redacted
from lmloom.data.formats import Shapes
from lmloom.data.reading import Chunk
from lmloom.data.records import SCHEMA, BadRecord, Filtered, not_utf8, stored
from lmloom.data.split import BUCKETS, buckets_of
from lmloom.params.schema import SplitSettings
from lmloom.params.sources import SourceSettings


class Task(NamedTuple):
    source: str
    given_split: str
    shares: SplitSettings
    chunks: list[Chunk]
    spool: Path


@dataclass
class Converted:
    source: str
    spool: Path
    size: int = 0
    hashes: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.uint64))
    buckets: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    rejected: list[tuple[str, str]] = field(default_factory=list)
    """The location and the reason of each."""
    filtered: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)


class Converter:
    def __init__(self, sources: dict[str, SourceSettings], project: Path) -> None:
        self._sources, self._project = sources, project
        self._steps: dict[str, list[Step]] = {}

    def __call__(self, task: Task) -> Converted:
        with chdir(self._project):  # For the user's function, too, a relative path means the project.
            return self._convert(task)

    def _convert(self, task: Task) -> Converted:
        settings, result = self._sources[task.source], Converted(task.source, task.spool)
        if task.source not in self._steps:
            self._steps[task.source] = steps_of(task.source, settings, self._project)
        shapes, steps, rows = Shapes(settings), self._steps[task.source], []
        declared = bool(settings.fields.id or settings.fields.group)
        for chunk in task.chunks:
            for number, value in chunk.items():
                try:
                    row = _filtered(value, shapes, steps) if steps else (*stored(shapes.content(value)), [])
                    if declared or (type(value) is dict and "_id" in value):
                        rows.append((*row[:4], *_identified(value, settings, *row[3:])))
                    else:
                        rows.append((*row[:4], row[3], row[4]))
                except Filtered as reason:
                    result.filtered[str(reason)] += 1
                except BadRecord as reason:
                    result.rejected.append((chunk.locate(number, value), str(reason)))
        result.notes = shapes.notes
        if rows:
            _spool(rows, task, result)
        return result


def _filtered(value: Any, shapes: Shapes, steps: list[Step]) -> tuple[Any, ...]:
    """What `stored` gives, but with the key of the content before the filters, and then what was redacted."""
    draft = Draft(value, shapes)
    for step in steps:
        step(draft)
    *columns, key = stored(draft.content)
    if draft.original is None:
        key = sha256(key_text(value).encode(errors="replace")).hexdigest()[:32]
    elif draft.original is not draft.content:
        try:
            key = stored(draft.original)[-1]
        except BadRecord:  # A filter has mended its bytes.
            key = sha256(ascii(draft.original).encode()).hexdigest()[:32]
    return *columns, key, draft.redacted


def _identified(value: Any, settings: SourceSettings, digest: str, key: str, redactions: list[str]) -> tuple[str, str]:
    """The record's id, and the key of its split: its group, else its id, else its content."""
    names, identity = settings.fields, digest
    declared = required(value, names.id, "id") if names.id else value.get("_id") if type(value) is dict else None
    if declared is not None:
        identity = key = key_text(declared)
    if names.group:
        key = key_text(required(value, names.group, "group"))
    try:
        (identity + key).encode()
    except UnicodeEncodeError:
        raise not_utf8() from None
    if redactions and redacted(identity, redactions) != identity:
        identity = sha256(identity.encode()).hexdigest()[:32]
    return identity, key


def _spool(rows: list[tuple[Any, ...]], task: Task, result: Converted) -> None:
    """Uncompressed Arrow, so that each record is compressed only once, when its duplicates are known."""
    texts, messages, tools, digests, ids, keys = zip(*rows, strict=True)
    sources = pa.repeat(task.source, len(rows))
    contents = [pa.array(column, pa.binary()).view(pa.string()) for column in (texts, messages, tools)]
    batch = pa.record_batch([pa.array(ids, pa.string()), pa.array(digests, pa.string()), sources, *contents], SCHEMA)
    with pa.ipc.new_file(task.spool, SCHEMA) as file:
        file.write(batch)
    result.size = batch.nbytes
    result.hashes = np.frombuffer(bytes.fromhex("".join(digests)), np.uint64).reshape(-1, 2)
    if task.given_split == "train":
        result.buckets = buckets_of(keys, task.shares)
    else:
        result.buckets = np.full(len(rows), BUCKETS[task.given_split][0], np.uint8)
