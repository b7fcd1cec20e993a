"""Groups lines of text into documents: wikitext articles, passages, or single lines."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from lmloom.data.records import Item

_TITLE = re.compile(r" ?= [^=].* =\s*")
_WIKITEXT_TITLE = re.compile(r" = [^=].* =\s*")


def is_wikitext(filled_lines: Sequence[str]) -> bool:
    return bool(filled_lines and _WIKITEXT_TITLE.fullmatch(filled_lines[0]))


def lines(items: Iterable[Item]) -> Iterator[Item]:
    return (Item(location, line.removesuffix("\n")) for location, line in items if line.strip())


def articles(items: Iterable[Item]) -> Iterator[Item]:
    """A title stands between blank lines. Some formulas look like titles, but do not.

    The Hub stores a blank line as "" and the files as " \\n". Both give the same article.
    """
    blank = Item("", " \n")
    regular = (Item(place, line.removesuffix("\n") + "\n" if line.strip() else blank.value) for place, line in items)
    article: list[Item] = []
    after_blank = True
    for item, following in pairwise(chain(regular, [blank])):
        if after_blank and following.value == blank.value and _TITLE.fullmatch(item.value):
            yield from _joined(article)
            article = []
        article.append(item)
        after_blank = item.value == blank.value
    yield from _joined(article)


def passages(items: Iterable[Item], target: int) -> Iterator[Item]:
    """A short text whole, and a long one in passages of about `target` characters.

    A hash of the text at each paragraph's end decides whether to cut there. Cutting by length alone
    would let one inserted word move every later passage, and with it test text into training.
    """
    items, start, length = iter(items), [], 0
    for item in items:
        start.append(item)
        length += len(item.value)
        if target and length > 4 * target:
            break
    else:
        yield from _joined(start)
        return

    passage: list[Item] = []
    length = paragraph = undecided = checksum = 0
    for item in _short_lines(chain(start, items), target):
        passage.append(item)
        size = len(item.value)
        length, paragraph, undecided = length + size, paragraph + size, undecided + size
        if item.value.strip():
            checksum = zlib.crc32(item.value.encode(errors="replace"))
        else:
            paragraph = 0
        if paragraph == 0 or paragraph > target:  # Text without blank lines is cut between lines.
            if length >= target / 2 and (checksum / 2**32 < 2 * undecided / target or length > 4 * target):
                yield from _joined(passage)
                passage, length = [], 0
            undecided = 0
    yield from _joined(passage)


def _short_lines(items: Iterable[Item], limit: int) -> Iterator[Item]:
    """Breaks a very long line after its sentences or, failing that, anywhere."""
    for item in items:
        if len(item.value) <= 2 * limit:
            yield item
            continue
        for sentence in re.split(r"(?<=[.!?] )|(?<=\u3002)", item.value):
            yield from (Item(item.location, sentence[at : at + limit]) for at in range(0, len(sentence), limit))


def _joined(items: list[Item]) -> Iterator[Item]:
    """One document, without blank lines at either end. None if all of it is blank."""
    filled = [at for at, item in enumerate(items) if item.value.strip()]
    if filled:
        text = "".join(item.value for item in items[filled[0] : filled[-1] + 1])
        yield Item(items[filled[0]].location, text.removesuffix("\n"))
