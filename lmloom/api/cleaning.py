"""`lmloom clean`."""

from pathlib import Path

from lmloom.base.processes import quiet_libraries
from lmloom.base.workspace import Workspace
from lmloom.flows.dvc import commands as dvc
from lmloom.operations import cleanup, python_inputs
from lmloom.params import environment
from lmloom.params.load import load


def clean(project: str | Path = ".", *, dry_run: bool = False) -> list[cleanup.Removal]:
    """Removes what `retention` in params.yaml does not keep, and returns that. No run may be going on."""
    quiet_libraries()
    root = Workspace.at(Path(project)).project
    python_inputs.release()
    with environment.of(root):
        return cleanup.apply(load(root / "params.yaml")[0], root, dvc.cache(), dry_run=dry_run)
