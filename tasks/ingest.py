"""Stage 2: what the snapshot pinned, to filtered and deduplicated records in three splits.

This process reads the sources in chunks. Workers parse, filter and hash them into spool files. Once all
hashes are known, the workers write what is no duplicate as Parquet.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmloom.base import atomic
from lmloom.base.errors import NoRecords, UserError
from lmloom.base.parallel import Workers, worker_count
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, Converter, Task
from lmloom.data.duplicates import RecordFile, mark_duplicates, write_records
from lmloom.data.pins import unchanged
from lmloom.data.reading import CHUNK_BYTES, Chunk
from lmloom.data.sources import source_for
from lmloom.data.split import BUCKETS, Bucket
from lmloom.params.load import load
from lmloom.params.schema import IngestSettings, SplitSettings
from lmloom.params.sources import SourceSettings
from lmloom.params.validate import validate
from lmloom.tasks.stage import Context

_FILE_BYTES = 16 << 20
_FEW_TASKS = 8  # Fewer are done before a process has started.


@dataclass
class _Tally:
    """Accounts for every record of one source."""

    parts: list[Converted] = field(default_factory=list)
    rejected: int = 0
    first_rejection: str = ""
    filtered: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    seen: set[str] = field(default_factory=set)

    def figures(self) -> dict[str, int]:
        counts = sum((np.bincount(part.buckets, minlength=len(Bucket)) for part in self.parts), np.zeros(len(Bucket)))
        splits = {split: int(counts[BUCKETS[split]].sum()) for split in SPLITS}
        outcomes = {
            "kept": sum(splits.values()),
            "filtered": self.filtered.total(),
            "duplicate": int(counts[Bucket.DUPLICATE]),
            "rejected": self.rejected,
        }
        return {"read": sum(outcomes.values()), **outcomes, **splits}


def run(context: Context) -> str:
    pinned, workspace = context.pinned(), context.workspace
    folder, limits = workspace.artifacts / "records", validate(IngestSettings, pinned["ingest"])
    current = load(workspace.params_file)[0]
    sources = {name: validate(SourceSettings, source["settings"]) for name, source in pinned["sources"].items()}
    for name in sources.keys() & current.sources.keys():
        sources[name].s3 = current.sources[name].s3  # Operational, and so not pinned.
    for source in pinned["sources"].values():
        for file in source["filter_files"]:
            unchanged(file, workspace)

    spool, tallies = folder / ".spool", {name: _Tally() for name in sources}
    for name in (spool.name, *SPLITS):
        (folder / name).mkdir(parents=True)
    tasks = _tasks(sources, limits, spool, context)
    first = list(islice(tasks, _FEW_TASKS))
    is_small = len(first) < _FEW_TASKS and not any(each.python for one in sources.values() for each in one.filters)
    try:
        with Workers(Converter(sources, workspace.project), worker_count(current.ingest.workers, is_small)) as workers:
            _tally(workers.map(chain(first, tasks)), tallies, folder / "rejected.jsonl")
            for name, tally in tallies.items():
                _review(name, sources[name], tally, limits, context)
            _deduplicate(sources, tallies, context)
            for _ in workers.map(_record_files(tallies, folder), write_records):
                pass
    finally:
        atomic.remove(spool)
    return _report(tallies, context)


def _tasks(sources: dict[str, SourceSettings], limits: IngestSettings, spool: Path, context: Context) -> Iterator[Task]:
    pinned, numbers = context.pinned(), count()
    for name, settings in sources.items():
        reading = context.reading(name, settings, limits)
        parts = source_for(settings).read(reading, pinned["sources"][name]["pin"])
        if settings.evaluate_only:
            parts = {"test": parts.get("test") or chain.from_iterable(parts.values())}
        shares = replace(validate(SplitSettings, pinned["split"]), **{each: 0.0 for each in parts if each != "train"})
        for split, chunks in parts.items():
            for batch in _batches(_sampled(chunks, context) if context.sample else chunks):
                yield Task(name, split, shares, batch, spool / f"{next(numbers)}.arrow")


def _sampled(chunks: Iterable[Chunk], context: Context) -> Iterator[Chunk]:
    records = 0
    for chunk in chunks:
        yield chunk
        records += sum(1 for _ in chunk.items())
        if records >= (context.sample or 0):
            context.events.emit("sampled")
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


def _tally(results: Iterable[Converted], tallies: dict[str, _Tally], listing: Path) -> None:
    with listing.open("w", encoding="utf-8") as file:
        for result in results:
            tally = tallies[result.source]
            for location, reason in result.rejected:
                tally.first_rejection = tally.first_rejection or f"{location}: {reason}"
                file.write(json.dumps({"source": result.source, "location": location, "reason": reason}) + "\n")
            tally.rejected += len(result.rejected)
            tally.filtered += result.filtered
            tally.notes += result.notes
            tally.seen |= result.seen
            if result.size:
                tally.parts.append(replace(result, rejected=[]))


def _review(name: str, settings: SourceSettings, tally: _Tally, limits: IngestSettings, context: Context) -> None:
    read, events = tally.figures()["read"], context.events
    if tally.rejected:
        message = (
            f"sources.{name}: {tally.rejected:,} of {read:,} records were rejected. The first is "
            f"{tally.first_rejection}.{context.listed_in('records/rejected.jsonl')}"
        )
        if tally.rejected == read:
            raise UserError(message)
        if tally.rejected > max(limits.max_rejected * read, 1 if limits.max_rejected else 0):
            context.refuse(f"{message} Correct them, or raise ingest.max_rejected.")
        else:
            events.warn(message)
    for note, number in tally.notes.items():
        events.info(f"sources.{name}: {number:,} records {note}.")
    for reason, number in tally.filtered.items():
        say = events.info if tally.parts else events.warn
        say(f"sources.{name}: left out {number:,} of {read:,} records: {reason}.")
    named = [settings.fields.system, settings.fields.label, *(each.field for each in settings.filters)]
    for missing in dict.fromkeys(each for each in named if each and each not in tally.seen and tally.parts):
        events.warn(f"sources.{name}: no record has a value in the field `{missing}`. Check that name.")
    if not read:
        fix = 'Check its query, in which a date is {$date: "2026-01-31"}' if settings.mongo else "Check its files"
        events.warn(f"sources.{name} has no records. {fix}.")


def _deduplicate(sources: dict[str, SourceSettings], tallies: dict[str, _Tally], context: Context) -> None:
    parts = [part for tally in tallies.values() for part in tally.parts]
    if not parts:
        return
    sizes = [len(part.buckets) for part in parts]
    hashes, buckets = np.concatenate([part.hashes for part in parts]), np.concatenate([part.buckets for part in parts])
    for part, view in zip(parts, np.split(buckets, np.cumsum(sizes)[:-1]), strict=True):
        part.hashes, part.buckets = hashes[:0].copy(), view
    exempt = np.repeat([not sources[part.source].deduplicate for part in parts], sizes)
    if leaks := mark_duplicates(hashes, buckets, exempt):
        context.events.warn(
            f"With `deduplicate: false`, {leaks:,} train records have a copy in the test or validation split, so "
            "those figures will flatter the model."
        )


def _record_files(tallies: dict[str, _Tally], folder: Path) -> Iterator[RecordFile]:
    for name, tally in tallies.items():
        files: list[list[tuple[Path, np.ndarray]]] = [[]]
        size = 0
        for part in tally.parts:
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append((part.spool, part.buckets))
            size += part.size
        yield from (RecordFile(folder, f"{name}-{number:05d}.parquet", parts) for number, parts in enumerate(files))


def _report(tallies: dict[str, _Tally], context: Context) -> str:
    sources: dict[str, Any] = {name: tally.figures() for name, tally in tallies.items()}
    totals = {figure: sum(each[figure] for each in sources.values()) for figure in _Tally().figures()}
    counts = ", ".join(
        f"{totals[figure]:,} {figure}" for figure in totals if figure != "kept" and (totals[figure] or figure in SPLITS)
    )
    if not totals["train"]:
        if not totals["kept"]:
            reasons = sum((tally.filtered for tally in tallies.values()), Counter[str]()).most_common(1)
            fix = f"Check what left out most: {reasons[0][0]}" if reasons else "Check each source's path or query"
        elif totals["duplicate"]:
            fix = "Give train records that are not in the test or validation data"
        else:
            fix = "Add train records, or lower split.test and split.validation"
        raise NoRecords(f"sources: no record is left to train on ({counts}). {fix}.")
    if not totals["test"] and not context.sample:
        context.events.warn(
            "The test split is empty, so the model will be trained but neither measured nor promoted by "
            "the gate. Add records, or raise split.test."
        )
    context.write_metrics({**totals, "sources": sources})
    return counts
