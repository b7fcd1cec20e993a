"""What the flows ask of DVC. Each command runs in a child process."""

import json
import os
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from lmloom.base import atomic, stopping
from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.events import VERBOSE, EventReader, first_error
from lmloom.base.git import git
from lmloom.base.processes import child_environment, python_module, supervised
from lmloom.base.workspace import STAGES, Workspace
from lmloom.flows.dvc import bucket
from lmloom.flows.dvc.cache import CacheFolder, config_of, outputs_in, remove
from lmloom.operations.cleanup import DvcCache
from lmloom.stored.stages import has_finished

CACHED_STAGES = STAGES[1:-1]
_CORE_CONFIG = "[core]\n    analytics = false\n    check_update = false\n"
_LINKS = "reflink,hardlink,copy"  # They spare each run a copy of its model. No stage writes into an earlier output.
_STOP_SECONDS = 900  # For the trainer's step and its last checkpoint.


def initialize(folder: Path, *options: str) -> None:
    """Runs `dvc init` with these options in a Git repository, and turns DVC's analytics off there."""
    command = python_module("dvc", "init", *options)
    result = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"`dvc init` failed in {folder}: {' '.join(result.stderr.split())[-600:]}")
    atomic.write_text(folder / ".dvc" / "config", _CORE_CONFIG)
    git(folder, "add", ".dvc/config")  # DVC has staged the empty file.


def share_cache(workspace: Workspace) -> None:
    """Makes the workspace a DVC repository of its own, with its own locks, on the project's cache and run cache."""
    folder = workspace.root / ".dvc"
    cache = os.path.relpath(CacheFolder(workspace.project).root, folder)  # So that the project can be moved.
    config = f'{_CORE_CONFIG}    no_scm = true\n[cache]\n    dir = """{cache}"""\n    type = "{_LINKS}"\n'
    atomic.write_text(folder / "config.local", config)


def reproduce(workspace: Workspace, stage: str, minutes: float | None = None) -> bool:
    """Brings one stage up to date, and no earlier one. Returns False if DVC had its outputs already."""
    log, reader = workspace.log(f"dvc-{stage}"), EventReader(workspace.events_file)
    log.unlink(missing_ok=True)
    error = _call(workspace.root, ["reproduce", stage], stage, minutes, log)
    events = reader.read()
    kinds = {event["kind"] for event in events}
    if not error:
        return "started" in kinds
    if failure := first_error(events, "failed"):
        raise failure
    if "started" in kinds and "finished" not in kinds:
        raise TransientError(f"{stage}: the stage's process was killed, perhaps for lack of memory. See {log}.")
    raise type(error).quoting_nothing(f"{error} See {log}, and check that `dvc status` works.")


def unchanged(workspace: Workspace) -> list[str]:
    """Returns the cached stages, from the first on, that are up to date. It asks DVC only once."""
    if not all(has_finished(workspace, stage) for stage in CACHED_STAGES[:2]):
        return []
    if isinstance(changed := _call(workspace.root, ["changed", *CACHED_STAGES]), LmloomError):
        return []  # `reproduce` will meet the same fault, and explain it.
    return list(takewhile(lambda stage: stage not in changed, CACHED_STAGES))


def has_remote(project: Path) -> bool:
    return bool(config_of(project)["core"].get("remote"))


def transfer(
    workspace: Workspace, direction: str, stage: str, minutes: float | None, remote: bucket.Remote | None = None
) -> None:
    """Pulls the stage's outputs, or pushes them with the earlier stages'. The default remote is the project's."""
    stages = STAGES[: STAGES.index(stage) + 1] if direction == "push" else [stage]
    arguments = [direction, str(workspace.project), json.dumps(remote), *stages]
    if error := _call(workspace.root, arguments, stage, minutes):
        raise LmloomError(f"{error} Check {'cluster.storage' if remote else '`dvc remote list`'}, and the credentials.")


def pull_data(project: Path, dvc_files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Checks out the data of these `.dvc` files. Returns the paths that it pulled, and those that have been edited."""
    if isinstance(answer := _call(project, ["pull_data", *dvc_files]), LmloomError):
        fix = "Check `dvc remote list` and the credentials, and that whoever added the data has run `dvc push`."
        cause = (
            f"{answer} {fix}" if has_remote(project) else "The project has no DVC remote. Add it with `dvc remote add`."
        )
        names = ", ".join(os.path.relpath(each, project).removesuffix(".dvc") for each in dvc_files)
        raise type(answer).quoting_nothing(f"{names}: DVC tracks this data, and cannot pull it. {cause}")
    return answer


def fetch(project: Path, commit: str, paths: Sequence[str], folder: Path) -> None:
    """Copies a commit's outputs into the folder, from DVC's cache or else from the project's remote."""
    if error := _call(project, ["fetch", commit, str(folder), *paths]):
        raise error


def checksums_at(project: Path, commit: str, paths: Sequence[str]) -> dict[str, str]:
    """Returns the SHA-256 of those files that Git or DVC has for this commit."""
    if isinstance(answer := _call(project, ["checksums", commit, *paths]), LmloomError):
        raise answer
    return answer


def unused(project: Path, leaving: Sequence[Workspace], stale: float) -> list[Path]:
    """Returns the files that lmloom's stages made for those workspaces, or before that time, and that nothing uses.

    `dvc gc` would also take the user's own data, and leave the run cache.
    """
    cache = CacheFolder(project)
    staying = [each for each in Workspace.all_of(project) if each not in leaving]
    hashes = (cache.locked_in(leaving) | cache.made_before(stale)) - cache.locked_in(staying)
    if not hashes and not leaving:
        return []
    repositories = [str(each.root) for each in leaving if (each.root / ".dvc" / "config.local").exists()]
    if isinstance(answer := _call(project, ["survey", *repositories]), LmloomError):
        raise LmloomError(f"{answer} Check that `dvc status` works.")
    used, sites = answer
    return [*cache.files_of(hashes - used), *sites]


def cache() -> DvcCache:
    return DvcCache(unused, remove, outputs_in, bucket.unused)


def _call(
    folder: Path, arguments: list[str], stage: str = "", minutes: float | None = None, log: Path | None = None
) -> Any:
    """Returns the result of a function in `python_api`, or its error. Only the stage's time limit raises."""
    with tempfile.TemporaryDirectory(prefix="lmloom-dvc-") as temporary:
        answer, log = Path(temporary, "answer"), log or Path(temporary, "log")
        command = python_module("lmloom.flows.dvc.python_api", str(answer), *arguments)
        grace = _STOP_SECONDS if stage == "train" else 20
        with supervised(command, folder, log, {VERBOSE: "1"}, grace) as process:  # The log gets every detail.
            try:
                status = stopping.wait(process, minutes and 60 * minutes)
            except subprocess.TimeoutExpired:
                raise TransientError(
                    f"{stage}: the stage was stopped after {minutes:g} minutes. If the stage needs longer, raise "
                    f"stages.{stage}.timeout_minutes."
                ) from None
        if status < 0:
            return TransientError("DVC was killed, perhaps for lack of memory.")
        return LmloomError("DVC stopped.") if status else pickle.loads(answer.read_bytes())
