"""A project under `lmloom up`, and the ways of watching it."""

import signal
import subprocess
from contextlib import contextmanager, suppress
from uuid import UUID

import psutil
from prefect.client.orchestration import SyncPrefectClient

import lmloom
from lmloom.base.processes import free_port
from lmloom.params.operations import Notice
from tests.projects import is_gone, wait_until

EVERY_NOTICE = [each for each in Notice.__args__ if each != "stage_finished"]
_SETTINGS = {
    "PREFECT_WORKER_PREFETCH_SECONDS": "1",
    "PREFECT_WORKER_QUERY_SECONDS": "2",
    # Work of the server's for features that lmloom does not use: blocks, automations and paused runs.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "0",
    "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "0",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "0",
}


class Service:
    def __init__(self, project, process, url):
        self.project, self.process, self.url = project, process, url
        self.client = SyncPrefectClient(self.url)

    def output(self):
        return (self.project.root.parent / "up.log").read_text()

    def family(self, *words):
        """Its descendants that have these words in their commands."""
        found = []
        for each in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [each] if set(words) <= set(each.cmdline()) else []
        return found

    def kill_worker(self):
        """Kills it with all that it has started, as the end of its container would."""
        (worker,) = self.family("worker", "start")
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def start(self, deployment="loom-retrain", **parameters):
        found = self.client.read_deployment_by_name(f"lmloom/{deployment}")
        return self.client.create_flow_run_from_deployment(found.id, parameters=parameters)

    def delete_deployments(self):
        for note in self.project.root.glob(".lmloom/deployed/*"):
            self.client.delete_deployment(UUID(note.name))

    def end_of(self, flow_run, seconds=900):
        def ended():
            state = self.client.read_flow_run(flow_run.id).state
            return state.is_final() and state

        return wait_until(ended, seconds, pause=1)

    def ended(self):
        """In the order of their start."""
        runs = [each for each in self.client.read_flow_runs() if each.state.is_final()]
        return sorted(runs, key=lambda each: each.start_time or each.created)

    def workspace(self, flow_run):
        wait_until(lambda: list(self.project.root.glob(f"runs/{flow_run.name}/artifacts")), pause=0.2)
        return self.project.workspace(flow_run.name)


@contextmanager
def up(project, prefect_server=None):
    """Ends it as Ctrl-C would, and checks that nothing is left.

    It starts a Prefect server of its own, which takes most of its time, unless it is given the fixture's.
    """
    if prefect_server:
        url, options, environment = prefect_server["PREFECT_API_URL"], [], _SETTINGS | prefect_server
    else:
        port = free_port()
        url, options, environment = f"http://127.0.0.1:{port}/api", ["--port", port], _SETTINGS
    with (
        (project.root.parent / "up.log").open("w") as log,
        project.start("lmloom", "up", *options, output=log, **environment) as process,
    ):
        service = Service(project, process, url)
        try:
            wait_until(lambda: "Ready" in service.output() or process.poll() is not None, pause=0.2)
            assert process.poll() is None, service.output()
            with service.client:
                yield service
                if prefect_server:  # Or the next project with this name would be refused.
                    service.delete_deployments()
        finally:
            family = service.family() if process.poll() is None else []
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(120)
            process.kill()
    assert (process.returncode, "Traceback" in service.output()) == (0, False), service.output()
    wait_until(lambda: is_gone(family), 30)


def write_dotenv(project, webhook, **variables):
    variables |= {"LMLOOM_NOTIFY": webhook.url, "LMLOOM_HEARTBEAT": webhook.url}
    (project.root / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))


def connect(project, webhook, **variables):
    """Sets the project up, with every notice going to the webhook."""
    write_dotenv(project, webhook, **variables)
    project.set({"notify.events": EVERY_NOTICE})
    lmloom.init(project.root)
    return project
