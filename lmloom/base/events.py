"""The append-only `events.jsonl` through which processes report progress and typed failures.

DVC turns every failure into exit status 255, and torchrun buries a rank's error under its own.
So whoever needs to know what happened reads this file, and not an exit status.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from lmloom.base.errors import Interrupted, LmloomError, OutOfMemory, TransientError, UserError, writing
from lmloom.base.secrets import redact

FORMAT_VERSION = 1
VERBOSE = "LMLOOM_VERBOSE"
"""The variable that does what `--verbose` does, also under `dvc repro`."""
_ERRORS = {kind.__name__: kind for kind in (LmloomError, UserError, OutOfMemory, TransientError, Interrupted)}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Event(TypedDict):
    stage: str
    kind: str
    """Such as `started`, `info`, `warning`, `progress`, `finished`, `cached` or `failed`."""
    message: str
    time: NotRequired[float]
    public: NotRequired[str]
    """If the message may quote a record: a wording that does not, for Prefect and notifications."""
    error: NotRequired[str]
    """Of a failure: the name of the error's class."""
    refusal: NotRequired[str]
    """Of a warning in a dry run: the error at which a real run would stop."""
    about: NotRequired[str]
    """Of a dry run's note on a source: `metadata`, or the reason for which records were left out."""
    is_detail: NotRequired[bool]
    """Whether a run shows it only with `--verbose`. The logs have it either way."""
    is_activity: NotRequired[bool]
    """Whether it says what the stage does now, which a run shows beside its progress."""
    headline: NotRequired[str]
    """Of the last line of publish: the verdict without its reason, which the result of a run gives."""
    done: NotRequired[int]
    total: NotRequired[int]
    """Of progress: how many steps or rows are done, of how many."""
    tenths: NotRequired[list[Any]]
    """Of training's progress, after each tenth of the run: the losses so far, as in `trainer/logging/tenths.py`."""
    trial: NotRequired[int]
    """The number of the sweep's trial that it comes from."""


Sink = Callable[[Event], None]
Say = Callable[[str], None]
"""Takes one message for the user, as `Events.info` and `Events.warn` do."""


@dataclass(frozen=True)
class Events:
    """Reports the events of one stage to a file, a launcher or a caller's function."""

    stage: str
    sink: Sink
    is_dry_run: bool = False
    """As for `check` and `preview`, which leave no files."""

    def emit(self, kind: str, message: str = "", *, public: str | None = None, **fields: Any) -> None:
        event = {"time": round(time.time(), 3), "stage": self.stage, "kind": kind, "message": redact(message), **fields}
        self.sink(cast(Event, event | ({"public": redact(public)} if public else {})))

    def info(self, message: str) -> None:
        self.emit("info", message)

    def detail(self, message: str) -> None:
        self.emit("info", message, is_detail=True)

    def activity(self, message: str) -> None:
        self.emit("info", message, is_activity=True)

    def warn(self, message: str, *, public: str | None = None) -> None:
        self.emit("warning", message, public=public)

    def refuse(self, message: str, *, public: str | None = None) -> None:
        """Stops the run. A dry run only warns, since seeing the result is how the user finds the cause."""
        if not self.is_dry_run:
            raise UserError(message, public=public)
        self.emit("warning", f"A run would stop here. {message}", refusal=message)

    def listed_in(self, path: Path) -> str:
        """Returns a sentence for the end of a message, which points to the file that lists every case."""
        return "" if self.is_dry_run else f" The full list is in {path}."

    def progress(
        self, unit: str, done: int, total: int, loss: float, tokens: float, seconds: float, **more: Any
    ) -> None:
        """Reports how far the stage is. `tokens` and `seconds` are what one unit takes on average."""
        speed, left = tokens / seconds, timedelta(seconds=round(seconds * (total - done)))
        line = f"{unit} {done:,}/{total:,}  loss {loss:.3f}  {speed:,.0f} tokens/s  {left} left"
        self.emit("progress", line, done=done, total=total, loss=loss, **more)

    def error(self, kind: str, error: LmloomError) -> None:
        """Records the error under the nearest class that decides the exit status and the retry."""
        name = next(each.__name__ for each in type(error).__mro__ if each.__name__ in _ERRORS)
        self.emit(kind, str(error), public=error.public, error=name)


def printable(text: str) -> str:
    """Replaces control characters: messages quote the user's data, which must not be able to steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def append(path: Path, event: Event) -> None:
    """Adds the event to a file. Several processes may append at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), path.open("ab", buffering=0) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **event}).encode() + b"\n")


class EventReader:
    """Reads the events that are written after it was made, or all."""

    def __init__(self, path: Path, *, from_start: bool = False) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() and not from_start else 0

    def read(self) -> list[Event]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._offset += len(whole_lines) + len(newline)
        events = []
        for line in whole_lines.splitlines():
            try:
                events.append(json.loads(line))
            except ValueError:
                continue  # A full disk can cut a line short.
        return events


def first_error(events: list[Event], kind: str) -> LmloomError | None:
    """Restores the first error that another process has recorded as an event of this kind."""
    event = next((each for each in events if each["kind"] == kind), None)
    return _ERRORS.get(event["error"], LmloomError)(event["message"], public=event.get("public")) if event else None


@contextmanager
def following(path: Path, handle: Sink) -> Iterator[None]:
    """Calls `handle`, from another thread, for every event written during the block."""
    reader, done = EventReader(path), threading.Event()

    def follow() -> None:
        finished = False
        while not finished:
            finished = done.wait(0.1)
            for event in reader.read():
                handle(event)

    # With the caller's context variables: without its settings there, Prefect starts a second server.
    thread = threading.Thread(target=copy_context().run, args=[follow], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
