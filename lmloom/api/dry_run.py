"""Runs the data stages on each source's first records, in a temporary workspace. `preview` and `check` use it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.base import atomic
from lmloom.base.errors import NoRecords
from lmloom.base.events import Event, Events, Sink
from lmloom.base.processes import quiet_libraries
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.stored.metrics import IngestMetrics, TokenizeMetrics
from lmloom.stored.snapshot import write_all
from lmloom.tasks.inputs import Setup, for_ingest, for_tokenize

_LEAST_RECORDS = 1000
_GROWTH = 16


class Tokenized(NamedTuple):
    records: IngestMetrics
    tokens: TokenizeMetrics
    is_whole: bool
    """Whether that was all of the data."""


@contextmanager
def dry_run(
    project: str | Path, params_file: str | Path | None, overrides: Mapping[str, Any] | None
) -> Iterator[Setup]:
    quiet_libraries()
    here = Workspace.at(Path(project))
    params, raw = load(here.root / (params_file or "params.yaml"), overrides)
    with (
        environment.of(here.project),
        Workspace.temporary(here.project) as workspace,
        redirect_stdout(sys.stderr),  # What a filter prints must not reach a command's JSON.
        trusting(params.model.trust_remote_code),
    ):
        yield Setup(workspace, params, raw, Events("check", lambda event: None, is_dry_run=True), sample=1)


def tokenize_first(setup: Setup, wanted: int, on_event: Sink) -> Tokenized:
    """Reads until there are `wanted` train records, and tokenizes them. It passes on the last pass's events."""
    from lmloom.tasks import ingest, snapshot, tokenize

    sample, events = max(_LEAST_RECORDS, 2 * wanted), list[Event]()

    def at(stage: str) -> Setup:
        return replace(setup, events=Events(stage, events.append, is_dry_run=True), sample=sample)

    def is_whole() -> bool:
        return not any(event["kind"] == "sampled" for event in events)

    try:
        while True:
            atomic.remove(setup.workspace.artifacts)
            events.clear()
            write_all(setup.workspace, snapshot.run(at("snapshot")))
            try:
                records = ingest.run(for_ingest(at("ingest")))
                if is_whole() or records["train"] >= wanted:
                    return Tokenized(records, tokenize.run(for_tokenize(at("tokenize"))), is_whole())
            except NoRecords:  # The filters may keep nothing of the first records.
                if is_whole():
                    raise
            sample *= _GROWTH
    finally:
        for event in events:
            on_event(event)
