"""What the terminal shows: a line for each event, a progress bar, and the closing summary."""

import json
import re
import shlex
import shutil
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from lmloom.base.events import Event
from lmloom.tasks.summary import RunResult, nearby, progress_line

if TYPE_CHECKING:
    from lmloom.project.check import Finding
    from lmloom.project.preview import Example

_RUN_END = 600  # How much of each end of a long text a preview shows.
_STYLES = {
    "finished": "green",
    "cached": "dim",
    "warning": "yellow",
    "retrying": "yellow",
    "info": "",
    "started": "dim",
}
_PLAIN_PROGRESS_SECONDS = 20
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Display:
    """Writes to stderr. Where that is no terminal, the bar becomes a line now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[line]}")
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task: TaskID | None = None
        self._line_at = -float("inf")

    def __enter__(self) -> "Display":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, event: Event) -> None:
        kind, stage = event["kind"], f"{event['stage']:<9}"
        if kind in ("started", "finished", "failed") and self._task is not None:
            self._bar.remove_task(self._task)
            self._task = None
        if self._console.is_terminal and kind == "started":
            self._task = self._bar.add_task(stage, total=None, line="")
        elif kind == "progress" and self._task is not None:
            self._bar.update(self._task, total=event["total"], completed=event["done"], line=progress_line(event))
        elif kind == "progress" and time.monotonic() - self._line_at > _PLAIN_PROGRESS_SECONDS:
            self._line_at = time.monotonic()
            self._print(stage, progress_line(event), "")
        elif kind in _STYLES:
            prefix = "warning: " if kind == "warning" else ""
            self._print(stage, prefix + (event["message"] or kind), _STYLES[kind])

    def _print(self, stage: str, text: str, style: str) -> None:
        with suppress(OSError):  # A closed terminal must not end the run.
            self._console.print(Text.assemble((stage, "bold"), " ", (printable(text), style)))


def printable(text: str) -> str:
    """Messages quote the user's data, which must not be able to steer the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def print_summary(result: RunResult) -> None:
    print("", *result.lines(), sep="\n")
    if result.model:
        chats = (result.model / "chat_template.jinja").exists()
        prompt = "What can you help me with?" if chats else "The first thing to know is"
        print(f"{'Try it':<17}{shlex.join([_command(), 'generate', nearby(result.model), prompt])}")


def print_findings(findings: list["Finding"]) -> None:
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        message = finding.message.removeprefix(f"{finding.subject}: ")
        print(f"{'FAIL' if finding.error else 'ok':<5}{finding.subject:<{width}}  {printable(message)}")


def print_examples(examples: list["Example"], *, as_json: bool) -> None:
    """Brackets mark the weights as well as colours do, since the output may go to a file."""
    from lmloom.data.examples import marked

    if as_json:
        for example in examples:
            print(json.dumps({name: getattr(example, name) for name in ("id", "source", "input_ids", "labels")}))
        return
    console = Console(highlight=False, soft_wrap=True)
    for example in examples:
        trained = sum(label >= 0 for label in example.labels)
        title = f"{example.source} {example.id}: {len(example.labels):,} tokens, {trained:,} trained"
        console.print(Text(printable(title), "bold"))
        runs = [
            (printable(marked(text, weight, _RUN_END)), "green" if weight == 1 else "cyan" if weight else "dim")
            for text, weight in example.runs
        ]
        console.print(Text.assemble(*runs), end="\n\n")
    weights = {weight for example in examples for _, weight in example.runs} - {0, 1}
    print(
        "Trained: [[in double brackets]]"
        + "".join(f", and with weight {each:g} ((in these))" for each in weights)
        + "."
    )


def print_next_steps(folder: Path, written: list[str]) -> None:
    if not written:
        print(f"{folder.resolve()} is already a project. Nothing was changed.")
        return
    here = folder.resolve() == Path.cwd()
    print(f"Wrote {', '.join(written)} in {folder.resolve()}.")
    print(f"Next: {'' if here else f'cd {shlex.quote(str(folder))} && '}{shlex.quote(_command(here))} run")


def _command(relative: bool = True) -> str:
    """How this user starts this lmloom: by its path, if the environment is not activated."""
    script = Path(sysconfig.get_path("scripts")) / "lmloom"
    if not script.exists():
        return sys.argv[0]
    found = shutil.which("lmloom")
    if found and Path(found).samefile(script):
        return "lmloom"
    return nearby(script) if relative and script.parent != Path.cwd() else str(script)
