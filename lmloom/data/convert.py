"""A worker's part of ingest: chunks of one source to a spool file of filtered records, each marked with its split."""

from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmloom.data.fields import key_text, required
from lmloom.data.filters import Draft, Step, steps_of
from lmloom.data.filters.redaction import redacted
from lmloom.data.formats import Shapes
from lmloom.data.reading import Chunk
from lmloom.data.records import SCHEMA, BadRecord, Filtered, even_string_array, not_utf8, stored, string_array
from lmloom.data.split import BUCKETS, buckets_of, key_of
from lmloom.params.schema import SplitSettings
from lmloom.params.sources import FieldSettings, SourceSettings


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
    seen: set[str] = field(default_factory=set)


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
        shapes, steps, names = Shapes(settings), self._steps[task.source], settings.fields
        redactions = [
            kind for kind in ("email", "phone") if any(kind in (each.redact or ()) for each in settings.filters)
        ]
        rows: list[tuple[Any, ...]] = []
        ids: dict[int, str] = {}
        for chunk in task.chunks:
            for number, value in chunk.items():
                try:
                    row = _filtered(value, shapes, steps) if steps else stored(shapes.content(value))
                    if names.id or names.group or (type(value) is dict and "_id" in value):
                        identity, key = _identified(value, names, redactions)
                        ids[len(rows)], row = identity, (*row[:4], key or row[4])
                    rows.append(row)
                except Filtered as reason:
                    result.filtered[str(reason)] += 1
                except BadRecord as reason:
                    result.rejected.append((chunk.locate(number, value), str(reason)))
        result.notes, result.seen = shapes.notes, shapes.seen
        if rows:
            _spool(rows, ids, task, result, is_grouped=bool(names.group))
        return result


def _filtered(value: Any, shapes: Shapes, steps: list[Step]) -> tuple[Any, ...]:
    """What `stored` gives, but with the key of the content before the filters."""
    draft = Draft(value, shapes)
    for step in steps:
        step(draft)
    *columns, key = stored(draft.content)
    if draft.original is not draft.content:
        try:
            key = key_of(ascii(value)) if draft.original is None else stored(draft.original)[-1]
        except BadRecord:  # A filter has mended its bytes.
            key = key_of(ascii(draft.original))
    return *columns, key


def _identified(value: Any, names: FieldSettings, redactions: list[str]) -> tuple[str, bytes | None]:
    """The record's own id, if any, and the key of its split: its group's, else its id's."""
    declared = required(value, names.id, "id") if names.id else value.get("_id") if type(value) is dict else None
    identity = "" if declared is None else key_text(declared)
    try:
        key = key_of(identity) if identity else None
        if key and redactions and redacted(identity, redactions) != identity:
            identity = key.hex()
        return identity, key_of(key_text(required(value, names.group, "group"))) if names.group else key
    except UnicodeEncodeError:
        raise not_utf8() from None


def _spool(rows: list[tuple[Any, ...]], ids: dict[int, str], task: Task, result: Converted, is_grouped: bool) -> None:
    """Uncompressed Arrow, so that each record is compressed only once, when its duplicates are known."""
    *contents, digests, keys = zip(*rows, strict=True)
    joined, count = b"".join(digests), len(rows)
    hashes = identities = even_string_array(joined.hex().encode(), count)
    if ids:
        identities = string_array([(ids.get(at) or digest.hex()).encode() for at, digest in enumerate(digests)])
    groups = even_string_array(b"".join(keys).hex().encode(), count) if is_grouped else pa.nulls(count, pa.string())
    sources = even_string_array(task.source.encode() * count, count)
    columns = [identities, hashes, sources, *map(string_array, contents), groups]
    batch = pa.RecordBatch.from_arrays(columns, schema=SCHEMA)
    with pa.ipc.new_file(task.spool, SCHEMA) as file:
        file.write(batch)
    result.size, result.hashes = batch.nbytes, np.frombuffer(joined, np.uint64).reshape(-1, 2)
    if task.given_split == "train":
        result.buckets = buckets_of(keys, task.shares)
    else:
        result.buckets = np.full(count, BUCKETS[task.given_split][0], np.uint8)
