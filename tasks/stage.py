"""Runs one stage, and records how it ended as an event."""

import traceback
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError, did_you_mean, explain
from lmloom.base.events import Events
from lmloom.base.locks import shared
from lmloom.base.remote_code import trusting
from lmloom.base.secrets import redact
from lmloom.base.workspace import STAGES, Workspace
from lmloom.data.reading import Reading
from lmloom.params.load import load, load_environment
from lmloom.params.schema import IngestSettings
from lmloom.params.sources import SourceSettings
from lmloom.tasks import pinned

# What each stage writes under artifacts/, as in dvc.yaml. The first entry is written last, and so
# shows that the stage finished.
OUTPUTS = {
    "snapshot": [f"snapshot/{stage}.json" for stage in reversed(STAGES[1:])],
    "ingest": ["metrics/ingest.json", "records"],
    "tokenize": ["metrics/tokenize.json", "tokens"],
    "train": [
        "metrics/train.json",
        "metrics/steps.csv",
        "metrics/validation.csv",
        "metrics/throughput.csv",
        "model",
        "adapter",
    ],
    "evaluate": ["metrics/evaluate.json", "scores"],
    "publish": ["metrics/publish.json"],
}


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
        return Reading(name, settings, self.workspace, limits.max_record_bytes, self.events.warn, self.sample)

    def refuse(self, message: str) -> None:
        """Stops the run. A rehearsal goes on, since seeing the result is how the user finds the cause."""
        if not self.sample:
            raise UserError(message)
        self.events.emit("warning", f"A run would stop here. {message}", refusal=message)

    def listed_in(self, artifact: str) -> str:
        """A sentence to add to a message. A rehearsal leaves no files."""
        return "" if self.sample else f" All are listed in {self.workspace.artifacts / artifact}."


def check_name(stage: str) -> None:
    if stage not in STAGES:
        raise UserError(f"There is no stage `{stage}`. {did_you_mean(stage, STAGES)}")


def has_finished(workspace: Workspace, stage: str) -> bool:
    return (workspace.artifacts / OUTPUTS[stage][0]).exists()


def run_stage(stage: str, workspace: Workspace) -> None:
    check_name(stage)
    if not workspace.params_file.exists():
        raise UserError(f"{workspace.root} has no params.yaml. Go to your project's folder, or run `lmloom init`.")
    events = Events(workspace.events_file, stage)
    events.emit("started")
    try:
        load_environment(workspace.project)
        for earlier in STAGES[: STAGES.index(stage)]:
            if not has_finished(workspace, earlier):
                raise UserError(f"{stage} needs the output of {earlier}. Run `lmloom stage {earlier}` first.")
        for output in OUTPUTS[stage]:
            atomic.remove(workspace.artifacts / output)
        trusted = load(workspace.params_file)[0].model.trust_remote_code
        with shared(workspace.in_use), shared(workspace.activity), trusting(trusted):
            summary = import_module(f"lmloom.tasks.{stage}").run(Context(workspace, events))
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(error, LmloomError):
            atomic.write_text(workspace.log(stage), redact(traceback.format_exc()))
        explained = explain(error, workspace.log(stage))
        events.error("failed", explained)
        raise explained from None
    events.emit("finished", summary)
