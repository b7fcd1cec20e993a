"""The socket through which the ranks, on any machine, send their events, errors and result to the launcher."""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from lmloom.base.errors import LmloomError
from lmloom.base.events import Event


class Result(NamedTuple):
    value: Any


Message = Event | LmloomError | Result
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
