"""What a launcher is asked to run, and what it tells the ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from lmloom.base import remote_code
from lmloom.base.errors import LmloomError
from lmloom.base.events import Events
from lmloom.trainer.launch.channel import Address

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
    trusts_remote_code: bool = field(default_factory=remote_code.is_trusted)
    nodes: int = 1
    rendezvous: str | None = None
    stall_minutes: float | None = None
    """The user's limit, if the stage has such a setting."""
    saves_when_stopped: bool = False
    """Whether `work` answers `heartbeat.stop_requested` with a checkpoint. Otherwise an interrupt ends it at once."""


@dataclass(frozen=True)
class Attempt:
    workload: Workload[Any]
    stage: str
    address: Address
    """Of the first machine's channel. It tells a retry from the attempt before it."""
    port: int = 0
    """Of torchrun's rendezvous on that host. 0 is any free one, so that runs can overlap."""
    error: LmloomError | None = None
