"""Builds a row's question from `fields.prompt`: a column, a list of columns, or a template."""

import re
from collections.abc import Collection, Iterable

from lmloom.base.errors import did_you_mean
from lmloom.data.fields import Fields, as_text, has_field, is_empty, lookup, plain
from lmloom.data.records import BadRecord

# `{{` and `}}` stand for a brace. A column's name may itself hold a pair of braces.
_MARK = re.compile(r"\{\{|\}\}|\{((?:[^{}]|\{[^{}]*\})+)\}")


class Built(str):
    """A question that was built from several parts. It stays text, even if it looks like a logged conversation."""


class PromptTemplate:
    """Each entry of a list becomes a paragraph. A row may lack the `optional` columns."""

    def __init__(self, given: str | list[str], optional: Collection[str] = ()) -> None:
        self._entries, self._optional = [given] if isinstance(given, str) else given, optional
        self._named = {each: [name.strip() for name in _MARK.findall(each) if name] for each in self._entries}

    def columns(self, names: Iterable[str] = ()) -> list[str]:
        """Lists the columns that it reads from a row with these names."""
        row = dict.fromkeys(names) if not isinstance(names, dict) else names
        return [name for each in self._entries for name in self._in_template(each, row) or [each]]

    def only_column(self, row: Fields) -> str | None:
        """Names the column that is the whole question, if the question is not built from several parts."""
        first = self._entries[0]
        return None if len(self._entries) > 1 or self._in_template(first, row) else first

    def of(self, row: Fields) -> Built:
        """Builds the question from its parts, or raises BadRecord. A cell is never read as a template."""
        paragraphs = [text for each in self._entries if (text := self._paragraph(each, row))]
        if not paragraphs:
            raise BadRecord(f"the question is empty: it has no value in `{'`, `'.join(self.columns(row))}`")
        return Built("\n\n".join(paragraphs))

    def _in_template(self, entry: str, row: Fields) -> list[str]:
        """A column with the entry's own name wins over reading the entry as a template."""
        return [] if not self._named[entry] or has_field(row, entry) else self._named[entry]

    def _paragraph(self, entry: str, row: Fields) -> str:
        """A template whose cells are all empty gives nothing."""
        if not (cells := {name: self._cell(name, row, entry) for name in self._in_template(entry, row)}):
            return self._cell(entry, row, entry)
        filled = _MARK.sub(lambda mark: cells[mark[1].strip()] if mark[1] else mark[0][0], entry)
        return filled if any(cells.values()) else ""

    def _cell(self, name: str, row: Fields, entry: str) -> str:
        value = lookup(row, name)
        if value is None and name not in self._optional and not has_field(row, name):
            braces = "" if name == entry else "For a brace that is only text, write {{ or }}. "
            raise BadRecord(
                f"`fields.prompt` names `{name}`, but the record has no such field. "
                f"{did_you_mean(name, map(str, row))} {braces}If a record may lack the field, list it in "
                "`fields.optional`"
            )
        return "" if is_empty(value) or (text := as_text(plain(value))).isspace() else text
