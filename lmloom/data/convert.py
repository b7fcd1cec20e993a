"""A worker's part of ingest: chunks of one source to a spool file of filtered records, each marked with its split."""

from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmloom.data.fields import has_field, key_text, required
from lmloom.data.filters import Draft, Step, steps_of
from lmloom.data.filters.redaction import redacted
from lmloom.data.formats import Shapes
from lmloom.data.labels import Labels
from lmloom.data.reading import Chunk
from lmloom.data.records import BadRecord, Filtered, Row, not_utf8, stored
from lmloom.data.secrets import masked, without_secrets
from lmloom.data.split import PLACEMENTS, key_of, placements_of
from lmloom.data.spool import Batch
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
    placements: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    rejected: list[tuple[str, str]] = field(default_factory=list)
    """The location of each rejected record, and the reason."""
    filtered: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    secrets: Counter[str] = field(default_factory=Counter)
    labels: Labels = field(default_factory=Labels)
    seen: set[str] = field(default_factory=set)
    """The source's `needed_fields` that some record has."""
    first_fields: list[str] = field(default_factory=list)
    """The fields of the first record, for suggesting a name when a needed field is missing."""


def needed_fields(settings: SourceSettings) -> dict[str, str]:
    """Maps each field that some record must have, though a single record may lack it, to the key that names it."""
    named = {
        "fields.system": settings.fields.system,
        "fields.label": settings.fields.label,
        **{f"filters.{at}.field": entry.field for at, entry in enumerate(settings.filters)},
    }
    return {name: key for key, name in named.items() if name and name not in settings.fields.optional}


class Converter:
    def __init__(self, sources: dict[str, SourceSettings], project: Path, *, keep_secrets: bool) -> None:
        self._sources, self._project, self._keep_secrets = sources, project, keep_secrets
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
        rows: list[Row] = []
        missing = set(needed_fields(settings))
        ids: dict[int, str] = {}
        for chunk in task.chunks:
            for number, value in chunk.items():
                if missing and isinstance(value, dict):  # Before any filter, which may drop all that have the field.
                    shapes.seen.update(name for name in missing if has_field(value, name))
                    missing -= shapes.seen
                    result.first_fields = result.first_fields or [masked(str(name)) for name in value]
                try:
                    row = _filtered(value, shapes, steps) if steps else stored(shapes.content(value))
                    if names.id or names.group or (type(value) is dict and "_id" in value):
                        identity, key = _identified(value, names, redactions)
                        ids[len(rows)], row = identity, (*row[:4], key or row[4])
                    rows.append(row)
                except Filtered as reason:
                    result.filtered[str(reason)] += 1
                except BadRecord as reason:
                    result.rejected.append((without_secrets(chunk.locate(number, value)), masked(str(reason))))
        result.notes, result.seen, result.labels = shapes.notes, shapes.seen, shapes.labels
        if rows:
            self._spool(Batch(rows, ids), task, result)
        return result

    def _spool(self, batch: Batch, task: Task, result: Converted) -> None:
        names = self._sources[task.source].fields
        if not self._keep_secrets:  # After the filters, which may drop a record for its secret or copy one into it.
            result.secrets = batch.replace_secrets(names.id or "_id")
        result.size, result.hashes, keys = batch.write(task.spool, task.source, is_grouped=bool(names.group))
        if task.given_split == "train":
            result.placements = placements_of(keys, task.shares)
        else:
            result.placements = np.full(len(keys), PLACEMENTS[task.given_split][0], np.uint8)


def _filtered(value: Any, shapes: Shapes, steps: list[Step]) -> Row:
    """Returns the row of the filtered content, with the key of the content before the filters."""
    draft = Draft(value, shapes)
    for step in steps:
        step(draft)
    text, messages, tools, digest, key = stored(draft.content)
    if draft.original is not draft.content:
        try:
            key = key_of(ascii(value)) if draft.original is None else stored(draft.original)[-1]
        except BadRecord:  # A filter has mended its bytes.
            key = key_of(ascii(draft.original))
    return text, messages, tools, digest, key


def _identified(value: Any, names: FieldSettings, redactions: list[str]) -> tuple[str, bytes | None]:
    """Returns the record's own id, if any, and the key of its split, which comes from its group or else its id."""
    declared = required(value, names.id, "id") if names.id else value.get("_id") if type(value) is dict else None
    identity = "" if declared is None else key_text(declared)
    try:
        key = key_of(identity) if identity else None
        if key and redactions and redacted(identity, redactions) != identity:
            identity = key.hex()
        return identity, key_of(key_text(required(value, names.group, "group"))) if names.group else key
    except UnicodeEncodeError:
        raise not_utf8() from None
