"""Accounts for every record of a source, tells the user what became of them, and stops a run that has lost too many."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from lmloom.base.errors import NoRecords, UserError, did_you_mean
from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, needed_fields
from lmloom.data.findings import Findings
from lmloom.data.reading import source_key
from lmloom.data.secrets import masked
from lmloom.data.split import PLACEMENTS, Placement
from lmloom.data.spool import SpoolFile
from lmloom.params.schema import IngestSettings
from lmloom.params.sources import SourceSettings
from lmloom.stored.metrics import IngestMetrics

_FEWEST_HOPELESS, _MOST_HOPELESS = 100_000, 1_000_000
_SMALLEST_RECORD_BYTES = 20


@dataclass
class Tally:
    name: str
    settings: SourceSettings
    limits: IngestSettings
    pin: Any
    is_whole: bool = True
    """False in a dry run that has read only the first records."""
    parts: list[SpoolFile] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    read: int = 0
    rejected: int = 0
    _first_rejection: str = ""

    @property
    def key(self) -> str:
        return source_key(self.name)

    def add(self, result: Converted) -> None:
        if result.rejected and not self.rejected:
            self._first_rejection = f"{result.rejected[0].location}: {result.rejected[0].reason}"
        self.read += len(result.rejected) + result.found.filtered.total()
        self.rejected += len(result.rejected)
        self.found.update(result.found)
        if result.part:
            self.read += len(result.part.placements)
            self.parts.append(result.part)

    def figures(self) -> dict[str, int]:
        counts = sum(
            (np.bincount(part.placements, minlength=len(Placement)) for part in self.parts), np.zeros(len(Placement))
        )
        splits = {split: int(counts[PLACEMENTS[split]].sum()) for split in SPLITS}
        outcomes = {
            "kept": sum(splits.values()),
            "filtered": self.found.filtered.total(),
            "duplicate": int(counts[Placement.DUPLICATE]),
            "rejected": self.rejected,
        }
        among_kept = {
            "near_duplicates": sum(part.noted["near_copy"] for part in self.parts),
            "secrets": self.found.secrets.total(),
            "email_addresses": self.found.personal["email"],
            "phone_numbers": self.found.personal["phone"],
        }
        return {"read": sum(outcomes.values()), **outcomes, **splits, **among_kept}

    def rejections(self, which: str = "") -> str:
        return f"{self.rejection_count(which)} The first rejected record is {self._first_rejection}."

    def rejection_count(self, which: str = "") -> str:
        """Says how many records were rejected, and quotes none."""
        return (
            f"{self.key}: {self.rejected:,} of {which}{plural(self.read, 'record')} "
            f"{'was' if self.rejected == 1 else 'were'} rejected."
        )

    def has_too_many_rejected(self) -> bool:
        share = self.limits.max_rejected
        return self.rejected > max(share * self.read, 1 if share else 0)

    def is_hopeless(self) -> bool:
        """Whether to stop before the source's end. The larger its files, the more good records may still follow."""
        if self.rejected < _FEWEST_HOPELESS or not self.has_too_many_rejected():
            return False
        size = sum(file["size"] for files in self.pin.values() for file in files) if self.settings.path else sys.maxsize
        return self.rejected >= min(self.limits.max_rejected * size / _SMALLEST_RECORD_BYTES, _MOST_HOPELESS)

    def doubts(self) -> Iterator[str]:
        """Yields each reason to think that the settings do not do what was meant."""
        for name, key in needed_fields(self.settings).items():
            if self.read and name not in self.found.seen:
                near = f" {did_you_mean(name, sorted(self.found.fields))}" if self.found.fields else ""
                yield (
                    f"{source_key(self.name, key)}: no record has a field `{name}`.{near} Correct the name. If the "
                    f"field may be missing from every record, set `fields.optional: [{name}]`."
                )
        if self.found.label_meaning() == "unclear":
            yield (
                f"{self.key}: the field `label` could mark bad answers, or name a class. To leave out the answers "
                "whose label is 0 or false, set `fields.label: label`. To train on all the answers, set "
                '`fields.label: ""`.'
            )


def review(tally: Tally, rejected_file: Path, events: Events) -> None:
    """Reports on one source."""
    key, found = tally.key, tally.found
    if tally.rejected:
        message = tally.rejections() + events.listed_in(rejected_file)
        if tally.rejected == tally.read:
            raise UserError(message, public=tally.rejection_count())
        if tally.has_too_many_rejected():
            events.refuse(
                f"{message} Correct the rejected records, or raise ingest.max_rejected.", public=tally.rejection_count()
            )
        else:
            events.warn(message, public=tally.rejection_count())
    for doubt in tally.doubts():
        if tally.is_whole:
            events.refuse(doubt, public=f"{key}: the records do not fit the source's `fields` or `filters`.")
        else:
            events.warn(f"If all records are like the first {tally.read:,}, a run will stop: {doubt}")
    for note, number in found.notes.items():
        events.info(f"{key}: {number:,} records {note}.")
    for reason, number in () if any(tally.doubts()) else found.filtered.items():
        message = f"{key}: left out {number:,} of {plural(tally.read, 'record')}: {reason}."
        events.emit("info" if tally.parts else "warning", message, about=reason if events.is_dry_run else "")
    if found.secrets:
        kinds = ", ".join(f"{kind}: {number:,}" for kind, number in sorted(found.secrets.items()))
        events.info(f"{key}: replaced secrets ({kinds}). The source itself still holds the secrets.")
    if personal := found.personal:
        counts = f"e-mail addresses: {personal['email']:,}, phone numbers: {personal['phone']:,}"
        fix = f"To remove this data, add `{{redact: [{', '.join(sorted(personal))}]}}` to {key}.filters."
        events.info(f"{key}: the records hold personal data ({counts}), which a model can learn. {fix}")
    if found.passed_over and events.is_dry_run:
        names = ", ".join(sorted(masked(str(name))[:40] for name in found.passed_over)[:40])
        events.emit("info", f"{key}: these fields are ignored as metadata: {names}.", about="metadata")
    if not tally.read:
        is_mongo = tally.settings.mongo
        fix = (
            'Check the source\'s query. A date in a query is written as {$date: "2026-01-31"}'
            if is_mongo
            else "Check the source's files"
        )
        events.warn(f"{key} has no records. {fix}.", public=f"{key} has no records.")


def report_leaks(tallies: list[Tally], listing: Path, events: Events) -> None:
    """Says how many held-out records each source has lost as near copies, and warns if that is most of them."""
    for tally in tallies:
        counts = tally.figures()
        if leaks := counts["near_duplicates"]:
            held_out = counts["test"] + counts["validation"]
            message = (
                f"{tally.key}: {leaks:,} of {held_out:,} held-out records are near copies of a train record, or the "
                f"beginning of a train record, so no model is judged on them.{events.listed_in(listing)}"
            )
            if 2 * leaks > held_out:
                message += " Add more varied records, or raise ingest.near_duplicates if these are not copies."
                events.warn(message, public=message)
            else:
                events.emit("info", message, public=message)


def metrics_of(tallies: dict[str, Tally], events: Events) -> IngestMetrics:
    """Adds the sources up. Raises `NoRecords` if there is nothing to train on."""
    sources = {name: tally.figures() for name, tally in tallies.items()}
    totals = {figure: sum(each[figure] for each in sources.values()) for figure in next(iter(sources.values()))}
    if not totals["train"]:
        if not totals["kept"]:
            reasons = sum((tally.found.filtered for tally in tallies.values()), Counter[str]()).most_common(1)
            fix = (
                f"The commonest reason for leaving records out: {reasons[0][0]}"
                if reasons
                else "Check each source's path or query"
            )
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
    return ", ".join(f"{counts[name]:,} {name.replace('_', ' ')}" for name in shown)
