"""What a launcher is asked to run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from lmloom.base.events import Events

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Workload(Generic[T]):
    work: Callable[[Events], T]
    """Every rank calls it, so it must pickle."""
    processes: int
    """On each machine."""
    folder: Path
    """The ranks' working directory."""
    log: Path
    """Receives what the ranks print."""
    trusts_remote_code: bool
    nodes: int = 1
    rendezvous: str | None = None
    stall_minutes: float | None = None
    """The user's limit, if the stage has such a setting."""
    saves_when_stopped: bool = False
    """Whether `work` answers `heartbeat.stop_requested` with a checkpoint. Otherwise an interrupt ends it at once."""
