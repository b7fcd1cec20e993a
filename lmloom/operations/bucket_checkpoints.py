"""The runs' checkpoints in `cluster.storage`. They stay and go by the same rules as those on a disk."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

from lmloom.base.events import Events
from lmloom.base.workspace import Workspace
from lmloom.operations import checkpoint_folders
from lmloom.operations.references import References
from lmloom.storage import leases
from lmloom.storage.checkpoints import BucketRun
from lmloom.storage.store import Store
from lmloom.stored import checkpoints
from lmloom.stored.checkpoint_runs import OWNER, RunIndex
from lmloom.stored.checkpoints import Checkpoint, Origin

_DEAD_SECONDS = 30  # A run that is taken for dead by mistake cannot write any more, and stops.
_LEASE = ".lease.json"


@contextmanager
def claimed(
    workspace: Workspace, key: str, events: Events, store: Store | None, origin: Origin
) -> Iterator[tuple[Path, str, BucketRun | None]]:
    """Yields the key's folder, its run's id and, if there is a bucket, the run there."""
    if store and workspace.restored:  # The bucket may still have the run that is being reproduced.
        key += f".{uuid.uuid4().hex[:8]}"
    with (
        _alone(store, key, events) if store else nullcontext(),
        checkpoint_folders.claimed(workspace, key, events, store) as (folder, run_id),
    ):
        if not store:
            yield folder, run_id, None
            return
        run = BucketRun(store, folder.name).opened(run_id, origin, (folder / OWNER).read_text())
        try:
            _upload_local(run, folder)
            yield folder, run_id, run
            run.finish()
        finally:
            if workspace.restored:  # A reproduction leaves nothing behind.
                run.discard()


@contextmanager
def _alone(store: Store, key: str, events: Events) -> Iterator[None]:
    """Waits while a run on any machine trains the same model."""
    for turn in count():
        with leases.held(store, _lease_of(key), uuid.uuid4().hex, events.info, dead_after=_DEAD_SECONDS) as is_ours:
            if is_ours:
                yield
                return
        if not turn:
            events.info(checkpoint_folders.WAITING)


def training_hosts(store: Store) -> list[str]:
    """The machines that are training now, whether in a flow run or not."""
    return [each["host"] for each in leases.living(store, "checkpoints", lambda message: None, suffix=_LEASE)]


def _lease_of(name: str) -> str:
    return f"checkpoints/{checkpoint_folders.key_of(name)}{_LEASE}"


def discard(run: BucketRun) -> None:
    """Removes the run, with the lease that it has left if it was killed."""
    run.discard()
    run.store.remove(_lease_of(run.name))


def _upload_local(run: BucketRun, folder: Path) -> None:
    """A run that began without the bucket goes on from what it has saved on this disk."""
    stored, local = run.folders(folder), checkpoints.newest_first(folder)
    if local and local[0] > max(stored, default=folder):
        for each in (*checkpoints.weights_only(folder), *reversed(local)):
            if each not in stored and Checkpoint.whole(each):
                run.commit(each, each, ())


def prune(store: Store, workspace: Workspace, keep: int) -> None:
    """Removes the finished runs but the newest, and those that are needed."""
    finished = [(run, index) for run, index in _runs(store) if index["state"] == "finished"]
    old = finished[: max(len(finished) - keep, 0)]
    references = References.of(workspace.project) if old else References(workspace.project)
    for run, index in old:
        if not _is_needed(run, index, workspace, references):
            run.discard()


def abandoned(
    store: Store, workspace: Workspace, owners: Collection[str], stale: float, references: References
) -> Iterator[BucketRun]:
    """Yields the owners' unfinished runs, and runs that last saved before `stale` or are half removed."""
    for run in BucketRun.all_in(store):
        if not (index := run.index()):
            yield run
        elif index["saved"] < stale or (index["state"] == "unfinished" and index["workspace"] in owners):
            yield from [] if _is_needed(run, index, workspace, references) else [run]


def listed(store: Store, workspace: Workspace) -> list[tuple[Checkpoint, bool]]:
    """Returns each checkpoint and whether its run has finished, with those of the run that saved last at the end."""
    return [
        (each, index["state"] == "finished")
        for run, index in _runs(store)
        for each in run.listed(run.folder_in(workspace))
    ]


def _runs(store: Store) -> list[tuple[BucketRun, RunIndex]]:
    """The run that saved last comes last."""
    found = [(run, index) for run in BucketRun.all_in(store) if (index := run.index())]
    return sorted(found, key=lambda pair: pair[1]["saved"])


def _is_needed(run: BucketRun, index: RunIndex, workspace: Workspace, references: References) -> bool:
    return index["is_needed"] or checkpoint_folders.is_needed(run.folder_in(workspace), references)
