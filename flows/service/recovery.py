"""Finds runs whose process has died, tells Prefect and the user, and resubmits them.

When a worker dies with its flow, Prefect leaves the run as Running, and no hook fires.
"""

import logging
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from lmloom.base.errors import UserError
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.flows import handover, ui
from lmloom.flows.service import prefect_server
from lmloom.operations.notify import Audience, Notifier
from lmloom.params import environment
from lmloom.stored import run_state

_log = logging.getLogger(__name__)
_STOPPED = "The run was told to stop, for example because its worker stopped."
_KILLED = "The run's process was killed, or its machine stopped."
CANCELLED = "The run was cancelled. The next run with the same data and settings resumes from its checkpoint."


def recover_dead_runs(project: Path, *, taking_over: str | None = None) -> None:
    """Reports and resubmits each dead run. One of the series `taking_over` is left for the calling run to resume."""
    with locked(Workspace.home(project).lock("recovery")), ExitStack() as stack:
        with suppress(UserError):  # A damaged .env is for the next run to report.
            stack.enter_context(environment.of(project))
        for workspace, entry in run_state.dead(project):
            is_taken_over = entry.series is not None and entry.series == taking_over
            if entry.deployment and prefect_server.is_temporary() and not is_taken_over:
                continue  # Its own server must hear of it.
            entry.crashes += not entry.was_signalled
            try:
                entry.state, next_step = _resubmit(workspace, entry, is_taken_over)
            except httpx.HTTPError as error:
                _log.warning("The run in %s has died, and Prefect cannot be told yet: %s", workspace.root, error)
                continue
            run_state.write(workspace, entry)
            handover.report_death(workspace, entry)
            link = ui.link(entry.flow_run, workspace)
            with Notifier(Audience.at(project), workspace, link, _log.warning) as notifier:
                if entry.state == "cancelled":
                    notifier.send("cancelled", CANCELLED)
                else:
                    notifier.send("crashed", f"{_STOPPED if entry.was_signalled else _KILLED} {next_step}")


def after_death(flow: Any, flow_run: Any, state: Any) -> None:
    """Recovers dead runs when Prefect reports a crash or a cancel. This hook may run in a new process."""
    project = Path(flow_run.parameters.get("project", "."))
    if (project / "params.yaml").exists():
        recover_dead_runs(Workspace.at(project).project)


def _resubmit(workspace: Workspace, entry: run_state.RunState, is_taken_over: bool) -> tuple[run_state.RunStatus, str]:
    """Marks the flow run as crashed, and resubmits it if it should go on. Returns its outcome, and what comes next."""
    with get_client(sync_client=True) as client:
        try:
            flow_run: Any = client.read_flow_run(UUID(entry.flow_run))
        except ObjectNotFound:
            flow_run = None
        if flow_run and (flow_run.state.is_cancelling() or flow_run.state.is_cancelled()):
            return "cancelled", ""
        if flow_run and (
            flow_run.state.is_scheduled() or flow_run.state.is_pending() or flow_run.run_count > entry.attempt
        ):
            return "crashed", "The run is being retried."
        if flow_run and not flow_run.state.is_final():
            client.set_flow_run_state(flow_run.id, Crashed(message="The run's process is gone."), force=True)
        if entry.crashes > run_state.MOST_CRASHES:
            return (
                "crashed",
                f"The run has crashed {entry.crashes} times, so lmloom does not start it again. Check the machine.",
            )
        if is_taken_over:
            return "crashed", "The retraining that is starting now takes over."
        if not (flow_run and flow_run.deployment_id):
            return "crashed", "Start the run again to resume it."
        again = {"name": workspace.root.name, "resume": handover.can_resume(workspace, entry)}
        try:
            new = client.create_flow_run_from_deployment(
                flow_run.deployment_id,
                parameters=flow_run.parameters | ({} if entry.series else again),  # A retraining finds it by itself.
                job_variables=flow_run.job_variables,
                idempotency_key=f"lmloom-after-{flow_run.id}-{entry.attempt}",
            )
        except ObjectNotFound:
            return "crashed", "The run's deployment no longer exists. Start the run again to resume it."
        return "crashed", f"The run resumes from its checkpoint as the flow run {new.name}."


if __name__ == "__main__":
    recover_dead_runs(Path(sys.argv[1]))
