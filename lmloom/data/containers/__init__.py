"""Reads a file as JSON, Parquet, a table or text. Its content decides which, and its suffix only breaks a tie."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lmloom.base.errors import UserError
from lmloom.data.containers import arrow, jsons, prose, streams, tables
from lmloom.data.fields import lookup
from lmloom.data.formats import Shapes
from lmloom.data.reading import Chunk, Reading, in_chunks
from lmloom.data.records import BadRecord

_HEAD_LINES = 200
_SUFFIX = re.compile(r"(\.\w+?)(\.(gz|zst|zstd|bz2|xz))?$")
_TEXT_FORMATS = ("text", "lines", "wikitext")
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


def read_container(file: Any, name: str, reading: Reading) -> Iterator[Chunk]:
    """`file` is binary and can seek. `name` is how locations spell it."""
    settings, limit = reading.settings, reading.max_record_bytes
    blocks, compressed = streams.unpacked(file, name)
    start = next(blocks, b"")
    if re.match(arrow.MAGIC + rb"[\x00-\x1f]", start):
        with tempfile.TemporaryFile() as copy:
            if compressed:
                copy.writelines(chain([start], blocks))
            yield from as_articles(arrow.read_parquet(copy if compressed else file, name, limit), name, reading)
        return

    blocks = streams.as_utf8(start, chain([start], blocks), name, settings.encoding)
    start = next(blocks, b"")
    head = [f"{line.decode(errors='replace')}\n" for line in start.split(b"\n", _HEAD_LINES)[:_HEAD_LINES]]
    yield from _read_text(head, chain([start], blocks), name, reading)


def _read_text(head: list[str], blocks: Iterator[bytes], name: str, reading: Reading) -> Iterator[Chunk]:
    settings, limit = reading.settings, reading.max_record_bytes
    filled = [line.removesuffix("\n") for line in head if line.strip()][:20]
    suffix = match[1] if (match := _SUFFIX.search(name.lower())) else ""
    says_json, says_table = suffix in (".json", ".jsonl", ".ndjson"), suffix in (".csv", ".tsv", ".tab")
    as_it_stands = settings.format in _TEXT_FORMATS and suffix in (".txt", ".md") and not settings.fields.text
    if not as_it_stands and (
        jsons.is_json(filled) or (says_json and any(line.lstrip()[0] in '{["' for line in filled[:5]))
    ):
        return as_articles(jsons.read_json(filled, blocks, name, limit), name, reading)
    if (says_json or says_table) and filled and _WEB_PAGE.match(filled[0]):
        raise UserError.quoting_nothing(f"{name} is a web page, and not the data. Download the raw file.")

    lines, fits = streams.numbered_lines(blocks, limit), Shapes(settings).fits
    may_be_table = not as_it_stands and settings.format != "lines" and suffix != ".md"
    if may_be_table and (header := tables.find_header(head, name, fits, likely=says_table)):
        if not says_table and any(map(str.strip, head[: header.line - 1])):
            reading.warn(f"{name} is read as a table, and what stands above line {header.line} as its title.")
        return as_articles(in_chunks(name, tables.read_table(header, lines, name, limit, fits)), name, reading)
    names = settings.fields
    if filled and (settings.format in ("chat", "alpaca") or names.messages or names.prompt):
        raise UserError.quoting_nothing(
            f"{name} is plain text, and {reading.key()} expects conversations. Save them as JSONL or as a "
            "table, or narrow `path` so that it leaves this file out."
        )
    if says_json and settings.format not in ("lines", "wikitext"):  # Such as the error that an export ended in.
        return jsons.json_lines(blocks, name, limit)
    if settings.format == "lines":
        return in_chunks(name, prose.lines(lines, limit))
    if settings.format == "wikitext" or (settings.format == "auto" and prose.is_wikitext(filled)):
        return in_chunks(name, prose.articles(lines, limit))
    return in_chunks(name, prose.passages(lines, settings.passage_chars, limit))


def as_articles(chunks: Iterator[Chunk], name: str, reading: Reading) -> Iterator[Chunk]:
    """In the Hub's wikitext a row is only a line. Such rows are joined into articles, and any others pass."""
    settings, first = reading.settings, list(islice(chunks, 1))
    column = settings.fields.text or "text"

    def text_of(value: Any) -> Any:
        return lookup(value, column) if isinstance(value, dict) else value

    head = [text_of(value) for chunk in first for _, value in islice(chunk.items(), 20)]
    filled = [text for text in head if isinstance(text, str) and text.strip()]
    if not (filled and (settings.format == "wikitext" or (settings.format == "auto" and prose.is_wikitext(filled)))):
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
