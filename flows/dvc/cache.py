"""Reads DVC's config, lock files and cache, to find and remove what lmloom's stages have put there."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError, first_line
from lmloom.base.workspace import Workspace
from lmloom.operations.own_files import locked_stages
from lmloom.params.load import read_leniently

# Lists the hashes of the objects that are being removed. After a kill, nothing else would say that they were lmloom's.
_BEING_REMOVED = "lmloom-removing.txt"


def config_of(project: Path) -> dict[str, Any]:
    from dvc.config import Config, ConfigError

    try:
        return Config(str(project / ".dvc"))
    except ConfigError as error:
        raise UserError(f"{project / '.dvc' / 'config'}: {first_line(error)} Correct it.") from None


class CacheFolder:
    """DVC's objects, which are named by their hashes, and the entries of its run cache, which point to them."""

    def __init__(self, project: Path) -> None:
        self.root = Path(config_of(project)["cache"].get("dir") or project / ".dvc" / "cache")

    def locked_in(self, workspaces: Iterable[Workspace]) -> set[str]:
        """Returns the hashes of all outputs in the workspaces' dvc.lock."""
        return {digest for each in workspaces for stage in locked_stages(each) for _, digest in self.outputs_of(stage)}

    def made_before(self, time: float) -> set[str]:
        """Returns the hashes that a stage made before that time, and that none has made since."""
        old, recent = set[str](), set[str]()
        for path, hashes in self._entries.items():
            (old if path.stat().st_mtime < time else recent).update(hashes)
        with suppress(FileNotFoundError):
            old.update((self.root / _BEING_REMOVED).read_text(encoding="ascii").split())
        return old - recent

    def files_of(self, hashes: set[str]) -> list[Path]:
        """Returns the entries that point to these objects, and then the objects: the order to remove them in."""
        entries = [path for path, outputs in self._entries.items() if outputs & hashes]
        return [*entries, *(path for path in map(self._object, sorted(hashes)) if path.exists())]

    def outputs_of(self, stage: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """Yields the path and hash of each output, and of each file in a folder whose listing the cache has."""
        for output in stage.get("outs", ()):
            if digest := output.get("md5", ""):
                yield (path := output.get("path", "")), digest
            if digest.endswith(".dir"):
                with suppress(OSError):
                    files = files_in(self._object(digest).read_bytes())
                    yield from ((f"{path}/{name}", each) for name, each in files.items())

    @cached_property
    def _entries(self) -> dict[Path, set[str]]:
        stages = ((path, read_leniently(path)) for path in self.root.glob("runs/*/*/*"))
        return {path: {digest for _, digest in self.outputs_of(stage)} for path, stage in stages if is_ours(stage)}

    def _object(self, digest: str) -> Path:
        return self.root / "files" / "md5" / digest[:2] / digest[2:]


def files_in(listing: bytes | str) -> dict[str, str]:
    """Returns the hash of each file in a folder's listing, by its path. A damaged listing has no files."""
    with suppress(ValueError, LookupError, TypeError):
        return {each["relpath"]: each["md5"] for each in json.loads(listing)}
    return {}


def remove(paths: Sequence[Path]) -> None:
    """Removes files of the cache in such a way that the next cleaning can finish after a kill."""
    objects = [path for path in paths if path.parts[-4:-2] == ("files", "md5")]
    pending = objects[0].parents[3] / _BEING_REMOVED if objects else None
    if pending:
        atomic.write_text(pending, "\n".join(path.parent.name + path.name for path in objects))
    for path in paths:
        atomic.remove(path)
        atomic.remove_empty(*path.parents[:2])
    if pending:
        pending.unlink()


def outputs_in(workspace: Workspace) -> set[Path]:
    """Returns the files that lmloom's stages wrote in the workspace, as far as its dvc.lock and the cache still say."""
    cache, stages = CacheFolder(workspace.project), filter(is_ours, locked_stages(workspace))
    return {workspace.root / path for stage in stages for path, _ in cache.outputs_of(stage)}


def is_ours(stage: dict[str, Any]) -> bool:
    return str(stage.get("cmd")).startswith("lmloom stage ")
