"""CSV and TSV as spreadsheets save them: any usual separator, empty rows, and titles above the header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from lmloom.base.errors import UserError
from lmloom.data.fields import folded, listed
from lmloom.data.reading import Item
from lmloom.data.records import BadRecord, too_large
from lmloom.data.secrets import masked

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_COLUMN_NAME = re.compile(r"[\w.$#()/-][\w .$#()/%-]{0,39}")
_MARKDOWN_RULE = re.compile(r"[\s:|]*--[\s:|-]*")
_HEADER_LINES = 20
_FIX = "Set `fields.text`, `fields.messages`, or `fields.prompt` and `fields.completion`"


class Header(NamedTuple):
    line: int
    separator: str
    columns: list[str]
    padded: bool
    """Whether a space follows each separator."""


def find_header(head: list[str], name: str, fits: Callable[[list[str]], bool], *, likely: bool) -> Header | None:
    """The first line whose columns hold a record. None if this is no table.

    Prose can have the word "text" between two commas. So unless the suffix makes a table `likely`, the
    rows below must agree with the header.
    """
    unfit = None
    for at, line in enumerate(head[:_HEADER_LINES]):
        for separator in [each for each in _SEPARATORS if each in line[:10_000]] or [_NO_SEPARATOR]:
            columns = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            padded = line.count(separator) == line.count(separator + " ") > 0
            header = Header(at + 1, separator, [column.strip() for column in columns], padded)
            if fits(header.columns):
                alone = separator == _NO_SEPARATOR and not any(map(str.strip, head[:at]))
                if likely or (alone and line.strip().strip('"').islower()) or _rows_agree(header, head, least=1):
                    return header
            elif not unfit and _looks_like_names(header) and _rows_agree(header, head, least=1 if likely else 3):
                unfit = header
    if unfit:
        raise UserError(
            f"{name}:{unfit.line}: this is a table, and none of its columns {listed(map(masked, unfit.columns))} is a "
            f"known one. {_FIX}. To train on the file as it stands, set `format: lines`."
        )
    if likely and any(map(str.strip, head)):
        raise UserError.quoting_nothing(
            f"{name}: no header with a column such as `text` is in its first {_HEADER_LINES} lines. Add one. {_FIX} "
            "for other names. To train on the file as it stands, set `format: lines`."
        )
    return None


def _looks_like_names(header: Header) -> bool:
    names = list(filter(None, header.columns))
    return len(names) > 1 and not header.padded and all(_COLUMN_NAME.fullmatch(name) for name in names)


def _rows_agree(header: Header, head: list[str], least: int) -> bool:
    if header.separator == _NO_SEPARATOR or _MARKDOWN_RULE.fullmatch("".join(head[header.line : header.line + 1])):
        return False
    rows = [value for (_, value), _ in _rows(header, enumerate(head, 1), 1 << 24)]
    sound = sum(not isinstance(row, BadRecord) and len(row) == len(header.columns) for row in rows)
    return sound >= least and sound >= 0.8 * (len(rows) - 1)  # The head may end in mid-row.


def read_table(
    header: Header, lines: Iterable[tuple[int, str]], name: str, limit: int, fits: Callable[[list[str]], bool]
) -> Iterator[tuple[Item, int]]:
    """Rows as records. An empty cell is null."""
    columns = header.columns
    for column, count in Counter(map(folded, filter(None, columns))).items():
        if count > 1 and not fits([each for each in columns if folded(each) != column]):
            raise UserError(f"{name}:{header.line}: {count} columns are named `{column}`. Rename all but one.")
    width = max(at for at, column in enumerate(columns, 1) if column)
    for (number, cells), size in _rows(header, lines, limit):
        if isinstance(cells, BadRecord):
            yield (number, cells), size
        elif size > limit:
            yield (number, too_large(limit)), 0
        elif len(cells) < width or any(map(str.strip, cells[len(columns) :])):
            fix = "Put quotes round a cell that holds the separator or a line break"
            yield (number, BadRecord(f"it has {len(cells)} cells, and the header has {len(columns)}. {fix}")), size
        elif [cell.strip().lstrip("\ufeff") for cell in cells] != columns:  # Joined files repeat their header.
            yield (number, {column: cell or None for column, cell in zip(columns, cells, strict=False) if column}), size


def _rows(header: Header, lines: Iterable[tuple[int, str]], limit: int) -> Iterator[tuple[Item, int]]:
    """The cells of each row below the header. After a stray quote, reading goes on at the very next line."""
    source = ((number, line) for number, line in lines if number > header.line)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while item := again.popleft() if again else next(source, None):
            taken.append(item)
            if len(item[1]) > limit:
                raise csv.Error("field larger than field limit")
            yield item[1]

    csv.field_size_limit(max(limit, 1 << 17))  # It is global, so never below its default.
    refused = 0
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.padded, strict=True):
                if any(map(str.strip, cells)) and taken[0][0] != refused:
                    yield (taken[0][0], cells), sum(map(len, cells))
                taken.clear()
            return
        except csv.Error as error:
            (number, line), *others = taken
            again.extendleft(reversed(others))
            taken.clear()
            if number != refused:
                refused = number
                yield (number, _unquoted(line, header, limit, str(error))), len(line)


def _unquoted(line: str, header: Header, limit: int, error: str) -> list[str] | BadRecord:
    if "field limit" in error:
        return too_large(limit)
    cells = line.removesuffix("\n").split(header.separator)
    if header.separator in ("\t", _NO_SEPARATOR) and len(cells) == len(header.columns):  # These often go unquoted.
        return cells
    return BadRecord("a quote is not closed at its cell's end. Inside a quoted cell, write each quote twice")
