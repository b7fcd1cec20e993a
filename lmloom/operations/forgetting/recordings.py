"""The conversations that `lmloom serve` has recorded. They may be a source, but lmloom wrote them, so they go too."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lmloom.base.errors import LmloomError, explain
from lmloom.base.workspace import Workspace, nearby
from lmloom.data.containers import read_container
from lmloom.data.reading import CHUNK_BYTES, Reading
from lmloom.data.recordings import recording_of
from lmloom.data.search import search_source
from lmloom.operations.forgetting import Copy
from lmloom.params.schema import Params
from lmloom.params.serving import RecordSettings
from lmloom.params.sources import FieldSettings
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.served import ID


class Recordings:
    """The places that any of these params record in."""

    def __init__(self, all_params: Iterable[Params], scratch: Workspace) -> None:
        self._scratch, self._found = scratch, dict[str, tuple[RecordSettings, Reading]]()
        self._notes: list[str] = []
        for params in all_params:
            if record := params.serve.record:
                try:
                    self._add(record, params)
                except LmloomError as error:
                    self._notes.append(_unsearched(error))

    def _add(self, record: RecordSettings, params: Params) -> None:
        """A recording is read whole, under the name and with the group of its source."""
        if record.path and not any(self._scratch.resolve(record.path).glob("[!.]*")):
            return
        with recording_of(record, self._scratch) as recording:
            name = next((name for name, each in params.sources.items() if recording.is_read_by(each)), "")
            fields = FieldSettings(group=params.sources[name].fields.group if name else None)
            settings = replace(recording.source, fields=fields, keep_unrated=True)
            limit = params.ingest.max_record_bytes
            reading = Reading(name or "recorded", settings, self._scratch, limit, lambda message: None)
            self._found.setdefault(recording.place, (record, reading))

    def readings(self) -> list[Reading]:
        return [reading for _, reading in self._found.values()]

    def copies(self, forgotten: Forgotten) -> Iterator[Copy | str]:
        """Yields a sentence for each place that cannot be searched, and for each file that a person must clear."""
        yield from dict.fromkeys(self._notes)
        for place, (record, reading) in self._found.items():
            try:
                if ids := {each for hit in search_source(reading, forgotten) for each in hit.ids[:1]}:
                    yield Copy("recorded conversations", place, partial(self._remove, record, ids))
                    yield from self._about_other_files(record, reading, ids)
            except (LmloomError, OSError) as error:
                yield _unsearched(error)

    def _about_other_files(self, record: RecordSettings, reading: Reading, ids: set[str]) -> Iterator[str]:
        with recording_of(record, self._scratch) as recording:
            paths = recording.other_files(ids)
        for path in paths:
            if any(found[0] in ids for text in _texts_in(path, reading) for found in ID.finditer(text)):
                yield (
                    f"{nearby(path)} also holds the ids of these conversations, and lmloom does NOT change that file. "
                    "Delete their rows yourself."
                )

    def _remove(self, record: RecordSettings, ids: set[str]) -> None:
        with recording_of(record, self._scratch) as recording:
            recording.remove(ids)


def _texts_in(path: Path, reading: Reading) -> Iterator[str]:
    """Yields the file's lines and then its rows, since a workbook or a compressed file has no readable lines."""
    with path.open(encoding="utf-8", errors="replace") as lines:
        yield from lines
    if path.suffix != ".jsonl":
        file: io.BufferedReader = io.BufferedReader(io.FileIO(path), CHUNK_BYTES)
        with file, suppress(LmloomError):  # It need not be data.
            yield from (str(row) for chunk in read_container(file, path.name, reading) for _, row in chunk.items())


def _unsearched(error: Exception) -> str:
    return f"The conversations that `lmloom serve` has recorded were NOT searched. {explain(error)}"
