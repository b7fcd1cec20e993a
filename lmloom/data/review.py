"""Tells the user what became of the records, and stops a run that has lost too many."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from lmloom.base.errors import NoRecords, UserError
from lmloom.base.events import Events
from lmloom.base.workspace import SPLITS
from lmloom.data.tally import Tally
from lmloom.stored.metrics import IngestMetrics


def review(tally: Tally, rejected_file: Path, events: Events) -> None:
    """Reports on one source."""
    key, found = tally.key, tally.found
    if tally.rejected:
        message = tally.rejections() + events.listed_in(rejected_file)
        if tally.rejected == tally.read:
            raise UserError(message, public=tally.rejection_count())
        if tally.has_too_many_rejected():
            events.refuse(f"{message} Correct them, or raise ingest.max_rejected.", public=tally.rejection_count())
        else:
            events.warn(message, public=tally.rejection_count())
    for doubt in tally.doubts():
        if tally.is_whole:
            events.refuse(doubt, public=f"{key}: its records do not fit its `fields` or `filters`.")
        else:
            events.warn(f"If all records are like the first {tally.read:,}, a run will stop: {doubt}")
    for note, number in found.notes.items():
        events.info(f"{key}: {number:,} records {note}.")
    for reason, number in () if any(tally.doubts()) else found.filtered.items():
        say = events.info if tally.parts else events.warn
        say(f"{key}: left out {number:,} of {tally.read:,} records: {reason}.")
    if found.secrets:
        kinds = ", ".join(f"{kind}: {number:,}" for kind, number in sorted(found.secrets.items()))
        events.info(f"{key}: replaced secrets ({kinds}). The source itself still holds them.")
    if not tally.read:
        is_mongo = tally.settings.mongo
        fix = 'Check its query, in which a date is {$date: "2026-01-31"}' if is_mongo else "Check its files"
        events.warn(f"{key} has no records. {fix}.", public=f"{key} has no records.")


def metrics_of(tallies: dict[str, Tally], events: Events) -> IngestMetrics:
    """Adds the sources up. Raises `NoRecords` if there is nothing to train on."""
    sources = {name: tally.figures() for name, tally in tallies.items()}
    totals = {figure: sum(each[figure] for each in sources.values()) for figure in next(iter(sources.values()))}
    if not totals["train"]:
        if not totals["kept"]:
            reasons = sum((tally.found.filtered for tally in tallies.values()), Counter[str]()).most_common(1)
            fix = f"Check what left out most: {reasons[0][0]}" if reasons else "Check each source's path or query"
        elif totals["duplicate"]:
            fix = "Give train records that are not in the test or validation data"
        else:
            fix = "Add train records, or lower split.test and split.validation"
        public = f"sources: no record is left to train on ({in_words(totals)})."
        raise NoRecords(f"{public} {fix}.", public=public)
    if not totals["test"] and not events.is_dry_run:
        events.warn(
            "The test split is empty, so the model will be trained but neither measured nor promoted by "
            "the gate. Add records, or raise split.test.",
            public="The test split is empty.",
        )
    return cast(IngestMetrics, {**totals, "sources": sources})


def in_words(counts: Mapping[str, object]) -> str:
    shown = (name for name in counts if name not in ("kept", "sources") and (counts[name] or name in SPLITS))
    return ", ".join(f"{counts[name]:,} {name}" for name in shown)
