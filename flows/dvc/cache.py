"""Reads DVC's cache folder, to find what lmloom's stages have put there."""

import configparser
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.params.load import parse

# The hashes of the objects that are being removed. After a kill, nothing else would say that they were lmloom's.
_JOURNAL = "lmloom-removing.txt"


class Cache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def locked_in(self, workspaces: Iterable[Workspace]) -> set[str]:
        locks = (_read(each.root / "dvc.lock") for each in workspaces)
        return {each for lock in locks for stage in lock.get("stages", {}).values() for each in self._outputs(stage)}

    def made_before(self, time: float) -> set[str]:
        """And by no stage since."""
        old = {each for path, hashes in self._runs.items() if path.stat().st_mtime < time for each in hashes}
        return (old | _journal(self._root)) - {
            each for path, hashes in self._runs.items() if path.stat().st_mtime >= time for each in hashes
        }

    def files_of(self, hashes: set[str]) -> list[Path]:
        """After the entries of the run cache that would point to them."""
        entries = [path for path, outputs in self._runs.items() if outputs & hashes]
        return [*entries, *(path for path in map(self._object, sorted(hashes)) if path.exists())]

    @cached_property
    def _runs(self) -> dict[Path, set[str]]:
        entries = {path: _read(path) for path in self._root.glob("runs/*/*/*")}
        ours = {path: each for path, each in entries.items() if _is_ours(each)}
        return {path: set(self._outputs(each)) for path, each in ours.items()}

    def _outputs(self, stage: dict[str, Any]) -> Iterator[str]:
        for digest in filter(None, (each.get("md5") for each in stage.get("outs", ()))):
            yield digest
            if digest.endswith(".dir"):
                with suppress(OSError, ValueError):
                    yield from [each["md5"] for each in json.loads(self._object(digest).read_bytes())]

    def _object(self, digest: str) -> Path:
        return self._root / "files" / "md5" / digest[:2] / digest[2:]


def remove(paths: Sequence[Path]) -> None:
    objects = [path for path in paths if path.parts[-4:-2] == ("files", "md5")]
    journal = objects[0].parents[3] / _JOURNAL if objects else None
    if journal:
        atomic.write_text(journal, "\n".join(path.parent.name + path.name for path in objects))
    for path in paths:
        atomic.remove(path)
        with suppress(OSError):  # Unless they hold more.
            path.parent.rmdir()
            path.parent.parent.rmdir()
    if journal:
        journal.unlink()


def outputs_in(workspace: Workspace) -> set[Path]:
    """The files that lmloom's stages wrote there, as far as its dvc.lock and the cache still say."""
    found = set()
    with suppress(OSError, KeyError, configparser.Error):
        config = configparser.ConfigParser(interpolation=None)
        config.read(workspace.root / ".dvc" / "config.local", encoding="utf-8")
        objects = workspace.root / ".dvc" / config["cache"]["dir"].strip('"') / "files" / "md5"
        stages = filter(_is_ours, _read(workspace.root / "dvc.lock").get("stages", {}).values())
        for output in (each for stage in stages for each in stage.get("outs", ())):
            found.add(path := workspace.root / output["path"])
            if (digest := output.get("md5", "")).endswith(".dir"):
                with suppress(OSError, ValueError):
                    found |= {
                        path / each["relpath"] for each in json.loads((objects / digest[:2] / digest[2:]).read_bytes())
                    }
    return found


def _is_ours(stage: dict[str, Any]) -> bool:
    return str(stage.get("cmd")).startswith("lmloom stage ")


def _journal(root: Path) -> set[str]:
    return set((root / _JOURNAL).read_text(encoding="ascii").split()) if (root / _JOURNAL).exists() else set()


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, UserError):
        if isinstance(content := parse(path.read_text(encoding="utf-8"), str(path)), dict):
            return content
    return {}
