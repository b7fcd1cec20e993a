"""What commands print when they are done."""

import json
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from lmloom.base.events import printable
from lmloom.base.workspace import nearby
from lmloom.operations.results import RunResult

if TYPE_CHECKING:
    from lmloom.api.check import Finding
    from lmloom.api.preview import Example

_RUN_END = 600  # How much of each end of a long text a preview shows.


def print_summary(result: RunResult) -> None:
    print(f"\n{result}")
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
    """Marks the trained tokens with brackets as well as colours, since the output may go to a file."""
    from rich.console import Console
    from rich.text import Text

    from lmloom.tokenization.examples import marked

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
    weighted = "".join(f", and with weight {each:g} ((in these))" for each in weights)
    print(f"Trained: [[in double brackets]]{weighted}.")


def print_next_steps(folder: Path, written: list[str]) -> None:
    if not written:
        print(f"{folder.resolve()} is already a project. Nothing was changed.")
        return
    here = folder.resolve() == Path.cwd()
    print(f"Wrote {', '.join(written)} in {folder.resolve()}.")
    action = "cat README.md" if "README.md" in written else f"{shlex.quote(_command(here))} run"
    print(f"Next: {'' if here else f'cd {shlex.quote(str(folder))} && '}{action}")


def _command(relative: bool = True) -> str:
    """How this user starts this lmloom: by its path, if the environment is not activated."""
    script = Path(sysconfig.get_path("scripts")) / "lmloom"
    if not script.exists():
        return sys.argv[0]
    found = shutil.which("lmloom")
    if found and Path(found).samefile(script):
        return "lmloom"
    return nearby(script) if relative and script.parent != Path.cwd() else str(script)
