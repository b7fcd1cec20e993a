"""One machine's part in a launch, as a Ray actor. It supervises that machine's ranks as the local launcher would.

Every method returns at once. The work goes on in a thread, and the launcher asks for a `report` again and again.
"""

import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil
import ray

from lmloom.base.errors import Interrupted, LmloomError, explain
from lmloom.base.events import Event, Events
from lmloom.base.hashing import visible_files
from lmloom.base.parallel import cores
from lmloom.base.processes import LOOPBACK, free_port
from lmloom.base.secrets import redact
from lmloom.cluster import files
from lmloom.cluster.cache import Cache
from lmloom.cluster.parcels import OUTPUT, SCRATCH, Parcel
from lmloom.storage.store import Store
from lmloom.trainer.launch.supervisor import supervise
from lmloom.trainer.launch.workload import Attempt, Message, Seat, listening

RANKS_LOG = "ranks.log"
_SILENCE_SECONDS, _CLOSING_SECONDS = 60, 5


class NodeResult(NamedTuple):
    value: Any = None
    error: LmloomError | None = None
    outputs: files.Listing | None = None


class NodeReport(NamedTuple):
    events: list[Event]
    logs: dict[str, bytes]
    """What has been added to each log, by its path in the launch's folder."""
    outcome: NodeResult | None
    """Of the last call, once that has ended."""


class Prepared(NamedTuple):
    free_port: int
    fetched_bytes: int


class Node:
    def __init__(self, parcel: Parcel, store: Store, address: str, gpus: int, group: Any) -> None:
        """`gpus` counts all the machine's GPUs, or is 0 for a launch on CPUs. `group` is the launch's reservation."""
        self._parcel, self._store, self._address, self._group = parcel, store, address, group
        self._cache, self._stack = Cache(store), ExitStack()
        self._folder = self._cache.folder
        self._events, self._read_to = SimpleQueue[Event](), dict[Path, int]()
        self._interrupts, self._is_closed = SimpleQueue[None](), threading.Event()
        self._outcome: NodeResult | None = None
        self._thread: threading.Thread | None = None
        self._asked_at = time.monotonic()
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // gpus) if gpus else 1)  # Each rank's share.
        os.environ.update({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        if interface := _interface_of(address):  # gloo would go by the host's name, which often means loopback.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        threading.Thread(target=self._end_when_abandoned, daemon=True).start()

    def prepare(self, variables: dict[str, str]) -> None:
        """Fetches the inputs that this machine lacks."""

        def work() -> NodeResult:
            self._stack.enter_context(self._cache.launching())
            fetched = self._cache.fill(self._parcel.inputs)
            for folder in (OUTPUT, SCRATCH):
                (self._folder / folder).mkdir()
            return NodeResult(Prepared(free_port(host=""), fetched))

        take_over(variables)
        self._begin(work)

    def launch(self, stage: str, seat: Seat, port: int) -> None:
        """Runs this machine's ranks. Node 0 then uploads what rank 0 has written."""

        def work() -> NodeResult:
            workload = pickle.loads(self._parcel.workload)
            workload = replace(workload, folder=self._folder, log=self._folder / RANKS_LOG)
            with listening(LOOPBACK) as (address, receive):

                def hear() -> list[Message]:
                    if self._is_closed.is_set():
                        raise Interrupted("Interrupted.")
                    if not self._interrupts.empty():
                        self._interrupts.get()
                        raise KeyboardInterrupt
                    return receive()

                attempt, events = Attempt(workload, stage, address, port, seat=seat), Events(stage, self._events.put)
                outcome = self._tried(lambda: NodeResult(supervise(attempt, events, hear, leads=not seat.node)))
            if seat.node or self._is_closed.is_set():
                return outcome
            sent = self._tried(self._send_outputs)  # Also after an error, for a tracker's files.
            return NodeResult(outcome.value, outcome.error or sent.error, sent.outputs)

        self._begin(work)

    def report(self) -> NodeReport:
        self._asked_at, outcome = time.monotonic(), self._outcome  # First, so that nothing comes after the outcome.
        events = [self._events.get() for _ in range(self._events.qsize())]
        logs = {path.relative_to(self._folder).as_posix(): self._added_to(path, bool(outcome)) for path in self._logs()}
        return NodeReport(events, {name: text for name, text in logs.items() if text}, outcome)

    def interrupt(self) -> None:
        """Does what Ctrl-C does on one machine."""
        self._interrupts.put(None)

    def close(self) -> None:
        """Ends the ranks at once, and removes the launch's folder."""
        self._is_closed.set()
        if self._thread:
            self._thread.join(_CLOSING_SECONDS)
        self._stack.close()

    def _begin(self, work: Callable[[], NodeResult]) -> None:
        self._outcome = None
        self._thread = threading.Thread(target=lambda: setattr(self, "_outcome", self._tried(work)), daemon=True)
        self._thread.start()

    def _tried(self, work: Callable[[], NodeResult]) -> NodeResult:
        try:
            return work()
        except (Exception, KeyboardInterrupt) as error:
            log = self._folder / RANKS_LOG
            if not isinstance(error, LmloomError | KeyboardInterrupt):
                with suppress(OSError), log.open("a", encoding="utf-8") as file:
                    file.write(redact(traceback.format_exc()))
            explained = explain(error, log)
        place = "" if isinstance(explained, Interrupted) else f"node {self._address}: "
        return NodeResult(error=explained.reworded(lambda text: place + text.replace(str(log), self._parcel.log)))

    def _send_outputs(self) -> NodeResult:
        output, logs = self._folder / OUTPUT, self._logs()
        written = {path.relative_to(output).as_posix(): path for path in visible_files(output) if path not in logs}
        listing = files.send(self._store, written)
        self._cache.keep(output, listing)
        return NodeResult(outputs=listing)

    def _logs(self) -> list[Path]:
        """These come back line by line, so that they outlast this machine."""
        return [*self._folder.glob(RANKS_LOG), *(self._folder / OUTPUT).glob("logs/*.log")]

    def _added_to(self, log: Path, is_over: bool) -> bytes:
        with log.open("rb") as file:
            file.seek(self._read_to.get(log, 0))
            text = file.read()
        text = text if is_over else text[: text.rfind(b"\n") + 1]
        self._read_to[log] = self._read_to.get(log, 0) + len(text)
        return text

    def _end_when_abandoned(self) -> None:
        """Ray takes ten minutes to give up on a client whose machine has died, and would keep its GPUs that long."""
        while not self._is_closed.wait(1):
            if time.monotonic() - self._asked_at > _SILENCE_SECONDS:
                self.close()
                ray.util.remove_placement_group(self._group)


def take_over(variables: dict[str, str]) -> None:
    """Gives this process the launcher's keys. A key is of no use with the session token of another."""
    if "AWS_ACCESS_KEY_ID" in variables:
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(variables)


def _interface_of(address: str) -> str | None:
    found = psutil.net_if_addrs().items()
    return next((name for name, own in found if any(each.address == address for each in own)), None)
