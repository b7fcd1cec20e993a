"""Runs `lmloom serve` until a signal stops it."""

import asyncio
import ipaddress
import logging
import signal
import socket
from contextlib import AsyncExitStack, ExitStack, suppress

import aiohttp
from aiohttp import web

from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.secrets import read_secret
from lmloom.base.workspace import Workspace
from lmloom.data.recordings import Recording, recording_of
from lmloom.operations.notify import Audience, Notifier
from lmloom.params.schema import Params
from lmloom.params.serving import ServeSettings
from lmloom.registry.versions import Versions
from lmloom.serving.deployment import ServingSetup
from lmloom.serving.endpoint import Endpoint
from lmloom.serving.engines import ENGINES
from lmloom.serving.production import Alerts, Production
from lmloom.serving.recorder import Recorder

_LAST_SECONDS = 30  # For the requests that are being answered when a signal comes.


def serve(params: Params, workspace: Workspace, say: Say) -> None:
    key, recording = read_secret(params.serve.key_env), None
    with ExitStack() as stack:
        listener = stack.enter_context(_listener(params.serve, has_key=bool(key)))
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        notifier = stack.enter_context(Notifier(Audience.of(params), None, url, lambda text: say(f"warning: {text}")))
        if params.serve.record:
            recording = stack.enter_context(recording_of(params.serve.record, workspace))
            recording.create()
            is_read = any(map(recording.is_read_by, params.sources.values()))
            say(f"Recording in {recording.place}." + " To train on the feedback, add it to `sources`." * (not is_read))
        with suppress(asyncio.CancelledError):
            asyncio.run(_run(params, workspace, listener, url, key, recording, Alerts(notifier, say), say))


def _listener(settings: ServeSettings, *, has_key: bool) -> socket.socket:
    """The port is taken before the model loads. A client that comes early waits."""
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"serve.host: other machines can reach {settings.host}, so a key is needed. Add "
                f"{settings.key_env}=KEY to .env, with a long random KEY."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "this is no host name"
        raise UserError(
            f"serve: cannot listen on {settings.host}, port {settings.port}: {cause.partition(' (')[0]}. Choose "
            "another address with --host or --port."
        ) from None


async def _run(
    params: Params,
    workspace: Workspace,
    listener: socket.socket,
    url: str,
    key: str,
    recording: Recording | None,
    alerts: Alerts,
    say: Say,
) -> None:
    settings, task = params.serve, asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    logging.getLogger("aiohttp.server").disabled = True  # It would print a traceback that quotes each broken request.
    async with AsyncExitStack() as stack:
        # An engine may close a connection just as the next request is sent on it. A new one costs little on loopback.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=1 << 20)
        await stack.enter_async_context(session)
        engine = ENGINES[settings.engine](params, workspace)
        production = Production(
            ServingSetup(settings, workspace, Versions.of(params, workspace), engine, session), alerts, say
        )
        stack.push_async_callback(production.stop)
        await production.start()

        recorder = Recorder(recording, alerts.hourly, keep_secrets=params.ingest.keep_secrets) if recording else None
        if recorder:
            stack.push_async_callback(recorder.close)
        app = Endpoint(production, recorder, alerts, key, settings.max_request_mb).application()
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_LAST_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        say(f"Ready: {production.current.name} answers at {url}. Press Ctrl-C to stop.")
        await asyncio.Future()
