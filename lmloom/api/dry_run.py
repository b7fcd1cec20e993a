"""Runs the data stages on each source's first records, in a temporary workspace, for `preview` and `check`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.api.calls import in_project, scratch_workspace
from lmloom.base import atomic
from lmloom.base.errors import NoRecords
from lmloom.base.events import Event, Events, Sink
from lmloom.data.records import Record, in_turn, read_file
from lmloom.flows.dvc import tracked
from lmloom.params.load import load
from lmloom.stored.metrics import IngestMetrics, TokenizeMetrics
from lmloom.stored.snapshot import write_all
from lmloom.tasks.inputs import Setup, for_ingest, for_tokenize
from lmloom.tokenization.examples import weighted_runs
from lmloom.trainer.data.shards import Shard, Tokens

_LEAST_RECORDS = 1000
_GROWTH = 16
UNTRAINED = -100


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
        tracked.FILES.provide_all(here, params, lambda message: None)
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


@dataclass(frozen=True)
class Example:
    """One training record, or one answer of a pair, as the model will see it."""

    id: str
    source: str
    input_ids: list[int]
    labels: list[int]
    """For each token: its own id if it is trained, and -100 if not. The labels are not shifted."""
    runs: list[tuple[str, float]]
    """The decoded text in pieces, each with the loss weight of its tokens."""
    is_good: bool | None = None
    """Under `dpo` and `kto`: whether the answer is chosen or good. A pair is two examples, the chosen answer first."""


def preview(
    project: str | Path = ".",
    *,
    count: int = 3,
    params_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[Example]:
    """Returns the examples of the first `count` training records, taken from each source in turn.

    The function needs no earlier run, and changes no artifacts.
    """
    from tokenizers import Tokenizer

    with dry_run(project, params_file, overrides) as setup:
        tokenize_first(setup, count, on_event)
        artifacts = setup.workspace.artifacts
        tokens = Tokens.open(artifacts / "tokens")
        backend = Tokenizer.from_file(str(tokens.tokenizer_folder / "tokenizer.json"))
        by_source = [_examples(name, tokens, artifacts, backend) for name in setup.params.sources]
        return list(chain.from_iterable(islice(in_turn(by_source), count)))


def _examples(source: str, tokens: Tokens, artifacts: Path, backend: Any) -> Iterator[list[Example]]:
    """Yields each record's examples."""
    for entry, shard in zip(tokens.shards["train"], tokens.split("train"), strict=True):
        if entry["source"] != source:
            continue
        records = read_file(artifacts / "records" / "train" / f"{entry['name']}.parquet")
        for row, documents in groupby(range(len(shard.records)), shard.records.__getitem__):
            yield [_example(records[row], shard, each, tokens.prompt_weight, backend) for each in documents]


def _example(record: Record, shard: Shard, document: int, prompt_weight: float, backend: Any) -> Example:
    own = slice(*shard.bounds[document : document + 2])
    ids, mask = shard.tokens[own].tolist(), shard.mask[own].tolist()
    labels = [token if flag else UNTRAINED for token, flag in zip(ids, mask, strict=True)]
    is_good = None if shard.good is None else bool(shard.good[document])
    return Example(record.id, record.source, ids, labels, weighted_runs(ids, mask, prompt_weight, backend), is_good)
