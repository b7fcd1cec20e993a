"""Accounts for every record of one source, and says what only all of them together can show."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lmloom.base.errors import did_you_mean
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, needed_fields
from lmloom.data.findings import Findings
from lmloom.data.reading import source_key
from lmloom.data.split import PLACEMENTS, Placement
from lmloom.data.spool import Part
from lmloom.params.schema import IngestSettings
from lmloom.params.sources import SourceSettings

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
    parts: list[Part] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)
    read: int = 0
    rejected: int = 0
    _first_rejection: str = ""

    @property
    def key(self) -> str:
        return source_key(self.name)

    def add(self, result: Converted) -> None:
        if result.rejected and not self.rejected:
            self._first_rejection = ": ".join(result.rejected[0])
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
        return {"read": sum(outcomes.values()), **outcomes, **splits, "secrets": self.found.secrets.total()}

    def rejections(self, which: str = "") -> str:
        return f"{self.rejection_count(which)} The first is {self._first_rejection}."

    def rejection_count(self, which: str = "") -> str:
        """Says how many records were rejected, and quotes none."""
        return f"{self.key}: {self.rejected:,} of {which}{self.read:,} records were rejected."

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
                    f"{source_key(self.name, key)}: no record has a field `{name}`.{near} Correct the name or, if "
                    f"every record may lack that field, set `fields.optional: [{name}]`."
                )
        if self.found.label_meaning() == "unclear":
            yield (
                f"{self.key}: its `label` could mark bad answers, or name a class. To leave out the "
                "answers whose label is 0 or false, set `fields.label: label`. To train on all of them, set "
                '`fields.label: ""`.'
            )
