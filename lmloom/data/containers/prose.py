"""Groups numbered lines of text into documents: wikitext articles, passages, or single lines."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from lmloom.data.reading import Item
from lmloom.data.records import too_large

_TITLE = re.compile(r" ?= [^=].* =\s*")
_WIKITEXT_TITLE = re.compile(r" = [^=].* =\s*")
_BLANK = " \n"
Line = tuple[int, str]
Documents = Iterator[tuple[Item, int]]


def is_wikitext(filled_lines: Sequence[str]) -> bool:
    return bool(filled_lines and _WIKITEXT_TITLE.fullmatch(filled_lines[0]))


def lines(numbered: Iterable[Line], limit: int) -> Documents:
    refused = 0
    for number, line in numbered:
        if number == refused or line.isspace():
            continue
        if len(line) > limit:
            refused = number
            yield (number, too_large(limit)), 0
        else:
            yield (number, line.removesuffix("\n")), len(line)


def articles(numbered: Iterable[Line], limit: int) -> Documents:
    """A title stands between blank lines. Some formulas look like titles, but do not.

    The Hub stores a blank line as "" and the files as " \\n". Both give the same article.
    """
    regular = ((number, line.removesuffix("\n") + "\n" if line.strip() else _BLANK) for number, line in numbered)
    article, after_blank = _Document(limit), True
    for (number, line), (_, following) in pairwise(chain(regular, [(0, _BLANK)])):
        if after_blank and following == _BLANK and _TITLE.fullmatch(line):
            yield from article.take()
        article.add(number, line)
        after_blank = line == _BLANK
    yield from article.take()


def passages(numbered: Iterable[Line], target: int, limit: int) -> Documents:
    """A short text whole, and a long one in passages of about `target` characters.

    A hash of the text at each paragraph's end decides whether to cut there. Cutting by length alone
    would let one inserted word move every later passage, and with it test text into training.
    """
    numbered, start, passage = iter(numbered), [], _Document(limit)
    for item in numbered:
        passage.add(*item)
        if target:
            start.append(item)
            if passage.length > 4 * target:
                break
    else:
        yield from passage.take()
        return

    passage = _Document(limit)
    paragraph = undecided = checksum = 0
    for number, line in _short_lines(chain(start, numbered), target):
        passage.add(number, line)
        paragraph, undecided = paragraph + len(line), undecided + len(line)
        if line.strip():
            checksum = zlib.crc32(line.encode(errors="replace"))
        else:
            paragraph = 0
        if paragraph == 0 or paragraph > target:  # Text without blank lines is cut between lines.
            length = passage.length
            if length >= target / 2 and (checksum / 2**32 < 2 * undecided / target or length > 4 * target):
                yield from passage.take()
            undecided = 0
    yield from passage.take()


def _short_lines(numbered: Iterable[Line], limit: int) -> Iterator[Line]:
    """Breaks a very long line after its sentences or, failing that, anywhere."""
    for number, line in numbered:
        if len(line) <= 2 * limit:
            yield number, line
            continue
        for sentence in re.split(r"(?<=[.!?] )|(?<=\u3002)", line):
            yield from ((number, sentence[at : at + limit]) for at in range(0, len(sentence), limit))


class _Document:
    """Lines in the making of a document. Past the limit they are only counted."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lines: list[str] = []
        self._first = self.length = 0

    def add(self, number: int, line: str) -> None:
        self.length += len(line)
        if not self._lines:
            if not line.strip():
                return
            self._first = number
        if self.length <= self._limit or not self._lines:
            self._lines.append(line)

    def take(self) -> Documents:
        """The document without blank lines at either end, if any of it is not blank."""
        lines, length = self._lines, self.length
        self._lines, self.length = [], 0
        while lines and not lines[-1].strip():
            lines.pop()
        if lines:
            text = "".join(lines).removesuffix("\n")
            yield (self._first, too_large(self._limit) if length > self._limit else text), len(text)
