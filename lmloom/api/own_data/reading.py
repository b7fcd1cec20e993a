"""Reads the start of the user's data with the pipeline's own readers: first as rows, and then as finished records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from lmloom.base.events import Event, Events
from lmloom.base.workspace import Workspace
from lmloom.data.containers.tables import UnknownColumns
from lmloom.data.fields import Fields, on_one_line
from lmloom.data.ingest import ingest
from lmloom.data.joining import joined
from lmloom.data.reading import Chunk, PinnedData, Reading
from lmloom.data.records import Record, read_split
from lmloom.data.sources import pin_now, source_for
from lmloom.data.tally import metrics_of
from lmloom.params.schema import Params
from lmloom.params.sources import SourceSettings
from lmloom.stored.metrics import IngestMetrics

_MOST_ROWS, _MOST_BYTES = 10_000, 8 << 20  # Of each split. The chunk in which a limit is reached is still read.


@dataclass
class DataSample:
    values: list[Any] = field(default_factory=list)
    """Each is a JSON value, or a BadRecord."""
    splits: list[str] = field(default_factory=list)
    """The splits that the data brings, such as a `test.csv` beside a `train.csv`."""
    cut_after: int | None = None
    """The number of rows after which reading stopped, or None if the sample is all of the data."""

    @property
    def rows(self) -> list[Fields]:
        return [each for each in self.values if isinstance(each, dict)]

    @property
    def columns(self) -> list[str]:
        return [on_one_line(str(name)) for name in dict.fromkeys(chain.from_iterable(self.rows))]


class IngestedSample(NamedTuple):
    """What ingest makes of a sample."""

    counts: IngestMetrics
    train: list[Record]
    judged: int
    """How many test records the gate could use."""
    events: list[Event]


def read_sample(settings: SourceSettings, params: Params, scratch: Workspace) -> DataSample:
    (reading, pin), sample = _pinned(settings, params, scratch, Events("ingest", lambda event: None), 1), DataSample()
    for split, chunks in source_for(settings).read(reading, pin).items():
        sample.splits.append(split)
        for chunk in joined(_first(chunks, sample), reading):
            sample.values += (value for _, value in chunk.items())
    return sample


def read_any_table(settings: SourceSettings, params: Params, scratch: Workspace) -> DataSample:
    """The readers find a header by a column that they are told of, so it names a column of the likeliest header."""
    try:
        return read_sample(settings, params, scratch)
    except UnknownColumns as error:
        names = replace(settings.fields, text=max(error.columns, key=len, default=None))
        return read_sample(replace(settings, fields=names), params, scratch)


def try_ingest(params: Params, sample: DataSample, scratch: Workspace) -> IngestedSample:
    reported, folder = list[Event](), scratch.artifacts / "records"
    events = Events("ingest", reported.append, is_dry_run=True)
    source = _pinned(params.sources["data"], params, scratch, events, sample.cut_after or 1 << 60)
    limits = replace(params.ingest, workers=1)
    tallies = ingest([source], params.split, limits, folder, events, objective=params.train.objective)
    counts = metrics_of(tallies, events)
    judged = sum(record.near_copy is None for record in read_split(folder / "test"))
    return IngestedSample(counts, list(read_split(folder / "train")), judged, reported)


def _pinned(settings: SourceSettings, params: Params, scratch: Workspace, events: Events, rows: int) -> PinnedData:
    """A reading with a limit on its `rows` hashes no file."""
    reading = Reading("data", settings, scratch, params.ingest.max_record_bytes, events.warn, rows, events.info)
    return pin_now(reading)


def _first(chunks: Iterable[Chunk], sample: DataSample) -> Iterator[Chunk]:
    rows = size = 0
    for chunk in chunks:
        if rows >= _MOST_ROWS or size >= _MOST_BYTES:
            sample.cut_after = max(sample.cut_after or 0, rows)
            return
        yield chunk
        rows, size = rows + sum(1 for _ in chunk.items()), size + chunk.size
