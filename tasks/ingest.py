"""Stage 2: what the snapshot pinned, to filtered and deduplicated records in three splits.

This process reads the sources in chunks. Workers parse, filter and hash them into spool files. Once all
hashes are known, the workers write what is no duplicate as Parquet.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from lmloom.base import atomic
from lmloom.base.errors import NoRecords, UserError
from lmloom.base.parallel import Workers, worker_count
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, Converter, Task
from lmloom.data.copies import remove_run_copies
from lmloom.data.duplicates import RecordFile, mark_duplicates, write_records
from lmloom.data.guards import ENOUGH_RECORDS, cut_finer
from lmloom.data.pins import unchanged
from lmloom.data.reading import CHUNK_BYTES, Chunk
from lmloom.data.sources import source_for
from lmloom.data.tally import Tally
from lmloom.evaluation import guards
from lmloom.params.load import load
from lmloom.params.schema import IngestSettings, PublishSettings, SplitSettings
from lmloom.params.sources import SourceSettings
from lmloom.params.validate import validate
from lmloom.tasks.stage import Context

_FILE_BYTES = 16 << 20
_FEW_TASKS = 8  # Fewer are done before a process has started.


def run(context: Context) -> str:
    pinned, workspace = context.pinned(), context.workspace
    folder, limits = workspace.artifacts / "records", validate(IngestSettings, pinned["ingest"])
    current = load(workspace.params_file)[0]
    limits.workers = current.ingest.workers
    sources = {name: validate(SourceSettings, source["settings"]) for name, source in pinned["sources"].items()}
    for name in sources.keys() & current.sources.keys():
        sources[name].s3 = current.sources[name].s3  # Operational, and so not pinned.
    try:
        for source in pinned["sources"].values():
            for file in source["filter_files"]:
                unchanged(file, workspace)
        tallies = None
        while tallies is None:
            tallies = _ingest(sources, limits, folder, context)
    except UserError:  # The fix needs a new snapshot. After a fault that can pass, a retry needs this one's copies.
        remove_run_copies(workspace)
        raise
    finally:
        atomic.remove(folder / ".spool")
    remove_run_copies(workspace)
    if current.publish.promote == "gate":
        _require_guards(tallies, current.publish, context)
    return _report(tallies, context)


def _ingest(
    sources: dict[str, SourceSettings], limits: IngestSettings, folder: Path, context: Context
) -> dict[str, Tally] | None:
    """None if a source's `label` has turned out to be no verdict. `sources` then says so, for another pass."""
    atomic.remove(folder)
    for name in (".spool", *SPLITS):
        (folder / name).mkdir(parents=True)
    pins = context.pinned()["sources"]
    tallies = {name: Tally(name, settings, limits, pins[name]["pin"]) for name, settings in sources.items()}
    tasks = _tasks(tallies, limits, folder / ".spool", context)
    first = list(islice(tasks, _FEW_TASKS))
    is_small = len(first) < _FEW_TASKS and not any(each.python for one in sources.values() for each in one.filters)
    converter = Converter(sources, context.workspace.project, keep_secrets=limits.keep_secrets)
    with Workers(converter, worker_count(limits.workers, is_small)) as workers:
        _count(workers.map(chain(first, tasks)), tallies, folder / "rejected.jsonl", context)
        if classes := [name for name, tally in tallies.items() if tally.labels.meaning() == "class"]:
            for name in classes:
                context.events.info(f"sources.{name}: `label` names a class, so no answer is left out for its label.")
                sources[name].fields.label = ""
            return None
        for tally in tallies.values():
            _review(tally, context)
        uncut = [part for tally in tallies.values() for part in _cut_guard(tally, context)]
        _deduplicate([*uncut, *(part for tally in tallies.values() for part in tally.parts)], sources, context)
        for _ in workers.map(_record_files(tallies, folder), write_records):
            pass
    return tallies


def _tasks(tallies: dict[str, Tally], limits: IngestSettings, spool: Path, context: Context) -> Iterator[Task]:
    pinned, numbers = context.pinned(), count()
    for name, tally in tallies.items():
        reading = context.reading(name, tally.settings, limits)
        parts = source_for(tally.settings).read(reading, pinned["sources"][name]["pin"])
        if tally.settings.evaluate_only:
            parts = {"test": parts.get("test") or chain.from_iterable(parts.values())}
        shares = replace(validate(SplitSettings, pinned["split"]), **{each: 0.0 for each in parts if each != "train"})
        for split, chunks in parts.items():
            try:
                for batch in _batches(_sampled(chunks, tally, context) if context.sample else chunks):
                    yield Task(name, split, shares, batch, spool / f"{next(numbers)}.arrow")
            except UserError as error:
                error.public = error.public or f"sources.{name}: its data is damaged, or not in a form that is read."
                raise


def _sampled(chunks: Iterable[Chunk], tally: Tally, context: Context) -> Iterator[Chunk]:
    records = 0
    for chunk in chunks:
        yield chunk
        records += sum(1 for _ in chunk.items())
        if records >= (context.sample or 0):
            tally.is_whole = False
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


def _count(results: Iterable[Converted], tallies: dict[str, Tally], listing: Path, context: Context) -> None:
    with listing.open("w", encoding="utf-8") as file:
        for result in results:
            tally = tallies[result.source]
            tally.add(result)
            is_hopeless = tally.is_hopeless() and not context.sample
            for location, reason in result.rejected[: 1000 if is_hopeless else None]:
                file.write(json.dumps({"source": result.source, "location": location, "reason": reason}) + "\n")
            if is_hopeless:
                raise UserError(
                    f"{tally.rejections('the first ')} The rest is not read. Correct them, or raise "
                    "ingest.max_rejected to more than their share.",
                    public=tally.rejection_count("the first "),
                )


def _review(tally: Tally, context: Context) -> None:
    name, events = tally.name, context.events
    if tally.rejected:
        message = tally.rejections() + context.listed_in("records/rejected.jsonl")
        if tally.rejected == tally.read:
            raise UserError(message, public=tally.rejection_count())
        if tally.has_too_many_rejected():
            context.refuse(f"{message} Correct them, or raise ingest.max_rejected.", public=tally.rejection_count())
        else:
            events.warn(message, public=tally.rejection_count())
    for doubt in tally.doubts():
        if tally.is_whole:
            context.refuse(doubt, public=f"sources.{name}: its records do not fit its `fields` or `filters`.")
        else:
            events.warn(f"If all records are like the first {tally.read:,}, a run will stop: {doubt}")
    for note, number in tally.notes.items():
        events.info(f"sources.{name}: {number:,} records {note}.")
    for reason, number in () if any(tally.doubts()) else tally.filtered.items():
        say = events.info if tally.parts else events.warn
        say(f"sources.{name}: left out {number:,} of {tally.read:,} records: {reason}.")
    if tally.secrets:
        kinds = ", ".join(f"{kind}: {number:,}" for kind, number in sorted(tally.secrets.items()))
        events.info(f"sources.{name}: replaced secrets ({kinds}). The source itself still holds them.")
    if not tally.read:
        is_mongo = tally.settings.mongo
        fix = 'Check its query, in which a date is {$date: "2026-01-31"}' if is_mongo else "Check its files"
        events.warn(f"sources.{name} has no records. {fix}.", public=f"sources.{name} has no records.")


def _require_guards(tallies: dict[str, Tally], settings: PublishSettings, context: Context) -> None:
    """Now, and not after hours of training."""
    sizes = {name: each.figures()["kept"] for name, each in tallies.items() if each.settings.evaluate_only}
    for fault in guards.too_small(sizes, settings):
        message = (
            f"sources: {fault}. Give it more records or, to only report its figures, name it in publish.ignore_sources."
        )
        context.refuse(message, public=message)


def _cut_guard(tally: Tally, context: Context) -> list[Converted]:
    """Returns the parts that passages have replaced. A train record that copies one of their texts must still go."""
    whole, kept = tally.parts, tally.figures()["kept"]
    if not (tally.settings.evaluate_only and 0 < kept < ENOUGH_RECORDS and (passages := cut_finer(whole))):
        return []
    tally.parts = [passages]
    context.events.info(
        f"sources.{tally.name}: its records are too few to judge by, so they are cut into "
        f"{len(passages.placements)} passages."
    )
    return whole


def _deduplicate(parts: list[Converted], sources: dict[str, SourceSettings], context: Context) -> None:
    if not parts:
        return
    sizes = [len(part.placements) for part in parts]
    hashes, placements = (
        np.concatenate([part.hashes for part in parts]),
        np.concatenate([part.placements for part in parts]),
    )
    for part, view in zip(parts, np.split(placements, np.cumsum(sizes)[:-1]), strict=True):
        part.hashes, part.placements = hashes[:0].copy(), view
    exempt = np.repeat([not sources[part.source].deduplicate for part in parts], sizes)
    if leaks := mark_duplicates(hashes, placements, exempt):
        context.events.warn(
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


def _report(tallies: dict[str, Tally], context: Context) -> str:
    sources: dict[str, Any] = {name: tally.figures() for name, tally in tallies.items()}
    totals = {figure: sum(each[figure] for each in sources.values()) for figure in next(iter(sources.values()))}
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
        public = f"sources: no record is left to train on ({counts})."
        raise NoRecords(f"{public} {fix}.", public=public)
    if not totals["test"] and not context.sample:
        context.events.warn(
            "The test split is empty, so the model will be trained but neither measured nor promoted by "
            "the gate. Add records, or raise split.test.",
            public="The test split is empty.",
        )
    context.write_metrics({**totals, "sources": sources})
    return counts
