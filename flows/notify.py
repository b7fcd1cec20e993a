"""Sends a run's messages through Apprise. A dead or slow service never fails or holds up a stage."""

import logging
import re
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lmloom.base.events import Events
from lmloom.base.secrets import read_secret, redact
from lmloom.params.schema import Notice, NotifySettings

_MAX_CHARACTERS = 1500  # Discord takes 2,000, title included.
_FLUSH_SECONDS = 10


class Notifier:
    def __init__(self, settings: NotifySettings, run: str, events: Events) -> None:
        self._settings, self._run, self._events = settings, run, events
        self._queue: SimpleQueue[tuple[Notice, str] | None] = SimpleQueue()
        self._sender = Thread(target=self._deliver, daemon=True)
        read_secret(settings.urls_env)  # From now on no message can hold it.

    def __enter__(self) -> "Notifier":
        self._sender.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._queue.put(None)
        self._sender.join(_FLUSH_SECONDS)

    def send(self, notice: Notice, text: str) -> None:
        if notice in self._settings.events:
            self._queue.put((notice, as_plain_text(text)))

    def _deliver(self) -> None:
        services = services_for(self._settings.urls_env, self._events.warn)
        while services and (item := self._queue.get()):
            notice, text = item
            level = {"stage_failed": "failure", "stage_retried": "warning", "finished": "success"}.get(notice, "info")
            title = f"lmloom {self._run}: {notice.replace('_', ' ')}"
            if not services.notify(body=text, title=title, notify_type=level):
                self._events.warn(f"{self._settings.urls_env}: the message `{notice}` could not be delivered.")


def services_for(variable: str, complain: Callable[[str], None]) -> Any:
    if not (urls := read_secret(variable).split()):
        return []
    import apprise

    logging.getLogger("apprise").disabled = True  # Its log holds the webhook's token.
    services: Any = apprise.Apprise()
    for number, url in enumerate(urls, 1):
        if not services.add(url.rstrip(",")):
            complain(
                f"{variable}: URL {number} is not one that Apprise knows, and is passed over. Write a plain "
                "webhook as json://HOST/PATH."
            )
    return services


def as_plain_text(text: str) -> str:
    """A message can quote the user's data. A zero-width space keeps `@everyone` and `<!channel>` from mentioning."""
    return re.sub(r"@|<(?=[!#])", "\\g<0>\u200b", redact(text))[:_MAX_CHARACTERS]
