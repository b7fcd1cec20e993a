"""The servers that have done the imports for one kind of program each, and fork for each program.

Given a PATH, they listen at PATH-dvc, PATH-flow and PATH-stage. PATH itself appears once they all do.
"""

import atexit
import gc
import marshal
import os
import runpy
import signal
import socket
import socketserver
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from diskcache import Cache
from pytest import MonkeyPatch

from lmloom.base.processes import watch_parent
from tests import shortcuts

_IMPORTS = {
    "dvc": """
        dvc.api dvc.cachemgr dvc.cli.parser dvc.config_schema dvc.data_cloud dvc.parsing dvc.repo.artifacts
        dvc.repo.datasets dvc.repo.experiments dvc.repo.index dvc.repo.plots dvc.repo.reproduce dvc.repo.stage
        dvc.schema dvc.stage.loader dvc.stage.run dvc_data.hashfile.db.local dvc_data.index dvc_render
        scmrepo.git.backend.dulwich scmrepo.git.backend.pygit2 dulwich.filters dulwich.porcelain dulwich.worktree pygit2
        configobj dvc_s3 flatten_dict networkx platformdirs ruamel.yaml s3fs tabulate wcwidth
        lmloom.flows.dvc.python_api dvc.repo.status dvc.repo.push dvc.repo.pull dvc.utils.strictyaml
        dvc_data.hashfile.status dvc_data.index.fetch dvc.repo.brancher dvc.repo.open_repo dvc_data.fs
        dvc_data.hashfile._progress fsspec.implementations.memory scmrepo.fs rich.console
    """,
    "flow": """
        lmloom.cli lmloom.api.running lmloom.api.sweeping lmloom.flows.pipeline lmloom.flows.sweep.running
        lmloom.trainer.launch.supervisor anyio._backends._asyncio configobj dvc.config dvc.config_schema fastapi
        dvc.fs graphviz httpcore platformdirs prefect.flow_engine prefect.task_engine
    """,
    "stage": """
        lmloom.cli lmloom.tasks.stage lmloom.tasks.snapshot lmloom.tasks.ingest lmloom.tasks.tokenize lmloom.tasks.train
        lmloom.tasks.evaluate lmloom.tasks.publish lmloom.data.sources.files lmloom.evaluation.report.charts
        lmloom.trainer.loop matplotlib.backends.backend_svg pandas peft pydantic.types torch.distributed.run
        transformers.models.auto.tokenization_auto transformers.models.gpt2.modeling_gpt2
        transformers.models.llama.modeling_llama lmloom.evaluation.measuring lmloom.flows.dvc.tracked pyarrow.dataset
        jinja2 tabulate
    """,
}


@cache
def _preload(kind):
    for name in _IMPORTS[kind].split():
        import_module(name)
    {"dvc": _warm_dvc, "flow": _warm_flow, "stage": _warm_stage}[kind](MonkeyPatch())
    for finalizer in list(weakref.finalize._registry):  # Or each fork would unregister torch's operators as it ends.
        finalizer.atexit = False
    gc.freeze()


def _warm_dvc(patch):
    from botocore.session import Session

    shortcuts.describe_s3_once(patch)
    Session().get_service_model("s3")
    Session().get_data("endpoints")


def _warm_flow(patch):
    from apprise.manager_plugins import NotificationManager
    from prefect.context import refresh_global_settings_context
    from prefect.logging.configuration import setup_logging

    from lmloom.flows.service.prefect_server import prefect_api

    def with_the_forks_settings(*arguments):
        """Prefect reads its settings on import, and this is where a run would import it."""
        refresh_global_settings_context()
        setup_logging(incremental=False)
        return prefect_api(*arguments)

    patch.setattr("lmloom.api.running.prefect_api", with_the_forks_settings)
    NotificationManager().load_modules()
    _warm_params()


def _warm_stage(patch):
    from jinja2 import UndefinedError

    from lmloom.evaluation.report import page

    _warm_params()
    shortcuts.spare_torch(patch)
    shortcuts.draw_no_charts(patch)
    shortcuts.compile_each_page_once(patch)
    with suppress(UndefinedError):  # It compiles the template before it misses the first fact.
        page({})


def _warm_params():
    from lmloom.params.schema import Params
    from lmloom.params.validate import adapter

    adapter(Params)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 64

    def verify_request(self, request, client_address):
        """Runs before the fork, so the imports are kept. They wait for the first program that needs them."""
        _preload(self.kind)
        return True

    def finish_request(self, request, client_address):
        """Runs in a first fork, which stays to tell the stand-in how the second one ended."""
        self.socket.close()
        if not (streams := socket.recv_fds(request, 1, 3)[1]):
            return  # The stand-in was ended as it started.
        with request.makefile("rb") as message:
            arguments, environment, folder = marshal.load(message)
        if not (program := os.fork()):
            request.close()
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment)
            os._exit(_run(arguments))
        for stream in streams:
            os.close(stream)
        has_ended = threading.Event()
        threading.Thread(target=_pass_signals_on, args=[request, program, has_ended], daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
        has_ended.set()
        with suppress(OSError):
            request.sendall(f"{status}\n".encode())


def _pass_signals_on(request, program, has_ended):
    """A stand-in that is gone before its program has been killed."""
    with suppress(OSError):
        while number := request.recv(1):
            os.killpg(program, number[0])
    with suppress(OSError):
        if not has_ended.is_set():
            os.killpg(program, signal.SIGKILL)


def _run(arguments):
    """Does what `python ARGUMENTS` would, short of unloading the modules, and returns the exit status."""
    gc.enable()
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)  # These may now be pipes.
    tempfile.tempdir = None  # It follows TMPDIR.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="runpy")  # The module is imported already.
    is_module, status = arguments[0] == "-m", 0
    sys.argv = arguments[is_module:]
    try:
        if is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    return status


def _serve(server):
    try:
        watch_parent(lambda: os._exit(0))
        server.serve_forever()
    finally:
        os._exit(0)


if __name__ == "__main__":
    gc.disable()
    gc.set_threshold(20_000)  # For the forks. At the default of 700, they would collect again and again.
    with Cache(f"{sys.argv[1]}-yaml") as parsed:  # It opens again in each fork.
        shortcuts.parse_each_yaml_once(MonkeyPatch(), parsed)
    for kind in _IMPORTS:
        with _Server(f"{sys.argv[1]}-{kind}", None) as server:
            server.kind = kind
            if not os.fork():
                _serve(server)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends the servers, and with them this process.
    Path(sys.argv[1]).touch()
    for _ in _IMPORTS:
        os.wait()
