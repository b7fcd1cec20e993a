"""The only caller of DVC."""

import os
import re
import subprocess
from pathlib import Path

from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.events import EventReader, first_error
from lmloom.base.processes import child_environment, python_module, supervised
from lmloom.base.workspace import Workspace

_STOP_SECONDS = 900  # For the trainer's step and its last checkpoint.


def initialize(folder: Path, *options: str) -> None:
    _dvc(folder, "init", "--quiet", *options)
    with (folder / ".dvc" / "config").open("a") as config:
        config.write(
            ("" if "--no-scm" in options else "[core]\n") + "    analytics = false\n    check_update = false\n"
        )


def share_cache(workspace: Workspace) -> None:
    """Makes the workspace a DVC repository of its own, with its own locks, on the project's cache and run cache."""
    root = workspace.root
    if not (root / ".dvc").is_dir():
        initialize(root, "--no-scm")
    cache = workspace.project / _dvc(workspace.project, "cache", "dir")
    # Relative, so that the project can be moved. DVC reads it from the folder that holds the config.
    (root / ".dvc" / "config.local").write_text(f'[cache]\n    dir = """{os.path.relpath(cache, root / ".dvc")}"""\n')


def reproduce(workspace: Workspace, stage: str) -> bool:
    """Brings one stage up to date, and no earlier one. False if DVC had its outputs already."""
    log, reader = workspace.log(f"dvc-{stage}"), EventReader(workspace.events_file)
    log.unlink(missing_ok=True)
    command = python_module("dvc", "repro", "--single-item", stage)
    with supervised(command, workspace.root, log, grace=_STOP_SECONDS) as process:
        status = process.wait()
    events = reader.read()
    kinds = {event["kind"] for event in events}
    if status == 0:
        return "started" in kinds
    if error := first_error(events, "failed"):
        raise error
    if status < 0 or ("started" in kinds and "finished" not in kinds):
        raise TransientError(f"{stage}: its process was killed, perhaps for lack of memory. See {log}.")
    raise _dvc_error(log.read_text(errors="replace"), log)


def _dvc(folder: Path, *arguments: str) -> str:
    command = python_module("dvc", *arguments)
    result = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, text=True)
    if result.returncode:
        raise _dvc_error(result.stderr, f"`dvc {' '.join(arguments)}` in {folder}")
    return result.stdout.strip()


def _dvc_error(output: str, where: object) -> LmloomError:
    cause = " ".join(output.rpartition("ERROR: ")[2].split())[:600]
    if re.search("is busy|Unable to acquire lock", cause):
        return TransientError(f"DVC is busy with another command in this folder. Wait for it. See {where}.")
    kind = LmloomError if "unexpected error" in cause else UserError
    return kind(f"DVC stopped: {cause.rstrip('.')}. See {where}.")
