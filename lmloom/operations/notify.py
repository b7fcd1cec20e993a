"""Sends a run's messages through Apprise. A dead or slow service never fails or holds up a stage."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.request import urlopen

from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.secrets import read_secret, redact
from lmloom.base.workspace import Workspace
from lmloom.params.load import read_leniently
from lmloom.params.operations import Notice, NotifySettings, StageSettings
from lmloom.params.schema import NAME, Params
from lmloom.params.validate import validate

_MAX_CHARACTERS = 1800  # Discord takes 2,000, and escaping can add some.
_FLUSH_SECONDS = 10
_WAITS = (0, 1, 2, 4)  # Before each attempt.
_LEVELS = {
    **dict.fromkeys(("stage_failed", "crashed", "serve_failed"), "failure"),
    **dict.fromkeys(("stage_retried", "declined", "held", "rolled_back", "cancelled", "no_promotion"), "warning"),
    **dict.fromkeys(("finished", "promoted"), "success"),
}
_DISCORD = re.compile(r"https://(?:\w+\.)?discord(?:app)?\.com/api(?:/v\d+)?/webhooks/")
_WEBHOOK = re.compile(r"http(?P<server>s?://[^/?#]+)(?P<rest>[^#]*)")


@dataclass(frozen=True)
class Audience:
    """Who hears of a model, and of what."""

    name: str
    notify: NotifySettings
    stages: dict[Any, StageSettings] = field(default_factory=dict)

    @classmethod
    def of(cls, params: Params) -> "Audience":
        return cls(params.name, params.notify, params.stages)

    @classmethod
    def at(cls, project: Path) -> "Audience":
        """Reads only `name` and `notify`, since a mistake elsewhere in params.yaml is news that someone needs."""
        raw, settings = read_leniently(project / "params.yaml"), NotifySettings()
        with suppress(UserError):
            settings = validate(NotifySettings, raw.get("notify") or {})
        name = str(raw.get("name") or Params.name)
        return cls(name if raw and NAME.fullmatch(name) else project.name, settings)

    def wants(self, notice: Notice, stage: str | None) -> bool:
        own = self.stages[stage].notify if stage in self.stages else None
        return notice in (self.notify.events if own is None else own)


class Notifier(AbstractContextManager["Notifier"]):
    """Delivers in the background and in order. A slow service delays no other."""

    def __init__(self, audience: Audience, workspace: Workspace | None, link: str, warn: Say) -> None:
        self._audience, self._link, self._warn = audience, redact(link), warn
        self._run = f"{audience.name} ({workspace.run_name})" if workspace and workspace.run_name else audience.name
        self.has_failed = False
        self._services = services_for(audience.notify.urls_env, warn)
        self._latest: dict[tuple[str, int], Thread] = {}
        """The last delivery to each URL, by the URL's variable and its place in that."""

    def __exit__(self, *error: object) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        for (variable, _), delivery in self._latest.items():
            delivery.join(max(deadline - time.monotonic(), 0.1))
            if delivery.is_alive():
                self._warn(f"{variable}: a service is slow or down, and the last messages could not be delivered.")

    def send(self, notice: Notice, text: str, stage: str | None = None) -> None:
        """Sends the text to every service, if the audience wants this notice."""
        self.has_failed |= notice == "stage_failed"
        if not self._audience.wants(notice, stage):
            return
        title = _as_plain_text(f"lmloom {self._run}: {notice.replace('_', ' ')}")
        text = _as_plain_text(f"{stage}: {text.removeprefix(f'{stage}: ')}" if stage else text)
        for number, service in enumerate(self._services):
            room = max(min(service[0].body_maxlen, _MAX_CHARACTERS) - len(title) - len(self._link) - 4, 40)
            body = f"{text if len(text) <= room else text[: room - 3] + '...'}\n{self._link}"
            options = {"notify_type": _LEVELS.get(notice, "info"), "body_format": "text"}
            attempt = partial(service.notify, body=body, title=title, **options)
            self._deliver(self._audience.notify.urls_env, number, f"the message `{notice}`", attempt)

    def heartbeat(self) -> None:
        """Fetches the heartbeat's URL, if there is one."""
        variable = self._audience.notify.heartbeat_env
        if url := heartbeat_url(variable, self._warn):
            self._deliver(variable, 0, "the heartbeat", lambda: urlopen(url, timeout=5).close() or True)

    def _deliver(self, variable: str, number: int, what: str, attempt: Callable[[], object]) -> None:
        def deliver(after: Thread | None) -> None:
            if after:
                after.join()
            for seconds in _WAITS:
                time.sleep(seconds)
                with suppress(Exception):  # Its text may hold the URL.
                    if attempt():
                        return
            self._warn(f"{variable}: {what} could not be delivered. Check the URL and the service.")

        # The caller's context has the proxy from `.env`.
        delivery = Thread(target=copy_context().run, args=[deliver, self._latest.get((variable, number))], daemon=True)
        delivery.start()
        self._latest[variable, number] = delivery


def services_for(variable: str, complain: Say) -> list[Any]:
    """Returns an `Apprise` for each URL in the variable, and complains of those that it does not know."""
    if not (urls := read_secret(variable).split()):
        return []
    logging.getLogger("apprise").disabled = True  # Its log holds the webhook's token.
    services = []
    for number, url in enumerate(urls, 1):
        if service := _service_at(url.rstrip(",")):
            services.append(service)
        else:
            complain(
                f"{variable}: URL {number} is not a URL that Apprise knows, and is skipped. Paste a webhook's whole "
                "URL, or see Apprise's list of services."
            )
    return services


def _service_at(url: str) -> Any:
    """Returns an `Apprise`, which is empty if the URL is unusable."""
    import apprise

    service: Any = apprise.Apprise()
    if _DISCORD.match(url):  # Apprise knows one form of the address.
        if service.add(_DISCORD.sub("https://discord.com/api/webhooks/", url).replace("thread_id=", "thread=")):
            service[0].notify_format = apprise.NotifyFormat.TEXT  # Markdown's escapes break the link in a thread.
    elif not service.add(url) and (hook := _WEBHOOK.match(url)) and service.add(f"json{hook['server']}"):
        service[0].fullpath = hook["rest"]  # Apprise would tidy the path, and take the query for options of its own.
    return service


def heartbeat_url(variable: str, complain: Say) -> str | None:
    """Returns the URL in the variable, and complains if it holds something else."""
    url = read_secret(variable)
    if url and not re.fullmatch(r"https?://\S+", url):
        complain(f"{variable}: expected one URL that starts with https:// or http://. No heartbeat is sent.")
        return None
    return url


def _as_plain_text(text: str) -> str:
    """A message can quote a file's name. A zero-width space keeps it from mentioning anyone or hiding a link.

    `NAME@3` mentions no one, and stays as it is, since people paste it into a command.
    """
    return re.sub(r"(?<!\w)@|@(?!\d)|<|\](?=\()", "\\g<0>\u200b", redact(text)).encode(errors="replace").decode()
