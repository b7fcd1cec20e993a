"""JSONL, JSON arrays and indented objects, read as a stream. mongoexport writes all three."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from lmloom.base.errors import UserError
from lmloom.data.containers.streams import as_text
from lmloom.data.fields import plain
from lmloom.data.reading import Chunk, Item, Placed, in_chunks
from lmloom.data.records import BadRecord, too_large

_STARTS_AS_JSON = re.compile(r"""\s*(\{\s*["']|\{\s*\w+\s*:\s*["'\[{]|\[\s*(\{\s*["'}]|"|\[\s*\{|\]\s*$))""")
_REMARKS = ("//", "#", "```")  # Comments, and the fence round an answer that was copied from a chatbot.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*\n|```\w*\Z)*+")
_DECODER = json.JSONDecoder(strict=False)
_TOO_DEEP = "it is nested about 1,000 levels deep or more, or holds a number that is too long"


def is_json(filled_lines: list[str]) -> bool:
    """Also JSONL whose first line is broken, and near misses such as Python's dicts, which must not pass for prose."""
    objects = sum(line.startswith("{") and _parses(line) for line in filled_lines)
    return bool(_STARTS_AS_JSON.match("\n".join(filled_lines))) or 2 * objects >= max(len(filled_lines), 1)


def read_json(filled_lines: list[str], blocks: Iterable[bytes], name: str, limit: int) -> Iterator[Chunk]:
    filled_lines = [line for line in filled_lines if not line.startswith(_REMARKS)]
    first = filled_lines[0].strip() if filled_lines else ""
    if first.startswith("["):
        is_document = sum(line.startswith("[") and _parses(line) for line in filled_lines) < 2
    else:
        indented = any(line.startswith((" ", "\t")) and not _parses(line) for line in filled_lines[1:2])
        is_document = first.startswith("{") and not _parses(first) and (first.endswith(("{", "[")) or indented)
    return in_chunks(name, _document(blocks, name, limit)) if is_document else json_lines(blocks, name, limit)


@dataclass(frozen=True)
class JsonLines(Placed):
    """Whole lines, which the worker parses."""

    first_line: int
    data: bytes
    limit: int

    @property
    def size(self) -> int:
        return len(self.data)

    def items(self) -> Iterator[Item]:
        # mongoexport's canonical mode wraps every number.
        canonical, limit = b'"_id"' in self.data[:4096] and b'"$number' in self.data, self.limit + 1
        for number, line in enumerate(io.BytesIO(self.data), self.first_line):
            try:
                value = orjson.loads(line) if len(line) <= limit else too_large(self.limit)
            except orjson.JSONDecodeError:
                text = line.decode(errors="surrogateescape").lstrip("\ufeff").strip().rstrip("\x1a,")
                if not text or text.startswith(_REMARKS):
                    continue
                value = _leniently(text)
            yield number, plain(value) if canonical else value


def json_lines(blocks: Iterable[bytes], name: str, limit: int, kind: type[JsonLines] = JsonLines) -> Iterator[Chunk]:
    """Of a line over the limit, only as much is held as shows that."""
    line, rest, skipping = 1, b"", False
    for block in blocks:
        if skipping:
            _, newline, block = block.partition(b"\n")
            skipping, line = not newline, line + len(newline)
        if end := block.rfind(b"\n") + 1:
            yield kind(name, line, b"".join([rest, memoryview(block)[: end - 1]]), limit)
            line, rest = line + block.count(b"\n"), block[end:]
        else:
            rest += block
        if len(rest) > limit + 1:
            yield kind(name, line, rest[: limit + 2], limit)
            rest, skipping = b"", True
    if rest:
        yield kind(name, line, rest, limit)


def _leniently(text: str) -> Any:
    """Slower than orjson, but it takes the NaN that pandas writes and a bad byte in a field that nobody reads."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return BadRecord(f"not valid JSON: {error.msg.removesuffix(' at')} (column {error.colno})")
    except (ValueError, RecursionError):
        return BadRecord(_TOO_DEEP)


def _parses(line: str) -> bool:
    return not isinstance(_leniently(line), BadRecord)


def _document(blocks: Iterable[bytes], name: str, limit: int) -> Iterator[tuple[Item, int]]:
    """The elements of an array, or indented objects one after another. Each is located by its first line."""
    parts, text = as_text(blocks), ""
    at = counted = 0
    line, in_array, ended = 1, False, False
    while True:
        at = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        if text[at : at + 1] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = _DECODER.raw_decode(text, at)
            if end < len(text) - 2 or ended:  # Or a number might go on in the next block.
                value = too_large(limit) if end - at > limit else value
                yield (line, plain(value) if text.find('"$number', at, end) >= 0 else value), end - at
                at = end
                continue
        except json.JSONDecodeError as error:
            if ended and at == len(text):
                break
            cut_off = error.pos >= len(text) - 16 or error.msg.startswith("Unterminated")
            if ended or not cut_off:
                cause = "it ends in mid-record, so it may be cut short" if cut_off else error.msg.removesuffix(" at")
                raise _broken(name, line + text.count("\n", at, error.pos), f"not valid JSON: {cause}") from None
        except (ValueError, RecursionError):
            raise _broken(name, line, _TOO_DEEP) from None
        if len(text) - at > limit:
            raise _broken(name, line, f"one value is over {limit / 1e6:g} MB, which is ingest.max_record_mb")
        more = next(parts, None)
        text, at, counted, ended = text[at:] + (more or ""), 0, 0, more is None
    if in_array:
        raise UserError.quoting_nothing(
            f"{name}: the JSON array has no closing `]`, so the file may be cut short. Export it again."
        )


def _broken(name: str, line: int, cause: str) -> UserError:
    return UserError(
        f"{name}:{line}: {cause}. Correct it, or save the file as JSONL, in which one bad line spoils no other."
    )
