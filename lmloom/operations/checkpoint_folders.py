"""The folders under `.lmloom/checkpoints/`: one for each key, which is all that shapes a run's weights.

Above the trainer, only this module looks into them. With `cluster.storage` they are a cache of the runs in the bucket.
"""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.locks import locked, tried
from lmloom.base.workspace import Workspace
from lmloom.operations.references import References
from lmloom.storage.checkpoints import BucketRun, run_folder_of, run_of
from lmloom.storage.store import Store
from lmloom.stored.checkpoint_runs import DISCARDED, FINISHED, NEEDED, OWNER, RUN_ID
from lmloom.stored.checkpoints import INDEX, PROGRESS, VOCABULARY, Checkpoint, weights_only

WAITING = "Another run is training the same model. Waiting for that run."


@contextmanager
def claimed(workspace: Workspace, key: str, events: Events, store: Store | None = None) -> Iterator[tuple[Path, str]]:
    """Yields the key's folder and its run's id. An unfinished run is resumed, and a finished run starts anew."""
    names = chain(_unfinished(store, key) if store else (), (f"{key}-{n}" if n else key for n in count()))
    with locked(_lock_of(key, workspace), lambda: events.info(WAITING)):
        for folder in (workspace.state / "checkpoints" / name for name in names):
            if store and not _mirrors(folder, BucketRun(store, folder.name), workspace):
                continue
            if is_finished(folder) and not is_needed(folder, References.of(workspace.project)):
                if store:
                    BucketRun(store, folder.name).discard()
                discard(folder)
            if not is_finished(folder) and ((folder / RUN_ID).exists() or not any(folder.glob("step-*"))):
                break  # Steps without a run's id hold files of the user's.
        if not (folder / RUN_ID).exists():
            atomic.write_text(folder / RUN_ID, uuid.uuid4().hex[:12])
        atomic.write_text(folder / OWNER, workspace.run_name or "")
        yield folder, (folder / RUN_ID).read_text()
        (folder / FINISHED).touch()


def key_of(run_name: str) -> str:
    """The runs of one key are named `KEY`, `KEY-1` and so on."""
    return run_name.partition("-")[0]


def _unfinished(store: Store, key: str) -> Iterator[str]:
    for run in BucketRun.all_in(store):
        if key_of(run.name) == key and (index := run.index()) and index["state"] == "unfinished":
            yield run.name


def _mirrors(folder: Path, run: BucketRun, workspace: Workspace) -> bool:
    """Makes the folder the cache of the bucket's run, unless it has another run's checkpoints that must stay."""
    if not (index := run.index()):
        return True
    is_cache = (folder / RUN_ID).exists() and (folder / RUN_ID).read_text() == index["run_id"]
    if (folder / DISCARDED).exists() or ((folder / RUN_ID).exists() and not is_cache):
        if is_needed(folder, References.of(workspace.project)):
            return False
        discard(folder)
        is_cache = False
    if not is_cache and any(folder.glob("step-*")):
        return False
    run.mirror(folder, index)
    return True


def is_finished(folder: Path) -> bool:
    return (folder / FINISHED).exists() or (folder / DISCARDED).exists()


def spare(checkpoint: Path, workspace: Workspace) -> None:
    """Keeps the checkpoints of this checkpoint's run until the user deletes them, since another run starts from it."""
    if run := run_folder_of(checkpoint, workspace):
        (run / NEEDED).touch()
    if stored := run_of(checkpoint, workspace):
        stored.spare()


def prune(workspace: Workspace, keep: int) -> None:
    """Removes the finished runs but the newest, and those that params name."""
    with locked(workspace.lock("prune")), suppress(FileNotFoundError):
        markers = sorted(workspace.state.glob(f"checkpoints/*/{FINISHED}"), key=lambda path: -path.stat().st_mtime_ns)
        references = References.of(workspace.project) if markers[keep:] else References(workspace.project)
        for folder in (marker.parent for marker in markers[keep:]):
            with tried(_lock_of(key_of(folder.name), workspace)) as is_ours:
                if is_ours and is_finished(folder) and not is_needed(folder, references):
                    discard(folder)


def own(workspace: Workspace) -> Iterator[Path]:
    """Yields the folders that runs have made."""
    for folder in sorted(workspace.state.glob("checkpoints/*/")):
        if any((folder / name).exists() for name in (RUN_ID, OWNER, FINISHED, DISCARDED)):
            yield folder


def abandoned(workspace: Workspace, owners: Collection[str], stale: float, references: References) -> Iterator[Path]:
    """Yields the owners' unfinished runs, and runs that last saved before `stale` or are half removed."""
    for folder in own(workspace):
        is_orphan = not is_finished(folder) and (folder / OWNER).exists() and (folder / OWNER).read_text() in owners
        is_over = is_orphan or (folder / DISCARDED).exists() or folder.stat().st_mtime < stale
        if is_over and not is_needed(folder, references):
            yield folder


def listed(workspace: Workspace) -> list[Checkpoint]:
    """Returns the whole checkpoints, with those of the run that saved last at the end."""
    runs = sorted(workspace.state.glob("checkpoints/*"), key=lambda path: path.stat().st_mtime_ns)
    return [each for run in runs for folder in sorted(run.glob("step-*")) if (each := Checkpoint.whole(folder))]


def origin_of(folder: Path) -> dict[str, Any]:
    """Returns what the run was made from, or nothing if none of its checkpoints says."""
    for index in folder.glob(f"*/{INDEX}"):
        with suppress(OSError, UserError, LookupError):
            return atomic.read_json(index)["origin"]
    return {}


def discard(folder: Path) -> None:
    """Removes a run's checkpoints, and no file that a user has put there."""
    (folder / DISCARDED).touch()  # It keeps a half-removed run from being resumed or forgotten.
    for step in (*folder.glob("step-*"), *weights_only(folder)):
        if not step.is_symlink():
            _remove_step(step)
    for path in (*folder.glob(".*"), *(folder / name for name in ("stop", RUN_ID, OWNER, FINISHED, DISCARDED))):
        atomic.remove(path)
    atomic.remove_empty(folder)


def _remove_step(step: Path) -> None:
    """Its index goes last, since that says which files are its own."""
    try:
        files = [step / name for name in atomic.read_json(step / INDEX)["sizes"]]
    except (OSError, UserError, LookupError):
        files = [*step.glob("state-*.pt"), step / PROGRESS, *step.glob(f"{VOCABULARY}/**/*")]
    for path in (*files, step / INDEX):
        if path.is_file():
            path.unlink()
    atomic.remove_empty(*sorted(step.glob("**"), reverse=True))


def is_needed(folder: Path, references: References) -> bool:
    return (folder / NEEDED).exists() or bool(references.to_path(folder))


def _lock_of(key: str, workspace: Workspace) -> Path:
    return workspace.lock(f"train-{key}")
