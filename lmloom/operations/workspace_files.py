"""Removes a workspace under `runs/`: what lmloom wrote there, and no file that a user has put beside it."""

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
    """Returns the files that lmloom wrote, given the `outputs` that DVC knows. It follows no link to a folder."""
    found = []
    for path in workspace.root.rglob("*"):
        is_own = any(fnmatchcase(path.relative_to(workspace.root).as_posix(), each) for each in _OWN)
        if (is_own and path.is_symlink()) or ((is_own or path in outputs) and not path.is_dir()):
            found.append(path)
    return found


def remove(workspace: Workspace, files: list[Path]) -> None:
    """Removes the files. The marker goes last, so that the next cleaning still finds a half-removed workspace."""
    root = workspace.root
    (root / _REMOVING).touch()
    for path in (*files, root / _REMOVING, root / MARKER):
        path.unlink(missing_ok=True)
    folders = (each for each in root.glob("**") if each.relative_to(root).parts[:1] in [("artifacts",), (".dvc",)])
    atomic.remove_empty(*sorted(folders, reverse=True), root)


def is_half_removed(workspace: Workspace) -> bool:
    """Says whether the workspace's removal was cut short, and it has not been used since."""
    mark, events = workspace.root / _REMOVING, workspace.events_file
    return mark.exists() and not (events.exists() and events.stat().st_mtime > mark.stat().st_mtime)
