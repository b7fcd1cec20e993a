"""What a launcher is asked to run, and the socket through which the ranks send it their events, errors and result."""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path
from queue import SimpleQueue
from socketserver import ThreadingTCPServer
from typing import Any, Generic, NamedTuple, TypeVar

from lmloom.base import remote_code
from lmloom.base.errors import LmloomError
from lmloom.base.events import Event, Events

T = TypeVar("T")


class RankResult(NamedTuple):
    value: Any


Message = Event | LmloomError | RankResult
Receive = Callable[[], list[Message]]


class Address(NamedTuple):
    host: str
    port: int
    key: bytes
    """Messages are pickles, so the launcher reads none from a sender who lacks this."""

    def send(self, message: Message) -> None:
        """Returns once the launcher has the message, so the sender may exit at once."""
        with Client((self.host, self.port)) as connection:
            answer_challenge(connection, self.key)
            connection.send(message)
            connection.recv_bytes()


@contextmanager
def listening(host: str) -> Iterator[tuple[Address, Receive]]:
    """Yields an address on a free port, and a function that returns the messages since its last call."""
    key, inbox = os.urandom(32), SimpleQueue[bytes]()

    def handle(request: socket.socket, *_: object) -> Any:
        request.setblocking(True)
        with Connection(os.dup(request.fileno())) as connection, suppress(AuthenticationError, EOFError, OSError):
            deliver_challenge(connection, key)
            inbox.put(connection.recv_bytes())
            connection.send_bytes(b"")

    def receive() -> list[Message]:
        return [pickle.loads(inbox.get()) for _ in range(inbox.qsize())]

    with ThreadingTCPServer((host, 0), handle) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield Address(host, server.server_address[1], key), receive
        finally:
            server.shutdown()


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
    reads: tuple[Path, ...] = ()
    """Every folder that the work reads. A launcher whose machines share no disk takes these along."""
    output: Path | None = None
    """The folder in which rank 0 leaves files. Such a launcher brings those back."""
    scratch: Path | None = None
    """A folder of which such a launcher gives each machine an empty one."""
    trusts_remote_code: bool = field(default_factory=remote_code.is_trusted)
    nodes: int = 1
    rendezvous: str | None = None
    stall_minutes: float | None = None
    """The user's limit, if the stage has such a setting."""
    saves_when_stopped: bool = False
    """Whether `work` answers `heartbeat.stop_requested` with a checkpoint. Otherwise an interrupt ends it at once."""


class Seat(NamedTuple):
    """A machine's place among those of an attempt, where the launcher has chosen them all."""

    node: int
    """Node 0 has rank 0."""
    host: str
    """The address of node 0, at which the ranks meet."""


@dataclass(frozen=True)
class Attempt:
    workload: Workload[Any]
    stage: str
    address: Address
    """Of the first machine's channel. It tells a retry from the attempt before it."""
    port: int = 0
    """Of torchrun's rendezvous on that host. 0 is any free one, so that runs can overlap."""
    error: LmloomError | None = None
    seat: Seat | None = None
    """With a seat, `address` is this machine's own channel, and `port` is on the seat's host."""
