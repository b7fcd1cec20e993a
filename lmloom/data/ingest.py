"""Turns pinned sources into filtered, deduplicated records in three splits.

This process reads the sources in chunks. Workers parse, filter and hash them into spool files. Once all
hashes are known, the workers write what is no duplicate as Parquet.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.parallel import Workers, worker_count
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, Converter, Task
from lmloom.data.duplicates import RecordFile, mark_duplicates, write_records
from lmloom.data.guards import ENOUGH_RECORDS, cut_finer
from lmloom.data.reading import CHUNK_BYTES, Chunk, PinnedData, source_key
from lmloom.data.review import review
from lmloom.data.sources import source_for
from lmloom.data.tally import Tally
from lmloom.params.schema import IngestSettings, SplitSettings

_FILE_BYTES = 16 << 20
_FEW_TASKS = 8  # Fewer are done before a process has started.


def ingest(
    sources: list[PinnedData], split: SplitSettings, limits: IngestSettings, folder: Path, events: Events
) -> dict[str, Tally]:
    """Writes the records into the folder, and returns each source's account of them."""
    try:
        while not (tallies := _one_pass(sources, split, limits, folder, events)):
            pass
        return tallies
    finally:
        atomic.remove(folder / ".spool")


def _one_pass(
    sources: list[PinnedData], split: SplitSettings, limits: IngestSettings, folder: Path, events: Events
) -> dict[str, Tally] | None:
    """None if a source's `label` has turned out to be no verdict. Its settings then say so, for another pass."""
    atomic.remove(folder)
    for name in (".spool", *SPLITS):
        (folder / name).mkdir(parents=True)
    settings = {reading.name: reading.settings for reading, _ in sources}
    tallies = {reading.name: Tally(reading.name, reading.settings, limits, pin) for reading, pin in sources}
    tasks = _tasks(sources, tallies, split, folder / ".spool", events)
    first = list(islice(tasks, _FEW_TASKS))
    is_small = len(first) < _FEW_TASKS and not any(each.python for one in settings.values() for each in one.filters)
    converter = Converter(settings, sources[0].reading.workspace.project, keep_secrets=limits.keep_secrets)
    with Workers(converter, worker_count(limits.workers, is_small)) as workers:
        _count(workers.map(chain(first, tasks)), tallies, folder / "rejected.jsonl", events)
        if classes := [name for name, tally in tallies.items() if tally.labels.meaning() == "class"]:
            for name in classes:
                events.info(f"{source_key(name)}: `label` names a class, so no answer is left out for its label.")
                settings[name].fields.label = ""
            return None
        for tally in tallies.values():
            review(tally, folder / "rejected.jsonl", events)
        uncut = [part for tally in tallies.values() for part in _cut_guard(tally, events)]
        _deduplicate([*uncut, *(part for tally in tallies.values() for part in tally.parts)], tallies, events)
        for _ in workers.map(_record_files(tallies, folder), write_records):
            pass
    return tallies


def _tasks(
    sources: list[PinnedData], tallies: dict[str, Tally], shares: SplitSettings, spool: Path, events: Events
) -> Iterator[Task]:
    numbers = count()
    for reading, pin in sources:
        parts, tally = source_for(reading.settings).read(reading, pin), tallies[reading.name]
        if reading.settings.evaluate_only:
            parts = {"test": parts.get("test") or chain.from_iterable(parts.values())}
        own_shares = replace(shares, **{each: 0.0 for each in parts if each != "train"})
        for split, chunks in parts.items():
            try:
                for batch in _batches(_sampled(chunks, reading.sample, tally, events) if reading.sample else chunks):
                    yield Task(reading.name, split, own_shares, batch, spool / f"{next(numbers)}.arrow")
            except UserError as error:
                error.public = error.public or f"{reading.key()}: its data is damaged, or not in a form that is read."
                raise


def _sampled(chunks: Iterable[Chunk], wanted: int, tally: Tally, events: Events) -> Iterator[Chunk]:
    records = 0
    for chunk in chunks:
        yield chunk
        records += sum(1 for _ in chunk.items())
        if records >= wanted:
            tally.is_whole = False
            events.emit("sampled")
            return


def _batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """A folder of tiny files gives as few tasks as one large file does."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += chunk.size
        if size >= CHUNK_BYTES // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _count(results: Iterable[Converted], tallies: dict[str, Tally], listing: Path, events: Events) -> None:
    with listing.open("w", encoding="utf-8") as file:
        for result in results:
            tally = tallies[result.source]
            tally.add(result)
            is_hopeless = tally.is_hopeless() and not events.is_dry_run
            for location, reason in result.rejected[: 1000 if is_hopeless else None]:
                file.write(json.dumps({"source": result.source, "location": location, "reason": reason}) + "\n")
            if is_hopeless:
                raise UserError(
                    f"{tally.rejections('the first ')} The rest is not read. Correct them, or raise "
                    "ingest.max_rejected to more than their share.",
                    public=tally.rejection_count("the first "),
                )


def _cut_guard(tally: Tally, events: Events) -> list[Converted]:
    """Returns the parts that passages have replaced. A train record that copies one of their texts must still go."""
    whole, kept = tally.parts, tally.figures()["kept"]
    if not (tally.settings.evaluate_only and 0 < kept < ENOUGH_RECORDS and (passages := cut_finer(whole))):
        return []
    tally.parts = [passages]
    events.info(
        f"{source_key(tally.name)}: its records are too few to judge by, so they are cut into "
        f"{len(passages.placements)} passages."
    )
    return whole


def _deduplicate(parts: list[Converted], tallies: dict[str, Tally], events: Events) -> None:
    if not parts:
        return
    sizes = [len(part.placements) for part in parts]
    hashes = np.concatenate([part.hashes for part in parts])
    placements = np.concatenate([part.placements for part in parts])
    for part, view in zip(parts, np.split(placements, np.cumsum(sizes)[:-1]), strict=True):
        part.hashes, part.placements = hashes[:0].copy(), view
    exempt = np.repeat([not tallies[part.source].settings.deduplicate for part in parts], sizes)
    if leaks := mark_duplicates(hashes, placements, exempt):
        events.warn(
            f"With `deduplicate: false`, {leaks:,} train records have a copy in the test or validation split, so "
            "those figures will flatter the model."
        )


def _record_files(tallies: dict[str, Tally], folder: Path) -> Iterator[RecordFile]:
    for name, tally in tallies.items():
        files: list[list[tuple[Path, np.ndarray]]] = [[]]
        size = 0
        for part in tally.parts:
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append((part.spool, part.placements))
            size += part.size
        yield from (RecordFile(folder, f"{name}-{number:05d}.parquet", parts) for number, parts in enumerate(files))
