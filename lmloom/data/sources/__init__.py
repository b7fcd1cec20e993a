"""Each kind of source is a module with the two functions of `Source`, and a line in `_KINDS`."""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

from lmloom.base.workspace import Workspace
from lmloom.params.schema import SourceSettings

if TYPE_CHECKING:
    from lmloom.data.records import Item

_KINDS = {
    "path": "lmloom.data.sources.files",
    "dataset": "lmloom.data.sources.datasets",
    "mongo": "lmloom.data.sources.mongo",
}


class Source(Protocol):
    def pin(self, name: str, settings: SourceSettings, workspace: Workspace) -> Any:
        """Plain data that changes if, and only if, the source's content does."""

    def read(
        self, name: str, settings: SourceSettings, pinned: Any, workspace: Workspace
    ) -> dict[str, Iterable["Item"]]:
        """What was pinned, under each split that the source brings. A source without splits brings `train`."""


def source_for(settings: SourceSettings) -> Source:
    return cast(Source, import_module(next(module for key, module in _KINDS.items() if getattr(settings, key))))
