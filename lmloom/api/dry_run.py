"""Runs the data stages on each source's first records, in a temporary workspace. `preview` and `check` use it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.api.calls import in_project, scratch_workspace
from lmloom.base import atomic
from lmloom.base.errors import NoRecords
from lmloom.base.events import Event, Events, Sink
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
    params, raw = load(Path(project).resolve() / (params_file or "params.yaml"), overrides)
    with in_project(project, params.model.trust_remote_code) as here, scratch_workspace(here.project) as scratch:
        yield replace(Setup.of(scratch, params, raw, Events("check", lambda event: None, is_dry_run=True)), sample=1)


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
