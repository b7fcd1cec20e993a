"""Removes a workspace under `runs/`: what lmloom wrote there, and no file that a user has put beside it."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.workspace import MARKER, SPLITS, STAGES, Workspace
from lmloom.flows.dvc import cache as dvc_cache
from lmloom.registry.versions import MODEL_FILES

_REMOVING = ".removing"
# dvc.lock lists the outputs of the stages that finished under DVC. These are the rest, and stand in for that list.
_ARTIFACTS = (
    *(".*", "*/.*", "events.jsonl", "run.json", "report.html", "tensorboard/*", "wandb/*"),
    *("logs/*.log", "logs/*.log.*", "logs/samples.jsonl", "snapshot/dumps/*"),
    *(f"{folder}/{stage}.json" for folder in ("snapshot", "metrics") for stage in STAGES),
    *(f"metrics/{table}.csv" for table in ("steps", "validation", "throughput")),
    *(
        f"{folder}/{split}/*-[0-9]*.{kind}"
        for folder, kind in (("records", "parquet"), ("tokens", "npy"))
        for split in SPLITS
    ),
    *("records/rejected.jsonl", "tokens/dropped.jsonl", "tokens/index.json", "tokens/origins.json"),
    *(
        "tokens/tokenizer/*",
        "tokens/base_tokenizer/*",
        "scores/base.parquet",
        "scores/model.parquet",
        "scores/samples.json",
    ),
    *(f"{part}/{each}" for part in ("model", "adapter") for each in MODEL_FILES),
)
_OWN = ("params.yaml", "dvc.yaml", "dvc.lock", ".dvcignore", ".dvc/*", *(f"artifacts/{each}" for each in _ARTIFACTS))


def written_in(workspace: Workspace) -> list[Path]:
    """It follows no link to a folder."""
    root, outputs = workspace.root, dvc_cache.outputs_in(workspace)
    found = []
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
    """And has not been used since."""
    mark, events = workspace.root / _REMOVING, workspace.events_file
    return mark.exists() and not (events.exists() and events.stat().st_mtime > mark.stat().st_mtime)
