"""The table of launchers, and the call by which a stage runs a function on its ranks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from lmloom.base.events import Events
from lmloom.trainer.launch import devices, local
from lmloom.trainer.launch.workload import T, Workload

# A launcher reserves devices, runs the work on every rank, and passes rank 0's events on. It returns rank 0's result
# or raises the first rank's error. A stall or a kill is a TransientError.
LAUNCHERS: dict[str, Callable[[Workload[Any], Events], Any]] = {"local": local.launch}


def run(workload: Workload[T], events: Events) -> T:
    """Hands the workload to the launcher."""
    return LAUNCHERS["local"](workload, events)


def run_on_ranks(work: Callable[[Events], T], processes: int | Literal["auto"], events: Events, log: Path) -> T:
    """Calls `work` on every rank of this machine, and returns rank 0's result. Both must pickle.

    `auto` is one rank for each visible GPU, or one on CPU. A number is capped at the visible GPUs.
    """
    gpus = len(devices.gpus())
    count = max(gpus, 1) if processes == "auto" else min(processes, gpus or processes)
    return run(Workload(work=work, processes=count, folder=Path.cwd(), log=log), events)
