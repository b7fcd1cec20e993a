"""Leads a launch's nodes, hears what they report, and tells a lost machine from a failed rank."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from lmloom.base.errors import LmloomError, TransientError
from lmloom.base.events import Events
from lmloom.cluster.connection import Machine, machines, require_alive
from lmloom.cluster.node import RANKS_LOG, NodeReport, NodeResult, Prepared
from lmloom.cluster.parcels import OUTPUT
from lmloom.trainer.launch.workload import Seat, Workload

_POLL_SECONDS, _ROLL_CALL_SECONDS, _CLOSING_SECONDS = 0.2, 2, 6
_LAST_WORDS_SECONDS = 10  # After one node's error, for the others to name a better cause.


@dataclass
class Member:
    """The launcher's view of a node."""

    machine: Machine
    actor: Any
    outcome: NodeResult | None = None
    question: Any = None
    """The call of `report` that is still open. A dead machine leaves it open, and must not hold up the others."""
    answered_at: float = 0.0


class Follower:
    def __init__(self, members: list[Member], workload: Workload[Any], events: Events) -> None:
        self._members, self._workload, self._events = members, workload, events
        self._errors: list[LmloomError] = []
        self._failed_at = self._called_at = 0.0

    def prepare(self, variables: dict[str, str]) -> list[Prepared]:
        """Has every node fetch its files."""
        for member in self._members:
            member.actor.prepare.remote(variables)
        self._wait(for_all=True)
        return [each.outcome.value for each in self._members if each.outcome]

    def launch(self, port: int) -> None:
        """Runs the ranks until node 0 has its result. The first interrupt lets them save a checkpoint."""
        for at, member in enumerate(self._members):
            member.outcome = member.question = None
            member.actor.launch.remote(self._events.stage, Seat(at, self._members[0].machine.address), port)
        try:
            self._wait(for_all=False)
        except KeyboardInterrupt:
            if self._workload.saves_when_stopped:
                for member in self._members:
                    member.actor.interrupt.remote()
                with suppress(TransientError):
                    self._wait(for_all=False)
            raise

    def close(self) -> None:
        """Gives the living nodes a moment to end their ranks and to tidy up."""
        alive = {each.id for each in machines() if each.is_alive}
        if closing := [each.actor.close.remote() for each in self._members if each.machine.id in alive]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)

    def _wait(self, *, for_all: bool) -> None:
        """Returns when every node, or else node 0, has succeeded."""
        deciding = self._members if for_all else self._members[:1]
        while not all(map(_has_succeeded, deciding)):
            if self._errors and self._has_heard_all():
                require_alive([each.machine for each in self._members if not _has_succeeded(each)])
                # A rank that has lost its connection only reports what another rank's error has caused.
                raise min(self._errors, key=lambda error: isinstance(error, TransientError))
            if time.monotonic() - self._called_at > _ROLL_CALL_SECONDS:
                self._called_at = time.monotonic()
                require_alive([each.machine for each in self._members if for_all or not _has_succeeded(each)])
            self._ask()

    def _has_heard_all(self) -> bool:
        """A dead machine never answers, and so keeps this open until Ray has declared it dead."""
        return all(each.outcome or each.answered_at > self._failed_at + _LAST_WORDS_SECONDS for each in self._members)

    def _ask(self) -> None:
        started = time.monotonic()
        for member in self._members:  # Also those that have ended, which would otherwise think themselves abandoned.
            member.question = member.question or member.actor.report.remote()
        questions = [each.question for each in self._members]
        answered = ray.wait(questions, num_returns=len(questions), timeout=_POLL_SECONDS)[0]
        for member in (each for each in self._members if each.question in answered):
            try:
                report = ray.get(member.question)
            except ray.exceptions.ActorUnavailableError:
                report = None
            except ray.exceptions.RayError as error:
                cause = f"lmloom's process there has ended ({type(error).__name__}). See Ray's logs on that node."
                report = NodeReport([], {}, NodeResult(error=TransientError(f"node {member.machine.address}: {cause}")))
            member.question = None
            if report:
                self._take(member, report)
        time.sleep(max(0.0, started + _POLL_SECONDS - time.monotonic()))

    def _take(self, member: Member, report: NodeReport) -> None:
        member.answered_at = time.monotonic()
        for name, text in report.logs.items():
            self._append(member, name, text)
        for event in report.events if member is self._members[0] else ():
            self._events.sink(event)
        if report.outcome and not member.outcome:
            member.outcome = report.outcome
            if report.outcome.error:
                self._failed_at = self._failed_at or time.monotonic()
                self._errors.append(report.outcome.error)

    def _append(self, member: Member, name: str, text: bytes) -> None:
        workload = self._workload
        if name == RANKS_LOG or not workload.output:
            path, prefix = workload.log, f"[{member.machine.address}] ".encode()
            text = b"".join(prefix + line + b"\n" for line in text.splitlines())
        else:
            path = workload.output / Path(name).relative_to(OUTPUT)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(text)


def _has_succeeded(member: Member) -> bool:
    return bool(member.outcome and not member.outcome.error)
