"""Undoes compression, encoding and line ends, so that every reader gets UTF-8 with \\n, a block at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from lmloom.base.errors import UserError, first_line
from lmloom.data.reading import CHUNK_BYTES

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: pa.CompressedInputStream(file, "zstd")),
    "bzip2": (rb"BZh\d1AY&SY", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNREADABLE = {
    rb"PK\x03\x04": "a zip or Office file. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or as text",
    rb"%PDF-": "a PDF file. Extract its text",
    rb"(?s:.{257})ustar": "a tar archive. Unpack it",
    rb"\{\\rtf": "an RTF file. Save it as plain text",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
}


def unpacked(file: Any, name: str) -> tuple[Iterator[bytes], bool]:
    """The file's blocks, and whether it is compressed."""
    start = file.read(16)
    file.seek(0)
    for kind, (magic, opener) in _COMPRESSIONS.items():
        if re.match(magic, start):
            return _decompressed(opener(file), name, kind), True
    return iter(lambda: file.read(CHUNK_BYTES), b""), False


def _decompressed(stream: Any, name: str, kind: str) -> Iterator[bytes]:
    try:
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
    except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowInvalid) as error:
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{name} is a damaged or incomplete {kind} file: {first_line(error)} Copy it again.") from None


def as_utf8(start: bytes, blocks: Iterable[bytes], name: str, declared: str | None) -> Iterator[bytes]:
    """`start` is the first of the blocks. A byte that is not UTF-8 passes, so that it spoils just its own record."""
    encoding = _encoding(start[:4096], name, declared)
    if encoding != "utf-8":
        blocks = _transcoded(blocks, encoding, name)
    after_return, first = False, True
    for block in blocks:
        if first:
            block, first = block.removeprefix(codecs.BOM_UTF8), False
        if after_return:
            block = block.removeprefix(b"\n")
        after_return = block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _encoding(start: bytes, name: str, declared: str | None) -> str:
    for magic, what in _UNREADABLE.items():
        if re.match(magic, start):
            raise UserError.quoting_nothing(f"{name} is {what}, or narrow `path` so that it leaves this file out.")
    if known := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), declared):
        return known
    # In UTF-16 without a mark, most ASCII characters and every line end have a zero on the same side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 10 and min(even, odd) <= max(even, odd) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(len(start) / 50, 1) or sum(byte < 9 for byte in start) > max(len(start) / 50, 4):
        raise UserError.quoting_nothing(
            f"{name} is a binary file. Give JSONL, JSON, Parquet, CSV or text, or narrow `path` so that it leaves "
            "this file out. If it is text, set the source's `encoding`."
        )
    return "utf-8"


def _transcoded(blocks: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    wide = encoding.startswith(("utf-16", "utf-32"))
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass" if wide else "surrogateescape")
    try:
        for block in blocks:
            yield decoder.decode(block).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError as error:
        raise UserError(f"{name} is not valid {encoding}: {first_line(error)} Save it as UTF-8.") from None


def as_text(blocks: Iterable[bytes]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    yield from map(decoder.decode, blocks)
    yield decoder.decode(b"", final=True)


def numbered_lines(blocks: Iterable[bytes], limit: int) -> Iterator[tuple[int, str]]:
    """Only \\n ends a line, and it stays on. A line of over `limit` characters comes in parts with one number."""
    number, rest = 1, ""
    for text in as_text(blocks):
        lines = io.StringIO(rest + text, newline="\n").readlines()
        rest = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        yield from enumerate(lines, number)
        number += len(lines)
        if len(rest) > limit:
            yield number, rest
            rest = ""
    if rest:
        yield number, rest
