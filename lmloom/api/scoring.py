"""The figures of any model on any file: `lmloom evaluate`."""

import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from lmloom.api.scratch import scratch_workspace
from lmloom.base.errors import LmloomError, NoRecords, UserError, did_you_mean
from lmloom.base.events import Event, following
from lmloom.base.processes import quiet_libraries
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.catalog import models, starts
from lmloom.data.containers import streams
from lmloom.data.fields import lookup
from lmloom.data.records import BadRecord
from lmloom.data.sources import source_for
from lmloom.evaluation.figures import summarize
from lmloom.params import environment
from lmloom.params.overrides import apply, flatten
from lmloom.params.schema import Params
from lmloom.params.validate import validate
from lmloom.storage.s3 import is_s3
from lmloom.tasks import ingest, snapshot
from lmloom.tasks.scoring import Protocol, protocol_of, score, score_joined
from lmloom.tasks.stage import Context

_PROTOCOLS = ("documents", "joined")
_AUTO_WINDOW = 2048
_SOURCE = "FILE"


def evaluate(
    model: str | Path,
    file: str | Path,
    *,
    max_length: int | None = None,
    stride: int | None = None,
    protocol: str = "documents",
    precision: str = "fp32",
    batch_size: int | None = None,
    workers: int | None = None,
    source: Mapping[str, Any] | None = None,
    project: str | Path = ".",
    trust_remote_code: bool = False,
    on_event: Callable[[Event], None] = lambda event: None,
) -> dict[str, Any]:
    """`source` holds keys of a source in params.yaml, such as `format` or `fields.text`."""
    if protocol not in _PROTOCOLS:
        raise UserError(f"--protocol: there is no `{protocol}`. {did_you_mean(protocol, _PROTOCOLS)}")
    quiet_libraries()
    here, settings = Workspace.at(Path(project)), dict[str, Any]()
    apply(settings, flatten(source))
    options = {"max_length": max_length, "precision": precision, "batch_size": batch_size, "workers": workers}
    raw = {
        "sources": {_SOURCE: {**settings, "path": {"test": str(file)}}},
        "model": {"scratch": "tiny"},
        "ingest": {"max_rejected": 1},
        "evaluate": {**options, "stride": stride},
    }
    with _in_the_commands_words():
        params = validate(Params, raw)
    with (
        environment.of(here.project),
        scratch_workspace(here.project, raw) as workspace,
        redirect_stdout(sys.stderr),
        trusting(trust_remote_code),
        following(workspace.events_file, lambda event: on_event({**event, "message": _reworded(event["message"])})),
    ):

        def context(stage: str) -> Context:
            return Context(workspace, workspace.events(stage), sys.maxsize)

        with _in_the_commands_words():
            snapshot.run(context("snapshot"))
            text = _joined_text(params, context("ingest")) if protocol == "joined" else None
            if text is None:
                with suppress(NoRecords):  # To train on.
                    ingest.run(context("ingest"))
        folder = starts.fetch(models.pin(str(model), here, "MODEL"), here, "MODEL")
        limit = models.length_limit(folder)
        if max_length and limit and max_length > limit:
            raise UserError(f"--max-length: {model} reads at most {limit:,} tokens. Lower it.")
        window = max_length or min(limit or _AUTO_WINDOW, _AUTO_WINDOW)
        if stride and stride > window:
            raise UserError(f"--stride: one above the window, {window:,}, would skip tokens. Lower it.")
        chosen = Protocol(window, stride or window // 2, precision, "all", add_eos=text is None)
        if text is None:
            scores = score(folder, chosen, context("evaluate"))
        else:
            scores = score_joined(folder, text, chosen, context("evaluate"))
        figures = summarize(scores)
        if not figures["scored_tokens"]:
            raise UserError(f"FILE: {file} holds nothing that this model can score. Check its content.")
        if unread := len(scores) - figures["documents"]:
            context("evaluate").events.warn(f"Records that the chat template refuses are not scored: {unread:,}.")
    return {**figures, "protocol": protocol_of(scores)}


def _joined_text(params: Params, context: Context) -> str:
    """The rows that the Hub's wikitext would have for this file, with a blank line between them."""
    settings, pinned = params.sources[_SOURCE], context.pinned()["sources"][_SOURCE]["pin"]
    settings.format, rows = "lines", list[str]()
    for file in pinned["test"]:
        parts = source_for(settings).read(context.reading(_SOURCE, settings, params.ingest), {"test": [file]})
        items = [(chunk, *item) for chunk in parts["test"] for item in chunk.items()]
        if any(isinstance(value, dict) for *_, value in items):
            for chunk, number, value in items:
                text = lookup(value, settings.fields.text or "text") if isinstance(value, dict) else None
                if not isinstance(text, str):
                    cause = value if isinstance(value, BadRecord) else "it has no text"
                    raise UserError(
                        f"--protocol joined: {chunk.locate(number, value)}: {cause}. Correct it, name the field with "
                        "--set fields.text=NAME, or use the default protocol."
                    )
                rows.append(text)
        elif is_s3(file["path"]):
            raise UserError("--protocol joined: plain text is read from this machine only. Download it first.")
        else:
            rows += (
                line if line.strip() else ""
                for line in _lines(context.workspace.resolve(file["path"]), settings.encoding)
            )
    if not any(rows):
        raise UserError("FILE: it holds no text. Check its content.")
    return "\n\n".join(rows)


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each with its newline. Blank ones count here, and a source drops those."""
    try:
        with path.open("rb") as file:
            content = streams.open_text(file, path.name, encoding).read()
        content.encode()  # A bad byte was read as a lone surrogate.
        return io.StringIO(content)
    except UnicodeError:
        raise UserError(f"FILE: {path} is not UTF-8. Save it as UTF-8, or add --set encoding=NAME.") from None


@contextmanager
def _in_the_commands_words() -> Iterator[None]:
    try:
        yield
    except LmloomError as error:
        raise type(error)(_reworded(str(error))) from None


def _reworded(message: str) -> str:
    message = re.sub(rf"sources\.{_SOURCE}(\.path)?(?!\.\w)", _SOURCE, message).replace(f"sources.{_SOURCE}.", "--set ")
    return re.sub(r"^evaluate\.(\w+)", lambda found: f"--{found[1].replace('_', '-')}", message)
