"""`lmloom up`: a Prefect server, the deployments and a worker, which are kept running until Ctrl-C."""

import os
import runpy
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any
from urllib.parse import urlsplit

from lmloom.base.errors import UserError, explain
from lmloom.base.events import Say
from lmloom.base.locks import locked, required, shared
from lmloom.base.processes import (
    LOOPBACK,
    free_port,
    python_module,
    quiet_libraries,
    spare_full_collections,
    supervised,
    watch_parent,
)
from lmloom.base.workspace import Workspace
from lmloom.flows import deploy
from lmloom.flows.service import deployments
from lmloom.flows.service.deployments import Described
from lmloom.flows.service.prefect_server import client_of, is_healthy, own_database, wait_for_start
from lmloom.flows.workspace import require_dvc
from lmloom.params.environment import read as read_dotenv
from lmloom.stored import run_state

_PORT = 4200
_RECOVERY_SECONDS, _STOP_SECONDS, _POLL_SECONDS, _QUEUE_SECONDS = 180, 20, 3, 60
_MOST_LOG_BYTES = 10 << 20
_until_exit = ExitStack()


def up(project: str | Path = ".", *, port: int | None = None, say: Say = print) -> None:
    """Serves the project's deployments. Returns after a KeyboardInterrupt, once all that it started has stopped."""
    quiet_libraries()
    root = Workspace.at(Path(project)).project
    home, described, pool = Workspace.home(root), deploy.describe_project(root), deployments.work_pool_of(root)
    require_dvc(root)
    refusal = f"`lmloom up` is already running in {root}. Stop that process first."
    with required(home.lock("up"), refusal), suppress(KeyboardInterrupt), ExitStack() as stack:
        url, own_port = _address(port)
        commands, served = list[_PrefectCommand](), set[str]()
        if own_port:
            say("Starting a Prefect server.")
            commands.append(server := stack.enter_context(_start_server(home, url, own_port)))
            wait_for_start(server.process, lambda: is_healthy(url), server.log)
        stack.callback(_wait_for_flows, root, say)

        def serve(now: Described, is_new: bool) -> None:
            """A new name has a new queue. That gets a worker of its own, since a restart would stop the runs."""
            with client_of(url) as client:
                if not own_port:  # A server's database is copied with its project.
                    deployments.require_own_name(client, home, now)
                if is_new:
                    _deploy(client, home, url, pool)
                    deployments.pause_former_names(client, home, now, say)
                queues = deployments.own_queues(client, home, pool, now) - served
            if queues:
                commands.append(stack.enter_context(_start_worker(home, url, pool, queues, now)))
                served.update(queues)

        serve(described, True)
        say(f"{'Prefect UI':<13}{url.removesuffix('/api')}")
        say(_schedule_line(described))
        say(f"{'Run now':<13}PREFECT_API_URL={url} prefect deployment run lmloom/{described['name']}-retrain")
        say(f"{'Logs':<13}{commands[-1].log.parent}\nReady. Press Ctrl-C to stop.")
        _watch(home, url, commands, described, serve, say)


class _PrefectCommand(ExitStack):
    """One of Prefect's commands, which runs from its creation until its block ends, and can be restarted."""

    def __init__(
        self, name: str, arguments: list[str], home: Workspace, url: str, variables: Mapping[str, str] = {}
    ) -> None:
        super().__init__()
        self.name, self.log = name, home.state / "logs" / f"{name}.log"
        self._options = python_module(__name__, *arguments), home.root, self.log, {**variables, "PREFECT_API_URL": url}
        self.restart()

    def restart(self) -> None:
        self.close()  # This ends whatever a dead process has left in its group.
        self.process = self.enter_context(supervised(*self._options, grace=_STOP_SECONDS))


def _start_server(home: Workspace, url: str, port: int) -> _PrefectCommand:
    """The server's database is the project's own, so that it never schedules another project's deployments."""
    own = own_database(home.state / "prefect") | {"PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,flow_runs"}
    arguments = ["server", "start", "--host", LOOPBACK, "--port", str(port), "--analytics-off"]
    return _PrefectCommand("server", arguments, home, url, own)


def _start_worker(home: Workspace, url: str, pool: str, queues: set[str], described: Described) -> _PrefectCommand:
    """A clone has no `.env`, so its runs get the project's variables from the worker."""
    variables = read_dotenv(home.project) if "repository" in described["source"] else {}
    arguments = ["worker", "start", "--pool", pool, "--install-policy", "never"]
    arguments += [f"--work-queue={queue}" for queue in sorted(queues)]
    lacking = {name: value for name, value in variables.items() if name not in os.environ}
    return _PrefectCommand("worker", arguments, home, url, lacking)


def _address(port: int | None) -> tuple[str, int | None]:
    """Returns the API's URL, and its port if the server is ours to start, as it is for a silent one on loopback."""
    from prefect.settings import get_current_settings

    if port is None and (url := get_current_settings().api.url):
        if is_healthy(url):
            return url, None
        parts = urlsplit(url)
        if parts.scheme != "http" or parts.hostname not in (LOOPBACK, "localhost"):
            raise UserError(
                f"PREFECT_API_URL: no Prefect server answers at {url}. Start the server, or give --port so that "
                "lmloom starts a server of its own."
            )
        port = parts.port
    try:
        port = free_port(port=_PORT if port is None else port)
    except OSError as error:
        raise UserError(
            f"--port: {port or _PORT} cannot be used ({error.strerror}). Give another port, or set PREFECT_API_URL if "
            "a Prefect server already runs on this port."
        ) from None
    return f"http://{LOOPBACK}:{port}/api", port


def _deploy(client: Any, home: Workspace, url: str, pool: str) -> None:
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists
    from prefect.workers.process import ProcessWorker

    with suppress(ObjectAlreadyExists):
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    (home.state / "logs" / "deploy.log").unlink(missing_ok=True)
    with _PrefectCommand("deploy", ["--no-prompt", "deploy", "--all"], home, url) as command:
        if command.process.wait():
            raise UserError(f"`prefect deploy --all` failed. See {command.log}, and check prefect.yaml.")


def _schedule_line(described: Described) -> str:
    when = f"at `{described['cron']}`, {described['timezone']}"
    return f"{'Retraining':<13}{when if described['active'] else 'not scheduled: set retrain.cron'}"


def _watch(
    home: Workspace,
    url: str,
    commands: list[_PrefectCommand],
    described: Described,
    serve: Callable[[Described, bool], None],
    say: Say,
) -> None:
    """Restarts what has stopped, recovers dead runs, follows params.yaml, and reports each run's state, for ever."""
    states = {workspace: entry.state for workspace, entry in run_state.entries(home.project)}
    last_warning, checked = "", time.monotonic()
    while True:
        for command in commands:
            if command.process.poll() is not None:
                say(f"The {command.name} has stopped, and is started again. See {command.log}.")
                command.restart()
            if command.log.exists() and command.log.stat().st_size > _MOST_LOG_BYTES:
                os.truncate(command.log, 0)
        if any(run_state.dead(home.project)):  # In a child, which has the server's address and a time limit.
            recovery = python_module("lmloom.flows.service.recovery", str(home.project))
            environment = {"PREFECT_API_URL": url}
            with supervised(recovery, home.root, commands[-1].log, environment) as process, suppress(TimeoutExpired):
                process.wait(_RECOVERY_SECONDS)
        try:
            if (now := deploy.describe_project(home.project)) != described:
                serve(now, True)
                say(_schedule_line(described := now))
            elif time.monotonic() > checked + _QUEUE_SECONDS:  # `prefect deploy` by hand can change the queues.
                serve(described, False)
                checked = time.monotonic()
            last_warning = ""
        except Exception as error:  # The schedule stays as it was, and the next round tries again.
            if (warning := f"warning: {explain(error)}") != last_warning:
                say(last_warning := warning)
        before, states = states, {workspace: entry.state for workspace, entry in run_state.entries(home.project)}
        for workspace, state in reversed(states.items()):
            if before.get(workspace) != state:
                say(f"{time.strftime('%Y-%m-%d %H:%M')}  {os.path.relpath(workspace.root, home.project)}: {state}")
        time.sleep(_POLL_SECONDS)


def stop_with_worker(project: Path) -> None:
    """Makes this flow run stop when the worker of `lmloom up` does, since nothing could cancel it after that."""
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
    spare_full_collections()
    watch_parent(_stop_group, for_children_too=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[0] = "prefect"
    runpy.run_module("prefect", run_name="__main__")
