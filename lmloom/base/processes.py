"""Child processes that find our programs, send no telemetry and do not outlive their parent."""

import atexit
import fcntl
import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from lmloom.base import forking

LOOPBACK = "127.0.0.1"
_LIFELINE = "LMLOOM_LIFELINE"
_QUIET_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "WANDB_ERROR_REPORTING": "false",
}
QUIET_HUB = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
"""The defaults of the `lmloom` command, which shows progress in its own way."""
fork_servers: ContextVar[Path | None] = ContextVar("fork_servers", default=None)
"""The folder in which this thread's children, and their descendants, look for a fork server."""


def quiet_libraries() -> None:
    """Turns telemetry and library chatter off, unless the user has chosen. Call before importing them."""
    for name, value in _QUIET_DEFAULTS.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm, in a notebook, about bars that are off.


def spare_full_collections() -> None:
    """Keeps the collector from walking all that a program imports again and again, and once more at its exit.

    Young cycles, which may hold tensors, are freed as promptly as before.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


def python_module(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def free_port(host: str = LOOPBACK, port: int = 0) -> int:
    """Returns a port on which a child can listen: this one, or any. Raises OSError if it is taken."""
    with socket.create_server((host, port)) as listener:
        return listener.getsockname()[1]


def child_environment() -> dict[str, str]:
    """Returns an environment that finds `lmloom` and `ninja` when the virtual environment is not activated.

    PYTHONSAFEPATH keeps a project's own `random.py` or `tokenize.py` from shadowing a library.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    servers = {forking.SERVERS: str(folder)} if (folder := fork_servers.get()) else {}
    return {**_QUIET_DEFAULTS, **os.environ, **servers, "PATH": path, "PYTHONSAFEPATH": "1"}


@contextmanager
def supervised(
    command: Sequence[str],
    cwd: Path,
    log: Path,
    environment: Mapping[str, str] | None = None,
    grace: float = 5,
    stdin: int | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the command in a process group of its own, and ends that group when the block ends.

    The group gets SIGINT, because SIGTERM makes DVC orphan its stage, and SIGKILL `grace` seconds later.
    Descendants that leave the group, as torchrun's ranks do, call `watch_parent`.
    """
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="lmloom-lifeline-") as lifeline, log.open("ab") as output:
        fcntl.flock(lifeline, fcntl.LOCK_EX)
        variables = {**child_environment(), **(environment or {}), _LIFELINE: lifeline.name}
        process = _start(command, cwd, variables, stdin, output.fileno())
        try:
            yield process
        finally:
            try:
                if process.poll() is None:
                    _signal_group(process, signal.SIGINT)
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(grace)
            finally:
                _signal_group(process, signal.SIGKILL)
                process.wait()


def _start(
    command: Sequence[str], cwd: Path, variables: dict[str, str], stdin: int | None, output: int
) -> subprocess.Popen[bytes]:
    with Path(os.devnull).open("rb") as nothing:
        stdin = nothing.fileno() if stdin is None else stdin
        is_module = list(command[:2]) == [sys.executable, "-m"]
        if is_module and (fork := forking.fork(command[2], command[3:], cwd, variables, [stdin, output, output])):
            return fork
        return subprocess.Popen(
            command, cwd=cwd, env=variables, stdin=stdin, stdout=output, stderr=output, start_new_session=True
        )


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def watch_parent(on_death: Callable[[], None], *, for_children_too: bool = False) -> bool:
    """Calls `on_death` from a thread once the `supervised` block above this process is gone.

    The supervisor holds a lock that the kernel frees however it dies, so nothing polls a process id.
    Returns whether there is such a block.
    """
    path = os.environ.get(_LIFELINE) if for_children_too else os.environ.pop(_LIFELINE, None)
    if path is None:
        return False

    def wait() -> None:
        with suppress(FileNotFoundError), Path(path).open() as lifeline:
            fcntl.flock(lifeline, fcntl.LOCK_SH)
        on_death()

    threading.Thread(target=wait, daemon=True).start()
    return True


def end_with_parent(scratch: Path) -> None:
    """Ends this process with its `supervised` block, and removes the folder that a killed parent cannot remove."""

    def leave() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    watch_parent(leave)


def interrupt_on_signals() -> None:
    """Makes SIGINT and SIGTERM raise KeyboardInterrupt, also where the shell left SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def interrupt_only_once() -> None:
    """Makes only the first SIGINT or SIGTERM raise, in a process whose supervisor kills it if it must stop at once.

    A scheduler signals every process of a job, and the supervisor then passes its own signal on.
    """

    def interrupt(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
