"""Reads a file as JSON, Parquet, a table, a workbook or text. The source's `format` or its suffix chooses."""

import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

from lmloom.base.errors import UserError, first_line
from lmloom.data.containers import arrow, jsons, prose, streams, tables, workbooks
from lmloom.data.fields import lookup
from lmloom.data.formats import FILE_FORMATS, TEXT_FORMATS, shape_of
from lmloom.data.reading import CHUNK_BYTES, Chunk, Reading, in_chunks
from lmloom.data.records import BadRecord
from lmloom.params.sources import SourceSettings

RECORD_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys(workbooks.SUFFIXES, "workbook"),
    ".parquet": "parquet",
}
COMPRESSION_SUFFIX = re.compile(r"\.(gz|zst|zstd|bz2|xz)$")
_HEAD_LINES = 200
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


def suffix_of(path: str) -> str:
    """Returns the suffix in lower case, and without that of a compression."""
    return PurePosixPath(COMPRESSION_SUFFIX.sub("", path.lower())).suffix


def read_container(file: io.BufferedReader, name: str, reading: Reading) -> Iterator[Chunk]:
    """Yields the records of a file that can seek, and whose buffer holds its first lines. `name` is for locations."""
    try:
        if PurePosixPath(name.lower()).suffix in workbooks.SUFFIXES:
            yield from workbooks.read_workbook(file, name, reading)
            return
        stream = streams.decompress(file)
        if not (arrow.MAGIC.match(stream.peek()) or suffix_of(name) == ".parquet"):
            yield from _read_text(stream, name, reading)
            return
        with tempfile.TemporaryFile() as copy:  # Parquet is read from its end, where a decompressor cannot start.
            if stream is not file:
                shutil.copyfileobj(stream, copy)
            chunks = arrow.read_parquet(file if stream is file else copy, name, reading.max_record_bytes)
            if first := next(chunks, None):
                tables.require_named_columns(first.content.column_names, name, name, reading)
                yield from as_articles(chain([first], chunks), name, reading)
    except UnicodeError as error:
        fix = f"Save the file as UTF-8, or correct {reading.key('encoding')}."
        raise UserError(f"{name} cannot be decoded: {first_line(error)} {fix}") from None
    except streams.DAMAGE as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{name} is damaged or incomplete: {first_line(error)} Copy the file again.") from None


def _read_text(stream: io.BufferedReader, name: str, reading: Reading) -> Iterator[Chunk]:
    settings, limit, suffix = reading.settings, reading.max_record_bytes, suffix_of(name)
    text = streams.decode(stream, name, settings.encoding)
    raw = stream.peek()[:CHUNK_BYTES]
    start = raw.decode(text.encoding, "replace")
    head = list(islice(io.StringIO(start, newline=None), _HEAD_LINES))
    filled = [line.removesuffix("\n") for line in head if line.strip()][:20]
    if suffix in RECORD_SUFFIXES and filled and _WEB_PAGE.match(filled[0]):
        raise UserError.quoting_nothing(f"{name} is a web page, and not the data. Download the raw file.")
    reader = _reader_for(suffix, head, filled, settings)
    if reader == "json":
        return as_articles(jsons.read_json(filled, text, name, limit), name, reading)
    if reader == "table" and filled and settings.format != "lines":
        has_bad_bytes = start.count("\ufffd") > raw.decode(text.encoding, "ignore").count("\ufffd")
        header = tables.find_header(head, name, reading, has_bad_bytes=has_bad_bytes)
        if suffix not in RECORD_SUFFIXES and any(map(str.strip, head[: header.line - 1])):
            reading.warn(f"{name} is read as a table, and the text above line {header.line} is skipped as a title.")
        return as_articles(in_chunks(name, tables.read_table(header, text, name, reading)), name, reading)

    may_be_data = settings.format == "auto" and suffix != ".md"
    if may_be_data and jsons.is_near_miss(filled):
        raise UserError.quoting_nothing(
            f"{name}: its first record is {jsons.NEAR_MISS}. If the file is prose, use `text` for "
            f"{reading.key('format')}."
        )
    if filled and (settings.format in ("chat", "alpaca") or settings.fields.messages or settings.fields.prompt):
        raise UserError.quoting_nothing(
            f"{name} is read as plain text, but {reading.key()} expects conversations. If the file holds "
            f"conversations, use `json` or `csv` for {reading.key('format')}. If not, change `path` to leave this "
            "file out."
        )
    if may_be_data and jsons.may_be_json(filled):
        raise UserError.quoting_nothing(
            f"{name} could be JSON or prose. Use `json` or `text` for {reading.key('format')}."
        )
    lines = streams.numbered_lines(text, limit)
    if settings.format == "lines":
        return in_chunks(name, prose.lines(lines, limit))
    if _is_wikitext(filled, settings):
        return in_chunks(name, prose.articles(lines, limit))
    return in_chunks(name, prose.passages(lines, settings.passage_chars, limit))


def _reader_for(suffix: str, head: list[str], filled: list[str], settings: SourceSettings) -> str:
    """Names the reader. Excel saves tables as `.txt`, and Spark's JSONL may have no suffix: their first lines tell."""
    if reader := FILE_FORMATS.get(settings.format) or RECORD_SUFFIXES.get(suffix):
        return reader
    if suffix == ".md" or (suffix == ".txt" and settings.format in TEXT_FORMATS and not settings.fields.text):
        return "text"
    if jsons.looks_like_json(filled):
        return "json"
    return "table" if tables.looks_like_table(head, settings) else "text"


def _is_wikitext(filled: list[str], settings: SourceSettings) -> bool:
    return settings.format == "wikitext" or (shape_of(settings) == "auto" and prose.is_wikitext(filled))


def as_articles(chunks: Iterator[Chunk], name: str, reading: Reading) -> Iterator[Chunk]:
    """Joins the rows of the Hub's wikitext, each of which is only a line, into articles. Other records pass."""
    settings, first = reading.settings, list(islice(chunks, 1))
    column = settings.fields.text or "text"

    def text_of(value: Any) -> Any:
        return lookup(value, column) if isinstance(value, dict) else value

    head = [text_of(value) for chunk in first for _, value in islice(chunk.items(), 20)]
    filled = [text for text in head if isinstance(text, str) and text.strip()]
    if not (filled and _is_wikitext(filled, settings)):
        yield from chain(first, chunks)
        return

    unread = []

    def lines() -> Iterator[prose.Line]:
        for chunk in chain(first, chunks):
            for number, value in chunk.items():
                if isinstance(text := text_of(value) or "", str):
                    rows = text.removesuffix("\n").split("\n")  # A row may be a whole article already.
                    yield from ((number, row) for row in (rows if len(rows) == 1 else ["", *rows]))
                else:
                    unread.append(((number, text if isinstance(text, BadRecord) else value), 0))

    yield from in_chunks(name, chain(prose.articles(lines(), reading.max_record_bytes), unread))
