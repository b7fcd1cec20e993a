"""Groups numbered lines of text into documents: wikitext articles, passages, or single lines."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from lmloom.data.reading import Item
from lmloom.data.records import too_large
from lmloom.data.secrets.patterns import KEY_END, KEY_START, looks_random

_TITLE = re.compile(r" ?= [^=].* =\s*")
_WIKITEXT_TITLE = re.compile(r" = [^=].* =\s*")
_BLANK = " \n"
_KEY_LINE = re.compile(r"[\s>#]*+([A-Za-z0-9+/=]*+|[\w-]+: .*)\s*")
_KEY_LINES = 300
_REST_OF_WORD = re.compile(r"(?<=[\w+/=.:@-])[\w+/=.:@-]{1,400}+(?![\w+/=.:@-])", re.ASCII)
Line = tuple[int, str]
Documents = Iterator[tuple[Item, int]]


def is_wikitext(filled_lines: Sequence[str]) -> bool:
    return bool(filled_lines and _WIKITEXT_TITLE.fullmatch(filled_lines[0]))


def lines(numbered: Iterable[Line], limit: int) -> Documents:
    refused = 0
    for number, line in _whole_keys(numbered):
        if number == refused or line.isspace():
            continue
        if len(line) > limit:
            refused = number
            yield (number, too_large(limit)), 0
        else:
            yield (number, line.removesuffix("\n")), len(line)


def articles(numbered: Iterable[Line], limit: int) -> Documents:
    """Cuts wikitext before each title. A title stands between blank lines, and a formula that resembles it does not.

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
    """Yields a short text whole, and a long text in passages of about `target` characters.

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
    for number, line in _short_lines(_whole_keys(chain(start, numbered)), target):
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
        if len(line) <= 2 * limit or (len(line) < 80 * _KEY_LINES and KEY_START.search(line)):
            yield number, line
            continue
        for sentence in re.split(r"(?<=[.!?] )|(?<=\u3002)", line):
            cuts = [0, *(_past_key(sentence, at) for at in range(limit, len(sentence), limit)), len(sentence)]
            yield from ((number, sentence[start:end]) for start, end in pairwise(cuts) if start < end)


def _past_key(text: str, at: int) -> int:
    """Returns where to cut in place of `at`. The halves of an API key would not be found as secrets."""
    rest = _REST_OF_WORD.match(text, at)
    return rest.end() if rest and looks_random(text[max(at - 12, 0) : rest.end()][-40:]) else at


def _whole_keys(numbered: Iterable[Line]) -> Iterator[Line]:
    """Joins the lines of a private key, so that it lies in one record and is found there."""
    first, key = 0, list[str]()
    for number, line in numbered:
        if key:
            is_last = KEY_END.search(line)
            is_inside = is_last or (len(key) < _KEY_LINES and _KEY_LINE.fullmatch(line))
            if is_inside:
                key.append(line)
            if is_last or not is_inside:
                yield first, "".join(key)
                key = []
            if is_inside:
                continue
        if "-----BEGIN" in line and KEY_START.search(line) and not KEY_END.search(line):
            first, key = number, [line]
        else:
            yield number, line
    if key:
        yield first, "".join(key)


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
        """Yields the document without the blank lines at its ends, unless it is all blank, and starts the next."""
        lines, length = self._lines, self.length
        self._lines, self.length = [], 0
        while lines and not lines[-1].strip():
            lines.pop()
        if lines:
            text = "".join(lines).removesuffix("\n")
            yield (self._first, too_large(self._limit) if length > self._limit else text), len(text)
