"""The flow `lmloom`, which both deployments run."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, runtime
from prefect.states import Completed

from lmloom.base import atomic
from lmloom.base.errors import UserError, explain
from lmloom.base.events import Event, Events, following
from lmloom.base.hashing import hash_value
from lmloom.base.locks import tried
from lmloom.base.workspace import STAGES, Workspace
from lmloom.data.copies import remove_run_copies
from lmloom.flows import ui
from lmloom.flows.dvc import commands as dvc
from lmloom.flows.retrain import Retraining, settings_hash
from lmloom.flows.service import recovery, up
from lmloom.flows.stages import Stages
from lmloom.flows.workspace import Plan, plan_run
from lmloom.operations import cleanup
from lmloom.operations.notify import Audience, Notifier
from lmloom.operations.results import RunResult
from lmloom.params import environment
from lmloom.params.overrides import flatten
from lmloom.stored import run_state
from lmloom.stored.stages import has_finished
from lmloom.stored.verdicts import Verdict

listener: ContextVar[Callable[[Event], None]] = ContextVar("listener", default=lambda event: None)
"""Gets the run's events. It is no parameter, since Prefect stores those."""


@flow(name="lmloom", on_crashed=[recovery.after_death], on_cancellation=[recovery.after_death])
def pipeline(
    project: str = ".",
    overrides: dict[str, Any] | None = None,
    name: str | None = None,
    params_file: str | None = None,
    until: str = "publish",
    resume: bool = False,
    retrain: bool = False,
) -> Any:
    """Turns the project's data into a measured, versioned model, and returns the workspace's path.

    Args:
        project: The folder that holds params.yaml.
        overrides: Dotted keys of params.yaml, with the values for this run.
        name: The run's folder under runs/. A deployment's default is the name of the flow run.
        params_file: A file to read in place of params.yaml.
        until: The last stage to run.
        resume: Go on with the snapshot that this workspace already has.
        retrain: Skip if too little has changed, never overlap another retraining, and clean up afterwards.
    """
    root, flow_run = Workspace.at(Path(project)).project, str(runtime.flow_run.id)
    if runtime.deployment.id:
        up.stop_with_worker(root)
    if name is None and runtime.deployment.id:
        name = "".join(each if each.isalnum() else "-" for each in str(runtime.flow_run.name)).strip("-")[:100]
    elif name is None and retrain:
        name = time.strftime("retrain-%Y%m%d-%H%M%S")
    file = Path(params_file) if params_file else None
    planned = partial(plan_run, Path(project), params_file=file, overrides=overrides, until=until)
    with ExitStack() as stack:
        with _reporting_refusal(root):
            stack.enter_context(environment.of(root))
            plan = planned(name=name, resume=resume)
        series = hash_value([plan.params.name, params_file, flatten(overrides)])[:16] if retrain else None
        deployment, attempt = runtime.deployment.id, runtime.flow_run.run_count
        entry = run_state.RunState(
            flow_run, attempt, deployment and str(deployment), series, settings_hash(plan.params)
        )
        # A file lock, because Prefect's concurrency leases crash a healthy run when the server restarts.
        if retrain and not stack.enter_context(tried(plan.workspace.lock(f"retrain-{plan.params.name}"))):
            return _skip_for_overlap(plan)
        recovery.recover_dead_runs(root, taking_over=series)
        if earlier := _to_go_on_with(plan, entry):
            workspace, before = earlier
            with suppress(UserError):  # Or a damaged workspace would stop every later retraining.
                plan = planned(name=workspace.root.name, resume=has_finished(workspace, "snapshot"))
                entry = replace(entry, settings=before.settings, crashes=before.crashes)
        return _run(plan, entry, until, is_trial=bool(overrides) and plan.params.publish.promote == "never")


def _run(plan: Plan, entry: run_state.RunState, until: str, *, is_trial: bool) -> Any:
    workspace, log, tell = plan.workspace, ui.RunLog(plan.workspace), listener.get()
    events = workspace.events("retrain" if entry.series else "run")

    def handle(event: Event) -> None:
        tell(event)
        if event["stage"] not in STAGES:  # Those are in their task's log.
            log(event)

    link, warn = ui.link(entry.flow_run, workspace), workspace.events("notify").warn
    with (
        following(workspace.events_file, handle),
        Notifier(Audience.of(plan.params), workspace, link, warn) as notifier,
    ):
        try:
            with plan.opened(), _recorded(workspace, entry, notifier):
                notifier.send("started", f"{'In' if 'snapshot' in plan.stages else 'Going on in'} {workspace.root}.")
                if reason := _run_stages(plan, entry, notifier):
                    entry.state = "skipped"
                    events.emit("skipped", reason)
                    notifier.send("skipped", reason)
                else:
                    result = RunResult.of(workspace, plan.params.name, until)
                    ui.show_results(result)
                    get_run_logger().info("%s", summary := str(result))
                    notifier.send("finished", summary)
            if entry.series and until == STAGES[-1] and not is_trial:
                notifier.heartbeat()
        except Exception as error:
            if not notifier.has_failed:  # Before or between the stages.
                notifier.send("stage_failed", str(explain(error)), "run")
            raise
        finally:
            if entry.series and entry.state in ("finished", "skipped", "failed"):
                _clean_up(plan, events)
    return Completed(name="Skipped", message=reason, data=str(workspace.root)) if reason else str(workspace.root)


def _run_stages(plan: Plan, entry: run_state.RunState, notifier: Notifier) -> str | None:
    """Returns why the rest was skipped, if it was."""
    retraining = Retraining(plan.workspace, plan.params, entry.series, entry.settings) if entry.series else None
    stages = Stages(plan, notifier, retraining.consult_registry if retraining else None)

    def remember(cause: str, *, finished: bool, promoted: bool = False) -> None:
        count = retraining.remember(finished=finished, promoted=promoted) if retraining else 0
        if count and count % plan.params.notify.no_promotion_runs == 0 and plan.params.publish.promote != "never":
            notifier.send("no_promotion", f"{count} retrainings in a row have promoted nothing. The last: {cause}")

    try:
        for stage in plan.stages:
            stages.run(stage)
            reason = retraining.reason_to_skip(stage) if retraining else None
            if reason or stage == "ingest":
                remove_run_copies(plan.workspace)
            if reason:
                return reason
        while "publish" in plan.stages and _verdict(plan).get("outdated"):
            stages.judge_again()
    except Exception as error:
        remember(str(explain(error)), finished=False)
        raise
    if "publish" in plan.stages:
        verdict = _verdict(plan)
        remember(verdict["reason"], finished=True, promoted=verdict["promoted"])
    return None


def _verdict(plan: Plan) -> Verdict:
    return atomic.read_json(plan.workspace.metrics("publish"))


@contextmanager
def _recorded(workspace: Workspace, entry: run_state.RunState, notifier: Notifier) -> Iterator[None]:
    run_state.write(workspace, entry)
    try:
        yield
        entry.state = "finished" if entry.state == "running" else entry.state
    except Exception:
        entry.state = "failed"
        raise
    except BaseException:
        # Under a worker the signal may mean a cancel or a shutdown. The recovery asks Prefect which.
        entry.was_signalled = True
        if not entry.deployment:
            entry.state = "cancelled"
            notifier.send("cancelled", recovery.CANCELLED)
        raise
    finally:
        run_state.write(workspace, entry)


def _to_go_on_with(plan: Plan, entry: run_state.RunState) -> tuple[Workspace, run_state.RunState] | None:
    """This flow run's own workspace if it is being retried, or that of the retraining before it if that died."""
    found = [pair for pair in run_state.entries(plan.workspace.project) if pair[0].root != pair[0].project]
    if retried := next((pair for pair in found if pair[1].flow_run == entry.flow_run), None):
        return retried
    if entry.series and (last := next((pair for pair in found if pair[1].series == entry.series), None)):
        before = last[1]
        if (before.state, before.settings) == ("crashed", entry.settings) and before.crashes <= run_state.MOST_CRASHES:
            return last
    if (own := run_state.read(plan.workspace)) and own.state == "crashed":
        entry.crashes = own.crashes if entry.deployment else 0
    return None


def _skip_for_overlap(plan: Plan) -> Any:
    """It sends no heartbeat, so that a monitor notices a run that never ends."""
    reason, project = "Another retraining of this model is still running.", plan.workspace.project
    listener.get()({"stage": "retrain", "kind": "skipped", "message": reason})
    with _notifier(Audience.of(plan.params), project) as notifier:
        notifier.send("skipped", reason)
    return Completed(name="Skipped", message=reason, data=str(project))


@contextmanager
def _reporting_refusal(project: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        with _notifier(Audience.at(project), project) as notifier:
            notifier.send("stage_failed", str(error), "params")
        raise


def _notifier(audience: Audience, project: Path) -> Notifier:
    """For a run that has no workspace."""
    link = ui.link(str(runtime.flow_run.id), Workspace.home(project))
    return Notifier(audience, None, link, get_run_logger().warning)


def _clean_up(plan: Plan, events: Events) -> None:
    try:
        if removed := cleanup.apply(plan.params, plan.workspace.project, dvc.cache()):
            events.info(f"Removed {cleanup.summary(removed)}.")
    except Exception as error:
        events.warn(f"Old files are not cleared away this time: {explain(error)}")
