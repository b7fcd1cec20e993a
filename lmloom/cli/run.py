"""`lmloom run`: runs the pipeline, and prints its summary."""

import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

import lmloom
from lmloom.base.errors import Interrupted, explain
from lmloom.base.events import printable
from lmloom.base.workspace import STAGES, nearby
from lmloom.cli import display
from lmloom.cli.options import Assignments, ParamsFile, parse_overrides

if TYPE_CHECKING:
    from lmloom.evaluation.summary import RunResult

OnlyJson = Annotated[
    bool, typer.Option("--json", help="Print the result as one JSON object. Progress still goes to stderr.")
]


def run(
    name: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Work in the folder runs/RUN/, so that several runs can work at once."),
    ] = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
    until: Annotated[
        str, typer.Option(metavar="STAGE", help=f"Stop after this stage. The stages are {', '.join(STAGES)}.")
    ] = "publish",
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the last run, with the data and params that it started with.")
    ] = False,
    retrain: Annotated[
        bool,
        typer.Option("--retrain", help="Run as a schedule does: train only if enough has changed, then clean up."),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show details, such as token ids and each validation.")
    ] = False,
    as_json: OnlyJson = False,
) -> None:
    """Train a model, measure it and store it as a version.

    Stages that are up to date are skipped. A run with --set is an experiment, and does not promote its model.
    """
    with only_json() if as_json else nullcontext():
        overrides = parse_overrides(assignments)
        result = lmloom.run(
            name=name,
            params_file=params,
            overrides=overrides,
            until=until,
            resume=resume,
            retrain=retrain,
            verbose=verbose,
        )
    if as_json:
        print(json.dumps(result.as_dict(), indent=2))
        return
    rows = result.rows()
    if overrides and "publish.promote" not in overrides and "publish" in result.metrics:
        rows["Experiment"] = "A run with --set promotes nothing, unless you also set publish.promote."
    print()
    for label, text in (rows | _commands_to_try(result)).items():
        lines = [printable(text)]
        if sys.stdout.isatty() and label in ("Why", "Skipped"):  # A path or a command must stay whole, to be copied.
            lines = textwrap.wrap(lines[0], max(shutil.get_terminal_size().columns - 18, 40), break_on_hyphens=False)
        print(f"{label:<16} " + f"\n{'':<17}".join(lines))


@contextmanager
def only_json() -> Iterator[None]:
    """Keeps stdout free for the one object, which a run that fails also prints."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, KeyboardInterrupt) as error:
        explained = explain(error)
        state = "cancelled" if isinstance(explained, Interrupted) else "failed"
        print(json.dumps({"state": state, "promoted": False, "reason": str(explained)}, indent=2))
        raise


def _commands_to_try(result: "RunResult") -> dict[str, str]:
    """No prompt here comes from a record, since this output often goes to a log."""
    from lmloom.data.records import has_conversations, record_files

    if not result.model:
        return {}
    generate = shlex.join([display.command(), "generate", nearby(result.model)])
    if not any(map(has_conversations, record_files(result.workspace / "artifacts" / "records" / "train"))):
        raw = " --raw" * (result.model / "chat_template.jinja").exists()
        return {"Try it": f"{generate}{raw} 'The first thing to know is'"}
    if not {"exact_match", "json"} & set(result.metrics.get("evaluate", {}).get("answers", ())):
        return {"Try it": generate}
    # Each question has one right answer, which a chat's history or a random draw would only spoil.
    return {
        "Try it": f"{generate} --temperature 0 'Your text here'",
        "Answer a file": f"{generate} --input FILE --output answers.csv",
    }
