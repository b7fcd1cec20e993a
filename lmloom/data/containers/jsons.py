"""JSONL, JSON arrays and indented objects, read as a stream. mongoexport writes all three."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lmloom.base.errors import UserError
from lmloom.data.fields import plain
from lmloom.data.reading import CHUNK_BYTES, Chunk, Item, in_chunks
from lmloom.data.records import BadRecord, too_large

_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*["}]|"|\[\s*\{|\]\s*$))')
_STARTS_AS_CODE = re.compile(r"""\s*(\[\s*)?\{\s*('|\w+\s*:\s*["'\[{])""")
_COMMENTS = ("//", "#", "```")  # The last is the fence round an answer that was copied from a chatbot.
_PADDING = " \t\ufeff\x1a,"  # Files that were joined have a byte-order mark at each joint.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)++")
# Slower than orjson, but it takes the NaN that pandas writes, and a bad byte in a field that nobody reads.
_parse = json.JSONDecoder(strict=False).raw_decode
NEAR_MISS = (
    "not valid JSON, but a Python dict or a JavaScript object. JSON has double quotes around each key and text, so "
    "write the file with `json.dumps` or `JSON.stringify`"
)
_TOO_DEEP = "it is nested about 1,000 levels deep or more, or holds a number that is too long"


def looks_like_json(head: list[str]) -> bool:
    objects = sum(line.startswith("{") and _is_whole_value(line) for line in head)
    return bool(_STARTS_AS_JSON.match("\n".join(head))) or 2 * objects >= max(len(head), 1)


def may_be_json(head: list[str]) -> bool:
    """Whether these lines could be JSON as well as prose: a quoted text on each line, or JSON below a comment."""
    head = _without_comments(head)
    are_quoted = len(head) > 1 and all(line[0] == '"' and _is_whole_value(line) for line in head)
    return looks_like_json(head) or are_quoted


def is_near_miss(head: list[str]) -> bool:
    """Whether these lines begin as a Python dict or a JavaScript object does."""
    return bool(_STARTS_AS_CODE.match("\n".join(_without_comments(head))))


def read_json(head: list[str], text: TextIO, name: str, limit: int) -> Iterator[Chunk]:
    """Reads JSONL or a document. `head`, the first lines that are not blank, shows if a value spans lines."""
    head = _without_comments(head)
    first = head[0].strip() if head else ""
    if first.startswith("["):
        is_document = sum(line.startswith("[") and _is_whole_value(line) for line in head) < 2
    else:
        indented = any(line.startswith((" ", "\t")) and not _is_whole_value(line) for line in head[1:2])
        is_document = first.startswith("{") and not _is_whole_value(first) and (first.endswith(("{", "[")) or indented)
    return in_chunks(name, _document(text, name, limit)) if is_document else json_lines(text, name, limit)


class JsonLines(Chunk):
    """Whole lines, which the worker parses."""

    def items(self) -> Iterator[Item]:
        # mongoexport's canonical mode wraps every number.
        canonical, limit = '"_id"' in self.content[:4096] and '"$number' in self.content, self.limit
        for number, line in enumerate(self.content.split("\n"), self.first):
            if 4 * len(line) > limit and len(line.encode(errors="replace")) > limit:
                yield number, too_large(limit)
            elif (line := line.strip(_PADDING)) and not line.startswith(_COMMENTS) and not line.isspace():
                yield number, plain(_value_of(line)) if canonical else _value_of(line)


def json_lines(text: TextIO, name: str, limit: int, kind: type[JsonLines] = JsonLines) -> Iterator[Chunk]:
    number = 1
    while block := text.read(CHUNK_BYTES):
        block += (rest := text.readline(limit + 1))
        while rest and not rest.endswith("\n"):  # Of a line over the limit, only enough is kept to show that.
            rest = text.readline(CHUNK_BYTES)
        yield kind(name, len(block), block, number, limit)
        number += block.count("\n", 0, -1) + 1


def _value_of(line: str) -> Any:
    """Returns the line's JSON value, or the BadRecord that says why it has none."""
    try:
        value, end = _parse(line)
    except json.JSONDecodeError as error:
        if _STARTS_AS_CODE.match(line):
            return BadRecord(NEAR_MISS)
        return BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})")
    except (ValueError, RecursionError):
        return BadRecord(_TOO_DEEP)
    return BadRecord(f"not valid JSON: Extra data (column {end + 1})") if line[end:].strip() else value


def _without_comments(lines: list[str]) -> list[str]:
    return [line for line in lines if not line.startswith(_COMMENTS)]


def _is_whole_value(line: str) -> bool:
    return not isinstance(_value_of(line.strip(_PADDING)), BadRecord)


def _document(stream: TextIO, name: str, limit: int) -> Iterator[tuple[Item, int]]:
    """Yields the elements of an array, or indented objects one after another. Each is located by its first line."""
    text, at, line, in_array, ended = "", 0, 1, False, False
    while at < len(text) or not ended:
        if len(text) - at <= limit and not ended:  # So a value that is within the limit is there whole.
            more = stream.read(limit + CHUNK_BYTES)
            text, at, ended = text[at:] + more, 0, not more
            continue
        if between := _BETWEEN_VALUES.match(text, at):
            end = between.end()
        elif text[at] == ("]" if in_array else "["):
            end, in_array = at + 1, not in_array
        else:
            try:
                value, end = _parse(text, at)
            except json.JSONDecodeError as error:
                if _STARTS_AS_CODE.match(text, at):
                    raise UserError.quoting_nothing(f"{name}:{line}: {NEAR_MISS}.") from None
                doubt = "the file is cut short" if ended else f"it is over {limit / 1e6:g} MB (ingest.max_record_mb)"
                cause = f"not valid JSON: {error.msg.removesuffix(' at')}. The record has a mistake, or {doubt}"
                raise _broken(name, line + text.count("\n", at, error.pos), cause) from None
            except (ValueError, RecursionError):
                raise _broken(name, line, _TOO_DEEP) from None
            value = too_large(limit) if end - at > limit else value
            yield (line, plain(value) if text.find('"$number', at, end) >= 0 else value), end - at
        line, at = line + text.count("\n", at, end), end
    if in_array:
        raise UserError.quoting_nothing(
            f"{name}: the JSON array has no closing `]`, so the file may be cut short. Export the file again."
        )


def _broken(name: str, line: int, cause: str) -> UserError:
    return UserError(
        f"{name}:{line}: {cause}. Correct the file, or save it as JSONL, where a bad line does not affect the other "
        "lines."
    )
