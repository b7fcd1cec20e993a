"""Lets a machine with an empty disk go on where another has stopped, through `cluster.storage`.

A run of another machine that may go on here gets its workspace back. From then on it is treated as any local run.
Without `cluster.storage`, nothing here does anything.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.events import Say
from lmloom.base.workspace import Workspace
from lmloom.operations import run_records
from lmloom.params.load import load
from lmloom.params.schema import NAME, Params
from lmloom.storage import cluster_store
from lmloom.storage.store import Store
from lmloom.stored import run_state
from lmloom.stored.run_record import RunRecord
from lmloom.stored.run_state import RunState
from lmloom.stored.stages import has_finished

_ATTEMPTS, _ATTEMPTS_VERSION = "attempts.json", 1


@contextmanager
def taking_part(params: Params, workspace: Workspace, entry: RunState, say: Say) -> Iterator[bool]:
    """Yields False if another machine is retraining this model. Otherwise it brings in the runs that have died."""
    if not (store := cluster_store(params.cluster, workspace.project, say)):
        yield True
        return
    with run_records.lease(store, entry, params.name, say) as is_ours:
        if not is_ours:
            yield False
            return
        for record in _to_adopt(store, workspace, entry, say):
            place = Workspace.named(workspace.project, str(record.workspace))
            if not place.root.exists():
                run_records.restore(record, place)
            elif entry.series and (own := run_state.read(place)) and own.series == record.run.series == entry.series:
                with suppress(UserError):  # A workspace with files of the user's is left alone.
                    if record.run.started > own.started:  # Another machine has had this retraining since.
                        run_records.restore(record, place)
        _share_attempts(store, workspace)
        try:
            yield True
        finally:
            with suppress(LmloomError):  # The run has already warned that it cannot reach the store.
                _share_attempts(store, workspace)


def bring_snapshot(params: Params, workspace: Workspace) -> None:
    """Gives a workspace that is to be resumed the snapshot of the last run of its name, if there is one."""
    if not (store := cluster_store(params.cluster, workspace.project)):
        return
    hosts = run_records.hosts_of_living(store, lambda message: None)
    last = next((each for each in run_records.read_all(store) if each.workspace == workspace.root.name), None)
    if last and (host := hosts.get(last.run.flow_run)):
        raise UserError(f"--resume: the run {last.workspace} is still in progress on {host}. Wait for that run to end.")
    if last and last.snapshot:
        run_records.restore(last, workspace)


def report(params: Params, workspace: Workspace, *, with_snapshot: bool = False) -> None:
    """Tells the other machines how far the run has come."""
    warn = workspace.events("run").warn
    if store := cluster_store(params.cluster, workspace.project, warn):
        try:
            run_records.save(store, workspace, with_snapshot=with_snapshot)
        except LmloomError as error:
            warn(f"Other machines cannot be told of this run for now: {error}")


def report_death(workspace: Workspace, entry: RunState) -> None:
    with suppress(LmloomError):  # They then find out by its lease.
        params = _params_of(workspace)
        if store := cluster_store(params.cluster, workspace.project):
            if (record := run_records.read(store, entry.flow_run)) and _overtakes(record.run, entry):
                return
            run_records.save(store, workspace)
            run_records.release(store, entry, params.name)


def is_overtaken(params: Params, project: Path, dead: RunState) -> bool:
    """Says whether another machine has ended this dead retraining, or has started a later one."""
    store = cluster_store(params.cluster, project)
    records = run_records.read_all(store) if store else ()
    return any(_overtakes(each.run, dead) for each in records if each.run.series == dead.series)


def _overtakes(known: RunState, dead: RunState) -> bool:
    is_same = (known.flow_run, known.attempt) == (dead.flow_run, dead.attempt)
    return known.state not in ("running", "crashed") if is_same else known.started > dead.started


def can_resume(workspace: Workspace, entry: RunState) -> bool:
    """Says whether the machine that goes on with this dead run will have its snapshot."""
    with suppress(LmloomError):
        if store := cluster_store(_params_of(workspace).cluster, workspace.project):
            return bool((record := run_records.read(store, entry.flow_run)) and record.snapshot)
    return has_finished(workspace, "snapshot")


def _to_adopt(store: Store, workspace: Workspace, entry: RunState, say: Say) -> Iterator[RunRecord]:
    """An earlier attempt of this run, the retraining before it, and the dead runs that Prefect has to be told of."""
    records = [each for each in run_records.read_all(store) if each.workspace and NAME.fullmatch(each.workspace)]
    yield from (each for each in records if each.run.flow_run == entry.flow_run)
    if entry.series:  # Its lease is this run's now.
        last = next((each for each in records if each.run.series == entry.series), None)
        yield from [last] if last and last.run.state in ("running", "crashed") else []
    if not entry.deployment:
        return
    last = next((each for each in records if each.workspace == workspace.root.name), None)
    yield from [last] if last and last.run.state == "crashed" else []  # For the count of its crashes.
    running = [each.run for each in records if each.run.deployment and each.run.state == "running"]
    others = {run.flow_run for run in running if not _is_local(run, workspace.project)}
    dead = others and others - run_records.hosts_of_living(store, say, besides=entry.flow_run).keys()
    for flow_run in sorted(dead):  # Read again, since it may have ended properly in the meantime.
        if (record := run_records.read(store, flow_run)) and record.run.state == "running":
            yield record


def _is_local(run: RunState, project: Path) -> bool:
    return any(entry.flow_run == run.flow_run for _, entry in run_state.entries(project))


def _share_attempts(store: Store, workspace: Workspace) -> None:
    """Merges the counts of `ask_for_scores`. Without them, a result that lacks scores would be pulled every night."""
    files = workspace.state.glob("scores/*.attempt")
    own = {path.name: int(text) for path in files if (text := path.read_text(encoding="utf-8")).isdecimal()}
    stored, tag = store.read_json(_ATTEMPTS, _ATTEMPTS_VERSION, "counts")
    theirs: dict[str, int] = stored["counts"] if stored else {}
    counts = {name: max(own.get(name, 0), theirs.get(name, 0)) for name in own | theirs if NAME.fullmatch(name)}
    for name, count in counts.items() - own.items():
        atomic.write_text(workspace.cached("scores", name), str(count))
    if counts != theirs and not store.swap_json(
        _ATTEMPTS, {"format_version": _ATTEMPTS_VERSION, "counts": counts}, tag
    ):
        _share_attempts(store, workspace)


def _params_of(workspace: Workspace) -> Params:
    """A workspace that was restored without a snapshot has no params of its own."""
    return load((workspace if workspace.params_file.exists() else Workspace.home(workspace.project)).params_file)[0]
