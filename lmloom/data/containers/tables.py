"""CSV and TSV as spreadsheets save them: any usual separator, empty rows, and titles above the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from statistics import median_high
from typing import NamedTuple, TextIO

from lmloom.base.errors import UserError, did_you_mean
from lmloom.data.fields import Fields, folded, listed, on_one_line
from lmloom.data.formats import NAME_THE_FIELDS, Shapes
from lmloom.data.joining import are_turns
from lmloom.data.prompts import PromptTemplate
from lmloom.data.reading import CHUNK_BYTES, Item, Reading
from lmloom.data.records import BadRecord
from lmloom.data.secrets import masked
from lmloom.data.served import is_feedback
from lmloom.params.sources import SourceSettings

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_COLUMN_NAME = re.compile(r"[\w.$#()/-][\w .$#()/%-]{0,39}")
_MARKDOWN_RULE = re.compile(r"[\s:|]*--[\s:|-]*")
HEADER_LINES = 20


class Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]
    padded: bool
    """Whether a space follows each separator."""
    breaks: int = 0
    """The number of line breaks within its quoted names."""

    @property
    def last_line(self) -> int:
        return self.line + self.breaks


class UnknownColumns(UserError):
    """No header of the table at `place` has the wanted columns. `columns` are those of its likeliest header."""

    place: str
    columns: list[str]


def _possible_headers(head: list[str], settings: SourceSettings) -> Iterator[Header]:
    csv.field_size_limit(CHUNK_BYTES)  # The whole head. The limit is the process's, and another table may have set it.
    for number, first in enumerate(head[:HEADER_LINES], 1):
        lines = head[number - 1 :][:HEADER_LINES]
        breaks = _quoted_breaks(lines) if '"' in first and settings.format != "unquoted" else 0
        line = on_one_line("".join(lines[: breaks + 1])) if breaks else first
        for separator in [each for each in _SEPARATORS if each in line] or [_NO_SEPARATOR]:
            columns = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            padded = line.count(separator) == line.count(separator + " ") > 0
            yield Header(number, separator, [column.strip() for column in columns], padded, breaks)


def _quoted_breaks(lines: list[str]) -> int:
    """Counts the line breaks within the first row's cells. A stray quote, as in a title, joins no lines."""
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            if next(reader) and reader.line_num > 1:
                return reader.line_num - 1
    return 0


def looks_like_table(head: list[str], settings: SourceSettings) -> bool:
    """Whether a header stands above rows of its width. The word "text" between two commas can be prose."""
    for header in _possible_headers(head, settings):
        names, below = list(filter(None, header.columns)), head[header.last_line :]
        is_known = holds_records(names, settings)
        is_known = is_known and (len(header.columns) > 1 or (header.line == 1 and names[0].islower()))
        has_names = len(names) > 1 and not header.padded and all(map(_COLUMN_NAME.fullmatch, names))
        if (is_known or has_names) and not _MARKDOWN_RULE.fullmatch("".join(below[:1])):
            widths = [len(row) for row in csv.reader(below, delimiter=header.separator) if row]
            if widths.count(len(header.columns)) >= max(1 if is_known else 3, 0.8 * (len(widths) - 1)):
                return True
    return False


def find_header(head: list[str], name: str, reading: Reading, *, has_bad_bytes: bool) -> Header:
    """Returns the first line whose columns hold a record. In `head`, U+FFFD stands for each bad byte."""

    def require_decoded(columns: list[str]) -> None:
        if has_bad_bytes and "\ufffd" in "".join(columns):
            raise UserError.quoting_nothing(
                f"{name} is not {reading.settings.encoding or 'UTF-8'}, so its header cannot be read. Save the file as "
                f"UTF-8, or name its encoding, such as cp1252, in {reading.key('encoding')}."
            ) from None

    fix = f"If this file is not a table, use `json` or `lines` for {reading.key('format')}."
    try:
        header = chosen_header(list(_possible_headers(head, reading.settings)), name, reading, fix)
    except UnknownColumns as error:
        require_decoded(error.columns)
        raise
    if reading.for_answering:
        require_decoded(header.columns)
    return header


def holds_records(columns: list[str], settings: SourceSettings) -> bool:
    return Shapes(settings).fits(columns) or are_turns(columns, settings) or is_feedback(columns, settings)


def chosen_header(headers: list[Header], name: str, reading: Reading, fix: str) -> Header:
    settings = reading.settings
    if not (header := next((each for each in headers if holds_records(each.columns, settings)), None)):
        likely = _likeliest(headers)
        columns, wanted = [*map(masked, likely.columns[:12])], Shapes(settings).declared
        lack = f"no header in the first {HEADER_LINES} lines has"
        raise _unknown(
            name,
            likely.columns,
            f"{name}:{likely.line}: this line has the columns {listed(columns)}, and {lack} "
            + (f"`{wanted}`. {did_you_mean(wanted, columns)}" if wanted else f"a known one. {NAME_THE_FIELDS}.")
            + f" {fix}",
        )
    given = (each if isinstance(each, list) else [each] for each in vars(settings.fields).values())
    named = {folded(each) for names in given for each in names if isinstance(each, str)}
    named -= set(map(folded, settings.fields.ignore))
    for column, count in Counter(map(folded, filter(None, header.columns))).items():
        others = [each for each in header.columns if folded(each) != column]
        if count > 1 and (column in named or not holds_records(others, settings)):
            raise UserError(
                f"{name}:{header.line}: {count} columns are named `{column}`. Give each column its own name."
            )
    require_named_columns(header.columns, name, f"{name}:{header.line}", reading)
    return header


def _unknown(name: str, columns: list[str], message: str) -> UnknownColumns:
    error = UnknownColumns(message)
    error.place, error.columns = name, list(filter(None, columns))
    return error


def require_named_columns(header: list[str], name: str, place: str, reading: Reading) -> None:
    """Without these columns no row becomes a record, and a filter for empty cells would skip the table unnoticed."""
    may_add_columns = any(each.python for each in reading.settings.filters)
    is_joined = are_turns(header, reading.settings) or is_feedback(header, reading.settings)
    if may_add_columns or reading.for_answering or is_joined:
        return
    names, columns = reading.settings.fields, list(filter(None, header))
    needed = [("prompt", each) for each in PromptTemplate(names.prompt or []).columns(columns)]
    for key, column in [
        *needed,
        *((key, getattr(names, key)) for key in ("completion", "chosen", "rejected", "id", "group")),
    ]:
        if not column or column in names.optional:
            continue
        if {folded(column), folded(column.partition(".")[0])}.isdisjoint(map(folded, columns)):
            raise _unknown(
                name,
                header,
                f"{place}: {reading.key(f'fields.{key}')} names `{column}`, but this table has no such "
                f"column. {did_you_mean(column, map(masked, columns))} Correct the name, or rename the table's column.",
            )


def with_every_cell(columns: list[str], cells: list[str]) -> Fields:
    """Returns a row in which a filled cell under no name, or under a repeated name, has a name such as `column_6`."""
    row: Fields = {}
    for at, (name, cell) in enumerate(zip_longest(columns, cells, fillvalue=""), 1):
        if name and name not in row:
            row[name] = cell or None
        elif cell.strip():
            name = f"column_{at}"
            while name in map(folded, columns):
                name = f"unnamed_{name}"
            row[name] = cell
    return row


def _likeliest(headers: list[Header]) -> Header:
    """Returns the first line that is as wide as most lines are, and that fills too many cells to be a title."""
    widths = Counter((each.separator, len(each.columns)) for each in headers if len(each.columns) > 1)
    usual = max(headers, key=lambda each: (widths[each.separator, len(each.columns)], len(each.columns)))
    alike = [each for each in headers if each.separator == usual.separator and len(each.columns) >= len(usual.columns)]
    filled = [sum(map(bool, each.columns)) for each in alike]
    return next((each for each, cells in zip(alike, filled, strict=True) if 2 * cells > median_high(filled)), usual)


def read_table(header: Header, text: TextIO, name: str, reading: Reading) -> Iterator[tuple[Item, int]]:
    """Yields each row as a record. An empty cell is null. A stray quote stops the run, since it may hide rows."""
    columns, limit = header.columns, reading.max_record_bytes
    width = max(at for at, column in enumerate(columns, 1) if column)
    csv.field_size_limit(limit)
    reader = csv.reader(
        islice(_lines(text, limit), header.last_line, None),
        delimiter=header.separator,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_NONE if reading.settings.format == "unquoted" else csv.QUOTE_MINIMAL,
        strict=True,
    )
    number = header.last_line + 1
    try:
        for cells in reader:
            size, stripped = sum(map(len, cells)), [cell.strip().lstrip("\ufeff") for cell in cells]
            if size > limit:
                raise csv.Error
            if any(stripped) and (len(cells) < width or any(stripped[len(columns) :])):
                fix = "Put quotes around a cell that holds the separator or a line break"
                yield (number, BadRecord(f"it has {len(cells)} cells, and the header has {len(columns)}. {fix}")), size
            elif not any(stripped) or columns == (list(map(on_one_line, stripped)) if header.breaks else stripped):
                pass  # Joined files repeat their header.
            elif reading.for_answering:
                yield (number, with_every_cell(columns, cells)), size
            else:
                yield (number, {key: cell or None for key, cell in zip(columns, cells, strict=False) if key}), size
            number = header.last_line + reader.line_num + 1
    except csv.Error:
        raise UserError.quoting_nothing(
            f"{name}:{number}: a quote is not closed at its cell's end, or the row is over ingest.max_record_mb. "
            "Double each quote that is inside a cell. If no cell is quoted, use `unquoted` for "
            f"{reading.key('format')}."
        ) from None


def _lines(text: TextIO, limit: int) -> Iterator[str]:
    while line := text.readline(limit + 1):
        if len(line) > limit:
            raise csv.Error
        yield line
