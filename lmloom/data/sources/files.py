"""Local files, folders and globs."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.hashing import hash_file, visible_files
from lmloom.base.workspace import Workspace
from lmloom.data.containers import read_items
from lmloom.data.records import Item
from lmloom.params.schema import SourceSettings

Pin = dict[str, Any]


def pin(name: str, settings: SourceSettings, workspace: Workspace) -> dict[str, list[Pin]]:
    given: Any = settings.path if isinstance(settings.path, dict) else {"train": settings.path}
    pinned = {}
    for split, patterns in given.items():
        patterns = [patterns] if isinstance(patterns, str) else patterns
        files = dict.fromkeys(path for each in patterns for path in _expand(f"sources.{name}.path", each, workspace))
        pinned[split] = [pin_file(path, workspace) for path in files]
    return pinned


def read(name: str, settings: SourceSettings, pinned: Any, workspace: Workspace) -> dict[str, Iterable[Item]]:
    def items(files: list[Pin]) -> Iterator[Item]:
        for file in files:
            # Checked after reading too, which catches an edit made meanwhile.
            yield from read_items(unchanged(file, workspace), file["path"], file["size"], settings)
            unchanged(file, workspace)

    return {split: items(files) for split, files in pinned.items()}


def pin_file(path: Path, workspace: Workspace) -> Pin:
    size = path.stat().st_size
    shown = path.relative_to(workspace.project) if path.is_relative_to(workspace.project) else path
    return {"path": shown.as_posix(), "size": size, "sha256": hash_file(path, size)}


def unchanged(file: Pin, workspace: Workspace) -> Path:
    """The file's path, if the bytes that were pinned are still there. Appending to it does no harm."""
    path = workspace.project / file["path"]
    if not path.is_file() or hash_file(path, file["size"]) != file["sha256"]:
        raise UserError(f"{file['path']} has changed since the snapshot. Run again without --resume, for a new one.")
    return path


def _own_output(match: str, pattern: str) -> bool:
    """A pattern such as `**/*.jsonl` means the user's files, and not what earlier runs wrote."""
    folder = Path(match).parts[0]
    return folder in ("artifacts", "runs", "registry", "dvc_plots") and folder != Path(pattern).parts[0]


def _expand(key: str, pattern: str, workspace: Workspace) -> list[Path]:
    if "://" in pattern:
        raise UserError(f"{key}: `{pattern}` is a URL, and only local files are read. Download it, and give its path.")
    literal = workspace.resolve(pattern)
    if workspace.project.is_relative_to(literal.resolve()):
        raise UserError(f"{key}: `{pattern}` holds the whole project. Name the folder or the files of your data.")
    matches = [literal]
    if not literal.exists():
        # The project's own folder is no pattern, whatever characters its name holds.
        relative = literal.relative_to(workspace.project) if literal.is_relative_to(workspace.project) else literal
        found = glob.glob(str(relative), root_dir=workspace.project, recursive=True)  # noqa: PTH207
        matches = [workspace.project / each for each in sorted(found) if not _own_output(each, pattern)]
    files = [path for match in matches for path in (visible_files(match) if match.is_dir() else [match])]
    if not files:
        beside = [each.name for each in literal.parent.iterdir()] if literal.parent.is_dir() else []
        near = did_you_mean(literal.name, beside) if not literal.exists() else ""
        hint = near if near.startswith("Did") else f"Correct the path, which is relative to {workspace.project}."
        raise UserError(f"{key}: no file matches `{pattern}`. {hint}")
    return files
