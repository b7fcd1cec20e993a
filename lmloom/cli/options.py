"""What the commands share: options, and how a failure ends them."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from lmloom.base.errors import LmloomError, explain
from lmloom.base.secrets import redact

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a checkpoint, a Hub id or registry:NAME[@N].")]
ParamsFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Read this in place of params.yaml.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as an experiment. Repeatable.")
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


@contextmanager
def explaining() -> Iterator[None]:
    """Ends the command with a message and an exit status, and never with a traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`, the reader has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Exception, KeyboardInterrupt) as error:
        from lmloom.api.progress import printable

        explained = explain(error)
        if type(explained) is LmloomError and explained is not error:
            with tempfile.NamedTemporaryFile("w", prefix="lmloom-", suffix=".log", delete=False) as log:
                log.write(redact(traceback.format_exc()))
            explained = explain(error, log.name)
        print(f"error: {printable(str(explained))}", file=sys.stderr)
        raise typer.Exit(explained.exit_status) from None
