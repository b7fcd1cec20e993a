"""Reads DVC's cache folder, to find what lmloom's stages have put there."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.params.load import parse


class Cache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def locked_in(self, workspaces: Iterable[Workspace]) -> set[str]:
        locks = (_read(each.root / "dvc.lock") for each in workspaces)
        return {each for lock in locks for stage in lock.get("stages", {}).values() for each in self._outputs(stage)}

    def made_before(self, time: float) -> set[str]:
        """And by no stage since."""
        old = {each for path, hashes in self._runs.items() if path.stat().st_mtime < time for each in hashes}
        return old - {each for path, hashes in self._runs.items() if path.stat().st_mtime >= time for each in hashes}

    def files_of(self, hashes: set[str]) -> list[Path]:
        """After the entries of the run cache that would point to them."""
        entries = [path for path, outputs in self._runs.items() if outputs & hashes]
        return [*entries, *(path for path in map(self._object, sorted(hashes)) if path.exists())]

    @cached_property
    def _runs(self) -> dict[Path, set[str]]:
        entries = {path: _read(path) for path in self._root.glob("runs/*/*/*")}
        ours = {path: each for path, each in entries.items() if str(each.get("cmd")).startswith("lmloom stage ")}
        return {path: set(self._outputs(each)) for path, each in ours.items()}

    def _outputs(self, stage: dict[str, Any]) -> Iterator[str]:
        for digest in filter(None, (each.get("md5") for each in stage.get("outs", ()))):
            yield digest
            if digest.endswith(".dir"):
                with suppress(OSError, ValueError):
                    yield from [each["md5"] for each in json.loads(self._object(digest).read_bytes())]

    def _object(self, digest: str) -> Path:
        return self._root / "files" / "md5" / digest[:2] / digest[2:]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        atomic.remove(path)
        with suppress(OSError):  # Unless they hold more.
            path.parent.rmdir()
            path.parent.parent.rmdir()


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, UserError):
        if isinstance(content := parse(path.read_text(encoding="utf-8"), str(path)), dict):
            return content
    return {}
