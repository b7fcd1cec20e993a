"""One version in one engine process: starts and checks it, passes requests to it, and notices when it is gone."""

import asyncio
import os
import subprocess
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import orjson

from lmloom.base.errors import LmloomError
from lmloom.base.processes import LOOPBACK, free_port, python_module, supervised
from lmloom.base.workspace import Workspace, nearby
from lmloom.catalog.models import Catalog
from lmloom.catalog.versions import faults
from lmloom.data.copies import private_folder
from lmloom.params.serving import ServeSettings
from lmloom.registry.versions import Damaged, Versions
from lmloom.serving.engines import ENVIRONMENT, Engine, Files, piece_of
from lmloom.serving.prompts import EncodedPrompt, Prompts
from lmloom.serving.replies import Piece
from lmloom.serving.requests import ChatRequest, Generation, Refusal
from lmloom.serving.threads import in_thread

_LOOK_SECONDS, _HEALTH_SECONDS, _MOST_LOG_BYTES = 0.1, 30, 50_000_000
_TRIAL = ChatRequest(messages=[{"role": "system", "content": ""}, {"role": "user", "content": "Hi"}], max_tokens=2)


class EngineLost(Exception):
    """The engine has died or hangs. Its successor can answer the request."""


@dataclass(frozen=True)
class ServingSetup:
    """What all deployments share."""

    settings: ServeSettings
    workspace: Workspace
    versions: Versions
    engine: Engine
    session: aiohttp.ClientSession


class Deployment:
    prompts: Prompts
    _process: subprocess.Popen[bytes]

    def __init__(self, setup: ServingSetup, number: int) -> None:
        self._setup, self.number, self.name = setup, number, f"{setup.versions.name}@{number}"
        self.log = setup.workspace.cached("engines", f"{self.name}.log")
        self.is_lost, self._url, self._stack = False, "", ExitStack()
        self._requests = self._replies = 0
        """How many requests it is answering, and how many replies or events the engine has sent."""

    async def start(self) -> None:
        """Returns when the version has answered a question. Whatever happens, the caller must call `stop`."""
        setup = self._setup
        files, system = await in_thread(self._fetch)
        private_folder(self.log.parent)
        scratch = TemporaryDirectory(prefix="model-", dir=self.log.parent, ignore_cleanup_errors=True)
        prepared = await in_thread(partial(setup.engine.prepared, files, Path(self._stack.enter_context(scratch))))
        port = free_port()
        self._url = f"http://{LOOPBACK}:{port}"
        command = python_module("lmloom.serving.keeper", *setup.engine.command(prepared, port))
        self._process = self._stack.enter_context(supervised(command, setup.workspace.project, self.log, ENVIRONMENT))
        try:
            async with asyncio.timeout(60 * setup.settings.start_minutes):
                self.prompts = await in_thread(partial(Prompts, files.model, system))
                while not await self._is_healthy():
                    if self._process.poll() is not None:
                        raise self._failure(f"has ended with status {self._process.returncode}")
                    await asyncio.sleep(_LOOK_SECONDS)
                async for _ in self.pieces(self.prompts.of(_TRIAL), _TRIAL):
                    pass
        except TimeoutError:
            raise self._failure(
                f"is not ready after {setup.settings.start_minutes:g} min (serve.start_minutes)"
            ) from None
        except (EngineLost, Refusal):
            raise self._failure("has loaded the model, but cannot answer a question") from None

    async def stop(self) -> None:
        await asyncio.to_thread(self._stack.pop_all().close)

    async def until_lost(self) -> None:
        checked = time.monotonic()
        while not self.is_lost and self._process.poll() is None:
            await asyncio.sleep(_LOOK_SECONDS)
            if time.monotonic() - checked > _HEALTH_SECONDS:
                self._limit_log()
                heard = self._replies
                if not await self._is_healthy() and self._replies == heard:  # The check can queue behind requests.
                    break
                checked = time.monotonic()
        self.is_lost = True

    async def until_idle(self) -> None:
        while self._requests:
            await asyncio.sleep(_LOOK_SECONDS)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def pieces(self, prompt: EncodedPrompt, asked: Generation) -> AsyncGenerator[Piece, None]:
        """Yields the engine's answer. Closing it early ends the engine's work. Raises `EngineLost` or `Refusal`."""
        url, body = f"{self._url}/v1/completions", self._setup.engine.request(prompt, asked)
        headers, has_finished = {"Content-Type": "application/json"}, False
        with suppress(aiohttp.ClientError):
            async with self._setup.session.post(url, data=orjson.dumps(body), headers=headers) as response:
                if response.status in (400, 422):
                    said = (await response.text(errors="replace"))[:300]
                    raise Refusal(f"The engine `{self._setup.engine.name}` refuses the request: {said}")
                async for reply in _replies_in(response, is_stream=asked.stream):
                    self._replies += 1
                    piece = piece_of(orjson.loads(reply))
                    has_finished |= bool(piece.finish_reason)
                    yield piece
        if has_finished:
            return
        if self.is_lost or not await self._is_healthy():
            self.is_lost = True
            raise EngineLost
        raise Refusal(f"The engine has failed on this request. Its log is {nearby(self.log)}.", status=502)

    def _fetch(self) -> tuple[Files, str | None]:
        """Damaged weights may well load. A copy from a bucket is checked as it is made."""
        versions, catalog = self._setup.versions, Catalog(self._setup.workspace, self._setup.versions.store)
        if versions.path(self.number) and (fault := next(faults(versions, self.number, {}, with_inputs=False), None)):
            raise Damaged.quoting_nothing(fault)
        folder = catalog.local_copy(versions, self.number)
        return Files(folder, catalog.whole(folder / "model")), versions.manifest(self.number).get("system_prompt")

    async def _is_healthy(self) -> bool:
        limit = aiohttp.ClientTimeout(_HEALTH_SECONDS)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._setup.session.get(f"{self._url}/health", timeout=limit) as response:
                return response.ok and self._process.poll() is None
        return False

    def _limit_log(self) -> None:
        """An engine logs each request. It appends, so its file can be emptied under it."""
        with suppress(OSError):
            if self.log.stat().st_size > _MOST_LOG_BYTES:
                os.truncate(self.log, 0)

    def _failure(self, cause: str) -> LmloomError:
        public = f"The engine `{self._setup.engine.name}` {cause}. See its log, {nearby(self.log)}."
        with self.log.open("rb") as file:
            file.seek(max(self.log.stat().st_size - 300, 0))
            last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
        return LmloomError(f"{public} The log ends with: {last}" if last else public, public=public)


async def _replies_in(response: aiohttp.ClientResponse, *, is_stream: bool) -> AsyncGenerator[bytes, None]:
    """Yields the JSON of the whole response, or of each event. A failed request yields nothing."""
    if response.ok and not is_stream:
        yield await response.read()
    elif response.ok:
        async for line in response.content:
            if line.startswith(b"data: {"):
                yield line.removeprefix(b"data: ")
