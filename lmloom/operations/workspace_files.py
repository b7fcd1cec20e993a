"""Removes a workspace under `runs/`: what lmloom wrote there, and no file that a user has put beside it."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.workspace import MARKER, Workspace
from lmloom.stored.stages import OUTPUTS

_REMOVING = ".removing"
# dvc.lock lists the outputs of the stages that finished under DVC. These are the rest, and stand in for that list.
_ARTIFACTS = (
    *(".*", "*/.*", "events.jsonl", "run.json", "report.html", "tensorboard/*", "wandb/*"),
    *("logs/*.log", "logs/*.log.*", "logs/samples.jsonl", "snapshot/dumps/*"),
    *(output for outputs in OUTPUTS.values() for output, files in outputs.items() if not files),
    *(f"{output}/{file}" for outputs in OUTPUTS.values() for output, files in outputs.items() for file in files),
)
_OWN = ("params.yaml", "dvc.yaml", "dvc.lock", ".dvcignore", ".dvc/*", *(f"artifacts/{each}" for each in _ARTIFACTS))


def written_in(workspace: Workspace, outputs: set[Path]) -> list[Path]:
    """The files that lmloom wrote, given the `outputs` that DVC knows. It follows no link to a folder."""
    root, found = workspace.root, []
    for folder, folders, files in os.walk(root):
        for path in (
            Path(folder, name) for name in (*files, *(each for each in folders if Path(folder, each).is_symlink()))
        ):
            is_own = any(fnmatchcase(path.relative_to(root).as_posix(), each) for each in _OWN)
            if is_own or (path in outputs and not path.is_dir()):
                found.append(path)
    return found


def remove(workspace: Workspace, files: list[Path]) -> None:
    """The marker goes last, so that the next cleaning still finds a workspace that is half removed."""
    root = workspace.root
    (root / _REMOVING).touch()
    for path in (*files, root / _REMOVING, root / MARKER):
        if not path.is_dir() or path.is_symlink():
            atomic.remove(path)
    for folder, _, _ in os.walk(root, topdown=False):
        if folder == str(root) or Path(folder).relative_to(root).parts[0] in ("artifacts", ".dvc"):
            with suppress(OSError):  # It holds a file of the user's.
                Path(folder).rmdir()


def is_half_removed(workspace: Workspace) -> bool:
    """Whether its removal was cut short, and it has not been used since."""
    mark, events = workspace.root / _REMOVING, workspace.events_file
    return mark.exists() and not (events.exists() and events.stat().st_mtime > mark.stat().st_mtime)
