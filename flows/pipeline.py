"""The flow `lmloom`, which every deployment runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, runtime
from prefect.states import Completed

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError, explain
from lmloom.base.events import Event, Events, Say, Sink, following
from lmloom.base.hashing import hash_value
from lmloom.base.locks import tried
from lmloom.base.plurals import plural
from lmloom.base.workspace import STAGES, Workspace
from lmloom.data.copies import remove_run_copies
from lmloom.evaluation.summary import RunResult
from lmloom.flows import handover, ui
from lmloom.flows.dvc import commands as dvc
from lmloom.flows.retrain import Retraining, settings_hash
from lmloom.flows.service import recovery, up
from lmloom.flows.stages import Stages
from lmloom.flows.sweep.plan import check_sweep
from lmloom.flows.workspace import CheckedRun, check_run
from lmloom.operations import cleanup
from lmloom.operations.notify import Audience, Notifier
from lmloom.params import environment
from lmloom.params.load import flatten
from lmloom.params.operations import Notice
from lmloom.registry import hub
from lmloom.registry.versions import Versions
from lmloom.stored import run_state
from lmloom.stored.registry import Verdict
from lmloom.stored.stages import has_finished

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
    sweep: bool = False,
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
        sweep: First train the trials under `sweep.over`, and then go on with the best one's settings.
    """
    root, flow_run = Workspace.at(Path(project)).project, str(runtime.flow_run.id)
    if runtime.deployment.id:
        up.stop_with_worker(root)
    if name is None and runtime.deployment.id and not sweep:  # A sweep resumes by its workspace's name.
        name = "".join(each if each.isalnum() else "-" for each in str(runtime.flow_run.name)).strip("-")[:100]
    elif name is None and retrain:
        name = time.strftime("retrain-%Y%m%d-%H%M%S")
    file = Path(params_file) if params_file else None
    check = partial(
        check_sweep if sweep else check_run, Path(project), params_file=file, overrides=overrides, until=until
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(environment.of(root))
            if sweep and retrain:
                raise UserError("A sweep cannot be a retraining. Give either `sweep` or `retrain`.")
            run = check(name=name, resume=resume)
        except LmloomError as error:
            _notify(Audience.at(root), root, "stage_failed", str(error), "params")
            raise
        series = hash_value([run.params.name, params_file, flatten(overrides)])[:16] if retrain else None
        deployment, attempt = runtime.deployment.id and str(runtime.deployment.id), runtime.flow_run.run_count
        entry = run_state.RunState(flow_run, attempt, deployment, series, settings_hash(run.params))
        # A file lock, because Prefect's concurrency leases crash a healthy run when the server restarts.
        if retrain and not stack.enter_context(tried(run.workspace.lock(f"retrain-{run.params.name}"))):
            return _skip_for_overlap(run)
        try:
            if not stack.enter_context(handover.taking_part(run.params, run.workspace, entry, _announcer())):
                return _skip_for_overlap(run)
            recovery.recover_dead_runs(root, taking_over=series)
            if earlier := _to_go_on_with(run, entry):
                workspace, before = earlier
                with suppress(UserError):  # Or a damaged workspace would stop every later retraining.
                    run = check(name=workspace.root.name, resume=has_finished(workspace, "snapshot"))
                    entry = replace(entry, settings=before.settings, crashes=before.crashes)
        except LmloomError as error:
            _notify(Audience.of(run.params), root, "stage_failed", str(error), "run")
            raise
        is_experiment = bool(overrides) and run.params.publish.promote == "never"
        return _run(run, entry, until, is_experiment=is_experiment, is_sweep=sweep)


def _run(run: CheckedRun, entry: run_state.RunState, until: str, *, is_experiment: bool, is_sweep: bool) -> Any:
    workspace, log, tell = run.workspace, ui.PrefectLog(run.workspace), listener.get()
    events = workspace.events("retrain" if entry.series else "run")

    def handle(event: Event) -> None:
        tell(event)
        if event["stage"] not in STAGES:  # Those are in their task's log.
            log(event)

    link, warn = ui.link(entry.flow_run, workspace), workspace.events("notify").warn
    with (
        following(workspace.events_file, handle),
        Notifier(Audience.of(run.params), workspace, link, warn) as notifier,
    ):
        try:
            with run.opened(), _recorded(run, entry, notifier):
                notifier.send("started", f"{'In' if 'snapshot' in run.stages else 'Going on in'} {workspace.root}.")
                with _with_winner(run, tell) if is_sweep else nullcontext((run, "")) as (chosen, news):
                    reason = _run_stages(chosen, entry, notifier)
                if reason:
                    entry.state = "skipped"
                    events.emit("skipped", reason)
                    notifier.send("skipped", reason)
                else:
                    result = RunResult.of(workspace, run.params.name, until)
                    ui.show_results(result)
                    get_run_logger().info("%s", summary := f"{news}\n{result}".lstrip())
                    notifier.send("finished", summary)
            if entry.series and until == STAGES[-1] and not is_experiment:
                notifier.heartbeat()
        except Exception as error:
            if not notifier.has_failed:  # Before or between the stages.
                notifier.send("stage_failed", str(explain(error)), "run")
            raise
        finally:
            if entry.series and entry.state in ("finished", "skipped", "failed"):
                _clean_up(run, entry, events)
    return Completed(name="Skipped", message=reason, data=str(workspace.root)) if reason else str(workspace.root)


def _with_winner(run: CheckedRun, tell: Sink) -> AbstractContextManager[tuple[CheckedRun, str]]:
    from lmloom.flows.sweep.running import winner_of  # It imports Optuna.

    return winner_of(run, tell)


def _run_stages(run: CheckedRun, entry: run_state.RunState, notifier: Notifier) -> str | None:
    """Returns why the rest was skipped, if it was."""
    retraining = Retraining(run.workspace, run.params, entry.series, entry.settings) if entry.series else None
    stages = Stages(run, notifier, retraining.consult_registry if retraining else None)

    def remember(cause: str, *, finished: bool, promoted: bool = False) -> None:
        count = retraining.remember(finished=finished, promoted=promoted) if retraining else 0
        if count and count % run.params.notify.no_promotion_runs == 0 and run.params.publish.promote != "never":
            notifier.send(
                "no_promotion",
                f"{plural(count, 'retraining')} in a row promoted nothing. The last retraining ended with: {cause}",
            )

    try:
        for stage in run.stages:
            stages.run(stage)
            reason = retraining.reason_to_skip(stage) if retraining else None
            if reason or stage == "ingest":
                remove_run_copies(run.workspace)
            if reason:
                return _skip(run, reason)
        while "publish" in run.stages and _verdict(run).get("outdated"):
            stages.judge_again()
    except Exception as error:
        remember(str(explain(error)), finished=False)
        raise
    if "publish" in run.stages:
        verdict = _verdict(run)
        remember(verdict["reason"], finished=not verdict.get("lacks_judge"), promoted=verdict["promoted"])
    return None


def _skip(run: CheckedRun, reason: str) -> str:
    """Publish may be skipped for weeks, and the Hub must not stay behind production for that long."""
    if "publish" in run.stages:
        events = run.workspace.events("retrain")
        hub.upload_production(Versions.of(run.params, run.workspace, events.warn), run.params.publish, events)
    return reason


def _verdict(run: CheckedRun) -> Verdict:
    return atomic.read_json(run.workspace.metrics("publish"))


@contextmanager
def _recorded(run: CheckedRun, entry: run_state.RunState, notifier: Notifier) -> Iterator[None]:
    run_state.write(run.workspace, entry)
    handover.report(run.params, run.workspace, with_snapshot="snapshot" not in run.stages)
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
        run_state.write(run.workspace, entry)
        handover.report(run.params, run.workspace)


def _to_go_on_with(run: CheckedRun, entry: run_state.RunState) -> tuple[Workspace, run_state.RunState] | None:
    """This flow run's own workspace if it is being retried, or that of the retraining before it if that died."""
    found = [pair for pair in run_state.entries(run.workspace.project) if pair[0].run_name]
    if retried := next((pair for pair in found if pair[1].flow_run == entry.flow_run), None):
        return retried
    if entry.series and (last := next((pair for pair in found if pair[1].series == entry.series), None)):
        before = last[1]
        if (before.state, before.settings) == ("crashed", entry.settings) and before.crashes <= run_state.MOST_CRASHES:
            return None if handover.is_overtaken(run.params, run.workspace.project, before) else last
    if (own := run_state.read(run.workspace)) and own.state == "crashed":
        entry.crashes = own.crashes if entry.deployment else 0
    return None


def _skip_for_overlap(run: CheckedRun) -> Any:
    """It sends no heartbeat, so that a monitor notices a run that never ends."""
    reason, project = "Another retraining of this model is still running.", run.workspace.project
    listener.get()({"stage": "retrain", "kind": "skipped", "message": reason})
    _notify(Audience.of(run.params), project, "skipped", reason)
    return Completed(name="Skipped", message=reason, data=str(project))


def _announcer() -> Say:
    """Speaks for a run that has no workspace yet, from any thread."""
    tell, logger = listener.get(), get_run_logger()

    def say(message: str) -> None:
        tell({"stage": "run", "kind": "info", "message": message})
        logger.info("%s", message)

    return say


def _notify(audience: Audience, project: Path, notice: Notice, text: str, stage: str | None = None) -> None:
    """Sends the one message of a run that has no workspace."""
    link = ui.link(str(runtime.flow_run.id), Workspace.home(project))
    with Notifier(audience, None, link, get_run_logger().warning) as notifier:
        notifier.send(notice, text, stage)


def _clean_up(run: CheckedRun, entry: run_state.RunState, events: Events) -> None:
    try:
        if removed := cleanup.apply(run.params, run.workspace.project, dvc.cache(), flow_run=entry.flow_run):
            events.info(f"Removed {cleanup.summary(removed)}.")
    except Exception as error:
        events.warn(f"The clean-up failed, so old files stay for now: {explain(error)}")
