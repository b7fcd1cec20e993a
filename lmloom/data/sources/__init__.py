"""Each kind of source is a module with the two functions of `Source`, and a line in `_KINDS`."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, Protocol, cast

from lmloom.data.reading import Chunk, PinnedData, Reading
from lmloom.params.sources import SourceSettings

_KINDS = {
    "path": "lmloom.data.sources.files",
    "dataset": "lmloom.data.sources.datasets",
    "mongo": "lmloom.data.sources.mongo",
}


class Source(Protocol):
    def pin(self, reading: Reading) -> Any:
        """Returns plain data that changes if, and only if, the source's content does."""

    def read(self, reading: Reading, pinned: Any) -> dict[str, Iterable[Chunk]]:
        """Reads what was pinned, by split. A source that has no splits gives all its records as `train`."""


def source_for(settings: SourceSettings) -> Source:
    return cast(Source, import_module(next(module for key, module in _KINDS.items() if getattr(settings, key))))


def pin_now(reading: Reading) -> PinnedData:
    return PinnedData(reading, source_for(reading.settings).pin(reading))
