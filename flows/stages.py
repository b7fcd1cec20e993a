"""One Prefect task for each stage, with its retries, its time limit and its notifications."""

from collections.abc import Callable
from typing import Any, cast

from prefect import task
from prefect.states import Completed, State

from lmloom.base.errors import Interrupted, LmloomError, TransientError, explain
from lmloom.base.events import Event, Events, following
from lmloom.catalog.production import pin_production_again
from lmloom.flows import handover
from lmloom.flows.dvc import bucket, commands as dvc
from lmloom.flows.privacy import public_errors
from lmloom.flows.ui import PrefectLog
from lmloom.flows.workspace import CheckedRun
from lmloom.operations.notify import Notifier
from lmloom.operations.own_files import require_own
from lmloom.params.operations import Notice, StageSettings
from lmloom.registry.versions import Versions

_LONGEST_WAIT_SECONDS = 3600
_DAY_MINUTES = 24 * 60
_PUSHED_AFTER = ("tokenize", "train", "evaluate")


class Stages:
    prefix = ""
    """Goes before each task's name in Prefect's UI."""

    def __init__(self, checked: CheckedRun, notifier: Notifier, before_snapshot: Callable[[], None] | None) -> None:
        self._workspace, self._params, self._last = checked.workspace, checked.params, checked.stages[-1]
        self._notifier, self._before_snapshot = notifier, before_snapshot
        has_own = dvc.has_remote(checked.workspace.project)
        self._bucket = None if has_own else bucket.remote_of(checked.params.cluster)
        self._has_remote = self._pulls = has_own or bool(self._bucket)
        self._unchanged: list[str] | None = None

    def run(self, stage: str) -> None:
        """Has DVC bring the stage up to date, as a task with the stage's retries."""
        policy = next((each for name, each in self._params.stages.items() if name == stage), StageSettings())
        events, notifier = self._workspace.events(stage), self._notifier
        minutes = policy.timeout_minutes or (None if stage == "train" else _DAY_MINUTES)

        def should_retry(_task: Any, task_run: Any, state: State[Any]) -> bool:
            """Prefect asks only while attempts are left, so a yes is the moment to announce a retry."""
            if not isinstance(state.data, TransientError):
                return False
            message = f"{state.data} Retry {task_run.run_count} of {policy.retries} follows."
            events.emit("retrying", message)
            notifier.send("stage_retried", message, stage)
            return True

        waits = [min(policy.retry_seconds * 2**attempt, _LONGEST_WAIT_SECONDS) for attempt in range(policy.retries)]

        @task(
            name=stage,
            task_run_name=self.prefix + stage,
            persist_result=False,  # DVC is the one cache.
            retries=policy.retries,
            retry_delay_seconds=waits or None,
            retry_jitter_factor=0.25,
            retry_condition_fn=should_retry,
        )
        def reproduce() -> State[Any] | None:
            with public_errors(stage, self._workspace):
                return None if self._attempt(events, minutes) else Completed(name="Cached")

        try:
            reproduce()
        except Exception as error:
            notifier.send("stage_failed", str(explain(error)), stage)
            raise

    def judge_again(self) -> None:
        """Runs evaluate and publish again, against the version that has gone into production since the snapshot."""
        versions = Versions.of(self._params, self._workspace, self._workspace.events("run").warn)
        pin_production_again(versions, self._workspace)
        self._unchanged = []
        for stage in ("evaluate", "publish"):
            self.run(stage)

    def _attempt(self, events: Events, minutes: float | None) -> bool:
        """False if the stage was cached."""
        workspace, stage, log = self._workspace, events.stage, PrefectLog(self._workspace)

        def handle(event: Event) -> None:
            if event["stage"] != stage:
                return
            log(event)
            if event["kind"] in ("promoted", "declined", "held"):
                self._notifier.send(cast(Notice, event["kind"]), event["message"])
            elif event["kind"] in ("finished", "cached"):
                self._notifier.send("stage_finished", event["message"] or "cached", stage)

        require_own(workspace, [stage])  # Again, since the stages before it may have taken days.
        with following(workspace.events_file, handle):
            if stage == "snapshot" and self._before_snapshot:
                self._before_snapshot()
            if self._unchanged is None and stage != "snapshot":
                self._unchanged = dvc.unchanged(workspace)
            is_due = stage not in (self._unchanged or ())
            if is_due and self._pulls and stage in dvc.CACHED_STAGES:  # A remote that is down costs one wait, not four.
                self._pulls = self._transfer("pull", events, minutes)
            if not (has_run := is_due and dvc.reproduce(workspace, stage, minutes)):
                events.emit("cached")
            is_pushed = self._has_remote and stage != "snapshot" and stage in (*_PUSHED_AFTER, self._last)
            if is_pushed and self._transfer("push", events, minutes):
                handover.report(self._params, workspace, with_snapshot=True)
        return has_run

    def _transfer(self, direction: str, events: Events, minutes: float | None) -> bool:
        try:
            dvc.transfer(self._workspace, direction, events.stage, minutes, self._bucket)
        except Interrupted:
            raise
        except LmloomError as error:
            events.warn(f"The run goes on without `dvc {direction}`: {error}")
            return False
        return True
