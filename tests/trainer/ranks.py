"""Runs many calls on the same ranks, since starting those takes far longer than training a tiny model."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from lmloom.base.workspace import Workspace
from lmloom.tasks.stage import Context
from lmloom.tasks.train import job_of
from tests.projects import BIN, CHECKOUT, Project


def variant(project, name, settings):
    """A project whose params have these changes, with the tokens of `project`, and the job of its train stage."""
    other = Project(project.root.with_name(f"{project.root.name}-{name}"))
    (other.artifacts).mkdir(parents=True)
    for path in project.root.glob("*.*"):
        if not path.name.startswith("."):
            (other.root / path.relative_to(project.root)).symlink_to(path)
    (other.root / "params.yaml").unlink()
    (other.root / "params.yaml").write_text((project.root / "params.yaml").read_text())
    workspace = Workspace.at(other.set(settings).stages("snapshot").root)
    (other.artifacts / "tokens").symlink_to(project.artifacts / "tokens")
    job, key = job_of(Context(workspace, workspace.events("train")))
    (folder := workspace.state / "checkpoints" / key).mkdir(parents=True)
    return other, replace(job, run_id=name, checkpoints=folder)


def on_ranks(processes, calls):
    """Each call is a function and its arguments."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(calls))
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous]
        command = [sys.executable, *(torchrun if processes > 1 else []), "-m", __name__, file.name]
        environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr[-8000:]


if __name__ == "__main__":
    for function, *arguments in pickle.loads(Path(sys.argv[1]).read_bytes()):
        print(function.__name__, getattr(arguments[0], "output", ""), file=sys.stderr, flush=True)
        function(*arguments)
    from lmloom.trainer.world import World

    World().barrier()
    os._exit(0)
