"""What users do beside their runs: compare them, export a checkpoint, lend a machine, and clear away what is old."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmloom.api.calls import in_project
from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Event, EventReader, Say
from lmloom.base.git import ignore_all_in
from lmloom.base.locks import is_held
from lmloom.base.workspace import STAGES, Workspace
from lmloom.catalog.models import Catalog
from lmloom.flows.dvc import commands as dvc
from lmloom.operations import bucket_checkpoints, checkpoint_folders, cleanup
from lmloom.params.load import load
from lmloom.storage import project_store
from lmloom.storage.checkpoints import fetch_if_stored
from lmloom.stored import run_state, snapshot, sweep
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.launch import local

_FIGURES = {"train": ("validation_loss", "steps"), "evaluate": ("perplexity",), "publish": ("version", "promoted")}
_BLEND = "retrain.blend"


def runs(project: str | Path = ".") -> list[dict[str, Any]]:
    """Lists the project's runs, with the lowest validation loss first. The project folder's run is named `.`."""
    project = Workspace.at(Path(project)).project
    load(project / "params.yaml")
    workspaces = [each for each in Workspace.all_of(project) if each.events_file.exists()]
    settings = [_settings(each) for each in workspaces]
    known = [each for each in settings if each]
    keys = dict.fromkeys(key for each in known for key in each)
    differing = [key for key in keys if len({json.dumps(each.get(key)) for each in known}) > 1]
    rows = [
        {
            "run": workspace.run_name or ".",
            **_outcome(workspace),
            "params": {key: own.get(key) for key in differing if own and (key != _BLEND or key in own)},
        }
        for workspace, own in zip(workspaces, settings, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["validation_loss"] is None, row["validation_loss"] or 0))


def _settings(workspace: Workspace) -> dict[str, Any]:
    """As of its snapshot, with the defaults filled in."""
    with suppress(FileNotFoundError, UserError):
        params = snapshot.read(workspace, "publish")["params"]
        del params["publish"]["promote"]  # It tells every experiment from the project's run.
        if "blend" not in snapshot.read(workspace, "train"):  # Only a replay applies it.
            params.get("retrain", {}).pop("blend", None)
        return _flat(params)
    return {}


def _flat(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section.items():
        is_section = isinstance(value, dict) and value and name != "query"
        flat |= _flat(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def _outcome(workspace: Workspace) -> dict[str, Any]:
    events = EventReader(workspace.events_file, from_start=True).read()
    turns = [each for each in events if each["kind"] in ("started", "finished", "cached", "failed")]
    since_last_turn = events[events.index(turns[-1]) if turns else 0 :]
    if any(each["stage"] == "sweep" for each in since_last_turn) and not _has_ended_with_winner(workspace):
        return _during_trials(workspace)
    last: Event = turns[-1] if turns else {"kind": "started", "stage": STAGES[0], "message": ""}
    stage, is_done = last["stage"], last["kind"] in ("finished", "cached")
    if is_held(workspace.activity):
        state = f"running {stage}"
    elif turns and any(each["kind"] == "skipped" for each in events[events.index(last) :]):
        state = "skipped"
    elif is_done:
        state = "finished" if stage == STAGES[-1] else f"done up to {stage}"
    else:
        state = f"{'failed' if last.get('error') not in (None, 'Interrupted') else 'stopped'} in {stage}"
    row: dict[str, Any] = {"state": state}
    for owner, names in _FIGURES.items():
        # What a later stage has left is from an earlier run in this workspace.
        is_current = STAGES.index(owner) < STAGES.index(stage) + is_done and workspace.metrics(owner).exists()
        metrics = atomic.read_json(workspace.metrics(owner)) if is_current else {}
        row |= {name: metrics.get(name) for name in names}
    return row


def _has_ended_with_winner(workspace: Workspace) -> bool:
    """Such a sweep can still report after its last stage, as it does when the winner fails in ingest."""
    swept = sweep.read(workspace)
    return bool(swept and swept.has_ended and any(trial.state == "finished" for trial in swept.trials))


def _during_trials(workspace: Workspace) -> dict[str, Any]:
    """A sweep runs its own stages only once it has a winner."""
    has_failed = (run := run_state.read(workspace)) and run.state == "failed"
    state = "running trials" if is_held(workspace.activity) else f"{'failed' if has_failed else 'stopped'} in trials"
    return {"state": state, **dict.fromkeys(name for names in _FIGURES.values() for name in names)}


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint. `name` is the name of the model.

    If the checkpoint is only in `cluster.storage`, lmloom downloads it into `folder` when you first use that path.
    """

    folder: Path
    name: str
    step: int
    loss: float
    validation_loss: float | None
    is_finished: bool
    """Whether its run has finished."""


def checkpoints(project: str | Path = ".") -> list[SavedCheckpoint]:
    """Lists the complete checkpoints of the project's runs. The newest checkpoint comes last."""
    workspace = Workspace.at(Path(project))
    stored = bucket_checkpoints.listed(store, workspace) if (store := project_store(workspace)) else []
    in_bucket = {each.folder for each, _ in stored}
    local = [each for each in checkpoint_folders.listed(workspace) if each.folder not in in_bucket]
    found = [(each, checkpoint_folders.is_finished(each.folder.parent)) for each in local] + stored
    return [
        SavedCheckpoint(
            folder=each.folder,
            name=each.index["name"],
            step=each.step,
            loss=each.index["loss"],
            validation_loss=each.index["validation_loss"],
            is_finished=is_finished,
        )
        for each, is_finished in found
    ]


def export(
    checkpoint: str | Path, folder: str | Path, *, project: str | Path = ".", trust_remote_code: bool = False
) -> Path:
    """Exports a checkpoint into a new folder, as `model/` and `adapter/`. Returns the path of `model/`."""
    target = Path(folder).resolve()
    with in_project(project, trust_remote_code) as workspace:
        fetch_if_stored(named := workspace.resolve(str(checkpoint)), workspace)
        found = Checkpoint.named(named, "CHECKPOINT")
        with atomic.building(atomic.require_new(target, "DIR")) as partial:
            ignore_all_in(partial)
            Catalog(workspace).export_checkpoint(found, partial)
    return target / "model"


def join(project: Path, name: str | None, minutes: float, log: Say) -> None:
    """Lends this machine to a run, until its training has finished."""
    with in_project(project) as here:
        if not here.params_file.exists():
            raise UserError(f"{here.root} has no params.yaml. Go to the project's folder, which all machines share.")
        local.join((Workspace.named(here.project, name) if name else here).artifacts, minutes, log)


def clean(project: str | Path = ".", *, dry_run: bool = False) -> list[cleanup.Removal]:
    """Removes what the `retention` settings do not keep, and returns a list of the removed items.

    The function raises `UserError` if a run is working in the project.
    """
    with in_project(project) as workspace:
        root = workspace.project
        return cleanup.apply(load(root / "params.yaml")[0], root, dvc.cache(), dry_run=dry_run)
