"""Finds the records of a source that have one of some marks, by reading it as ingest does. It stores nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.data.convert import Converter, Task
from lmloom.data.forgetting import Sieve, hashed, id_of, marks_of_ids, marks_of_value
from lmloom.data.joining import joined
from lmloom.data.reading import Chunk, Reading
from lmloom.data.records import Filtered, Row
from lmloom.data.secrets import replace_secrets
from lmloom.data.sources import source_for
from lmloom.params.schema import SplitSettings
from lmloom.params.sources import FieldSettings
from lmloom.stored.forgotten import NOTHING, Forgotten


class Hit(NamedTuple):
    source: str
    ids: list[str]
    """Its own id, if it has one, in each form in which that may be stored."""
    marks: set[str]
    """Those of the wanted marks that it has."""
    contents: set[str]
    """The hashes of its content, before and after the filters and the replacing of secrets."""
    position: int | None = None
    """Among all the records that were read."""


def search_source(reading: Reading, wanted: Forgotten) -> Iterator[Hit]:
    """Searches every split of the source as it is now."""
    kind = source_for(reading.settings)
    for chunks in kind.read(reading, kind.pin(reading)).values():
        yield from search(reading, chunks, wanted)


def search(reading: Reading, chunks: Iterable[Chunk], wanted: Forgotten) -> Iterator[Hit]:
    """It starts no worker, since each would run a caller's script again."""
    searcher = _Searcher(reading, wanted)
    for chunk in joined(chunks, reading):
        yield from searcher.hits_in(chunk)


class _Collector(Sieve):
    """Takes each record out of ingest's hands, so that none is spooled."""

    def __init__(self) -> None:
        super().__init__(NOTHING)
        self.values: list[Any] = []
        self.rows: list[tuple[int, Row]] = []

    def check_value(self, source: str, names: FieldSettings, value: Any) -> None:
        self.values.append(value)

    def check_row(self, row: Row) -> None:
        self.rows.append((len(self.values) - 1, row))
        raise Filtered

    def take(self) -> list[tuple[Any, set[str]]]:
        """Returns each record since the last call, with the hashes of its content."""
        records = [(value, set[str]()) for value in self.values]
        if as_stored := [row for _, row in self.rows]:
            replace_secrets(as_stored, "")
        for (at, row), last in zip(self.rows, as_stored, strict=True):
            records[at][1].update(each.hex() for each in (row.key, row.digest, last.digest))
        self.values, self.rows = [], []
        return records


class _Searcher:
    def __init__(self, reading: Reading, wanted: Forgotten) -> None:
        self._source, self._names, self._wanted = reading.name, reading.settings.fields, wanted
        self._collector, self._positions = _Collector(), count()
        # A record that its own source filters out may have a copy in another.
        bare = replace(reading.settings, filters=[], fields=replace(self._names, label="", threshold=None))
        converter = partial(Converter, project=reading.workspace.project, keep_secrets=True, sieve=self._collector)
        self._converter, self._unfiltered = (converter({reading.name: each}) for each in (reading.settings, bare))
        self._with_preferences = converter({reading.name: reading.settings}, objective="kto")  # It reads pairs too.

    def hits_in(self, chunk: Chunk) -> Iterator[Hit]:
        source = self._source
        converted, records = self._converter(self._task(chunk)), self._collector.take()
        if converted.found.verdicts or converted.rejected:  # A record has other contents under `dpo` and `kto`.
            self._with_preferences(self._task(chunk))
            for (_, contents), (_, more) in zip(records, self._collector.take(), strict=True):
                contents.update(more)
        for rejection in converted.rejected:
            if rejection.id is not None and (marks := rejection.marks(source) & self._wanted):
                yield Hit(source, [rejection.id], marks, set())  # If it parses, it has a second hit with this id.
        for (value, contents), position in zip(records, self._positions, strict=False):
            ids = [form for each in id_of(value, self._names) for form in (each, hashed(each))]
            marks = marks_of_value(source, self._names, value) | marks_of_ids(source, [*ids[1:], *contents]) | contents
            if marks := marks & self._wanted:
                yield Hit(source, ids, marks, contents or self._contents_of(value), position)

    def _contents_of(self, value: Any) -> set[str]:
        self._unfiltered(self._task(Chunk("", 0, [(1, value)])))
        return self._collector.take()[0][1]

    def _task(self, chunk: Chunk) -> Task:
        return Task(self._source, "train", SplitSettings(), [chunk], Path())
