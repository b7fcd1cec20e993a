"""The three ways to run, on real DVC and Prefect.

A run starts a dozen processes, so these tests share one project, its cache and one Prefect server.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import pytest
from typer.testing import CliRunner

import lmloom
from lmloom.base.hashing import hash_files
from lmloom.base.processes import free_port
from lmloom.base.workspace import STAGES, Workspace
from lmloom.cli import app
from lmloom.trainer.launch.devices import has_gpu_driver
from tests import samples
from tests.preloading import COLD
from tests.projects import Project, is_gone, wait_until
from tests.servers import listens, running_mongod, running_s3

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pipeline"), pytest.mark.preloaded]
STEPS = 250  # Enough for a signal to arrive before the last.
SHORT = "train.max_steps=6"  # The one other model that is trained. Later tests find it in the cache.


class FirstRun(NamedTuple):
    project: Project
    interrupted: subprocess.CompletedProcess
    output: str
    names: set[str]
    """Of the processes that ran during training."""


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, gpt2, prefect_server):
    """Ctrl-C stops it in training, and the same command finishes it, in an environment that is not activated.

    Nothing is preloaded, so this is the whole product as a user starts it.
    """
    project = Project.create(tmp_path_factory.mktemp("flows") / "my project", gpt2)
    lmloom.init(project.set({"train.max_steps": STEPS, "publish.promote": "always"}).root)
    for own in ("tasks.py", "flows.py", "random.py"):
        (project.root / own).write_text("raise SystemExit('a file of the project was imported')")
    with project.start("lmloom", "run", **COLD) as run:
        try:
            wait_until(lambda: project.events("started") or run.poll() is not None)
            assert "Another run is using" in project.call("lmloom", "run", status=2)
            wait_until(lambda: project.events("progress") or run.poll() is not None)
            family = psutil.Process(run.pid).children(recursive=True)
            names = {each.name() for each in family}
        finally:
            run.send_signal(signal.SIGINT)
        output = run.communicate(timeout=240)[0]
    wait_until(lambda: is_gone(family), 30)
    assert not (project.root / "registry").exists()
    interrupted = subprocess.CompletedProcess(run.args, run.returncode, output)
    output = project.call("lmloom", "run", PATH="/usr/bin:/bin", **prefect_server, **COLD)
    return FirstRun(project, interrupted, output, names)


@pytest.fixture
def finished(first_run):
    """A project after one run. What a test changes in its params, its own files and DVC's config is put back."""
    project = first_run.project
    names = "params.yaml", "data.jsonl", ".dvc/config", "random.py"
    originals = {name: (project.root / name).read_bytes() for name in names}
    yield project
    for name, content in originals.items():
        (project.root / name).write_bytes(content)


def production(project):
    return lmloom.Registry(project.root).show()["version"]


def git_status(project):
    return subprocess.check_output(["git", "status", "--porcelain"], cwd=project.root, text=True)


def stages_run_in(workspace):
    return [event["stage"] for event in workspace.events("started")]


def test_ctrl_c_saves_a_checkpoint_and_the_next_run_resumes_from_it(first_run):
    project, interrupted, *_ = first_run
    assert (interrupted.returncode, "Traceback" in interrupted.stdout) == (1, False), interrupted.stdout
    assert 0 < project.metrics("train")["resumed_from_step"] == project.events("checkpoint")[0]["step"] < STEPS
    assert [row["step"] for row in project.steps()] == list(range(1, STEPS + 1))
    assert stages_run_in(project) == [*STAGES[:4], "snapshot", *STAGES[3:]]


@pytest.mark.skipif(sys.platform != "linux" or has_gpu_driver(), reason="a rank is forked only on Linux with no GPU")
def test_dvc_the_stage_and_the_rank_are_forked_and_import_nothing_again(first_run):
    assert {"fork:python_api", "fork:lmloom", "fork:worker"} <= first_run.names


def test_a_run_ends_with_a_summary_whose_command_works(first_run, monkeypatch):
    project, output = first_run.project, first_run.output
    scores = project.metrics("evaluate")
    assert scores["perplexity"] < scores["base"]["perplexity"]
    assert f"{scores['base']['perplexity']:.2f} base -> {scores['perplexity']:.2f} new" in output
    assert "registry/loom/versions/1/model" in output
    assert all(word in output for word in ("loss", "tokens/s", "left"))
    program, *arguments = shlex.split(output.partition("Try it")[2])
    assert shutil.which(program, path="/usr/bin:/bin")
    monkeypatch.chdir(project.root)
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.startswith(arguments[-1])


def test_with_json_a_run_prints_only_its_result(finished, prefect_server):
    command = ["lmloom", "run", "--json", "--until", "ingest"]
    with finished.start(*command, errors=subprocess.PIPE, **prefect_server) as run:
        output, progress = run.communicate()
    result = json.loads(output)
    assert (result["state"], result["version"], result["model"], result["report"]) == ("finished", None, None, None)
    assert (result["metrics"], run.returncode) == ({"ingest": finished.metrics("ingest")}, 0)
    assert "ingest    up to date" in progress

    whole = json.loads(json.dumps(lmloom.RunResult.of(Workspace.at(finished.root), "loom", "publish").as_dict()))
    assert (whole["version"], whole["promoted"], whole["reason"]) == (1, True, finished.metrics("publish")["reason"])
    assert whole["model"] == str(finished.root / "registry/loom/versions/1/model")


def test_dvc_repeats_nothing_and_shows_metrics_and_plots(finished, tmp_path, monkeypatch):
    registry, lock = hash_files(finished.root / "registry"), (finished.root / "dvc.lock").read_text()
    hidden = tmp_path / "hidden"  # With nothing to do, neither may be imported.
    for library in ("torch", "transformers"):
        (hidden / library).mkdir(parents=True)
        (hidden / library / "__init__.py").write_text(f"raise SystemExit('{library} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(hidden), prepend=os.pathsep)
    assert finished.stages_run_by("dvc", "repro", **COLD) == ["snapshot", "publish"]
    assert (hash_files(finished.root / "registry"), (finished.root / "dvc.lock").read_text()) == (registry, lock)
    assert "perplexity" in finished.call("dvc", "metrics", "show")
    finished.call("dvc", "plots", "show")
    assert str(finished.steps()[-1]["loss"]) in (finished.root / "dvc_plots" / "index.html").read_text()


@pytest.fixture
def s3_server(tmp_path_factory):
    """The one test that needs it does not leave it running beside the others."""
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_a_remote_gets_each_stages_outputs_and_gives_them_to_a_clone(finished, s3_server, tmp_path):
    s3_server.client().mkdir("shared-cache")
    finished.call("dvc", "remote", "add", "--default", "store", "s3://shared-cache/loom")
    keys = f"access_key_id = {s3_server.KEY}\nsecret_access_key = {s3_server.SECRET}\nendpointurl = {s3_server.url}"
    (secret := finished.root / ".dvc" / "config.local").write_text(f"""['remote "store"']\n{keys}\n""")
    try:
        lmloom.run(finished.root, name="pushed", until="evaluate", progress=False)
        (clone := Project(tmp_path / "clone")).root.mkdir()
        for name in ("params.yaml", "data.jsonl"):
            shutil.copy(finished.root / name, clone.root)
        lmloom.init(clone.root)
        for name in ("config", "config.local"):
            shutil.copy(finished.root / ".dvc" / name, clone.root / ".dvc")
    finally:
        secret.unlink()

    lmloom.run(clone.root, name="pulled", until="ingest", progress=False)
    lmloom.run(clone.root, until="evaluate", progress=False)
    for run in (finished.workspace("pushed"), clone.workspace("pulled"), clone):
        assert (stages_run_in(run), run.warnings()) == (["snapshot"], "")
    assert (clone.weights(), clone.metrics("evaluate")) == (finished.weights(), finished.metrics("evaluate"))
    files = [path for each in (finished, clone) for path in each.root.glob("runs/**/*") if path.is_file()]
    assert not [path for path in files if s3_server.SECRET.encode() in path.read_bytes()]


def test_an_experiment_reuses_the_tokens_and_never_reaches_production(finished, prefect_server):
    before = git_status(finished)
    finished.call("lmloom", "run", "--set", SHORT, **prefect_server)
    run = finished.workspace("max_steps-*")
    assert stages_run_in(run) == ["snapshot", "train", "evaluate", "publish"]
    assert (run.metrics("publish")["version"], run.metrics("publish")["promoted"]) == (2, False)
    assert (production(finished), git_status(finished)) == (1, before)


def test_a_version_that_is_promoted_after_evaluate_is_scored_before_the_verdict(finished):
    if not (finished.root / "registry" / "loom" / "versions" / "2").exists():
        lmloom.run(finished.root, overrides={"train.max_steps": 6}, progress=False)

    def promote_meanwhile(event):
        if (event["stage"], event["kind"]) == ("snapshot", "finished"):
            lmloom.Registry(finished.root).promote(2)

    options = {"overrides": {"publish.promote": "gate"}, "on_event": promote_meanwhile, "progress": False}
    verdict = lmloom.run(finished.root, name="overtaken", **options).metrics["publish"]
    assert stages_run_in(finished.workspace("overtaken")) == ["snapshot", "publish", "evaluate", "publish"]
    assert (verdict["gate"]["rival"], verdict["promoted"], production(finished)) == ("version 2", True, 1)


def test_only_what_a_change_reaches_reruns(finished):
    # The experiments' model is in the cache, an operational key shapes nothing, and a duplicate changes no record.
    finished.set({"train.max_steps": 6, "train.processes_per_node": 2})
    samples.write_jsonl(finished.root / "data.jsonl", samples.texts(60) + samples.texts(1))
    has_cache = (finished.root / "registry" / "loom" / "versions" / "2").exists()
    expected = ["snapshot", "ingest", *([] if has_cache else ["train", "evaluate"]), "publish"]
    assert finished.stages_run_by("dvc", "repro") == expected
    assert production(finished) == 2, "outside an experiment, that model is promoted"

    samples.write_jsonl(finished.root / "data.jsonl", samples.texts(70))
    assert finished.stages_run_by("dvc", "repro", "tokenize") == ["snapshot", "ingest", "tokenize"]
    assert {"train", "evaluate"} <= set(json.loads(finished.call("dvc", "status", "--json")))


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


@pytest.mark.exhaustive
def test_a_deployment_takes_an_override_and_reuses_the_cached_tokens(finished, tmp_path):
    from prefect.client.orchestration import SyncPrefectClient

    port, before = free_port(), production(finished)
    (finished.root / "random.py").unlink()  # No project with such a file can be deployed.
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
    assert max(row["learning_rate"] for row in finished.workspace(flow_run.name).steps()) == pytest.approx(0.01)
    assert production(finished) == before


@pytest.mark.exhaustive
def test_named_runs_overlap_repeat_nothing_and_leave_git_clean(finished):
    before, experiment = git_status(finished), ["--set", "train.processes_per_node=2"]
    with finished.start("lmloom", "run", "--name", "one", *experiment) as first:
        finished.call("lmloom", "run", *experiment, "--until", "tokenize")
        assert first.wait() == 0, first.stdout.read()
    for pattern, stages in {"one": ["snapshot", "publish"], "processes_per_node-*": ["snapshot"]}.items():
        assert stages_run_in(finished.workspace(pattern)) == stages
    assert finished.workspace("one").metrics("publish")["version"] == 1
    assert git_status(finished) == before


def test_a_fault_that_passes_is_retried_and_a_mistake_is_not(project, tmp_path, webhook, prefect_server):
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
    lmloom.init(project.root)
    with running_mongod(tmp_path, port), pymongo.MongoClient("127.0.0.1", port) as client:
        client.app.notes.insert_one({"@everyone": "is not a known field"})

    with project.start("lmloom", "run", **prefect_server) as run:
        wait_until(lambda: project.events("retrying"))
        with running_mongod(tmp_path, port):
            output = run.communicate()[0]
    assert run.returncode == 2, output
    assert "Retry 1 of 8" in output
    assert "Traceback" not in output
    assert stages_run_in(project).count("ingest") == 1
    assert webhook.titles() == ["stage retried"] * len(project.events("retrying")) + ["stage finished", "stage failed"]
    assert "@everyone" in output
    assert "everyone" not in webhook.text("stage failed")
    assert not [path for path in project.artifacts.rglob("*") if path.is_file() and b"hook-token" in path.read_bytes()]


@pytest.mark.exhaustive
def test_a_stopped_or_killed_run_leaves_no_process_and_is_resumed(project):
    project.set({"train.max_steps": 400, "train.processes_per_node": 2, "train.checkpoint.steps": 1000})
    lmloom.init(project.root)
    for stop, arguments in {signal.SIGTERM: [], signal.SIGKILL: ["--resume"]}.items():
        seen = len(project.events("progress"))
        with project.start("lmloom", "run", *arguments) as run:
            wait_until(lambda seen=seen: len(project.events("progress")) > seen)
            family = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(stop)
            output = run.communicate(timeout=240)[0]
        assert run.returncode == (1 if stop == signal.SIGTERM else -stop), output
        assert "Traceback" not in output
        wait_until(lambda family=family: is_gone(family))
        assert not (project.root / "registry").exists()

    (project.root / "data.jsonl").unlink()
    project.call("lmloom", "run", "--resume")
    assert project.metrics("train")["resumed_from_step"] == project.events("checkpoint")[-2]["step"]
    assert len(project.events("checkpoint")) == 3
    assert [row["step"] for row in project.steps()] == list(range(1, 401))
