"""The marks by which a forgotten record is known, and the sieve that keeps it out of ingest.

A mark is a hash: of an id, of an id in one source, of a group, or of a record's content. All but the first are
also the keys by which a version remembers what it was trained on. No mark may ever change, or a record would come back.
"""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from lmloom.data.fields import key_text, lookup, own_id
from lmloom.data.findings import Findings
from lmloom.data.records import BadRecord, Filtered, Row
from lmloom.params.sources import FieldSettings
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.served import CONVERSATION

REASON = "it has been forgotten"


class RejectedRecord(NamedTuple):
    location: str
    reason: str
    id: str | None
    """A document that cannot even be parsed is still known by its `_id`."""

    def marks(self, source: str) -> set[str]:
        return marks_of_ids(source, [] if self.id is None else [self.id])


def hashed(text: str) -> str:
    """A group as records hold it, and so an id that has a secret or an address in it."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def id_in(source: str, identity: str) -> str:
    return hashed(f"{source}\0{identity}")


def id_anywhere(identity: str) -> str:
    return hashed(f"\0id\0{identity}")


def group_mark(stored_group: str) -> str:
    return hashed(f"\0group\0{stored_group}")


def marks_of_ids(source: str, identities: Iterable[str]) -> set[str]:
    return {mark for each in identities for mark in (id_anywhere(each), id_in(source, each))}


def id_of(value: Any, names: FieldSettings) -> list[str]:
    """The id of a record as its source gives it, if it has one."""
    return _as_text(own_id(value, names.id))


def marks_of_value(source: str, names: FieldSettings, value: Any) -> set[str]:
    """The marks of a record's id and group, which need no content. A recorded conversation's group is its `user`."""
    group = names.group or ("user" if isinstance(value, dict) and CONVERSATION in value else None)
    groups = _as_text(lookup(value, group)) if group else []
    return marks_of_ids(source, id_of(value, names)) | {group_mark(hashed(each)) for each in groups}


def _as_text(value: Any) -> list[str]:
    with suppress(BadRecord):
        return [] if value is None else [key_text(value)]
    return []


class Sieve:
    """Ingest shows it each record three times. What it holds back counts as filtered."""

    def __init__(self, forgotten: Forgotten) -> None:
        self._forgotten = forgotten

    @classmethod
    def of(cls, forgotten: Forgotten) -> "Sieve | None":
        """Returns None if nothing has been forgotten, so that ingest spends no time on it."""
        return cls(forgotten) if forgotten else None

    def check_value(self, source: str, names: FieldSettings, value: Any) -> None:
        """Before a filter sees the record, or a rejection can quote it."""
        if not self._forgotten.isdisjoint(marks_of_value(source, names, value)):
            raise Filtered(REASON)

    def check_row(self, row: Row) -> None:
        """While the row's key is still that of its content before any filter."""
        if row.digest.hex() in self._forgotten or row.key.hex() in self._forgotten:
            raise Filtered(REASON)

    def sift(
        self, source: str, rows: list[Row], rejected: list[RejectedRecord], found: Findings
    ) -> tuple[list[Row], list[RejectedRecord]]:
        """At the end, when each row is as it will be stored. Returns what stays."""
        kept = [row for row in rows if not self._holds_back(source, row)]
        listed = [each for each in rejected if self._forgotten.isdisjoint(each.marks(source))]
        if count := len(rows) + len(rejected) - len(kept) - len(listed):
            found.filtered[REASON] += count
        return kept, listed

    def _holds_back(self, source: str, row: Row) -> bool:
        marks = marks_of_ids(source, [row.id] if row.id else [])
        return row.digest.hex() in self._forgotten or not self._forgotten.isdisjoint(marks)
