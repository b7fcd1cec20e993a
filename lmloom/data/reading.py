"""What a source is given, and the chunks that it gives back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lmloom.base.workspace import Workspace
from lmloom.params.sources import SourceSettings

CHUNK_BYTES = 1 << 20
Item = tuple[int, Any]
"""A line or row number, and the JSON value or the BadRecord that stands there."""
FILE_ARGUMENT = "FILE.argument"
"""The name of the source that a command's FILE stands for. No source in params can have it."""


def source_key(name: str, setting: str = "") -> str:
    """What a message calls a source or a setting of it: `sources.notes.path`, or the command's own argument."""
    if name == FILE_ARGUMENT:
        return "FILE" if setting in ("", "path") else f"--set {setting}"
    return f"sources.{name}.{setting}".rstrip(".")


@dataclass(frozen=True)
class Reading:
    name: str
    settings: SourceSettings
    workspace: Workspace
    max_record_bytes: int
    warn: Callable[[str], None]
    sample: int | None = None
    """Set when only about this many of the first records will be read, so that nothing needs to be pinned whole."""
    info: Callable[[str], None] = lambda message: None

    def key(self, setting: str = "") -> str:
        return source_key(self.name, setting)


class PinnedData(NamedTuple):
    reading: Reading
    pin: Any


class Chunk(Protocol):
    """Records that a worker process takes together. Where a chunk ends depends on the data alone."""

    @property
    def size(self) -> int: ...

    def items(self) -> Iterable[Item]: ...

    def locate(self, number: int, value: Any) -> str: ...


@dataclass(frozen=True)
class Placed:
    place: str

    def locate(self, number: int, value: Any) -> str:
        return f"{self.place}:{number}"


@dataclass(frozen=True)
class Values(Placed):
    """Records that had to be parsed in order to find where they end."""

    values: list[Item]
    size: int

    def items(self) -> list[Item]:
        return self.values


def in_chunks(place: str, sized_items: Iterable[tuple[Item, int]]) -> Iterator[Chunk]:
    items: list[Item] = []
    total = 0
    for item, size in sized_items:
        items.append(item)
        total += size + 32  # Or a chunk of tiny records would be a great many objects.
        if total >= CHUNK_BYTES:
            yield Values(place, items, total)
            items, total = [], 0
    if items:
        yield Values(place, items, total)
