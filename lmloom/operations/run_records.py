"""The project's flow runs on all machines, as `cluster.storage` knows them.

A run has a record, which says how far it has come, and while it is alive it holds a lease.
"""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.hashing import hash_value
from lmloom.base.workspace import Workspace
from lmloom.operations import bucket_checkpoints, own_files
from lmloom.storage import leases
from lmloom.storage.store import Store
from lmloom.stored import run_state
from lmloom.stored.run_record import FORMAT_VERSION, SNAPSHOT_FILES, RunRecord
from lmloom.stored.run_state import RunState

_RECORDS, _LEASES = "runs", "leases"


def lease(store: Store, run: RunState, model: str, say: Say) -> AbstractContextManager[bool]:
    """Shows that the run is alive. A model's retrainings have a single lease, so only one of them gets it."""
    return leases.held(store, _lease_key(run, model), run.flow_run, say)


def release(store: Store, run: RunState, model: str) -> None:
    """Spares other machines the wait for a run that is known to be dead."""
    leases.release(store, _lease_key(run, model), run.flow_run)


def hosts_of_living(store: Store, say: Say, *, besides: str | None = None) -> dict[str, str]:
    """Maps each flow run that is alive to its machine."""
    return {each["holder"]: each["host"] for each in leases.living(store, _LEASES, say, besides=besides)}


def require_idle(store: Store, consequence: str, *, besides: str | None = None) -> None:
    """Refuses while a flow run is alive on any machine, or something else trains there, such as `dvc repro`."""
    flow_hosts = hosts_of_living(store, lambda message: None, besides=besides).values()
    if hosts := flow_hosts or bucket_checkpoints.training_hosts(store):
        raise UserError.quoting_nothing(f"A run is in progress on {min(hosts)}, and {consequence}")


def read(store: Store, flow_run: str) -> RunRecord | None:
    stored, _ = store.read_json(_key(flow_run), FORMAT_VERSION, *RunRecord.__annotations__)
    return RunRecord.of(stored) if stored else None


def read_all(store: Store) -> list[RunRecord]:
    """The newest first."""
    found = (read(store, name.removesuffix(".json")) for name in store.keys(_RECORDS))
    return sorted(filter(None, found), key=lambda record: -record.run.started)


def remove(store: Store, records: Iterable[RunRecord]) -> None:
    for record in records:
        store.remove(_key(record.run.flow_run))


def save(store: Store, workspace: Workspace, *, with_snapshot: bool = False) -> None:
    """Brings the record of the workspace's run up to date. A snapshot that the record has stays."""
    hashes = (each.get("md5") for stage in own_files.locked_stages(workspace) for each in stage.get("outs", ()))
    outputs = set(filter(None, hashes))
    name = workspace.run_name
    if not (run := run_state.read(workspace)):
        # A sweep's trial is no flow run. Its record only keeps its outputs from being cleaned up too early.
        run, name = RunState(f"trial-{hash_value(sorted(outputs))[:16]}", 1, None, None, "", "finished"), None
    record = read(store, run.flow_run) or RunRecord(run, name)
    record.run, record.outputs, record.saved = run, sorted({*record.outputs, *outputs}), time.time()
    if with_snapshot and name:
        paths = {each: workspace.root / each for each in SNAPSHOT_FILES}
        record.snapshot = {each: path.read_text(encoding="utf-8") for each, path in paths.items() if path.exists()}
    store.write_json(_key(run.flow_run), record.as_stored())


def restore(record: RunRecord, workspace: Workspace) -> None:
    """Makes the workspace as the run's own machine had it, but for the outputs, which DVC pulls."""
    workspace.mark()
    with own_files.replacing(workspace, "snapshot"):
        for name in (each for each in SNAPSHOT_FILES if each in record.snapshot):
            atomic.write_text(workspace.root / name, record.snapshot[name])
    run_state.write(workspace, record.run)


def _key(flow_run: str) -> str:
    return f"{_RECORDS}/{flow_run}.json"


def _lease_key(run: RunState, model: str) -> str:
    return f"{_LEASES}/retrain-{model}.json" if run.series else f"{_LEASES}/{run.flow_run}.json"
