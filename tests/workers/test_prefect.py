"""Deployments on a team's Prefect server, and workers that start with an empty disk."""

import json
import signal
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient

import lmloom
from lmloom.base.processes import free_port
from lmloom.base.workspace import STAGES
from lmloom.flows.service.prefect_server import create_tables, is_healthy, own_database
from lmloom.params.load import dump, parse
from tests import samples
from tests.projects import Project, wait_until
from tests.workers.team import Team, git

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
_QUICK = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_PREFETCH_SECONDS": "1"}
_WORKERS = count()


class Server:
    def __init__(self, home, url, client):
        self.home, self.url, self.client = home, url, client

    def deploy(self, project):
        project.call("prefect", "--no-prompt", "deploy", "--all", PREFECT_API_URL=self.url)

    def start(self, deployment, **parameters):
        found = self.client.read_deployment_by_name(f"lmloom/{deployment}")
        return self.client.create_flow_run_from_deployment(found.id, parameters=parameters)

    def state(self, flow_run):
        return self.client.read_flow_run(flow_run.id).state

    def tasks(self, flow_run):
        """The state of each stage. Prefect records them a moment after the run."""

        def found():
            own = [each for each in self.client.read_task_runs() if each.flow_run_id == flow_run.id]
            return all(each.state.is_final() for each in own) and {each.name: each.state_name for each in own}

        return wait_until(found, 30, pause=1)

    @contextmanager
    def worker(self, *options):
        """A worker with empty folders, which does the runs that are due and ends. It leaves only its log."""
        (disk := self.home / f"worker-{next(_WORKERS)}").mkdir()
        names = ("HOME", "TMPDIR", "PREFECT_HOME", "XDG_CACHE_HOME", "DVC_SITE_CACHE_DIR")
        variables = dict.fromkeys(names, str(disk)) | {"PREFECT_API_URL": self.url}
        command = ["prefect", "worker", "start", "--pool", "lmloom", "--run-once", *options]
        with (
            disk.with_suffix(".log").open("w") as log,
            Project(disk).start(*command, output=log, **variables) as process,
        ):
            yield process
        print(disk.with_suffix(".log").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    url, command = f"http://127.0.0.1:{port}/api", ["server", "start", "--no-ui", "--analytics-off", "--port", port]
    create_tables(home / "prefect.db")
    settings = own_database(home) | {"PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "0"}
    with (
        (home / "server.log").open("w") as log,
        Project(home).start("prefect", *command, "--host", "127.0.0.1", output=log, **settings) as process,
    ):
        try:
            wait_until(lambda: is_healthy(url), pause=1)
            Project(home).call("prefect", "work-pool", "create", "lmloom", "--type", "process", PREFECT_API_URL=url)
            with SyncPrefectClient(url) as client:
                yield Server(home, url, client)
        finally:
            process.terminate()


@pytest.fixture
def team(server, project, s3_server, monkeypatch):
    """A project that is deployed from Git. Neither the server, the workers nor the bucket may learn of its token."""
    team = Team(project, s3_server, monkeypatch)
    git(project.root, "remote", "add", "origin", "https://bot:s3cret-token@example.invalid/bot.git")
    team.push({"cluster.repository": team.remote.as_uri()})
    server.deploy(project)
    yield team
    assert not (project.root / "runs").exists()
    kinds = ("prefect.db*", "*.log", "*.lock", "*.jsonl", "config*")  # A killed worker leaves its workspace.
    written = [path.read_bytes() for kind in kinds for path in server.home.rglob(kind) if path.is_file()]
    assert not any(b"s3cret" in content for content in (*written, *team.stored().values()))


def night(server):
    flow_run = server.start("loom-retrain")
    with server.worker("--work-queue", "loom"):
        pass
    return server.state(flow_run).name, server.tasks(flow_run)


def test_each_night_runs_on_a_fresh_worker_and_does_only_what_is_needed(server, team):
    team.put("general", samples.texts(20, start=500))
    team.push({"sources.general": {"path": team.url("data/general.jsonl"), "evaluate_only": True}})
    assert night(server) == ("Completed", dict.fromkeys(STAGES, "Completed"))
    assert night(server) == ("Skipped", {"snapshot": "Completed"})
    team.put("general", samples.texts(25, start=500))
    assert night(server) == ("Completed", dict.fromkeys(STAGES, "Completed") | {"train": "Cached"})
    assert [each["version"] for each in lmloom.Registry(team.project.root).versions()] == [1]


def test_the_next_night_finishes_the_run_of_a_lost_worker(server, team):
    """The lost run's lease is made a day old. tests/workers/test_leases.py waits for a recent lease."""
    team.push({"train.max_steps": 200, "train.checkpoint.steps": 20})
    lost, root = server.start("loom-retrain"), team.project.root
    with server.worker("--work-queue", "loom") as worker:
        wait_until(lambda: any(each.step >= 20 for each in lmloom.checkpoints(root)), 400, pause=0.5)
        for process in (psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    team.put("notes", samples.texts(90))
    ((name, stored),) = team.stored("work/leases").items()
    team.files.pipe(name, json.dumps((lease := json.loads(stored)) | {"renewed": lease["renewed"] - 86400}).encode())
    resumed = dict.fromkeys(STAGES[1:3], "Cached") | dict.fromkeys(STAGES[3:], "Completed")
    assert night(server) == ("Completed", resumed)
    assert server.state(lost).name == "Crashed"
    assert [each["version"] for each in lmloom.Registry(root).versions()] == [1]
    metrics = lmloom.Registry(root).show(1)["metrics"]
    assert (metrics["ingest"]["read"], 0 < metrics["train"]["resumed_from_step"] < 200) == (60, True)


def test_a_projects_worker_takes_only_its_own_runs_and_the_former_setup_works(server, tmp_path, gpt2):
    new, old, twin = (Project.create(tmp_path / name, gpt2) for name in ("new", "old", "twin"))
    for each, name in ((new, "new"), (old, "old"), (twin, "new")):
        lmloom.init(each.set({"name": name}).root)
    former = parse((old.root / "prefect.yaml").read_text(), "prefect.yaml")
    former["pull"] = [{"prefect.deployments.steps.set_working_directory": {"directory": "{{ project.path }}"}}]
    for deployment in former["deployments"]:
        del deployment["work_pool"]["work_queue_name"], deployment["version_type"]
    (old.root / "prefect.yaml").write_text(dump(former))

    server.deploy(new)
    waiting, log = server.start("new", until="snapshot"), tmp_path / "up.log"
    assert f"belongs to the project in {new.root}" in twin.call("lmloom", "up", status=2, PREFECT_API_URL=server.url)
    with log.open("w") as output, old.start("lmloom", "up", output=output, PREFECT_API_URL=server.url, **_QUICK) as up:
        try:
            wait_until(lambda: "Ready" in log.read_text() or up.poll() is not None)
            own = server.start("old", until="snapshot")
            assert wait_until(lambda: (state := server.state(own)).is_final() and state, pause=1).name == "Completed"
            server.deploy(old)  # This puts the deployments back into the shared queue.
            wait_until(lambda: server.client.read_deployment_by_name("lmloom/old").work_queue_name == "old", pause=1)
        finally:
            up.send_signal(signal.SIGINT)
    assert server.state(waiting).is_scheduled()
    with server.worker():
        pass
    assert server.state(waiting).name == "Completed"
    assert (new.root / "runs" / waiting.name / "artifacts/snapshot/ingest.json").exists()
