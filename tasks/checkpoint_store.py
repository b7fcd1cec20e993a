"""The folders under `.lmloom/checkpoints/`: one for each key, which is all that shapes a run's weights."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.trainer.checkpoints import Checkpoint

_RUN_ID, _FINISHED = "run-id", "finished"


@contextmanager
def claimed(workspace: Workspace, key: str, events: Events) -> Iterator[tuple[Path, str]]:
    """The key's folder and its run's id. Only an unfinished run is resumed: a finished one is trained again."""
    folder = workspace.state / "checkpoints" / key
    waiting = "Another run is training this very model. Waiting for it."
    with locked(_lock_of(folder, workspace), lambda: events.info(waiting)):
        if is_finished(folder):
            _discard(folder)
        if not (folder / _RUN_ID).exists():
            atomic.write_text(folder / _RUN_ID, uuid.uuid4().hex[:12])
        yield folder, (folder / _RUN_ID).read_text()
        (folder / _FINISHED).touch()


def is_finished(folder: Path) -> bool:
    return (folder / _FINISHED).exists()


def prune(workspace: Workspace, keep: int, spared: Iterable[Path]) -> None:
    """Removes all finished runs but the newest, and but those that hold one of these checkpoints."""

    def refuse() -> None:
        raise UserError("in use")

    with locked(workspace.state / "locks" / "prune"), suppress(FileNotFoundError):
        markers = sorted(workspace.state.glob(f"checkpoints/*/{_FINISHED}"), key=lambda path: -path.stat().st_mtime_ns)
        in_use = {path.resolve().parent for path in spared}
        for folder in (marker.parent for marker in markers[keep:]):
            with suppress(UserError), locked(_lock_of(folder, workspace), refuse):
                if is_finished(folder) and folder.resolve() not in in_use:
                    _discard(folder)


def listed(workspace: Workspace) -> list[Checkpoint]:
    """The whole ones, with the run that saved last at the end."""
    runs = sorted(workspace.state.glob("checkpoints/*"), key=lambda path: path.stat().st_mtime_ns)
    return [each for run in runs for folder in sorted(run.glob("step-*")) if (each := Checkpoint.whole(folder))]


def _lock_of(folder: Path, workspace: Workspace) -> Path:
    return workspace.state / "locks" / f"train-{folder.name}"


def _discard(folder: Path) -> None:
    """The marker goes last, or a kill would leave what looks like a run to resume."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == _FINISHED):
        atomic.remove(path)
    folder.rmdir()
