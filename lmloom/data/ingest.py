"""Turns pinned sources into filtered, deduplicated records in three splits.

This process reads the sources in chunks. Workers parse, filter and hash them into spool files. Once all
hashes are known, `leaks/` marks the held-out records that resemble train records, and the workers write what is no
duplicate as Parquet.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.parallel import Workers, batches, worker_count
from lmloom.base.plurals import plural
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, Converter, Task
from lmloom.data.forgetting import Sieve
from lmloom.data.guards import cut_finer
from lmloom.data.joining import joined
from lmloom.data.leaks import LISTING, Leaks
from lmloom.data.preferences import SFT
from lmloom.data.reading import CHUNK_BYTES, Chunk, PinnedData
from lmloom.data.sources import source_for
from lmloom.data.spool import deduplicate, write_records
from lmloom.data.tally import Tally, report_leaks, review
from lmloom.params.schema import IngestSettings, SplitSettings

_FILE_BYTES = 16 << 20
_TASK_BYTES = CHUNK_BYTES // 2  # A folder of tiny files gives as few tasks as one large file does.
_FEW_TASKS = 8  # Fewer are done before a process has started.


def ingest(
    sources: list[PinnedData],
    split: SplitSettings,
    limits: IngestSettings,
    folder: Path,
    events: Events,
    sieve: Sieve | None = None,
    objective: str = SFT,
) -> dict[str, Tally]:
    """Writes the records into the folder, and returns each source's account of them."""
    atomic.remove(folder)
    for name in (".spool", *SPLITS):
        (folder / name).mkdir(parents=True)
    settings = {reading.name: reading.settings for reading, _ in sources}
    tallies = {reading.name: Tally(reading.name, reading.settings, limits, pin) for reading, pin in sources}
    checkout = sources[0].reading.workspace.checkout
    converter = Converter(settings, checkout, keep_secrets=limits.keep_secrets, sieve=sieve, objective=objective)
    try:
        tasks = _tasks(sources, tallies, split, folder / ".spool", events)
        first = list(islice(tasks, _FEW_TASKS))
        is_small = len(first) < _FEW_TASKS and not any(each.python for one in settings.values() for each in one.filters)
        with Workers(converter, worker_count(limits.workers, is_small)) as workers:
            _count(workers.map(chain(first, tasks)), tallies, folder / "rejected.jsonl", events)
            if not (classes := [tally for tally in tallies.values() if tally.found.label_meaning() == "class"]):
                _write(list(tallies.values()), limits.near_duplicates, workers, folder, events, sieve)
                return tallies
    finally:
        atomic.remove(folder / ".spool")
    for tally in classes:  # Their labels were taken for verdicts, so the sources are read again.
        events.info(
            f"{tally.key}: the field `label` names a class and does not mark bad answers, so no answer is left out "
            "because of it."
        )
        tally.settings.fields.label = ""
    return ingest(sources, split, limits, folder, events, sieve, objective)


def _tasks(
    sources: list[PinnedData], tallies: dict[str, Tally], shares: SplitSettings, spool: Path, events: Events
) -> Iterator[Task]:
    numbers = count()
    for reading, pin in sources:
        parts, tally = source_for(reading.settings).read(reading, pin), tallies[reading.name]
        if reading.settings.evaluate_only:
            parts = {"test": parts.get("test") or chain.from_iterable(parts.values())}
        given: dict[str, Any] = {each: 0.0 for each in parts if each != "train"}
        own_shares = replace(shares, **given)
        for split, chunks in parts.items():
            chunks = _sampled(chunks, reading.sample, tally, events) if reading.sample else chunks
            try:
                for batch in batches(joined(chunks, reading), attrgetter("size"), _TASK_BYTES):
                    yield Task(reading.name, split, own_shares, batch, spool / f"{next(numbers)}.arrow")
            except UserError as error:
                error.public = (
                    error.public or f"{reading.key()}: the data is damaged, or is in a format that lmloom cannot read."
                )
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


def _count(results: Iterable[Converted], tallies: dict[str, Tally], listing: Path, events: Events) -> None:
    with listing.open("w", encoding="utf-8") as file:
        for result in results:
            tally = tallies[result.source]
            tally.add(result)
            is_hopeless = tally.is_hopeless() and not events.is_dry_run
            for location, reason, _ in result.rejected[: 1000 if is_hopeless else None]:
                file.write(json.dumps({"source": result.source, "location": location, "reason": reason}) + "\n")
            if is_hopeless:
                raise UserError(
                    f"{tally.rejections('the first ')} The rest of the source is not read. Correct the rejected "
                    "records, or raise ingest.max_rejected above their share.",
                    public=tally.rejection_count("the first "),
                )


def _write(
    tallies: list[Tally], similarity: float, workers: Workers, folder: Path, events: Events, sieve: Sieve | None
) -> None:
    """Reviews each source, and writes the spooled records that are no duplicates."""
    for tally in tallies:
        review(tally, folder / "rejected.jsonl", events)
    replaced = [part for tally in tallies for part in cut_finer(tally, events, sieve)]
    parts = [part for tally in tallies for part in tally.parts]
    leaks = Leaks(parts, similarity, workers) if parts and similarity else None
    if leaks and (together := leaks.keep_conversations_together()):
        events.info(
            f"{together:,} records are earlier or later parts of the same conversations. All the parts of a "
            "conversation stay in one split."
        )
    exempt = {tally.name for tally in tallies if not tally.settings.deduplicate}
    if parts and (copies := deduplicate(replaced + parts, exempt)) and not leaks:
        events.warn(
            f"With `deduplicate: false`, the test or validation split has a copy of {plural(copies, 'train record')}, "
            "so the metrics will make the model look better than it is."
        )
    if leaks:
        leaks.mark(folder)
        report_leaks(tallies, folder / LISTING, events)
    files = (
        (f"{tally.name}-{number:05d}.parquet", own)
        for tally in tallies
        for number, own in enumerate(list(batches(tally.parts, attrgetter("size"), _FILE_BYTES)) or [[]])
    )
    list(workers.map(files, partial(write_records, folder)))
