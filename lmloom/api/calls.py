"""What every call of the API starts with."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from lmloom.base.processes import quiet_libraries
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.params import environment


@contextmanager
def in_project(project: str | Path, trust_remote_code: bool = False) -> Iterator[Workspace]:
    """The block sees the project's `.env`, and libraries send no telemetry. The folder need not hold a project."""
    quiet_libraries()
    workspace = Workspace.at(Path(project))
    with environment.of(workspace.project), trusting(trust_remote_code):
        yield workspace


@contextmanager
def scratch_workspace(project: Path) -> Iterator[Workspace]:
    """For reading a project's data without touching its artifacts. What a filter prints stays out of a JSON output."""
    with tempfile.TemporaryDirectory(prefix="lmloom-") as folder, redirect_stdout(sys.stderr):
        yield Workspace(Path(folder), project)
