"""The MLflow tracker. It sends figures and settings, and no text that a model has written or read."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmloom.base.errors import UserError, first_line
from lmloom.base.processes import quiet_libraries
from lmloom.base.secrets import read_secret, redact
from lmloom.base.workspace import Workspace
from lmloom.stored.checkpoints import Sample

if TYPE_CHECKING:
    from lmloom.trainer.logging.trackers import TrackedRun

_ID_TAG = "lmloom.run_id"
_SEND_SECONDS = 5
_LOCAL_URI = re.compile(r"(sqlite:///|file:(?://)?|(?!databricks)(?![\w+-]+:))(.+)")


def connect(workspace: Workspace) -> Any:
    """Returns a client for `MLFLOW_TRACKING_URI`, or else for a database under `artifacts/mlflow/`."""
    quiet_libraries()
    for name in ("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "MLFLOW_ALLOW_FILE_STORE", "MLFLOW_DISABLE_AGENT_HINT"):
        os.environ.setdefault(name, "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    for name in ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN"):
        read_secret(name)
    from mlflow import MlflowClient

    uri = os.environ.get("MLFLOW_TRACKING_URI", "").strip() or f"sqlite:///{workspace.artifacts}/mlflow/mlflow.db"
    if local := _LOCAL_URI.fullmatch(uri):  # The stages run in different folders, and must all find one store.
        uri = f"{local[1]}{workspace.project / Path(local[2]).expanduser()}"
    return MlflowClient(uri)


def has_server() -> bool:
    return bool(uri := os.environ.get("MLFLOW_TRACKING_URI", "").strip()) and not _LOCAL_URI.fullmatch(uri)


def check(workspace: Workspace, name: str) -> str:
    """Asks the server for this model's experiment, and creates nothing."""
    if not has_server():
        return "it logs to this machine, so it needs no server"
    for variable, value in {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}.items():
        os.environ.setdefault(variable, value)  # Or it would try for minutes.
    try:
        connect(workspace).get_experiment_by_name(name)
    except Exception as error:  # MLflow raises its own kinds, and those of its HTTP and database clients.
        raise UserError(
            f"train.trackers: MLflow cannot be used: {first_line(error)} Check MLFLOW_TRACKING_URI and its "
            "credentials in .env."
        ) from None
    return "its server answers"


class MLflow:
    def __init__(self, run: "TrackedRun") -> None:
        self._client = client = connect(Workspace.at(run.output.parent))
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()
        experiment = _experiment(client, os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.name)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.run_id}'", max_results=1)
        tracked = found[0] if found else client.create_run(experiment, tags={_ID_TAG: run.run_id})
        self._id, self._last_steps = tracked.info.run_id, dict[str, int]()
        if run.config is not None:  # Training has begun or goes on. Evaluation only adds its figures.
            client.update_run(self._id, "RUNNING")
            self._send_settings(run.config, tracked.data.params)
            for name in tracked.data.metrics:
                self._last_steps[name] = max(each.step for each in client.get_metric_history(self._id, name))

    def log(self, figures: dict[str, float], step: int) -> None:
        """After a crash, some steps are trained again. MLflow cannot delete a figure, so those are not sent twice."""
        from mlflow.entities import Metric

        now, is_new = int(1000 * time.time()), {name: step > self._last_steps.get(name, -1) for name in figures}
        self._waiting += [
            Metric(_key(name), float(value), now, step) for name, value in figures.items() if is_new[name]
        ]
        if time.monotonic() - self._sent_at > _SEND_SECONDS:
            self.flush()

    summarize = log

    def samples(self, samples: list[Sample], step: int) -> None:
        """They are not sent, since a model may write out a record."""

    def flush(self) -> None:
        self._client.log_batch(self._id, self._waiting, synchronous=True)
        self._waiting.clear()
        self._sent_at = time.monotonic()

    def finish(self) -> None:
        self.flush()
        self._client.set_terminated(self._id)

    def _send_settings(self, config: dict[str, Any], known: dict[str, str]) -> None:
        """MLflow refuses to change a parameter, so a resumed run keeps those that it began with."""
        from mlflow.entities import Param

        values = {_key(name): redact(str(value)) for name, value in _flat(config) if not name.endswith(".prompts")}
        params = [Param(name, value) for name, value in values.items() if name not in known]
        self._client.log_batch(self._id, params=params, synchronous=True)


def _experiment(client: Any, name: str) -> str:
    from mlflow import MlflowException

    try:
        found = client.get_experiment_by_name(name)
        return found.experiment_id if found else client.create_experiment(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run may have created it in the same moment.
            raise
        return client.get_experiment_by_name(name).experiment_id


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _key(name: str) -> str:
    """A user's metric may have a character in its name for which MLflow would refuse the whole request."""
    return re.sub(r"[^\w. -]", "_", name)
