"""Keeps a deployment of the version in production running, through promotions, rollbacks and dead engines.

A new deployment takes over only after it has answered. Each request stays with the deployment that it began on.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

from lmloom.base.errors import LmloomError, UserError, explain
from lmloom.base.events import Say
from lmloom.base.workspace import nearby
from lmloom.operations.notify import Notifier
from lmloom.registry import pointer
from lmloom.serving.deployment import Deployment, ServingSetup
from lmloom.serving.requests import Refusal
from lmloom.serving.threads import in_thread

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_DRAIN, _QUIET = 30, 1800, 900, 3600  # In seconds.


class Alerts:
    """Prints a fault, and notifies of it."""

    def __init__(self, notifier: Notifier, say: Say) -> None:
        self._notifier, self._say, self._sent = notifier, say, dict[str, float]()

    def send(self, error: LmloomError) -> None:
        self._say(f"warning: {error}")
        self._notifier.send("serve_failed", error.public or str(error))

    def hourly(self, error: LmloomError) -> None:
        """For a fault that can come again with each request or each look at the registry."""
        text, now = error.public or str(error), time.monotonic()
        self._sent = {each: sent for each, sent in self._sent.items() if now - sent < _QUIET}
        if text not in self._sent:
            self._sent[text] = now
            self.send(error)


def _because(start: str, error: BaseException) -> LmloomError:
    return explain(error).reworded(lambda text: f"{start} {text}")


class Production:
    current: Deployment

    def __init__(self, setup: ServingSetup, alerts: Alerts, say: Say) -> None:
        self._setup, self._alerts, self._say = setup, alerts, say
        self._running, self._tasks = set[Deployment](), set[asyncio.Task[None]]()
        self._keeper: asyncio.Task[None] | None = None
        self._is_down = False
        """Whether the engine has died, and its successor has failed too."""

    async def start(self) -> None:
        number, moves = await self._wanted()
        self._say(f"Loading {self._setup.versions.name}@{number} into {self._setup.engine.name}.")
        try:
            self._keep(await self._started(number))
        except Exception as error:
            raise _because(f"{self._setup.versions.name}@{number} does not start.", error) from error
        self._spawn(self._follow((number, moves)))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*map(self._stop, list(self._running)))

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[Deployment]:
        """Lends out the current deployment. While a dead engine is replaced, it waits."""
        while self.current.is_lost:
            if self._is_down:
                raise Refusal("The model's engine has died, and does not start again. Try again later.", status=503)
            await asyncio.sleep(0.1)
        with self.current.in_use():
            yield self.current

    async def _wanted(self) -> tuple[int, int]:
        """Returns the version in production, and how often production has changed."""
        versions = self._setup.versions
        if not (found := await in_thread(lambda: pointer.production(versions))):
            raise UserError.quoting_nothing(
                f"`{versions.name}` has no version in production. Train a version with `lmloom run`, or choose a "
                "version from `lmloom models list` and approve or promote it."
            )
        return found["version"], len(found["history"])

    async def _follow(self, seen: tuple[int, int]) -> None:
        moving: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(self._setup.settings.poll_seconds)
            try:
                wanted = await self._wanted()
            except Exception as error:
                self._alerts.hourly(_because(f"The registry cannot be read, so {self.current.name} stays.", error))
                continue
            if wanted != seen:
                seen = wanted
                if moving:
                    moving.cancel()
                moving = self._spawn(self._move_to(wanted[0])) if wanted[0] != self.current.number else None

    async def _move_to(self, number: int) -> None:
        name = f"{self._setup.versions.name}@{number}"
        self._say(f"{name} is now in production. {self.current.name} answers until it has loaded.")
        for attempt in count():
            try:
                return self._switch(await self._started(number))
            except Exception as error:
                if not attempt:
                    self._alerts.send(_because(f"{name} does not start, so {self.current.name} stays.", error))
            await _pause(attempt)

    async def _revive(self, lost: Deployment) -> None:
        await lost.until_lost()
        died = f"The engine of {lost.name} has died or hangs, and is started again. See its log, {nearby(lost.log)}."
        self._alerts.hourly(LmloomError.quoting_nothing(died))
        await self._stop(lost)
        for attempt in count():
            try:
                return self._switch(await self._started(lost.number))
            except Exception as error:
                self._is_down = True
                self._alerts.hourly(_because(f"{lost.name} does not start again, so requests fail.", error))
            await _pause(attempt)

    async def _started(self, number: int) -> Deployment:
        self._running.add(deployment := Deployment(self._setup, number))
        try:
            await deployment.start()
        except BaseException:
            await self._stop(deployment)
            raise
        return deployment

    def _switch(self, deployment: Deployment) -> None:
        self._spawn(self._retire(self.current))
        self._keep(deployment)
        self._say(f"{deployment.name} answers now.")

    def _keep(self, deployment: Deployment) -> None:
        if self._keeper:
            self._keeper.cancel()
        self.current, self._is_down = deployment, False
        self._keeper = self._spawn(self._revive(deployment))

    async def _retire(self, deployment: Deployment) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(deployment.until_idle(), _LONGEST_DRAIN)
        await self._stop(deployment)

    async def _stop(self, deployment: Deployment) -> None:
        await deployment.stop()
        self._running.discard(deployment)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


async def _pause(attempt: int) -> None:
    """A lack of memory or a lost connection can pass, so a start is tried again."""
    await asyncio.sleep(min(_FIRST_WAIT * 2 ** min(attempt, 10), _LONGEST_WAIT))
