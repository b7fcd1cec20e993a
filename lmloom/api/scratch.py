"""A temporary workspace for a command that runs a stage's code without a project's run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmloom.base.workspace import Workspace
from lmloom.params.load import dump


@contextmanager
def scratch_workspace(project: Path, params: dict[str, Any]) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="lmloom-") as folder:
        workspace = Workspace(Path(folder), project)
        workspace.params_file.write_text(dump(params), encoding="utf-8")
        yield workspace
