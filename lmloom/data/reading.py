"""What a source is given, and the chunks that it gives back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from lmloom.base.events import Say
from lmloom.base.parallel import batches
from lmloom.base.workspace import Workspace
from lmloom.params.sources import SourceSettings

CHUNK_BYTES = 1 << 20
Item = tuple[int, Any]
"""A line or row number, and the JSON value or the BadRecord that stands there."""
FILE_ARGUMENT = "FILE.argument"
"""The name of the source that a command's FILE stands for. No source in params can have it."""


def source_key(name: str, setting: str = "") -> str:
    """Returns what a message calls a source or a setting of it: `sources.notes.path`, or the command's own argument."""
    if name == FILE_ARGUMENT:
        return "FILE" if setting in ("", "path") else f"--set {setting}"
    return f"sources.{name}.{setting}".rstrip(".")


def file_settings(raw: dict[str, Any]) -> SourceSettings:
    """Checks the keys of a command's FILE. An error names the option, and not a key of params."""
    from lmloom.params.validate import dotted, validate  # A worker process needs no pydantic.

    return validate(SourceSettings, raw, name=lambda key: source_key(FILE_ARGUMENT, dotted(key)))


@dataclass(frozen=True)
class Reading:
    name: str
    settings: SourceSettings
    workspace: Workspace
    max_record_bytes: int
    warn: Say
    sample: int | None = None
    """Set when only about this many of the first records will be read, so that nothing needs to be pinned whole."""
    info: Say = lambda message: None
    for_answering: bool = False
    """Set when the rows are questions, which need no answer column and are written out again with every cell."""

    def key(self, setting: str = "") -> str:
        return source_key(self.name, setting)


class PinnedData(NamedTuple):
    reading: Reading
    pin: Any


@dataclass(frozen=True)
class Chunk:
    """Records that a worker process takes together. Where a chunk ends depends on the data alone."""

    place: str
    size: int
    content: Any
    """The items. A subclass holds them in a form that the worker parses, and numbers them from `first`."""
    first: int = 1
    limit: int = 0

    def items(self) -> Iterable[Item]:
        return self.content

    def locate(self, number: int) -> str:
        return f"{self.place}:{number}"

    def id_at(self, number: int) -> str | None:
        """Returns the record's id, if the source knows that even of a record that cannot be parsed."""
        return None


def in_chunks(place: str, sized_items: Iterable[tuple[Item, int]]) -> Iterator[Chunk]:
    """Groups records that had to be parsed in order to find where they end."""
    padded = ((item, size + 32) for item, size in sized_items)  # Or tiny records would make a great many objects.
    for batch in batches(padded, itemgetter(1), CHUNK_BYTES):
        items, sizes = zip(*batch, strict=True)
        yield Chunk(place, sum(sizes), items)
