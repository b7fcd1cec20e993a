"""What users do beside a training run: look at its checkpoints, export one, or lend it a machine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lmloom.api.calls import in_project
from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.git import ignore_all_in
from lmloom.base.workspace import Workspace
from lmloom.catalog.loading import export_checkpoint
from lmloom.catalog.models import Catalog
from lmloom.operations import checkpoint_folders
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.launch import local


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    name: str
    step: int
    loss: float
    validation_loss: float | None
    is_finished: bool
    """Whether its run has finished."""


def checkpoints(project: str | Path = ".") -> list[SavedCheckpoint]:
    """Every whole checkpoint of the project's runs, the newest last."""
    return [
        SavedCheckpoint(
            folder=each.folder,
            name=each.index["name"],
            step=each.step,
            loss=each.index["loss"],
            validation_loss=each.index["validation_loss"],
            is_finished=checkpoint_folders.is_finished(each.folder.parent),
        )
        for each in checkpoint_folders.listed(Workspace.at(Path(project)))
    ]


def export(
    checkpoint: str | Path, folder: str | Path, *, project: str | Path = ".", trust_remote_code: bool = False
) -> Path:
    """Writes a checkpoint's `model/` and `adapter/` into a new folder, and returns the first."""
    target = Path(folder).resolve()
    with in_project(project, trust_remote_code) as workspace:
        found = Checkpoint.named(workspace.resolve(str(checkpoint)), "CHECKPOINT")
        with atomic.building(atomic.require_new(target, "DIR")) as partial:
            ignore_all_in(partial)
            export_checkpoint(found, Catalog(workspace), partial)
    return target / "model"


def join(project: Path, name: str | None, minutes: float, log: Callable[[str], None]) -> None:
    """Lends this machine to a run, until its training has finished."""
    with in_project(project) as here:
        if not here.params_file.exists():
            raise UserError(f"{here.root} has no params.yaml. Go to the project's folder, which all machines share.")
        local.join((here.project / "runs" / name if name else here.root) / "artifacts", minutes, log)
