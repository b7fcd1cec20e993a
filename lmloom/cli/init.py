"""`lmloom init`: asks about unclear columns, writes a project, and says what it found and what to do next."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lmloom
from lmloom.base.errors import UserError
from lmloom.base.events import Event, printable
from lmloom.cli import display
from lmloom.cli.options import parse_overrides

if TYPE_CHECKING:
    from lmloom.api.own_data.columns import ColumnQuestion

_EXAMPLE = (
    "Start from an example: quickstart (the default), offline, wikitext, mongo, mixture, chat-lora, routing, "
    "preferences or notebook."
)
_DATA = "Read your own file, folder, glob or s3:// URL, and choose settings that suit it."
_MODEL = "The Hub id or folder of the model to tune. With --data, the default is SmolLM2-135M-Instruct."
_PROMPT = (
    "The column that the model reads. Repeat the option for several columns, or give a template such as "
    '"Subject: {Subject}\\n{Body}".'
)
_COMPLETION = "The column that the model learns to answer with."
_SYSTEM = "A system prompt for each conversation that has none."
_SET = "Write another setting, such as sheet=March, encoding=cp1252 or train.epochs=2. You can repeat this option."
_NO_ANSWER = "none"
_MARGIN = 10


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the project.")] = Path(),
    data: Annotated[str | None, typer.Option(metavar="PATH", help=_DATA)] = None,
    prompt: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help=_PROMPT)] = None,
    completion: Annotated[str | None, typer.Option(metavar="COLUMN", help=_COMPLETION)] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help=_SYSTEM)] = None,
    model: Annotated[str | None, typer.Option(metavar="ID", help=_MODEL)] = None,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET)] = None,
    example: Annotated[str | None, typer.Option(metavar="NAME", help=_EXAMPLE)] = None,
) -> None:
    """Create a project from your data or from an example.

    The project is ready for `lmloom run`. Existing files are kept.
    """
    output = sys.stdout  # While data is read, `sys.stdout` leads to stderr.
    shown: list[Event] = []

    def show(event: Event) -> None:
        shown.append(event)
        subject = "Warning" if event["kind"] == "warning" else event["stage"]
        print(f"{subject:<{_MARGIN}}" + printable(event["message"]).replace("\n", "\n" + " " * _MARGIN), file=output)
        output.flush()

    written = lmloom.init(
        folder,
        example=example,
        data=data,
        model=model,
        prompt=[each.replace("\\n", "\n") if "{" in each else each for each in prompt or ()],  # A shell keeps \n.
        completion=completion,
        system=system,
        overrides=parse_overrides(assignments),
        ask=_ask if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None,
        on_event=show,
    )
    _print_next_steps(folder, written, shown)


def _ask(question: "ColumnQuestion") -> tuple[list[str], str | None]:
    columns = list(question.examples)
    names = [" ".join(name.split()) for name in columns]
    width = min(max(map(len, names)), 30)
    _say("The data has these columns:")
    for number, (name, example) in enumerate(zip(names, question.examples.values(), strict=True), 1):
        _say(f"{number:>4}  {name:<{width}}  {example}".rstrip())
    if question.remark:
        _say(question.remark)
    while not (prompt := _chosen("Which column does the model read? For several, type 2,3.", columns, question.prompt)):
        _say("The model must read at least one column.")
    guess = [question.completion] if question.completion and question.completion not in prompt else []
    for_text = f" To learn plain text, type {_NO_ANSWER}." if len(prompt) == 1 else ""
    while True:
        answer = _chosen(f"Which column should the model answer with?{for_text}", columns, guess)
        if (len(answer) == 1 and answer[0] not in prompt) or (not answer and for_text):
            _say("")
            return prompt, next(iter(answer), None)
        _say("Choose one column that the model does not read.")


def _chosen(question: str, columns: list[str], default: list[str]) -> list[str]:
    """Asks until the reply names columns, by name or number and with commas between. Enter takes the default."""
    from lmloom.data.fields import folded

    known = {folded(name): name for name in columns} | {str(number): name for number, name in enumerate(columns, 1)}
    while True:
        _say(f"{question}{' [' + ', '.join(default) + ']' if default else ''} ", end="")
        if not (line := sys.stdin.readline()):
            _say("")
            raise UserError("No column was chosen, and nothing was written. Use --prompt and --completion.")
        if not (reply := folded(line)) and default:
            return default
        parts = [reply] if reply in known else list(map(folded, line.split(",")))
        if all(each in known for each in parts):
            return list(dict.fromkeys(known[each] for each in parts))
        if reply == _NO_ANSWER:
            return []
        _say(f"Type a column's name, or its number from 1 to {len(columns)}.")


def _say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def _print_next_steps(folder: Path, written: list[str], shown: list[Event]) -> None:
    if not written:
        print(f"{folder.resolve()} is already a project. Nothing was changed.")
        return
    here = folder.resolve() == Path.cwd()
    if shown:
        print()
    print(f"Wrote {', '.join(written)} in {folder.resolve()}.")
    would_stop = any("refusal" in event for event in shown)
    if would_stop:
        print("Before you run the project, change params.yaml as the warning says.")
    command = f"{shlex.quote(display.command(here))} {'check' if would_stop else 'run'}"
    action = "cat README.md" if "README.md" in written else command
    print(f"Next: {'' if here else f'cd {shlex.quote(str(folder))} && '}{action}")
