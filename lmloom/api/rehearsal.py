"""Runs the data stages on each source's first records, in a temporary workspace. `preview` and `check` use it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmloom.api.scratch import scratch_workspace
from lmloom.base import atomic
from lmloom.base.errors import NoRecords
from lmloom.base.events import Event, EventReader
from lmloom.base.processes import quiet_libraries
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.params.schema import Params
from lmloom.tasks.stage import Context

_LEAST_RECORDS = 1000
_GROWTH = 16


@dataclass(frozen=True)
class Rehearsal:
    workspace: Workspace
    params: Params
    raw_params: dict[str, Any]

    def context(self, stage: str, sample: int = _LEAST_RECORDS) -> Context:
        return Context(self.workspace, self.workspace.events(stage), sample)

    def tokenize(self, wanted: int, on_event: Callable[[Event], None]) -> bool:
        """Reads until there are `wanted` train records, and returns whether that took all of the data."""
        from lmloom.tasks import ingest, snapshot, tokenize

        sample, events = max(_LEAST_RECORDS, 2 * wanted), list[Event]()
        try:
            while True:
                atomic.remove(self.workspace.artifacts)
                reader, events = EventReader(self.workspace.events_file), []
                snapshot.run(self.context("snapshot", sample))
                try:
                    ingest.run(self.context("ingest", sample))
                    failure, found = None, atomic.read_json(self.workspace.metrics("ingest"))["train"]
                except NoRecords as error:  # The filters may keep nothing of the first records.
                    failure, found = error, 0
                events = reader.read()
                is_whole = not any(event["kind"] == "sampled" for event in events)
                if is_whole and failure:
                    raise failure
                if is_whole or found >= wanted:
                    tokenize.run(self.context("tokenize", sample))
                    return is_whole
                sample *= _GROWTH
        finally:
            for event in events + reader.read():
                on_event(event)


@contextmanager
def rehearsing(
    project: str | Path, params_file: str | Path | None, overrides: Mapping[str, Any] | None
) -> Iterator[Rehearsal]:
    quiet_libraries()
    here = Workspace.at(Path(project))
    params, raw = load(here.root / (params_file or "params.yaml"), overrides)
    # What a filter prints must not reach a command's JSON.
    with (
        environment.of(here.project),
        scratch_workspace(here.project, raw) as workspace,
        redirect_stdout(sys.stderr),
        trusting(params.model.trust_remote_code),
    ):
        yield Rehearsal(workspace, params, raw)
