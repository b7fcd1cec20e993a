"""`lmloom clean`."""

from pathlib import Path

from lmloom.api.calls import in_project
from lmloom.flows.dvc import commands as dvc
from lmloom.operations import cleanup
from lmloom.params.load import load


def clean(project: str | Path = ".", *, dry_run: bool = False) -> list[cleanup.Removal]:
    """Removes what `retention` in params.yaml does not keep, and returns that. No run may be going on."""
    with in_project(project) as workspace:
        root = workspace.project
        return cleanup.apply(load(root / "params.yaml")[0], root, dvc.cache(), dry_run=dry_run)
