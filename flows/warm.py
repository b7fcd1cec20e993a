"""A run's two fork servers, which import once what each DVC call, stage and rank would otherwise import again.

The stages' server starts with the run. The ranks' server starts with the first stage that has work to do, so a run
with nothing to do never imports torch. Forking is safe only on Linux, and for a rank only where there is no GPU.
"""

import os
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

from lmloom.base import forking
from lmloom.base.events import Event
from lmloom.base.processes import (
    QUIET_HUB,
    end_with_parent,
    fork_servers,
    python_module,
    spare_full_collections,
    supervised,
)
from lmloom.base.workspace import STAGES

_RUNS = {"stages": ("lmloom", "lmloom.flows.dvc.python_api"), "ranks": ("lmloom.trainer.launch.worker",)}
# An import that computes with torch must not be among these: a fork would wait for ever for OpenMP's threads.
_IMPORTS = {
    "stages": (
        *("lmloom.cli", "lmloom.flows.dvc.python_api", "lmloom.flows.dvc.tracked", "lmloom.tasks.stage"),
        *(f"lmloom.tasks.{stage}" for stage in STAGES),
        *(f"dvc.repo.{name}" for name in ("artifacts", "datasets", "experiments", "index", "plots", "reproduce")),
        *("dvc.repo.status", "dvc.cachemgr", "dvc.config_schema", "dvc.data_cloud", "dvc.parsing", "dvc.schema"),
        *("dvc.stage.loader", "dvc_data.index", "dulwich.porcelain", "scmrepo.git.backend.pygit2", "pygit2"),
        *("huggingface_hub.hf_api", "huggingface_hub._snapshot_download", "networkx", "pyarrow.dataset"),
    ),
    "ranks": ("lmloom.trainer.loop", "lmloom.evaluation.measuring", "transformers.models.auto.tokenization_auto"),
}


class ForkServers(ExitStack):
    """What this thread starts in the block is forked where possible. The servers end with the block."""

    def __init__(self, project: Path, last_stage: str, *, has_ranks: bool = True) -> None:
        super().__init__()
        self._project, self._awaits_ranks = project, has_ranks and last_stage in STAGES[STAGES.index("train") :]

    def __enter__(self) -> "ForkServers":
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="lmloom-forks-")))
        self.callback(fork_servers.reset, fork_servers.set(self._folder))
        self._start("stages", {})
        return self

    def follow(self, event: Event) -> None:
        """Starts the ranks' server once a stage that leads to a model has begun."""
        if self._awaits_ranks and event["kind"] == "started" and event["stage"] in STAGES[1:-2]:
            from lmloom.trainer.launch import devices, supervisor

            self._awaits_ranks = False
            if not devices.has_gpu_driver():  # A library may start CUDA when it is imported.
                self._start("ranks", supervisor.rank_environment(1, []))

    def _start(self, name: str, variables: dict[str, str]) -> None:
        if sys.platform != "linux":
            return
        variables = {each: os.environ.get(each, value) for each, value in QUIET_HUB.items()} | variables
        with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:  # TMPDIR may be too long for a socket.
            listener.bind(str(self._folder / name))
            listener.listen()
            command, log = python_module(__name__, name, str(self._folder)), self._folder / f"{name}.log"
            self.enter_context(supervised(command, self._project, log, variables, grace=0, stdin=listener.fileno()))
            for module in _RUNS[name]:
                (self._folder / module).symlink_to(name)


def _run_server(name: str, folder: str) -> None:
    spare_full_collections()
    end_with_parent(Path(folder))
    started_with = set(os.environ)
    for module in _IMPORTS[name]:
        with suppress(ModuleNotFoundError):  # A library has moved it, and a fork imports whatever is missing.
            import_module(module)
    if name == "stages":
        from lmloom.params.schema import Params
        from lmloom.params.validate import adapter

        adapter(Params)
    forking.serve(started_with)


if __name__ == "__main__":
    _run_server(*sys.argv[1:])
