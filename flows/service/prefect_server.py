"""Gives a run a Prefect API: the configured one, or else a temporary server.

Prefect's own temporary server shares our process group. Ctrl-C would end it before it has recorded how
the run ended, and `kill -9` would leave it running. This one is supervised, as every other child is. Its
database is a new one in a temporary folder, whatever Prefect's settings name.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.processes import LOOPBACK, end_with_parent, python_module, supervised
from lmloom.params import environment

_START_SECONDS = 180
_SETTINGS = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "0",
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "0",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "0",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "0",
}
_temporary = ContextVar("temporary", default=False)


def is_temporary() -> bool:
    """Says whether the current run's server ends with the run."""
    return _temporary.get()


def client_of(url: str) -> Any:
    from prefect import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: url}):
        return get_client(sync_client=True)


def is_healthy(url: str) -> bool:
    with client_of(url) as client:
        return client.api_healthcheck() is None


def wait_for_start(server: subprocess.Popen[bytes], is_ready: Callable[[], bool], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            raise LmloomError(f"The Prefect server did not start. See {log}. To run without a server, use `dvc repro`.")
        time.sleep(0.1)


def own_database(home: Path) -> dict[str, str]:
    """Returns the variables that put a server's database in `home`, whatever the user's Prefect profile says."""
    names = ("PREFECT_SERVER_DATABASE_CONNECTION_URL", "PREFECT_API_DATABASE_CONNECTION_URL")
    return {"PREFECT_HOME": str(home), **dict.fromkeys(names, f"sqlite+aiosqlite:///{home}/prefect.db")}


@contextmanager
def project_settings(project: Path) -> Iterator[None]:
    """Applies the project's `.env` in the block, also to Prefect, which reads the environment only on import."""
    from prefect import settings

    own = {name: value for name, value in environment.read(project).items() if name not in os.environ}
    known = {
        getattr(settings, name): own[name] for name in own if name.startswith("PREFECT_") and hasattr(settings, name)
    }
    with settings.temporary_settings(known), environment.of(project):
        yield


@contextmanager
def prefect_api(log: Path, meanwhile: Callable[[], object], project: Path | None = None) -> Iterator[None]:
    """Points Prefect at a working server in the block, with the settings in the project's `.env` if it is given one.

    It calls `meanwhile` while a temporary server starts, or else once the configured server has answered.
    """
    with ExitStack() as stack:
        temporary = stack.enter_context(ExitStack())
        # Only Prefect can say whether a profile names a server, and importing Prefect takes a second.
        is_undecided = "prefect" not in sys.modules and not os.environ.get("PREFECT_API_URL")
        started = temporary.enter_context(_starting(log)) if is_undecided else None
        if project:
            stack.enter_context(project_settings(project))
        from prefect import settings

        if url := settings.get_current_settings().api.url:
            temporary.close()
            if not is_healthy(url):
                raise UserError(
                    f"PREFECT_API_URL: no Prefect server answers at {url}. Start the server, or unset the variable "
                    "(`prefect config unset PREFECT_API_URL`) to run without it."
                )
            meanwhile()
            yield
            return

        process, ready = started or temporary.enter_context(_starting(log))
        meanwhile()
        wait_for_start(process, ready.exists, log)
        changes: dict[Any, Any] = {
            settings.PREFECT_API_URL: ready.read_text(),
            # Prefect stores a failed flow's error as a result, by default in the user's own Prefect folder.
            settings.PREFECT_LOCAL_STORAGE_PATH: ready.parent / "storage",
            settings.PREFECT_DEFAULT_RESULT_STORAGE_BLOCK: None,
        }
        stack.enter_context(settings.temporary_settings(changes))
        stack.callback(_temporary.reset, _temporary.set(True))
        stack.callback(_drain)
        yield


@contextmanager
def _starting(log: Path) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Yields the server and the file that will hold its URL. Its database is discarded, so it ends without notice."""
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="lmloom-prefect-") as folder:
        ready = Path(folder, "url")
        with supervised(python_module(__name__, str(ready)), ready.parent, log, grace=0) as process:
            yield process, ready


def _drain() -> None:
    """Sends the last logs and events. In a notebook's own thread, `drain_all` would only return a coroutine."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with ThreadPoolExecutor(1) as thread:
        thread.submit(APILogWorker.drain_all, timeout=10).result()
        thread.submit(EventsWorker.drain_all, timeout=10).result()


def create_tables(file: Path) -> None:
    """Makes the tables at which Prefect's migrations would arrive after seven seconds.

    One run's few rows need only the unique indexes. `create_all` fails, since Prefect declares another index twice.
    """
    import sqlalchemy
    from prefect.server.database.orm_models import Base

    with sqlalchemy.create_engine(f"sqlite:///{file}", poolclass=sqlalchemy.NullPool).begin() as database:
        database.exec_driver_sql("PRAGMA synchronous = OFF")
        for table in Base.metadata.tables.values():
            database.execute(sqlalchemy.schema.CreateTable(table))
            for index in (each for each in table.indexes if each.unique):
                index.create(database)


def _run_server(ready: Path) -> None:
    """Runs the temporary server, and writes its URL to `ready` once it answers."""
    end_with_parent(ready.parent)
    gc.disable()  # Or the collector runs again and again during Prefect's imports.
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]  # They describe the user's own server.
    os.environ.update(_SETTINGS | own_database(ready.parent))
    import uvicorn
    from prefect.server.api.server import create_app

    create_tables(ready.parent / "prefect.db")
    gc.freeze()
    gc.enable()

    class PrefectUvicorn(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                atomic.write_text(ready, f"http://{LOOPBACK}:{listener.getsockname()[1]}/api")

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if sig != signal.SIGTERM:  # A scheduler signals every process, and the run has yet to report its end.
                super().handle_exit(sig, frame)

    with socket.create_server((LOOPBACK, 0)) as listener:
        app = create_app(ephemeral=True)
        PrefectUvicorn(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])


if __name__ == "__main__":
    _run_server(Path(sys.argv[1]))
