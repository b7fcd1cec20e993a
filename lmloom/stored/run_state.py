"""`artifacts/run.json`: how a workspace's last flow run ended. One that died never gets to say so."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.locks import is_held
from lmloom.base.workspace import Workspace

FORMAT_VERSION = 1
MOST_CRASHES = 3
"""A run that has died more often is not started again, since it may be what kills the machine."""
RunStatus = Literal["running", "finished", "skipped", "failed", "cancelled", "crashed"]


@dataclass
class RunState:
    flow_run: str
    attempt: int
    """Prefect's count of this flow run's starts."""
    deployment: str | None
    series: str | None
    """Of a retraining: which earlier attempts it is compared with."""
    settings: str
    """A hash of the params that it started with."""
    state: RunStatus = "running"
    crashes: int = 0
    was_signalled: bool = False
    """It was asked to stop, which does not count as a crash."""
    started: float = field(default_factory=time.time)


def write(workspace: Workspace, entry: RunState) -> None:
    atomic.write_json(file_of(workspace), {"format_version": FORMAT_VERSION, **asdict(entry)})


def read(workspace: Workspace) -> RunState | None:
    with suppress(FileNotFoundError, UserError):  # A workspace that was removed, or a damaged one, is no run's.
        stored = atomic.read_json(file_of(workspace), FORMAT_VERSION)
        return RunState(**{name: value for name, value in stored.items() if name != "format_version"})
    return None


def is_foreign(workspace: Workspace) -> bool:
    """Whether the user has a JSON file of this name."""
    with suppress(FileNotFoundError, UserError):
        stored = atomic.read_json(file_of(workspace))
        return not (isinstance(stored, dict) and "flow_run" in stored)
    return False


def entries(project: Path) -> list[tuple[Workspace, RunState]]:
    """The newest first."""
    found = [(each, entry) for each in Workspace.all_of(project) if (entry := read(each))]
    return sorted(found, key=lambda pair: -pair[1].started)


def dead(project: Path) -> Iterator[tuple[Workspace, RunState]]:
    for workspace, entry in entries(project):
        # Read again, since it may have ended properly just before its lock was tried.
        if entry.state == "running" and not is_held(workspace.run_lock) and read(workspace) == entry:
            yield workspace, entry


def file_of(workspace: Workspace) -> Path:
    return workspace.artifacts / "run.json"
