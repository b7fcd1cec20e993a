"""Reads a file as JSON values or as text. Its content decides which."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from lmloom.base.errors import UserError
from lmloom.data import prose
from lmloom.data.records import BadRecord, Item
from lmloom.params.schema import SourceSettings

_HEAD_LINES = 20
_BOM = "\ufeff"
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*["}]|"|\[\s*\{|\]\s*$))')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BINARY = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"PAR1": "Parquet", b"%PDF-": "PDF"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_items(path: Path, name: str, size: int, settings: SourceSettings) -> Iterator[Item]:
    """The items in the file's first `size` bytes. `name` is how locations spell the file."""
    with path.open("rb") as file:
        encoding = _encoding(file.peek(4096)[:4096], name)
        # Only \n and \r end a line. A bad byte survives decoding, so that it rejects just its own record.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        lines: Iterator[str] = io.TextIOWrapper(io.BufferedReader(_Prefix(file, size)), encoding, errors)
        try:
            head = _head(lines)
            yield from _dispatch(head, chain(head, lines), name, settings)
        except UnicodeDecodeError as error:
            raise UserError(f"{name} is not valid {encoding} ({error.reason}). Save it as UTF-8.") from None


def _dispatch(head: list[str], lines: Iterator[str], name: str, settings: SourceSettings) -> Iterator[Item]:
    filled = [line for line in head if line.strip()]
    suffix = Path(name).suffix.lower()
    objects = sum(line.startswith("{") and _parses(line) for line in filled)
    starts_as_json = _STARTS_AS_JSON.match("".join(filled))
    is_json = starts_as_json or 2 * objects > len(filled) or suffix in (".json", ".jsonl", ".ndjson")
    if settings.format in ("text", "lines", "wikitext") and suffix in (".txt", ".md"):
        is_json = False
    if is_json or settings.format in ("chat", "alpaca"):
        indented = filled and (
            filled[0].lstrip().startswith("[") or filled[0].strip() == "{" or filled[0].endswith(("[\n", "{\n"))
        )
        one_a_line = len(filled) > 1 and _parses(filled[0]) and _parses(filled[1])
        return _json_document("".join(lines), name) if indented and not one_a_line else _json_lines(lines, name)
    if suffix in (".csv", ".tsv") and settings.format == "auto":
        raise UserError(
            f"{name}: tables are not read. Convert it to JSONL, or set `format: lines` to train on its raw lines."
        )
    numbered = (Item(f"{name}:{number}", line) for number, line in enumerate(lines, 1))
    if settings.format == "lines":
        return prose.lines(numbered)
    if settings.format == "wikitext" or (settings.format == "auto" and prose.is_wikitext(filled)):
        return prose.articles(numbered)
    return prose.passages(numbered, settings.passage_chars)


def _head(lines: Iterator[str]) -> list[str]:
    """The leading blank lines and a few more."""
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    return head + list(islice(lines, _HEAD_LINES))


def _encoding(start: bytes, name: str) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    kind = next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None)
    if kind or start.count(0) > len(start) // 50:
        raise UserError(
            f"{name} is a {kind or 'binary or UTF-16'} file. Give JSONL, JSON or plain text in UTF-8, or "
            "narrow `path` so that it leaves this file out."
        )
    return "utf-8-sig"


def _loads(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text, strict=False)  # Slower, but it takes the NaN that pandas writes.


def _parses(line: str) -> bool:
    try:
        _loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(lines: Iterable[str], name: str) -> Iterator[Item]:
    for number, line in enumerate(lines, 1):
        if line := line.lstrip(_BOM).strip(" \t\n,"):
            try:
                value = _loads(line)
            except json.JSONDecodeError as error:
                value = BadRecord(f"not valid JSON: {error.msg} (column {error.colno})")
            except (ValueError, RecursionError):
                value = BadRecord("the JSON is nested too deeply, or holds a number that is too long")
            yield Item(f"{name}:{number}", value)


def _json_document(text: str, name: str) -> Iterator[Item]:
    """The elements of an array, or indented objects one after another. Each is located by its first line."""
    decoder = json.JSONDecoder(strict=False)
    at = counted = 0
    line, in_array = 1, False
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{name}:{getattr(error, 'lineno', line)}: not valid JSON: {getattr(error, 'msg', 'too deep')}. "
                "Correct it, or save the file as JSONL, in which one bad line spoils no other."
            ) from None
        yield Item(f"{name}:{line}", value)
    if in_array:
        raise UserError(f"{name}: the JSON array has no closing `]`, so the file may be cut short. Export it again.")


class _Prefix(io.RawIOBase):
    """The start of a file, which may have grown since the snapshot."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)
