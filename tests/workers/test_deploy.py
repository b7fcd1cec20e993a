"""What a deployment says of a project, and what a worker makes of that."""

import asyncio
import base64
import os
import shutil
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

import lmloom
from lmloom.base.workspace import Workspace
from lmloom.flows.deploy import describe_project, fetch_project
from lmloom.flows.service import deployments
from tests.projects import CHECKOUT, Project
from tests.servers import self_signed
from tests.workers.team import git

IN_A_BUCKET = {"registry": "s3://team/models", "cluster.storage": "s3://team/work"}
POOL = "shared-by-projects"
TOKEN = "glpat-s3cret/shuttle"


@contextmanager
def git_server(folder):
    """Yields the HTTPS address of `git http-backend`, which demands the token, and the server's certificate."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body, (path, _, query) = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                self.path.partition("?"),
            )
            if self.headers.get("Authorization") != f"Basic {base64.b64encode(f'bot:{TOKEN}'.encode()).decode()}":
                self.wfile.write(b"HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
                return
            cgi = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command, "GIT_HTTP_EXPORT_ALL": "1"}
            cgi |= {"GIT_PROJECT_ROOT": str(folder), "CONTENT_TYPE": self.headers.get("Content-Type", "")}
            cgi |= {"GIT_PROTOCOL": self.headers.get("Git-Protocol", "")}
            answer = subprocess.run(["git", "http-backend"], input=body, env=os.environ | cgi, capture_output=True)
            length = len(answer.stdout.partition(b"\r\n\r\n")[2])
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n%b" % (length, answer.stdout))

        do_POST = do_GET

    with self_signed(Handler, pem := folder / "server.pem") as address:
        yield address, pem


@pytest.mark.slow
def test_a_worker_clones_the_main_branch_with_its_own_token_and_enters_the_projects_folder(tmp_path, monkeypatch):
    project = Project.create(tmp_path / "repository" / "bots" / "support", "some/model")
    git(top := tmp_path / "repository", "init", "--initial-branch", "main")

    def commit(overrides):
        project.set(overrides)
        git(top, "add", ".")
        git(top, "commit", "--message", "Change the params")

    def fetched(source):
        (worker := tmp_path / f"worker-{len(list(tmp_path.iterdir()))}").mkdir()
        monkeypatch.chdir(worker)
        return Path(asyncio.run(fetch_project(source))["directory"])

    with git_server(tmp_path) as (address, certificate):
        monkeypatch.setenv("GIT_SSL_CAINFO", str(certificate))
        monkeypatch.setenv("LMLOOM_GIT_TOKEN", f"bot:{TOKEN}")
        commit(IN_A_BUCKET | {"cluster.repository": f"{address}/bots.git"})
        git(top, "clone", "--bare", ".", tmp_path / "bots.git")
        git(top, "switch", "--create", "trial")
        commit({"seed": 7})
        described = describe_project(project.root)
        assert described["source"] == {"repository": f"{address}/bots.git", "directory": "bots/support/"}
        assert (described["path"], TOKEN in str(described)) == (".", False)
        assert fetched(described["source"]) == Path.cwd()
        assert Path.cwd().match("bots/support") and "seed" not in Path("params.yaml").read_text()

        commit({"registry": None})
        git(top, "push", tmp_path / "bots.git", "trial")
        project.set(IN_A_BUCKET | {"publish.branch": "trial"})
        with pytest.raises(lmloom.UserError, match=r"the models would go with it.*Commit and push"):
            fetched(describe_project(project.root)["source"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"registry": "registry"}, "registry: a worker deletes its clone"),
        ({"cluster.storage": None}, "cluster.storage: a worker deletes its clone"),
        ({"cluster.repository": f"https://bot:{TOKEN}@example.com/bot.git"}, "LMLOOM_GIT_TOKEN"),
        ({"cluster.repository": "https://s3cret@example.com/bot.git"}, "LMLOOM_GIT_TOKEN"),
        ({"cluster.repository": "../bot"}, "expected a Git URL"),
        ({}, "has no step that clones the project. Delete the file"),
    ],
)
def test_a_project_that_a_worker_could_not_run_from_git_is_not_deployed(project, overrides, message):
    (project.root / "prefect.yaml").write_text("pull: [{prefect.deployments.steps.set_working_directory: {}}]")
    with pytest.raises(lmloom.UserError, match=message) as raised:
        describe_project(project.set(IN_A_BUCKET | {"cluster.repository": "git@example.com:a/b.git"} | overrides).root)
    assert "s3cret" not in str(raised.value)


def test_a_file_that_would_crash_a_worker_by_its_name_stops_the_deployment(project):
    for harmless in ("tasks.py", "site.py", "turtle.py"):
        (project.root / harmless).touch()
    assert describe_project(project.root)["name"] == "loom"
    (project.root / "tokenize.py").touch()
    with pytest.raises(lmloom.UserError, match=r"tokenize\.py would hide Python's own `tokenize` module"):
        describe_project(project.root)


@pytest.fixture
def client(prefect_server):
    """Other tests use the same server, so the work pool and its deployments go afterwards."""
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate

    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process"))
        yield client
        for deployment in (each for each in client.read_deployments() if each.work_pool_name == POOL):
            client.delete_deployment(deployment.id)
        client.delete_work_pool(POOL)


@pytest.mark.slow
def test_up_takes_neither_the_queue_nor_the_name_nor_the_schedule_of_another_project(project, client, tmp_path):
    from prefect.client.schemas.actions import DeploymentScheduleCreate
    from prefect.client.schemas.schedules import CronSchedule

    shutil.copy(CHECKOUT / "prefect.yaml", root := project.root)
    flow = client.create_flow_from_name("lmloom")

    def deployed(name, path, queue):
        nightly = [DeploymentScheduleCreate(schedule=CronSchedule(cron="0 3 * * *"), active=True)]
        options = {"work_pool_name": POOL, "work_queue_name": queue, "schedules": nightly}
        options |= {"entrypoint": "lmloom.flows.pipeline:pipeline"}
        parameters = {"project": str(path), "retrain": True}
        return client.create_deployment(flow, f"{name}-retrain", parameters=parameters, **options)

    def check_name(folder, name):
        described = describe_project(Project(folder).set({"name": name}).root)
        deployments.require_own_name(client, Workspace.home(folder), described)
        return described

    home, own, same_path = Workspace.home(root), deployed("weft", root, None), deployed("afar", root, "afar")
    assert deployments.own_queues(client, home, POOL, check_name(root, "weft")) == {"weft"}
    deployments.pause_former_names(client, home, check_name(root, "renamed"), print)
    found = [client.read_deployment(each) for each in (own, same_path)]
    assert [(each.work_queue_name, each.schedules[0].active) for each in found] == [("weft", False), ("afar", True)]

    deployed("taken", "/srv/other", "taken")
    with pytest.raises(lmloom.UserError, match="belongs to the project in /srv/other"):
        check_name(root, "taken")
    with pytest.raises(lmloom.UserError, match=f"belongs to the project in {root}"):
        check_name(shutil.copytree(root, tmp_path / "copy"), "weft")
    check_name(root.rename(tmp_path / "moved"), "weft")
