"""Runs one stage, and records how it ended as an event."""

import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError, did_you_mean, explain, failed_write, writing
from lmloom.base.events import Events
from lmloom.base.gitignore import ignore_all_in
from lmloom.base.locks import shared
from lmloom.base.remote_code import trusting
from lmloom.base.secrets import redact
from lmloom.base.workspace import STAGES, Workspace
from lmloom.data.copies import remove_run_copies
from lmloom.data.reading import Reading
from lmloom.operations import own_files as outputs
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.params.schema import IngestSettings
from lmloom.params.sources import SourceSettings
from lmloom.stored import snapshot as pinned


@dataclass(frozen=True)
class Context:
    workspace: Workspace
    events: Events
    sample: int | None = None
    """In a rehearsal: about how many of each source's first records to read."""

    def pinned(self) -> dict[str, Any]:
        return pinned.read(self.workspace, self.events.stage)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        atomic.write_json(self.workspace.metrics(self.events.stage), metrics)

    def reading(self, name: str, settings: SourceSettings, limits: IngestSettings) -> Reading:
        events = self.events
        return Reading(name, settings, self.workspace, limits.max_record_bytes, events.warn, self.sample, events.info)

    def refuse(self, message: str, *, public: str | None = None) -> None:
        """Stops the run. A rehearsal goes on, since seeing the result is how the user finds the cause."""
        if not self.sample:
            raise UserError(message, public=public)
        self.events.emit("warning", f"A run would stop here. {message}", refusal=message)

    def listed_in(self, artifact: str) -> str:
        """A sentence to add to a message. A rehearsal leaves no files."""
        return "" if self.sample else f" All are listed in {self.workspace.artifacts / artifact}."


def check_name(stage: str) -> None:
    if stage not in STAGES:
        raise UserError(f"There is no stage `{stage}`. {did_you_mean(stage, STAGES)}")


def run_stage(stage: str, workspace: Workspace) -> None:
    check_name(stage)
    if not workspace.params_file.exists():
        raise UserError(f"{workspace.root} has no params.yaml. Go to your project's folder, or run `lmloom init`.")
    events = workspace.events(stage)
    try:
        for earlier in STAGES[: STAGES.index(stage)]:
            if not outputs.has_finished(workspace, earlier):
                raise UserError(f"{stage} needs the output of {earlier}. Run `lmloom stage {earlier}` first.")
        with shared(workspace.in_use), shared(workspace.activity), outputs.replacing(workspace, stage):
            events.emit("started")
            summary = _run(Context(workspace, events))
    except (Exception, KeyboardInterrupt) as error:
        explained = explain(error, workspace.log(stage))
        with suppress(OSError):  # A full disk must not hide the error.
            events.error("failed", explained)
            if not isinstance(error, LmloomError):
                workspace.log(stage).parent.mkdir(exist_ok=True)
                with workspace.log(stage).open("a", encoding="utf-8") as log:
                    log.write(redact(traceback.format_exc()))
        raise explained from None
    events.emit("finished", summary)


def _run(context: Context) -> str:
    workspace, stage = context.workspace, context.events.stage
    ignore_all_in(workspace.state)
    if stage not in STAGES[:2]:  # DVC may have had the records already, and then ingest has not removed these.
        remove_run_copies(workspace)
    folders = [each for each in outputs.OUTPUTS[stage] if "." not in each]
    trusted = load(workspace.params_file)[0].model.trust_remote_code
    try:
        with environment.of(workspace.project), trusting(trusted), writing(workspace.artifacts.joinpath(*folders[:1])):
            return import_module(f"lmloom.tasks.{stage}").run(context)
    except OSError as error:
        if failed_write(error):  # What is freed here lets a full disk still take the message.
            outputs.remove(workspace, stage)
        raise
