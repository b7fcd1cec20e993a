"""The MLflow tracker, on a real store."""

import os
import shutil
import signal
import socket
import subprocess

import pytest

from lmloom import UserError
from lmloom.base.events import Events
from lmloom.base.processes import free_port
from lmloom.base.workspace import Workspace
from lmloom.trainer.logging.mlflow_runs import check, connect
from lmloom.trainer.logging.trackers import TrackedRun, Trackers
from lmloom.trainer.settings import TrainSettings
from tests.projects import wait_until
from tests.servers import listens
from tests.trainer.test_loop import stopped_after

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def server(project):
    """The address of a live `mlflow server`, whose database is in the project's folder `server`."""
    if not (program := os.environ.get("MLFLOW_SERVER")):
        pytest.skip("It needs the full package `mlflow`. Install that anywhere, and set MLFLOW_SERVER to its `mlflow`.")
    (folder := project.root / "server").mkdir()
    command = [program, "server", "--host", "127.0.0.1", "--port", str(port := free_port()), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    alone = {"DISABLE_TELEMETRY": "true", "MODEL_CATALOG_URI": "", "SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment = os.environ | {f"MLFLOW_{name}": value for name, value in alone.items()}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            wait_until(lambda: listens(port) or process.poll() is not None)
            assert process.poll() is None, "mlflow server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "uri", ["", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("./mlruns", "server"))]
)
def test_a_run_goes_on_after_a_crash_and_gets_the_test_figures_but_no_text(project, monkeypatch, request, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("server") if uri == "server" else uri)
    assert (check(Workspace.at(project.root), "loom") == "its server answers") == (uri == "server")
    project.set({"train.trackers": ["mlflow"], "train.checkpoint.steps": 2, "train.samples.prompts": ["Zebedee wove"]})
    shutil.rmtree(stopped_after(project.stages("tokenize"), 3, monkeypatch).checkpoints()[3])
    project.set({"train.micro_batch_size": 1}).stages("evaluate")
    assert not project.warnings()
    assert project.metrics("train")["resumed_from_step"] == 2

    client = connect(Workspace.at(project.root))
    (run,) = client.search_runs([client.get_experiment_by_name("loom").experiment_id])
    losses = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss"))
    assert losses == [(row["step"], pytest.approx(row["loss"])) for row in project.steps()]
    assert run.data.metrics["validation_loss"] == pytest.approx(project.metrics("train")["validation_loss"])
    assert run.data.metrics["test_perplexity"] == pytest.approx(project.metrics("evaluate")["perplexity"])
    assert (run.data.params["train.learning_rate"], run.info.status) == ("0.003", "FINISHED")
    store = project.root / (uri or "artifacts/mlflow")
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"train.learning_rate" in stored or uri == "./mlruns"
    assert b"Zebedee" not in stored


def test_a_server_that_is_down_gives_a_warning_without_its_password(tmp_path, monkeypatch):
    heard, settings = [], TrainSettings(trackers=["mlflow"])
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2-hunter2@127.0.0.1:{unanswered.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        trackers = Trackers(TrackedRun("loom", "1", settings, tmp_path / "artifacts"), Events("train", heard.append))
        trackers.send("log", {"loss": 1.0}, 1)
        trackers.finish()
        with pytest.raises(UserError, match="MLflow cannot be used") as refusal:
            check(Workspace.at(tmp_path), "loom")
    (warning,) = heard
    assert "mlflow failed, and the run goes on without it" in warning["message"]
    assert "hunter2" not in warning["message"] + str(refusal.value)
