"""The formats that a finished model is exported to. Each adds a folder of its name to a version.

The evaluate stage exports, since it must judge the files, and since trying another format must not train again.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from lmloom.base.workspace import Workspace
from lmloom.exports.gguf import Gguf
from lmloom.exports.llama_cpp import LocalServer
from lmloom.params.export import ExportSettings


class Exporter(Protocol):
    label: str
    is_quantized: bool

    def require_tools(self) -> None:
        """Raises if something that the export needs is not installed. This is quick."""

    def try_out(self, model: Path) -> None:
        """Raises if a model with this config and tokenizer cannot be exported. The folder has no weights."""

    def write(self, model: Path, folder: Path, row_length: int) -> None:
        """Fills the empty folder with the files that ship."""

    def serving(self, folder: Path, length: int) -> AbstractContextManager[LocalServer]:
        """Runs those files in the engine that they are made for, with room for requests of `length` tokens."""


_EXPORTERS = {"gguf": Gguf}


def exporters(settings: ExportSettings, workspace: Workspace) -> dict[str, Exporter]:
    return {name: _EXPORTERS[name](settings, workspace) for name in settings.formats}
