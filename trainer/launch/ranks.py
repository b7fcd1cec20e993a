"""The launcher in force, and the call by which a stage runs a function on its ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from lmloom.base.events import Events
from lmloom.trainer.launch import devices, local
from lmloom.trainer.launch.workload import T, Workload


class Launcher:
    """Runs ranks on this machine. A subclass runs them elsewhere, and answers for the machines there."""

    def gpus(self) -> int:
        """Counts the GPUs of one machine."""
        return len(devices.gpus())

    def room(self, processes: int) -> int:
        """Counts how many launches of this many processes have GPUs of their own at the same time."""
        return self.gpus() // processes

    def has_tf32(self) -> bool:
        return devices.has_tf32()

    def nodes(self, wanted: int, processes: int) -> int:
        """Returns how many machines the next launch gets. It may wait for them."""
        return wanted

    def run(self, workload: Workload[T], events: Events) -> T:
        """Reserves devices, runs the work on every rank, and passes rank 0's events on.

        It returns rank 0's result or raises the first rank's error. A stall or a kill is a TransientError.
        """
        return local.launch(workload, events)


_chosen: ContextVar[Launcher | None] = ContextVar("launcher", default=None)


def launcher() -> Launcher:
    return _chosen.get() or Launcher()


@contextmanager
def launching_with(chosen: Launcher) -> Iterator[None]:
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)


def run_on_ranks(
    work: Callable[[Events], T],
    processes: int | Literal["auto"],
    events: Events,
    log: Path,
    reads: tuple[Path, ...] = (),
) -> T:
    """Calls `work` on every rank of one machine, and returns rank 0's result. Both must pickle.

    `auto` is one rank for each visible GPU, or one on CPU. A number is capped at the visible GPUs. `reads` names the
    folders that the work reads.
    """
    gpus = launcher().gpus()
    count = max(gpus, 1) if processes == "auto" else min(processes, gpus or processes)
    launcher().nodes(1, count)
    return launcher().run(Workload(work=work, processes=count, folder=Path.cwd(), log=log, reads=reads), events)
