"""A record on its way through the filters, and those that only keep or drop it: by length, turns, regex or field."""

import json
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from itertools import product
from typing import Any

from lmloom.data.fields import ClassName, has_field, lookup, parsed, plain, truth
from lmloom.data.formats import Shapes
from lmloom.data.joining import Turns
from lmloom.data.records import BadRecord, Content, Filtered

_CONTENT_RULES: dict[str, Callable[[Content, Any], bool]] = {
    "min_chars": lambda content, least: sum(map(len, _texts(content))) >= least,
    "max_chars": lambda content, most: sum(map(len, _texts(content))) <= most,
    "min_turns": lambda content, least: _turns(content, least) >= least,
    "max_turns": lambda content, most: _turns(content, most) <= most,
    "matches": lambda content, pattern: any(re.search(pattern, text) for text in _texts(content)),
    "excludes": lambda content, pattern: not any(re.search(pattern, text) for text in _texts(content)),
}
# Each gets the field's values: none if it is missing or null, and several if it is a list.
_FIELD_RULES: dict[str, Callable[[list[Any], Any], bool]] = {
    "equals": lambda values, wanted: _among(values, [wanted]),
    "not_equals": lambda values, unwanted: not _among(values, [unwanted]),
    "one_of": lambda values, wanted: _among(values, wanted),
    "none_of": lambda values, unwanted: not _among(values, unwanted),
    "min": lambda values, least: any(operator.ge(*_alike(value, least)) for value in values),
    "max": lambda values, most: any(operator.le(*_alike(value, most)) for value in values),
    "exists": lambda values, wanted: bool(values) == wanted,
    "matches": lambda values, pattern: any(re.search(pattern, str(value)) for value in values),
    "excludes": lambda values, pattern: not any(re.search(pattern, str(value)) for value in values),
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d)")


class Draft:
    """A record whose content is read on first use, so that a field test can drop a record that has no content."""

    def __init__(self, value: Any, shapes: Shapes) -> None:
        self.shapes = shapes
        self.row = shapes.as_row(value)
        self.original: Content | None = None
        """The content before any filter, which decides the split. None if only a filter could make sense of it."""
        self.redacted: list[str] = []

    @cached_property
    def content(self) -> Content:
        self.original = self.shapes.content(self.row)
        return self.original


def rule(key: str, wanted: Any, field: str | None, *, in_turns: bool = False) -> Callable[[Draft], None]:
    """Builds one filter. With `in_turns`, each turn has fields of its own, and any turn can rule the record out."""
    rules_out = key in ("not_equals", "none_of", "excludes") or (key == "exists" and not wanted)

    def test_content(draft: Draft) -> None:
        if not _CONTENT_RULES[key](draft.content, wanted):
            raise Filtered(_named(key, wanted))

    def test_field(draft: Draft) -> None:
        name, seen = str(field), draft.shapes.found.seen
        has_rows = rules_out and (in_turns or isinstance(draft.row, Turns))
        rows = [draft.row, *(draft.row.get("messages") or [])] if has_rows else [draft.row]
        values = [value for row in rows for value in _values(plain(lookup(row, name)))]
        if name not in seen and any(has_field(row, name) for row in rows):
            seen.add(name)
        if key == "exists" and wanted and _is_unusably_blank(values, draft):
            values = []
        try:
            passes = _FIELD_RULES[key](values, wanted)
        except (TypeError, ValueError):
            kind = "an ISO date, such as 2026-01-31" if _is_date(plain(wanted)) else "a plain number, such as 1200.5"
            raise BadRecord(f"{_named(key, wanted, field)} needs `{field}` to be {kind}") from None
        if not passes:
            raise Filtered(_named(key, wanted, field) if values else for_lack_of(name, key, wanted))

    return test_field if field and key in _FIELD_RULES else test_content


def for_lack_of(field: str, key: str, wanted: Any) -> str:
    """Returns the reason under which a filter counts the records that lack its field."""
    return f"{_named(key, wanted, field)}, as they lack that field"


def _named(key: str, wanted: Any, field: str | None = None) -> str:
    shown = json.dumps(int(wanted) if isinstance(wanted, float) and wanted.is_integer() else wanted)
    return f"the filter {{{f'field: {field}, ' if field else ''}{key}: {shown}}}"


def _is_unusably_blank(values: list[Any], draft: Draft) -> bool:
    """Whether a field holds only spaces, in a record that would be rejected. A blank answer is such a field."""
    if values and all(isinstance(each, str) and each.isspace() for each in values):
        try:
            draft.shapes.content(draft.row)
        except BadRecord:
            return True
    return False


def _texts(content: Content) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [each["content"] for message in content.messages for each in (message, *message.get("rejected", ()))]


def _turns(content: Content, of_a_text: int) -> int:
    """Counts the turns that are no system turns. A text counts as `of_a_text`, so that it passes."""
    return of_a_text if isinstance(content, str) else sum(each["role"] != "system" for each in content.messages)


def _values(found: Any) -> list[Any]:
    if isinstance(found, str) and found.startswith("["):  # A list in a table's cell.
        found = parsed(found)
    return [each for each in (found if isinstance(found, list) else [found]) if each not in (None, "") and each == each]


def _among(values: list[Any], operands: list[Any]) -> bool:
    for value, operand in product(values, operands):
        with suppress(TypeError, ValueError):  # Values of different kinds are not equal.
            if operator.eq(*_alike(value, operand)):
                return True
    return False


def _alike(value: Any, operand: Any) -> tuple[Any, Any]:
    """Converts the value to the operand's type, since in a table every cell is text."""
    operand = plain(operand)
    if isinstance(value, ClassName) and not isinstance(operand, str):
        value = value.number
    if isinstance(operand, bool):
        return truth(value), operand
    if isinstance(operand, int | float):
        if isinstance(value, str):  # A comma before one or two digits is a decimal comma, and groups no thousands.
            value = re.sub(r"^(\s*-?\d+),(\d\d?\s*)$", r"\1.\2", value)
        return float(value) if isinstance(value, str | Decimal) else value, operand
    if _is_date(operand):
        moment = _moment(value)
        return (moment.date(), date.fromisoformat(operand)) if len(operand) == 10 else (moment, _moment(operand))
    return str(value) if isinstance(operand, str) and type(value) is int else value, operand


def _is_date(operand: Any) -> bool:
    return isinstance(operand, str) and bool(_ISO_DATE.match(operand))


def _moment(value: Any) -> datetime:
    moment = datetime.fromisoformat(str(value).strip())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
