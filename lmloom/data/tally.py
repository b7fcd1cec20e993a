"""Accounts for every record of one source, and says what only all of them together can show."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lmloom.base.errors import did_you_mean
from lmloom.base.workspace import SPLITS
from lmloom.data.convert import Converted, needed_fields
from lmloom.data.labels import Labels
from lmloom.data.reading import source_key
from lmloom.data.split import PLACEMENTS, Placement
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
    parts: list[Converted] = field(default_factory=list)
    read: int = 0
    rejected: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    secrets: Counter[str] = field(default_factory=Counter)
    labels: Labels = field(default_factory=Labels)
    _first_rejection: str = ""
    _seen: set[str] = field(default_factory=set)
    _first_fields: list[str] = field(default_factory=list)

    def add(self, result: Converted) -> None:
        if result.rejected and not self.rejected:
            self._first_rejection = ": ".join(result.rejected[0])
        self.read += len(result.rejected) + result.filtered.total() + len(result.placements)
        self.rejected += len(result.rejected)
        self.filtered += result.filtered
        self.notes += result.notes
        self.secrets += result.secrets
        self.labels.update(result.labels)
        self._seen |= result.seen
        self._first_fields = self._first_fields or result.first_fields
        if result.size:
            self.parts.append(replace(result, rejected=[]))

    def figures(self) -> dict[str, int]:
        counts = sum(
            (np.bincount(part.placements, minlength=len(Placement)) for part in self.parts), np.zeros(len(Placement))
        )
        splits = {split: int(counts[PLACEMENTS[split]].sum()) for split in SPLITS}
        outcomes = {
            "kept": sum(splits.values()),
            "filtered": self.filtered.total(),
            "duplicate": int(counts[Placement.DUPLICATE]),
            "rejected": self.rejected,
        }
        return {"read": sum(outcomes.values()), **outcomes, **splits, "secrets": self.secrets.total()}

    def rejections(self, which: str = "") -> str:
        return f"{self.rejection_count(which)} The first is {self._first_rejection}."

    def rejection_count(self, which: str = "") -> str:
        """It quotes no record."""
        return f"{source_key(self.name)}: {self.rejected:,} of {which}{self.read:,} records were rejected."

    def has_too_many_rejected(self) -> bool:
        share = self.limits.max_rejected
        return self.rejected > max(share * self.read, 1 if share else 0)

    def is_hopeless(self) -> bool:
        """Whether to stop before the source's end. The larger its files, the more good records may still follow."""
        if self.rejected < _FEWEST_HOPELESS or not self.has_too_many_rejected():
            return False
        if self.rejected >= _MOST_HOPELESS or not self.settings.path:
            return self.rejected >= _MOST_HOPELESS
        size = sum(file["size"] for files in self.pin.values() for file in files)
        return self.rejected > self.limits.max_rejected * size / _SMALLEST_RECORD_BYTES

    def doubts(self) -> Iterator[str]:
        """Each is a reason to think that the settings do not do what was meant."""
        for name, key in needed_fields(self.settings).items():
            if self.read and name not in self._seen:
                near = f" {did_you_mean(name, self._first_fields)}" if self._first_fields else ""
                yield (
                    f"{source_key(self.name, key)}: no record has a field `{name}`.{near} Correct the name or, if "
                    f"every record may lack that field, set `fields.optional: [{name}]`."
                )
        if self.labels.meaning() == "unclear":
            yield (
                f"{source_key(self.name)}: its `label` could mark bad answers, or name a class. To leave out the "
                "answers whose label is 0 or false, set `fields.label: label`. To train on all of them, set "
                '`fields.label: ""`.'
            )
