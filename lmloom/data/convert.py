"""A worker's part of ingest: chunks of one source to a spool file of filtered records, each marked with its split."""

from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from lmloom.data import served
from lmloom.data.exchanges import with_system
from lmloom.data.fields import has_field, key_text, own_id, required
from lmloom.data.filters import Draft, Step, steps_of
from lmloom.data.filters.redaction import count_personal, redacted
from lmloom.data.findings import Findings
from lmloom.data.forgetting import RejectedRecord, Sieve
from lmloom.data.formats import Shapes
from lmloom.data.preferences import SFT
from lmloom.data.reading import Chunk
from lmloom.data.records import BadRecord, Chat, Content, Filtered, Row, not_utf8, stored
from lmloom.data.secrets import masked, replace_secrets, without_secrets
from lmloom.data.split import PLACEMENTS, key_of, opening_key, placements_of
from lmloom.data.spool import SpoolFile
from lmloom.params.schema import SplitSettings
from lmloom.params.sources import FieldSettings, SourceSettings
from lmloom.stored.served import CONVERSATION


class Task(NamedTuple):
    source: str
    given_split: str
    shares: SplitSettings
    chunks: list[Chunk]
    spool: Path


class Converted(NamedTuple):
    source: str
    found: Findings
    rejected: list[RejectedRecord]
    part: SpoolFile | None


def needed_fields(settings: SourceSettings) -> dict[str, str]:
    """Maps each field that some record must have, though a single record may lack it, to the key that names it."""
    named = {
        "fields.system": settings.fields.system,
        "fields.label": settings.fields.label,
        "fields.reasoning": settings.fields.reasoning,
        **{f"fields.context.{at}": name for at, name in enumerate(settings.fields.context)},
        **{f"filters.{at}.field": entry.field for at, entry in enumerate(settings.filters)},
    }
    return {name: key for key, name in named.items() if name and name not in settings.fields.optional}


class Converter:
    def __init__(
        self,
        sources: dict[str, SourceSettings],
        project: Path,
        *,
        keep_secrets: bool,
        sieve: Sieve | None = None,
        objective: str = SFT,
    ) -> None:
        self._sources, self._project, self._keep_secrets = sources, project, keep_secrets
        self._steps: dict[str, list[Step]] = {}
        self._sieve, self._objective = sieve, objective

    def __call__(self, task: Task) -> Converted:
        with chdir(self._project):  # For the user's function, too, a relative path means the project.
            return self._convert(task)

    def _convert(self, task: Task) -> Converted:
        settings = self._sources[task.source]
        if task.source not in self._steps:
            self._steps[task.source] = steps_of(task.source, settings, self._project, self._objective)
        shapes, steps, names = Shapes(settings, self._objective), self._steps[task.source], settings.fields
        by_prompt = task.shares.by == "prompt"
        redactions = [kind for each in settings.filters for kind in each.redactions]
        rows, rejected, found, missing = [], [], shapes.found, set(needed_fields(settings))
        for chunk in task.chunks:
            for number, value in chunk.items():
                if missing and isinstance(value, dict):  # Before any filter, which may drop all that have the field.
                    found.seen.update(name for name in missing if has_field(value, name))
                    missing -= found.seen
                    found.fields = found.fields or {masked(str(name)) for name in value}
                try:
                    if self._sieve:
                        self._sieve.check_value(task.source, names, value)
                    row, content = (
                        _filtered(value, shapes, steps) if steps else (stored(it := shapes.content(value)), it)
                    )
                    row = _with_system(row, settings.system) if settings.system else row
                    if self._sieve:
                        self._sieve.check_row(row)
                    if names.id or names.group or (isinstance(value, dict) and "_id" in value):
                        row = _identified(row, value, names, redactions)
                    if by_prompt and not names.group and isinstance(content, Chat):
                        row = row._replace(key=opening_key(content.messages))
                    rows.append(row)
                except Filtered as reason:
                    found.filtered[str(reason)] += 1
                except BadRecord as reason:
                    location = without_secrets(chunk.locate(number))
                    rejected.append(RejectedRecord(location, masked(str(reason)), chunk.id_at(number)))
        if rows and not self._keep_secrets:  # After the filters, which may drop a record for its secret or copy one.
            found.secrets = replace_secrets(rows, names.id or "_id")
        if self._sieve:
            rows, rejected = self._sieve.sift(task.source, rows, rejected, found)
        if not rows:
            return Converted(task.source, found, rejected, None)
        found.personal = count_personal(rows)
        if task.given_split == "train":
            placements = placements_of([row.key for row in rows], task.shares)
        else:
            placements = np.full(len(rows), PLACEMENTS[task.given_split][0], np.uint8)
        is_grouped = by_prompt or bool(names.group)
        part = SpoolFile.write(task.source, task.given_split, task.spool, rows, placements, is_grouped=is_grouped)
        return Converted(task.source, found, rejected, part)


def _filtered(value: Any, shapes: Shapes, steps: list[Step]) -> tuple[Row, Content]:
    """Returns the row of the filtered content with the key of the content before the filters, and that content."""
    draft = Draft(value, shapes)
    for step in steps:
        step(draft)
    row = stored(draft.content)
    if draft.original is draft.content:
        return row, draft.content
    try:
        key = key_of(ascii(value)) if draft.original is None else stored(draft.original).key
    except BadRecord:  # A filter has mended its bytes.
        key = key_of(ascii(draft.original))
    return row._replace(key=key), draft.original or draft.content


def _with_system(row: Row, system: str) -> Row:
    """The record keeps its key, so that rewording the source's system prompt moves it to no other split."""
    chat = Chat(*(orjson.loads(each or b"null") for each in (row.messages, row.tools)))
    if not chat.messages or chat.messages[0]["role"] == "system":
        return row
    return stored(Chat(with_system(chat.messages, system), chat.tools))._replace(key=row.key)


def _identified(row: Row, value: Any, names: FieldSettings, redactions: list[str]) -> Row:
    """Gives the row the record's own id, if any, and the key that comes from its group or else from that id."""
    declared = own_id(value, names.id, partial(required, role="id"))
    identity = "" if declared is None else key_text(declared)
    try:
        key = key_of(identity) if identity else row.key
        if redactions and redacted(identity, redactions) != identity:
            identity = key.hex()
        key = served.split_key(value) if CONVERSATION in value else key
        key = key_of(key_text(required(value, names.group, "group"))) if names.group else key
    except UnicodeEncodeError:
        raise not_utf8() from None
    return row._replace(key=key, id=identity)
