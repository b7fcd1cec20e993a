"""`lmloom up`: a Prefect server, the deployments and a worker, which are kept running until Ctrl-C."""

import os
import runpy
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any
from urllib.parse import urlsplit

from lmloom.base.errors import LmloomError, UserError, explain
from lmloom.base.locks import locked, required, shared
from lmloom.base.processes import python_module, quiet_libraries, supervised, watch_parent
from lmloom.base.workspace import Workspace
from lmloom.flows import deploy
from lmloom.flows.service.prefect_server import answers, client_of, own_database
from lmloom.flows.workspace import require_dvc
from lmloom.params.load import parse
from lmloom.stored import run_state

_PORT = 4200
_START_SECONDS, _STOP_SECONDS, _ROUND_SECONDS = 180, 20, 3
_MOST_LOG_BYTES = 10 << 20
_until_exit = ExitStack()
Say = Callable[[str], None]


def up(project: str | Path = ".", *, port: int | None = None, say: Say = print) -> None:
    """Returns after a KeyboardInterrupt, once everything that it started has stopped."""
    quiet_libraries()
    root = Workspace.at(Path(project)).project
    home, described, pool = Workspace.home(root), deploy.described(root), _pool_of(root)
    require_dvc(root)
    refusal = f"`lmloom up` is running in {root} already. Stop that one first."
    with required(home.lock("up"), refusal), suppress(KeyboardInterrupt), ExitStack() as stack:
        url, own_port = _address(port)
        environment, services = {"PREFECT_API_URL": url}, []
        if own_port:
            say("Starting a Prefect server.")
            services.append(stack.enter_context(_server(home, own_port, environment)))
            _wait_for(services[0], url)
        _deploy(home, pool, environment, described, say)
        stack.callback(_wait_for_flows, root, say)
        worker = ["worker", "start", "--pool", pool, "--install-policy", "never"]
        services.append(stack.enter_context(_Service("worker", worker, home, environment)))
        say(f"{'Prefect UI':<13}{url.removesuffix('/api')}")
        say(f"{'Retraining':<13}{_schedule(described)}")
        say(f"{'Run now':<13}PREFECT_API_URL={url} prefect deployment run lmloom/{described['name']}-retrain")
        say(f"{'Logs':<13}{services[-1].log.parent}\nReady. Ctrl-C stops it.")
        _watch(home, pool, environment, services, described, say)


class _Service(ExitStack):
    """One of Prefect's commands, which can be started again."""

    def __init__(self, name: str, arguments: list[str], home: Workspace, environment: dict[str, str]) -> None:
        super().__init__()
        self.name, self.log = name, home.state / "logs" / f"{name}.log"
        self._options = python_module(__name__, *arguments), home.root, self.log, environment
        self.start()

    def start(self) -> None:
        self.close()  # With whatever a dead one has left in its process group.
        self.process = self.enter_context(supervised(*self._options, grace=_STOP_SECONDS))


def _server(home: Workspace, port: int, environment: dict[str, str]) -> _Service:
    """Its database is the project's own, so that it never schedules another project's deployments."""
    own = own_database(home.state / "prefect") | {"PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs"}
    arguments = ["server", "start", "--host", "127.0.0.1", "--port", str(port), "--analytics-off"]
    return _Service("server", arguments, home, environment | own)


def _address(port: int | None) -> tuple[str, int | None]:
    """The API's address, and the port if we must serve it. A configured one on this machine may be meant for us."""
    from prefect.settings import get_current_settings

    if port is None and (url := get_current_settings().api.url):
        if answers(url):
            return url, None
        parts = urlsplit(url)
        if parts.scheme != "http" or parts.hostname not in ("127.0.0.1", "localhost"):
            raise UserError(
                f"PREFECT_API_URL: no Prefect server answers at {url}. Start it, or give --port for your own."
            )
        port = parts.port
    try:
        with socket.create_server(("127.0.0.1", _PORT if port is None else port)) as listener:
            port = listener.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"--port: {port or _PORT} cannot be used ({error.strerror}). Give another, or set PREFECT_API_URL if a "
            "Prefect server runs there."
        ) from None
    return f"http://127.0.0.1:{port}/api", port


def _wait_for(server: _Service, url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not answers(url):
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise LmloomError(f"The Prefect server did not start. See {server.log}.")
        time.sleep(0.3)


def _pool_of(project: Path) -> str:
    path = project / "prefect.yaml"
    try:
        return str(parse(path.read_text(encoding="utf-8"), str(path))["deployments"][-1]["work_pool"]["name"])
    except (OSError, LookupError, TypeError):
        raise UserError(
            f"{path} is missing or names no work pool. Delete it, and `lmloom init` writes it anew."
        ) from None


def _deploy(home: Workspace, pool: str, environment: dict[str, str], described: dict[str, Any], say: Say) -> None:
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    with client_of(environment["PREFECT_API_URL"]) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    (log := home.state / "logs" / "deploy.log").unlink(missing_ok=True)
    with supervised(python_module(__name__, "--no-prompt", "deploy", "--all"), home.root, log, environment) as process:
        if process.wait():
            raise UserError(f"`prefect deploy --all` failed. See {log}, and check prefect.yaml.")
    with client_of(environment["PREFECT_API_URL"]) as client:
        _pause_former_names(client, described, say)


def _pause_former_names(client: Any, described: dict[str, Any], say: Say) -> None:
    """After `name` has changed, the old deployment would go on retraining the project on its old schedule."""
    from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterName

    for each in client.read_deployments(
        deployment_filter=DeploymentFilter(name=DeploymentFilterName(like_="-retrain"))
    ):
        is_ours = each.parameters == {"project": described["path"], "retrain": True} and each.name.endswith("-retrain")
        if is_ours and each.name != f"{described['name']}-retrain":
            for schedule in (schedule for schedule in each.schedules if schedule.active):
                client.update_deployment_schedule(each.id, schedule.id, active=False)
                say(f"Paused the schedule of lmloom/{each.name}, since the model is now `{described['name']}`.")


def _schedule(described: dict[str, Any]) -> str:
    return (
        f"at `{described['cron']}`, {described['timezone']}"
        if described["active"]
        else "not scheduled: set retrain.cron"
    )


def _watch(
    home: Workspace, pool: str, environment: dict[str, str], services: list[_Service], described: Any, say: Say
) -> None:
    states = {workspace: entry.state for workspace, entry in run_state.entries(home.project)}
    complaint = ""
    while True:
        for service in services:
            if service.process.poll() is not None:
                say(f"The {service.name} has stopped, and is started again. See {service.log}.")
                service.start()
            if service.log.exists() and service.log.stat().st_size > _MOST_LOG_BYTES:
                os.truncate(service.log, 0)
        if any(run_state.dead(home.project)):  # In a child, which has the server's address and a time limit.
            command = python_module("lmloom.flows.service.recovery", str(home.project))
            with supervised(command, home.root, services[-1].log, environment) as sweep, suppress(TimeoutExpired):
                sweep.wait(_START_SECONDS)
        try:
            if (now := deploy.described(home.project)) != described:
                _deploy(home, pool, environment, now, say)
                say(f"{'Retraining':<13}{_schedule(described := now)}")
            complaint = ""
        except Exception as error:  # The schedule stays as it was, and the next round tries again.
            if complaint != (complaint := str(explain(error))):
                say(f"warning: {complaint}")
        before, states = states, {workspace: entry.state for workspace, entry in run_state.entries(home.project)}
        for workspace, state in reversed(states.items()):
            if before.get(workspace) != state:
                say(f"{time.strftime('%Y-%m-%d %H:%M')}  {os.path.relpath(workspace.root, home.project)}: {state}")
        time.sleep(_ROUND_SECONDS)


def stop_with_worker(project: Path) -> None:
    """For a flow run, which a worker puts in a session of its own. Without its worker it could not be cancelled."""
    if watch_parent(lambda: os.kill(os.getpid(), signal.SIGTERM)):
        _until_exit.enter_context(shared(_flows_lock(project)))


def _flows_lock(project: Path) -> Path:
    return Workspace.home(project).lock("up-flows")


def _wait_for_flows(project: Path, say: Say) -> None:
    with locked(_flows_lock(project), lambda: say("Waiting for a run to save its checkpoint and stop.")):
        pass


def _stop_group() -> None:
    os.killpg(0, signal.SIGINT)
    time.sleep(_STOP_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":  # Prefect's command line, tied to the life of `lmloom up`.
    watch_parent(_stop_group, for_children_too=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[0] = "prefect"
    runpy.run_module("prefect", run_name="__main__")
