"""`lmloom sweep`: tries settings, and prints the table of its trials."""

import json
import os
import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import lmloom
from lmloom.base.errors import Interrupted
from lmloom.base.events import printable
from lmloom.base.processes import watch_parent
from lmloom.base.workspace import Workspace
from lmloom.cli.options import Assignments, ParamsFile, parse_overrides
from lmloom.cli.run import OnlyJson, only_json


def sweep(
    name: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Work in runs/RUN/, and give the trials runs/RUN-trial-N/. [default: sweep]"),
    ] = None,
    params: ParamsFile = None,
    assignments: Assignments = None,
    as_json: OnlyJson = False,
) -> None:
    """Try several settings, and keep the best model.

    The command trains a trial for each combination in sweep.over, and compares the trials on the validation records.
    Only the best trial is tested, stored and sent to the gate. To resume a sweep, run the same command again.
    """
    with only_json() if as_json else nullcontext():
        try:
            result = lmloom.sweep(name=name, params_file=params, overrides=parse_overrides(assignments))
        except (KeyboardInterrupt, Interrupted):
            raise Interrupted("Interrupted. To resume the sweep, run the same command again.") from None
    print(json.dumps(result.as_dict(), indent=2) if as_json else printable(f"\n{result}"))


def score_trial() -> None:
    """Score the trial in this folder on the validation records. A sweep starts this command."""
    watch_parent(lambda: os.kill(os.getpid(), signal.SIGINT))
    from lmloom.tasks import validate

    validate.run(Workspace.at(Path.cwd()))
