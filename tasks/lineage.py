"""What a version was made from: as words for its manifest, and as the files that `reproduce` needs."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder, visible_files
from lmloom.base.workspace import SPLITS, Workspace, stored_name
from lmloom.catalog import models
from lmloom.data.pins import unchanged
from lmloom.stored import adapters, checkpoints
from lmloom.tasks.stage import Context

NAMED = "named"
_LIBRARIES = ("lmloom", "torch", "transformers", "tokenizers", "peft", "deepspeed", "numpy")
_STAGES = ("ingest", "tokenize", "train", "evaluate")


def lineage(context: Context) -> dict[str, Any]:
    workspace, pinned = context.workspace, context.pinned()
    records = workspace.artifacts / "records"
    adapter = adapters.beside(workspace.artifacts / "model")
    return {
        **{name: pinned[name] for name in ("params", "base", "sources", "tokenizer")},
        "adapter_base": adapter and adapters.read_note(adapter)["base"]["reference"],
        "data": {
            **{split: hash_folder(records / split) for split in SPLITS},
            "tokens": hash_folder(workspace.artifacts / "tokens"),
        },
        "metrics": {stage: atomic.read_json(workspace.metrics(stage)) for stage in _STAGES},
        "git_commit": git(workspace, "rev-parse", "HEAD"),
        "git_changed": bool(git(workspace, "status", "--porcelain", "--untracked-files=no", "--", ".", ":!dvc.lock")),
        "code": code_of(workspace),
        "libraries": libraries(),
    }


def libraries() -> dict[str, str | None]:
    found: dict[str, str | None] = dict.fromkeys(_LIBRARIES)
    for name in found:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def code_of(workspace: Workspace) -> dict[str, str]:
    return {stage: atomic.read_json(workspace.pinned(stage))["code"] for stage in _STAGES}


def git(workspace: Workspace, *arguments: str) -> str | None:
    try:
        result = subprocess.run(["git", *arguments], cwd=workspace.project, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def inputs(context: Context) -> dict[str, Path]:
    """By their place in a workspace that can run tokenize and train. A source's own files are not among them."""
    workspace, pinned = context.workspace, context.pinned()
    paths = [
        workspace.params_file,
        workspace.metrics("ingest"),
        *(workspace.pinned(stage) for stage in ("tokenize", "train", "publish")),
        *workspace.artifacts.glob("records/*/*.parquet"),
    ]
    found = {path.relative_to(workspace.root).as_posix(): path for path in sorted(paths)}
    files, train = pinned["tokenizer"], atomic.read_json(workspace.pinned("train"))
    pins = [train["base"], train["resume_from"], *(files.get(name) for name in ("model", "file", "merges"))]
    pins += [file for source in pinned["sources"].values() for file in source["filter_files"]]
    params = pinned["params"]
    # What these say is in the snapshot, so one that has changed since does no harm.
    said = [params["train"]["deepspeed"]["config"], params["model"]["config"], params["tokenize"]["template"]]
    names = [name for name in said if name and workspace.resolve(name).is_file()]
    for pin in filter(None, pins):
        try:
            names += _local_files(pin, workspace)
        except UserError as error:
            context.events.warn(f"`reproduce` will lack a file that is not stored: {str(error).partition(' Run ')[0]}")
    return found | {f"{NAMED}/{stored_name(name)}": workspace.resolve(name) for name in names}


def _local_files(pin: dict[str, Any] | None, workspace: Workspace) -> Iterator[str]:
    """A Hub revision and a registry version stay as they are, and need no copy."""
    if not pin or "reference" not in pin:
        if pin and "path" in pin:
            unchanged(pin, workspace)
            yield pin["path"]
    elif "weights" in pin:
        yield from _local_files(pin["weights"], workspace)
        yield from _local_files(pin["in"], workspace)
    elif "revision" not in pin:
        folder, reference = models.locate(pin, workspace), pin["reference"]
        if "identity" not in pin:
            is_whole, is_small = "checkpoint" in pin, "tokenizer_sha256" in pin
            files = models.small_files(folder) if is_small else visible_files(folder)
            yield from (
                f"{reference}/{path.relative_to(folder)}" for path in files if is_whole or path.parent == folder
            )
        if "checkpoint" in pin:
            yield from _local_files(atomic.read_json(folder / checkpoints.INDEX)["origin"]["base"], workspace)
        elif adapter := adapters.beside(folder):
            if adapter != folder and "identity" not in pin:
                yield from (f"{reference}/../adapter/{path.name}" for path in visible_files(adapter))
            yield from _local_files(adapters.read_note(adapter)["base"], workspace)
