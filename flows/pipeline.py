"""The flow `lmloom`: one task for each stage, each with its retries and its notifications."""

import logging
import time
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, runtime, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, State

from lmloom.base.errors import LmloomError, TransientError
from lmloom.base.events import Event, Events, following
from lmloom.flows import dvc
from lmloom.flows.notify import Notifier
from lmloom.flows.workspace import Plan, plan_run
from lmloom.params.schema import RetrySettings
from lmloom.tasks.summary import RunResult, progress_line

_LOG_PROGRESS_SECONDS = 30
_LONGEST_WAIT_SECONDS = 3600


@flow(name="lmloom")
def pipeline(
    project: str = ".",
    overrides: dict[str, Any] | None = None,
    name: str | None = None,
    params_file: str | None = None,
    until: str = "publish",
    resume: bool = False,
) -> str:
    """Turns the project's data into a measured, versioned model, and returns the workspace's path.

    Args:
        project: The folder that holds params.yaml.
        overrides: Dotted keys of params.yaml, with the values for this run.
        name: The run's folder under runs/. A deployment's default is the name of the flow run.
        params_file: A file to read in place of params.yaml.
        until: The last stage to run.
        resume: Go on with the snapshot that this workspace already has.
    """
    if name is None and runtime.deployment.id:
        name = "".join(each if each.isalnum() else "-" for each in str(runtime.flow_run.name)).strip("-")[:100]
    plan = plan_run(
        Path(project),
        name=name,
        params_file=Path(params_file) if params_file else None,
        overrides=overrides,
        until=until,
        resume=resume,
    )
    workspace = plan.workspace
    label = plan.params.name if workspace.root == workspace.project else f"{plan.params.name} ({workspace.root.name})"
    with (
        plan.opened(),
        following(workspace.events_file, _RunLog()),
        Notifier(plan.params.notify, label, Events(workspace.events_file, "notify")) as notifier,
    ):
        notifier.send("started", f"In {workspace.root}.")
        for stage in plan.stages:
            _run_stage_task(stage, plan, notifier)
        summary = "\n".join(RunResult.of(workspace, plan.params, until).lines())
        get_run_logger().info("%s", summary)
        notifier.send("finished", summary)
    return str(workspace.root)


def _run_stage_task(stage: str, plan: Plan, notifier: Notifier) -> None:
    policy = next((each for name, each in plan.params.stages.items() if name == stage), RetrySettings())
    events = Events(plan.workspace.events_file, stage)

    def should_retry(_task: Any, task_run: Any, state: State[Any]) -> bool:
        """Prefect asks only while attempts are left, so a yes is the moment to announce a retry."""
        if not isinstance(state.data, TransientError):
            return False
        message = f"{state.data} Retry {task_run.run_count} of {policy.retries} follows."
        events.emit("retrying", message)
        notifier.send("stage_retried", f"{stage}: {message}")
        return True

    def notify_finished(_task: Any, _task_run: Any, state: State[Any]) -> None:
        notifier.send("stage_finished", f"{stage}: {state.name}")

    def notify_failed(_task: Any, _task_run: Any, state: State[Any]) -> None:
        notifier.send("stage_failed", f"{stage}: {state.result(raise_on_failure=False)}")

    waits = [min(policy.retry_seconds * 2**attempt, _LONGEST_WAIT_SECONDS) for attempt in range(policy.retries)]

    @task(
        name=stage,
        task_run_name=stage,
        cache_policy=NO_CACHE,  # DVC is the one cache.
        retries=policy.retries,
        retry_delay_seconds=waits or None,
        retry_jitter_factor=0.25,
        retry_condition_fn=should_retry,
        on_completion=[notify_finished],
        on_failure=[notify_failed],
    )
    def reproduce() -> State[Any] | None:
        if dvc.reproduce(plan.workspace, stage):
            return None
        events.emit("cached")
        return Completed(name="Cached")

    reproduce()


class _RunLog:
    """Copies events to the flow run's log."""

    def __init__(self) -> None:
        self._logger, self._progress_at = get_run_logger(), 0.0

    def __call__(self, event: Event) -> None:
        text = event["message"] or event["kind"]
        if event["kind"] == "progress":
            if time.monotonic() - self._progress_at < _LOG_PROGRESS_SECONDS:
                return
            self._progress_at, text = time.monotonic(), progress_line(event)
        if event["kind"] not in ("failed", "rank_failed"):  # Prefect logs the failure itself.
            level = logging.WARNING if event["kind"] in ("warning", "retrying") else logging.INFO
            self._logger.log(level, "%s: %s", event["stage"], text)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Our own errors say all there is to say."""
    if record.exc_info and isinstance(record.exc_info[1], LmloomError):
        record.exc_info = None
    return True


for _logger in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine", "prefect.flow_engine"):
    logging.getLogger(_logger).addFilter(_without_traceback)
