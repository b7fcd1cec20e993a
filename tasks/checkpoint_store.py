"""The folders under `.lmloom/checkpoints/`: one for each key, which is all that shapes a run's weights."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.events import Events
from lmloom.base.locks import locked, tried
from lmloom.base.workspace import Workspace
from lmloom.trainer.checkpoints import Checkpoint

_RUN_ID, _FINISHED, _NEEDED, _OWNER = "run-id", "finished", "needed", "workspace"


@contextmanager
def claimed(workspace: Workspace, key: str, events: Events) -> Iterator[tuple[Path, str]]:
    """The key's folder and its run's id. Only an unfinished run is resumed: a finished one is trained again."""
    folders = (workspace.state / "checkpoints" / (f"{key}-{number}" if number else key) for number in count())
    waiting = "Another run is training this very model. Waiting for it."
    with locked(_lock_of(key, workspace), lambda: events.info(waiting)):
        folder = next(each for each in folders if not (is_finished(each) and (each / _NEEDED).exists()))
        if is_finished(folder):
            _discard(folder)
        if not (folder / _RUN_ID).exists():
            atomic.write_text(folder / _RUN_ID, uuid.uuid4().hex[:12])
        atomic.write_text(folder / _OWNER, workspace.root.name if workspace.root != workspace.project else "")
        yield folder, (folder / _RUN_ID).read_text()
        (folder / _FINISHED).touch()


def is_finished(folder: Path) -> bool:
    return (folder / _FINISHED).exists()


def spare(checkpoint: Path, workspace: Workspace) -> None:
    """Another run starts from it, so its own run's checkpoints stay until the user deletes them."""
    run = checkpoint.resolve().parent
    if run.parent == (workspace.state / "checkpoints").resolve():
        (run / _NEEDED).touch()


def prune(workspace: Workspace, keep: int) -> None:
    """Removes the finished runs but the newest."""
    with locked(workspace.lock("prune")), suppress(FileNotFoundError):
        markers = sorted(workspace.state.glob(f"checkpoints/*/{_FINISHED}"), key=lambda path: -path.stat().st_mtime_ns)
        for folder in (marker.parent for marker in markers[keep:]):
            with tried(_lock_of(folder.name.partition("-")[0], workspace)) as is_ours:
                if is_ours and is_finished(folder) and not (folder / _NEEDED).exists():
                    _discard(folder)


def abandoned(workspace: Workspace, owners: Collection[str], stale: float) -> Iterator[Path]:
    """Unfinished runs of those workspaces, and any that last saved before that time."""
    for folder in sorted(workspace.state.glob("checkpoints/*")):
        is_orphan = not is_finished(folder) and (folder / _OWNER).exists() and (folder / _OWNER).read_text() in owners
        if (is_orphan or folder.stat().st_mtime < stale) and not (folder / _NEEDED).exists():
            yield folder


def listed(workspace: Workspace) -> list[Checkpoint]:
    """The whole ones, with the run that saved last at the end."""
    runs = sorted(workspace.state.glob("checkpoints/*"), key=lambda path: path.stat().st_mtime_ns)
    return [each for run in runs for folder in sorted(run.glob("step-*")) if (each := Checkpoint.whole(folder))]


def _lock_of(key: str, workspace: Workspace) -> Path:
    return workspace.lock(f"train-{key}")


def _discard(folder: Path) -> None:
    """The marker goes last, or a kill would leave what looks like a run to resume."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == _FINISHED):
        atomic.remove(path)
    folder.rmdir()
