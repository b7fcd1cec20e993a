"""Stage 2: what the snapshot pinned, to deduplicated records in three splits."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.workspace import SPLITS
from lmloom.data.formats import content_of, key_text, lookup, required
from lmloom.data.records import BadRecord, Filtered, Item, Record, RecordWriter, read_split
from lmloom.data.sources import source_for
from lmloom.data.split import split_of
from lmloom.params.schema import IngestSettings, SourceSettings, SplitSettings
from lmloom.params.validate import validate
from lmloom.tasks.stage import Context

_GIVEN_TEST = "given-test"
# Of duplicates the first copy stays, so the held-out ones come first.
_BY_PRECEDENCE = {_GIVEN_TEST: "test", "test": "test", "validation": "validation", "train": "train"}


@dataclass
class _Tally:
    """Accounts for every record of one source."""

    read: int = 0
    duplicate: int = 0
    rejected: int = 0
    first_rejection: str = ""
    held_out_by_source: bool = False
    filtered: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)

    def figures(self) -> dict[str, int]:
        return {
            "read": self.read,
            "kept": self.kept.total(),
            "filtered": self.filtered.total(),
            "duplicate": self.duplicate,
            "rejected": self.rejected,
            **{split: self.kept[split] for split in SPLITS},
        }


def run(context: Context) -> str:
    pinned, folder = context.pinned(), context.workspace.artifacts / "records"
    shares, limits = validate(SplitSettings, pinned["split"]), validate(IngestSettings, pinned["ingest"])
    tallies = {name: _Tally() for name in pinned["sources"]}
    spool = folder / ".spool"
    spool.mkdir(parents=True)
    try:
        with (folder / "rejected.jsonl").open("w", encoding="utf-8") as rejected:
            for name, source in pinned["sources"].items():
                settings = validate(SourceSettings, source["settings"])
                parts = source_for(settings).read(name, settings, source["pin"], context.workspace)
                _spool_source(name, settings, parts, shares, spool / name, tallies[name], rejected)
                _review(name, tallies[name], limits, folder / "rejected.jsonl", context.events)
        _deduplicate(spool, folder, tallies)
    finally:
        atomic.remove(spool)

    sources = {name: tally.figures() for name, tally in tallies.items()}
    totals = {figure: sum(each[figure] for each in sources.values()) for figure in _Tally().figures()}
    counts = ", ".join(
        f"{totals[figure]:,} {figure}" for figure in totals if figure != "kept" and (totals[figure] or figure in SPLITS)
    )
    if not totals["train"]:
        if not totals["kept"]:
            fix = "Check each source's path or query"
        elif totals["duplicate"] or any(tally.held_out_by_source for tally in tallies.values()):
            fix = "Give train records that are not in the test or validation data"
        else:
            fix = "Add records, or lower split.test and split.validation"
        raise UserError(f"sources: no record is left to train on ({counts}). {fix}.")
    if not totals["test"]:
        context.events.warn(
            "The test split is empty, so the model will be trained but neither measured nor promoted by "
            "the gate. Add records, or raise split.test."
        )
    context.write_metrics({**totals, "sources": sources})
    return counts


def _spool_source(
    name: str,
    settings: SourceSettings,
    parts: dict[str, Iterable[Item]],
    shares: SplitSettings,
    spool: Path,
    tally: _Tally,
    rejected: TextIO,
) -> None:
    """Sorts one source's records into their splits, duplicates and all."""
    tally.held_out_by_source = set(parts) != {"train"}
    shares = replace(shares, **{split: 0.0 for split in parts if split != "train"})
    writers = {bucket: RecordWriter(spool / bucket, name) for bucket in _BY_PRECEDENCE}
    for given, items in parts.items():
        for location, value in items:
            tally.read += 1
            try:
                record, key = _record(name, settings, value)
            except Filtered as reason:
                tally.filtered[str(reason)] += 1
            except BadRecord as reason:
                tally.rejected += 1
                tally.first_rejection = tally.first_rejection or f"{location}: {reason}"
                rejected.write(json.dumps({"source": name, "location": location, "reason": str(reason)}) + "\n")
            else:
                bucket = split_of(key, shares) if given == "train" else _GIVEN_TEST if given == "test" else given
                writers[bucket].add(record)
    for writer in writers.values():
        writer.close()


def _record(source: str, settings: SourceSettings, value: Any) -> tuple[Record, str]:
    """The record, and the key that decides its split: its group, else its id, else its content."""
    content, names = content_of(value, settings), settings.fields
    declared = required(value, names.id, "id") if names.id else lookup(value, "_id") if settings.mongo else None
    group = required(value, names.group, "group") if names.group else None
    try:
        digest = content.digest()
        identity = digest if declared is None else key_text(declared)
        key = identity if group is None else key_text(group)
        (identity + key).encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds bytes that are not UTF-8. Save the file as UTF-8") from None
    return Record(identity, digest, source, content.text, content.messages, content.tools), key


def _review(name: str, tally: _Tally, limits: IngestSettings, listing: Path, events: Events) -> None:
    if tally.rejected:
        message = (
            f"sources.{name}: {tally.rejected:,} of {tally.read:,} records were rejected. The first is "
            f"{tally.first_rejection}. All are listed in {listing}."
        )
        if tally.rejected == tally.read:
            raise UserError(message)
        if tally.rejected > max(limits.max_rejected * tally.read, 1 if limits.max_rejected else 0):
            raise UserError(f"{message} Correct them, or raise ingest.max_rejected.")
        events.warn(message)
    for reason, count in tally.filtered.items():
        events.info(f"sources.{name}: left out {count:,} of {tally.read:,} records: {reason}.")
    if not tally.read:
        events.warn(f"sources.{name} has no records. Check its path or query.")


def _deduplicate(spool: Path, folder: Path, tallies: dict[str, _Tally]) -> None:
    """A given test split is never thinned, so that its figures compare with published ones."""
    seen: set[int] = set()
    for split in reversed(SPLITS):
        writers = {name: RecordWriter(folder / split, name) for name in tallies}
        for bucket in (bucket for bucket, target in _BY_PRECEDENCE.items() if target == split):
            for name, tally in tallies.items():
                for record in read_split(spool / name / bucket):
                    digest = int(record.hash, 16)
                    if digest in seen and bucket != _GIVEN_TEST:
                        tally.duplicate += 1
                    else:
                        seen.add(digest)
                        writers[name].add(record)
                        tally.kept[split] += 1
        for writer in writers.values():
            writer.close()
