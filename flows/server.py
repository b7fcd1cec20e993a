"""Gives a run a Prefect API: the configured one, or else a temporary server.

Prefect's own temporary server shares our process group. Ctrl-C would end it before it has recorded how
the run ended, and `kill -9` would leave it running. This one is supervised, as every other child is.
"""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.locks import locked
from lmloom.base.processes import python_module, supervised, watch_parent

_START_SECONDS = 180
_ENVIRONMENT = {"PREFECT_UI_ENABLED": "0", "PREFECT_SERVER_EPHEMERAL_ENABLED": "0"}
_temporary = ContextVar("temporary", default=False)


def is_temporary() -> bool:
    return _temporary.get()


def client_of(url: str) -> Any:
    from prefect import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        return get_client(sync_client=True)


def answers(url: str) -> bool:
    with client_of(url) as client:
        return client.api_healthcheck() is None


@contextmanager
def prefect_api(log: Path, meanwhile: Callable[[], object]) -> Iterator[None]:
    """`meanwhile` is called while a temporary server starts."""
    from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if settings.api.url:
        if not answers(settings.api.url):
            raise UserError(
                f"PREFECT_API_URL: no Prefect server answers at {settings.api.url}. Start it, or unset "
                "the variable (`prefect config unset PREFECT_API_URL`) to run without one."
            )
        yield
        return

    log.unlink(missing_ok=True)
    with ExitStack() as stack:
        ready = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lmloom-prefect-"))) / "url"
        # Two first starts at once would both migrate Prefect's database.
        with locked(settings.home / "lmloom-start.lock"):
            command = python_module(__name__, str(ready))
            process = stack.enter_context(
                supervised(command, ready.parent, log, {**_ENVIRONMENT, "PREFECT_HOME": str(settings.home.resolve())})
            )
            meanwhile()
            deadline = time.monotonic() + _START_SECONDS
            while not ready.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise LmloomError(f"The temporary Prefect server did not start. See {log}, or use `dvc repro`.")
                time.sleep(0.05)
        stack.enter_context(temporary_settings({PREFECT_API_URL: ready.read_text()}))
        stack.callback(_temporary.reset, _temporary.set(True))
        stack.callback(_drain)
        yield


def _drain() -> None:
    """Sends the last logs and events. In a notebook's own thread, `drain_all` would only return a coroutine."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with ThreadPoolExecutor(1) as thread:
        thread.submit(APILogWorker.drain_all, timeout=10).result()
        thread.submit(EventsWorker.drain_all, timeout=10).result()


def _serve(ready: Path) -> None:
    watch_parent(lambda: os._exit(0))
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                atomic.write_text(ready, f"http://127.0.0.1:{listener.getsockname()[1]}/api")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        app = create_app(ephemeral=True, final=True)
        Server(uvicorn.Config(app, log_level="error", lifespan="on", timeout_graceful_shutdown=1)).run([listener])


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve(Path(sys.argv[1]))
    os._exit(0)  # The server has shut down, and the run would wait seconds for Python to unload its modules.
