"""The three ways to run, on real DVC and Prefect."""

import json
import shlex
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from lmloom.base.hashing import hash_files
from lmloom.base.workspace import STAGES
from tests import samples
from tests.projects import Project, wait_until
from tests.servers import free_port, listens, running_mongod

pytestmark = pytest.mark.slow
on_one_project = pytest.mark.xdist_group("finished")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, gpt2):
    project = Project.create(tmp_path_factory.mktemp("flows") / "my project", gpt2)
    project.call("lmloom", "init")
    return project, project.call("lmloom", "run")


@pytest.fixture
def finished(first_run):
    """A project after one run. What a test changes in its params and data is put back."""
    project = first_run[0]
    originals = {path: path.read_bytes() for path in (project.root / "params.yaml", project.root / "data.jsonl")}
    yield project
    for path, content in originals.items():
        path.write_bytes(content)


def pointer(project):
    return (project.root / "registry" / "loom" / "production.json").read_text()


@on_one_project
def test_a_run_ends_with_a_summary_whose_command_works(first_run):
    project, output = first_run
    scores = project.metrics("evaluate")
    assert scores["perplexity"] < scores["base"]["perplexity"]
    assert f"{scores['base']['perplexity']:.2f} base -> {scores['perplexity']:.2f} new" in output
    assert "registry/loom/versions/1/model" in output
    assert all(word in output for word in ("loss", "tokens/s", "left"))
    command = shlex.split(output.partition("Try it")[2])
    assert project.call(*command).startswith(command[-1])


@on_one_project
def test_dvc_repeats_nothing_and_shows_metrics_and_plots(finished, tmp_path):
    registry, lock = hash_files(finished.root / "registry"), (finished.root / "dvc.lock").read_text()
    hidden = tmp_path / "hidden"  # With nothing to do, neither may be imported.
    for library in ("torch", "transformers"):
        (hidden / library).mkdir(parents=True)
        (hidden / library / "__init__.py").write_text(f"raise SystemExit('{library} was imported')")
    assert finished.stages_run_by("dvc", "repro", PYTHONPATH=str(hidden)) == ["snapshot", "publish"]
    assert (hash_files(finished.root / "registry"), (finished.root / "dvc.lock").read_text()) == (registry, lock)
    assert "perplexity" in finished.call("dvc", "metrics", "show")
    finished.call("dvc", "plots", "show")
    assert str(finished.steps()[-1]["loss"]) in (finished.root / "dvc_plots" / "index.html").read_text()


@on_one_project
@pytest.mark.exhaustive
def test_dvc_reruns_just_what_a_change_reaches(finished):
    finished.set({"train.learning_rate": 0.004})
    assert finished.stages_run_by("dvc", "repro") == ["snapshot", "train", "evaluate", "publish"]
    samples.write_jsonl(finished.root / "data.jsonl", samples.texts(70))
    assert finished.stages_run_by("dvc", "repro") == list(STAGES)
    assert finished.stages_run_by("lmloom", "run") == ["snapshot", "publish"]


@on_one_project
@pytest.mark.exhaustive
def test_a_dvc_experiment_finds_ignored_data_and_never_reaches_production(finished):
    before = pointer(finished)
    finished.call("dvc", "exp", "run", "--temp", "--name", "faster", "-S", "train.learning_rate=0.02")
    (experiment,) = json.loads(finished.call("dvc", "exp", "show", "--json"))[1]["experiments"]
    metrics = experiment["revs"][0]["data"]["metrics"]
    assert metrics["artifacts/metrics/evaluate.json"]["data"]["perplexity"] < finished.metrics("evaluate")["perplexity"]
    verdict = metrics["artifacts/metrics/publish.json"]["data"]
    assert (finished.root / "registry" / "loom" / "versions" / str(verdict["version"])).is_dir()
    assert (verdict["promoted"], pointer(finished)) == (False, before)


@contextmanager
def serving(project, *command, **environment):
    with project.start("prefect", *command, **environment) as process:
        try:
            yield process
        finally:
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, 20)[1]:
                survivor.kill()


@on_one_project
@pytest.mark.exhaustive
def test_a_deployment_takes_an_override_and_reuses_the_cached_tokens(finished, tmp_path):
    from prefect.client.orchestration import SyncPrefectClient

    port, before = free_port(), pointer(finished)
    api = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api", "PREFECT_HOME": str(tmp_path / "prefect")}
    with serving(finished, "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui", **api):
        wait_until(lambda: listens(port))
        finished.call("prefect", "work-pool", "create", "lmloom", "--type", "process", **api)
        finished.call("prefect", "--no-prompt", "deploy", "--all", **api)
        # The worker starts elsewhere, and with no activated environment.
        with serving(Project(tmp_path), "worker", "start", "--pool", "lmloom", PATH="/usr/bin:/bin", **api):
            override = 'overrides={"train.learning_rate": 0.01}'
            finished.call("prefect", "deployment", "run", "lmloom/loom", "-p", override, "--watch", **api)
        with SyncPrefectClient(api["PREFECT_API_URL"]) as client:
            (flow_run,) = client.read_flow_runs()
            wait_until(lambda: sum(each.state.is_completed() for each in client.read_task_runs()) == 6)
            states = {each.name: each.state_name for each in client.read_task_runs()}
    assert flow_run.state.is_completed()
    assert states == dict.fromkeys(STAGES, "Completed") | {"ingest": "Cached", "tokenize": "Cached"}
    assert finished.workspace(flow_run.name).steps()[0]["learning_rate"] == 0.01
    assert pointer(finished) == before


@on_one_project
@pytest.mark.exhaustive
def test_named_runs_overlap_repeat_nothing_and_leave_git_clean(finished):
    def status():
        return subprocess.check_output(["git", "status", "--porcelain"], cwd=finished.root)

    before, experiment = status(), ["--set", "train.processes_per_node=2"]
    with finished.start("lmloom", "run", "--name", "one", *experiment) as first:
        finished.call("lmloom", "run", *experiment, "--until", "tokenize")
        assert first.wait() == 0, first.stdout.read()
    for pattern, stages in {"one": ["snapshot", "publish"], "processes_per_node-*": ["snapshot"]}.items():
        assert [event["stage"] for event in finished.workspace(pattern).events("started")] == stages
    assert finished.workspace("one").metrics("publish")["version"] == 1
    assert status() == before


def test_a_fault_that_passes_is_retried_and_a_mistake_is_not(project, tmp_path, webhook):
    import pymongo

    port = free_port()
    (project.root / ".env").write_text(
        f"MONGO_URI=mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=200\nLMLOOM_NOTIFY={webhook.url}\n"
    )
    project.set({"sources.notes": {"mongo": {"database": "app", "collection": "notes"}}})
    project.set(
        {
            "stages.snapshot": {"retries": 8, "retry_seconds": 1},
            "notify.events": ["stage_retried", "stage_failed", "stage_finished"],
        }
    )
    project.call("lmloom", "init")
    with running_mongod(tmp_path, port), pymongo.MongoClient("127.0.0.1", port) as client:
        client.app.notes.insert_one({"@everyone": "is not a known field"})

    with project.start("lmloom", "run") as run:
        wait_until(lambda: project.events("retrying"))
        with running_mongod(tmp_path, port):
            output = run.communicate()[0]
    assert run.returncode == 2, output
    assert "Retry 1 of 8" in output
    assert "Traceback" not in output
    assert [event["stage"] for event in project.events("started")].count("ingest") == 1
    assert webhook.titles() == ["stage retried"] * len(project.events("retrying")) + ["stage finished", "stage failed"]
    assert "@everyone" in output
    assert "everyone" not in webhook.text("stage failed")
    assert not [path for path in project.artifacts.rglob("*") if path.is_file() and b"hook-token" in path.read_bytes()]


@pytest.mark.exhaustive
def test_a_stopped_or_killed_run_leaves_no_process_and_is_resumed(project):
    project.set({"train.max_steps": 400, "train.processes_per_node": 2, "train.checkpoint.steps": 1000})
    project.call("lmloom", "init")
    for stop, arguments in {signal.SIGTERM: [], signal.SIGKILL: ["--resume"]}.items():
        seen = len(project.events("progress"))
        with project.start("lmloom", "run", *arguments) as run:
            wait_until(lambda seen=seen: len(project.events("progress")) > seen)
            family = psutil.Process(run.pid).children(recursive=True)
            if stop == signal.SIGTERM:
                assert "Another run is using" in project.call("lmloom", "run", status=2)
            run.send_signal(stop)
            output = run.communicate(timeout=240)[0]
        assert run.returncode == (1 if stop == signal.SIGTERM else -stop), output
        assert "Traceback" not in output
        wait_until(lambda family=family: not any(each.is_running() and each.status() != "zombie" for each in family))
        assert not (project.root / "registry").exists()

    (project.root / "data.jsonl").unlink()
    project.call("lmloom", "run", "--resume")
    assert project.metrics("train")["resumed_from_step"] == project.events("checkpoint")[-2]["step"]
    assert len(project.events("checkpoint")) == 3
    assert [row["step"] for row in project.steps()] == list(range(1, 401))
