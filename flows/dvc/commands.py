"""The only caller of DVC. It runs in child processes, and only its config is read here."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, TransientError, UserError, explain, failed_write, first_line
from lmloom.base.events import EventReader, first_error
from lmloom.base.processes import child_environment, python_module, supervised
from lmloom.base.workspace import STAGES, Workspace
from lmloom.flows.dvc.cache import Cache
from lmloom.operations.own_files import has_finished

CACHED_STAGES = STAGES[1:-1]
_LINKS = "reflink,hardlink,copy"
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
    if not (root / ".dvc" / "config").is_file():
        initialize(root, "--no-scm", "--force")
    # Relative, so that the project can be moved. DVC reads it from the folder that holds the config.
    cache = os.path.relpath(_cache_of(workspace.project), root / ".dvc")
    # Links spare each run a copy of its model. No stage writes into an earlier output.
    atomic.write_text(root / ".dvc" / "config.local", f'[cache]\n    dir = """{cache}"""\n    type = "{_LINKS}"\n')


def reproduce(workspace: Workspace, stage: str, minutes: float | None = None) -> bool:
    """Brings one stage up to date, and no earlier one. False if DVC had its outputs already."""
    log, reader = workspace.log(f"dvc-{stage}"), EventReader(workspace.events_file)
    log.unlink(missing_ok=True)
    command = python_module("dvc", "repro", "--single-item", stage)
    with supervised(command, workspace.root, log, grace=_STOP_SECONDS if stage == "train" else 20) as process:
        status = _wait(process, stage, minutes)
    events = reader.read()
    kinds = {event["kind"] for event in events}
    if status == 0:
        return "started" in kinds
    if error := first_error(events, "failed"):
        raise error
    if status < 0 or ("started" in kinds and "finished" not in kinds):
        raise TransientError(f"{stage}: its process was killed, perhaps for lack of memory. See {log}.")
    raise _dvc_error(log.read_text(errors="replace"), log)


def unchanged(workspace: Workspace) -> list[str]:
    """The cached stages, from the first on, that need nothing done. Asking for each would cost a second each."""
    if not all(has_finished(workspace, stage) for stage in CACHED_STAGES[:2]):
        return []
    command = python_module("dvc", "status", "--json", *CACHED_STAGES)
    status = subprocess.run(command, cwd=workspace.root, env=child_environment(), capture_output=True, text=True)
    try:
        changed = json.loads(status.stdout)
    except ValueError:
        return []  # `reproduce` will meet the same fault, and explain it.
    return list(takewhile(lambda stage: stage not in changed, CACHED_STAGES))


def has_remote(project: Path) -> bool:
    return bool(_config(project).get("core", {}).get("remote"))


def transfer(workspace: Workspace, direction: str, stage: str, minutes: float | None) -> None:
    """`pull` fetches this stage's outputs from the project's remote, and `push` sends those up to it."""
    _api(direction, [workspace.project, workspace.root, stage], stage, minutes)


def unused(project: Path, leaving: Sequence[Workspace], stale: float) -> list[Path]:
    """Files that lmloom's stages made for those workspaces, or before that time, and that nothing else uses.

    `dvc gc` would also take the user's own data, and leave the run cache.
    """
    cache = Cache(_cache_of(project))
    staying = [each for each in Workspace.all_of(project) if each not in leaving]
    hashes = cache.locked_in(leaving) | cache.made_before(stale)
    if not (hashes := hashes - cache.locked_in(staying)) and not leaving:
        return []
    found = _api("survey", [project, *(each.root for each in leaving if (each.root / ".dvc" / "config").exists())])
    return [*cache.files_of(hashes - set(found["used"])), *map(Path, found["sites"])]


def _wait(process: subprocess.Popen[bytes], stage: str, minutes: float | None) -> int:
    try:
        return process.wait(minutes and 60 * minutes)
    except subprocess.TimeoutExpired:
        raise TransientError(
            f"{stage}: it was stopped after {minutes:g} minutes. If it needs longer, raise "
            f"stages.{stage}.timeout_minutes."
        ) from None


def _api(function: str, arguments: Sequence[object], stage: str = "", minutes: float | None = None) -> Any:
    with tempfile.TemporaryDirectory(prefix="lmloom-dvc-") as name:
        folder = Path(name)
        command = python_module("lmloom.flows.dvc.python_api", str(folder / "answer"), function, *map(str, arguments))
        with supervised(command, folder, folder / "log") as process:
            status = _wait(process, stage, minutes)
        answer = {"error": "Its process was killed."} if status else atomic.read_json(folder / "answer")
    if "error" in answer:
        fix = (
            "Check that `dvc status` works" if function == "survey" else "Check `dvc remote list`, and the credentials"
        )
        raise LmloomError(f"DVC stopped: {answer['error']} {fix}.")
    return answer["result"]


def _config(project: Path) -> Any:
    from dvc.config import Config, ConfigError

    try:
        return Config(str(project / ".dvc"))
    except ConfigError as error:
        raise UserError(f"{project / '.dvc' / 'config'}: {first_line(error)} Correct it.") from None


def _cache_of(project: Path) -> Path:
    return Path(_config(project)["cache"].get("dir") or project / ".dvc" / "cache")


def _dvc(folder: Path, *arguments: str) -> None:
    command = python_module("dvc", *arguments)
    result = subprocess.run(command, cwd=folder, env=child_environment(), capture_output=True, text=True)
    if result.returncode:
        raise _dvc_error(result.stderr, f"`dvc {' '.join(arguments)}` in {folder}")


def _dvc_error(output: str, where: object) -> LmloomError:
    cause = " ".join(output.rpartition("ERROR: ")[2].split())[:600]
    if re.search("is busy|Unable to acquire lock", cause):
        return TransientError(f"DVC is busy with another command in this folder. Wait for it. See {where}.")
    if lack := failed_write(Exception(cause)):
        return explain(OSError(lack.errno, lack.strerror, f"DVC's cache (see {where})"))
    kind, message = LmloomError if "unexpected error" in cause else UserError, f"DVC stopped: {cause.rstrip('.')}."
    # Without DVC's own verdict, the log's text is the stage's, which may quote a record.
    return kind(f"{message} See {where}.", public=f"{message if 'ERROR: ' in output else 'DVC stopped.'} See {where}.")
