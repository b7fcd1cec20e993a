"""What a project still refers to, so that nothing deletes it: versions, checkpoints, workspaces and data."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import VersionName, versions_named
from lmloom.operations.deletion import Key, pins_in
from lmloom.params.load import parse
from lmloom.registry.versions import Versions
from lmloom.stored import adapters, checkpoints, snapshot

_MOST_PARAMS_BYTES = 1 << 20


class References:
    """Any text in params may be a name or a path. Each comes with the place that gives it, for messages."""

    def __init__(self, project: Path) -> None:
        self._home = Workspace.home(project)
        self._seen: set[str] = set()
        self._paths: dict[Path, str] = {}
        self._versions: dict[Key, str] = {}

    @classmethod
    def of(cls, project: Path, *, with_workspaces: bool = True) -> "References":
        """Collects what each params file in the project's folder names, and what its workspaces were started with."""
        found = cls(project)
        for path in params_files(project):
            found.add_params(path)
        for workspace in Workspace.all_of(project) if with_workspaces else ():
            found.add_params(workspace.params_file)
            with suppress(FileNotFoundError, UserError):
                found.add(snapshot.read(workspace, "publish")["chosen"], os.path.relpath(workspace.root, project))
        return found

    def add_params(self, path: Path) -> None:
        """Adds what a params file names."""
        if not path.is_file() or path.stat().st_size > _MOST_PARAMS_BYTES:
            return
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        try:
            content = parse(text, str(path))
        except UserError:  # A slip in the file must not cost what it names.
            content = re.findall(r"[^\s\"',{}\[\]]+", text)
        self.add(content, os.path.relpath(path, self._home.project))

    def add_snapshot(self, workspace: Workspace) -> None:
        """Adds the models that a snapshot pins, since a resumed run needs the version that `registry:NAME` meant."""
        with suppress(FileNotFoundError, UserError):  # One that only cannot be read now must stop the cleaning.
            self._add_pins(snapshot.read(workspace, "publish"), str(workspace.root))

    def _add_pins(self, made_from: Mapping[str, Any], place: str) -> None:
        self.add([pin["reference"] for pin in pins_in(made_from)], place)

    def add(self, content: Any, place: str) -> None:
        """Adds whatever the texts in this plain data name."""
        for text in _texts(content):
            if text in self._seen:
                continue
            self._seen.add(text)
            paths = [] if VersionName.in_model(text) else _reached_from(self._home, text)
            self._paths = dict.fromkeys(paths, place) | self._paths
            for spelling in (os.path.normpath(text), *map(str, paths)):
                self._versions = dict.fromkeys(versions_named(spelling), place) | self._versions
            for path in paths[:1]:
                self._add_base_of(path, place)

    def to_path(self, path: Path) -> str | None:
        """Returns the place that names this file or folder, or something in it."""
        parts = path.resolve().parts
        for named, place in self._paths.items():
            pairs = zip(parts, named.parts, strict=False)
            if len(named.parts) >= len(parts) and all(a == b or fnmatchcase(a, b) for a, b in pairs):
                return place
        return None

    def to_version(self, versions: Versions, number: int) -> str | None:
        """Returns the place that names this version, or a file of it."""
        folder = versions.path(number)
        return self._versions.get((versions.name, number)) or (self.to_path(folder) if folder else None)

    def _add_base_of(self, folder: Path, place: str) -> None:
        """A checkpoint and an adapter are of no use without the model that they started from."""
        with suppress(OSError, UserError, LookupError):
            if adapter := adapters.beside(folder):
                self._add_pins(adapters.read_note(adapter), place)
            self._add_pins(atomic.read_json(folder / checkpoints.INDEX)["origin"], place)


def params_files(project: Path) -> list[Path]:
    """Returns the files in the project's folder that may hold params."""
    paths = (path for path in sorted(project.glob("*.y*ml")) if path.name != "dvc.yaml" and path.is_file())
    return [path for path in paths if path.stat().st_size <= _MOST_PARAMS_BYTES]


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list):
        for each in content.values() if isinstance(content, dict) else content:
            yield from _texts(each)


def _reached_from(home: Workspace, text: str) -> list[Path]:
    """Where the path ends, and each link on the way there. In a folder, also where the links in it lead."""
    found: list[Path] = []
    with suppress(OSError, ValueError, RuntimeError):  # Most texts are no paths.
        start = home.resolve(text)
        found.append(start.resolve())
        pending = [start, *start.parents]
        if start.is_dir() and start.resolve() != home.project.resolve():
            with os.scandir(start) as entries:
                pending += [Path(each) for each in entries if each.is_symlink()]
        while pending:
            if (path := pending.pop()).is_symlink() and (link := path.parent.resolve() / path.name) not in found:
                target = link.parent / link.readlink()
                found += [link, target.resolve()]
                pending += [target, *target.parents]
    return found
