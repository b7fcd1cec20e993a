"""The launcher that starts the ranks on this machine, and on each further one that runs `lmloom join`."""

import pickle
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, OutOfMemory, TransientError, UserError
from lmloom.base.events import Events, Say
from lmloom.base.processes import LOOPBACK, free_port
from lmloom.trainer.launch.supervisor import supervise
from lmloom.trainer.launch.workload import Attempt, Message, T, Workload, listening

_OFFER = ".attempt.pickle"  # Where `join` finds the attempt, and later the error that ended it.
_RETRIED = (TransientError, OutOfMemory)


def launch(workload: Workload[T], events: Events) -> T:
    host, port = _rendezvous(workload.rendezvous) if workload.nodes > 1 else (LOOPBACK, 0)
    with listening(host) as (address, receive):
        attempt = Attempt(workload, events.stage, address, port)
        if workload.nodes == 1:
            return supervise(attempt, events, receive)
        _offer(attempt)
        events.info(f"Waiting at {host}:{port} for `lmloom join` on {workload.nodes - 1} more of the machines.")
        try:
            result = supervise(attempt, events, receive)
        except LmloomError as error:
            with suppress(OSError):  # A full disk must not hide the error.
                _offer(replace(attempt, error=error))
            raise
    (workload.folder / _OFFER).unlink(missing_ok=True)
    return result


def join(output: Path, minutes: float, log: Say) -> None:
    """Lends this machine to the run that writes to `output`, through each of its attempts, until it has finished."""
    attempt, events = None, Events("train", lambda event: log(event["message"]))
    while True:
        log(f"Waiting for a run with train.nodes above 1 to start training in {output.parent}.")
        attempt = _next_offer(output, attempt, minutes)
        log(f"Joining the run at {attempt.address.host}:{attempt.port}.")
        try:
            return supervise(attempt, events, partial(_failure_of, attempt), leads=False)
        except _RETRIED as error:
            log(str(error))


def _rendezvous(setting: str | None) -> tuple[str, int]:
    host, _, port = (setting or socket.gethostname()).partition(":")
    try:
        return host, free_port(host, int(port or 0))
    except OSError as error:
        raise UserError(
            f"train.rendezvous: this machine cannot listen at {host}:{port or 0} ({error.strerror}). Give one of this "
            "machine's own addresses, with a free port or without a port."
        ) from None


def _offer(attempt: Attempt) -> None:
    with atomic.replacing(attempt.workload.folder / _OFFER) as aside:
        aside.touch(0o600)  # It holds the channel's key.
        aside.write_bytes(pickle.dumps(attempt))


def _offered(output: Path) -> Attempt | None:
    with suppress(OSError):
        return pickle.loads((output / _OFFER).read_bytes())
    return None


def _failure_of(attempt: Attempt) -> list[Message]:
    """What a joined machine hears of the attempt. Its own ranks report to the first machine."""
    offered = _offered(attempt.workload.folder) or attempt
    if offered.address != attempt.address:
        return [TransientError("The run has started again.")]
    return [offered.error] if offered.error else []


def _next_offer(output: Path, last: Attempt | None, minutes: float) -> Attempt:
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        attempt = _offered(output)
        if attempt and last and attempt.address == last.address:
            if attempt.error and not isinstance(attempt.error, _RETRIED):
                raise attempt.error
        elif attempt and not attempt.error:
            with suppress(OSError):  # A launcher that was killed leaves its offer behind, and no longer listens.
                socket.create_connection((attempt.address.host, attempt.port), 5).close()
                return attempt
        time.sleep(0.5)
    raise UserError(
        f"No run that this machine can reach started training in {output.parent} within {minutes:g} minutes. Check "
        "--name, train.nodes and train.rendezvous, or raise --wait. If the run's model is already cached, there is no "
        "training to join."
    )
