"""Cuts the few texts of an `evaluate_only` source into enough passages for the gate to compare two models on."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from lmloom.base.events import Events
from lmloom.data.forgetting import Sieve
from lmloom.data.records import Record, Row, stored
from lmloom.data.split import Placement
from lmloom.data.spool import SpoolFile, read_spool
from lmloom.data.tally import Tally

_ENOUGH_RECORDS = 10
_PASSAGES = 16  # More than enough, since the gate leaves out those that repeat or that a model has seen.
_SHORTEST_TO_CUT = 60
# The end of a paragraph, a line, a sentence or a word. Chinese has no spaces.
_ENDS = [re.compile(end) for end in (r"\n\s*\n", r"\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s", r"[^\x00-\u2e7f]")]


def cut_finer(tally: Tally, events: Events, sieve: Sieve | None) -> list[SpoolFile]:
    """Returns the parts that passages have replaced. A train record that copies one of their texts must still go."""
    if not tally.settings.evaluate_only or tally.figures()["kept"] >= _ENOUGH_RECORDS:
        return []
    whole = tally.parts
    records = [record for part in whole for record in read_spool(part.path)]
    rows = list(chain.from_iterable(map(_rows, records, _passages([record.text or "" for record in records]))))
    if len(rows) == len(records):
        return []
    if sieve and not (rows := sieve.sift(tally.name, rows, [], tally.found)[0]):
        tally.parts = []
        return whole
    placements = np.full(len(rows), Placement.GIVEN_TEST, np.uint8)
    path = whole[0].path.with_stem(f"{whole[0].path.stem}-passages")
    tally.parts = [SpoolFile.write(tally.name, "test", path, rows, placements, is_grouped=whole[0].is_grouped)]
    events.info(
        f"{tally.key}: this source has too few records to judge a model by, so the records are cut into {len(rows)} "
        "passages."
    )
    return whole


def _rows(record: Record, passages: list[str]) -> Iterator[Row]:
    key, own_id = bytes.fromhex(record.group or record.hash), record.id if record.id != record.hash else ""
    for number, text in enumerate(passages, 1):
        identity = f"{own_id}#{number}" if own_id and len(passages) > 1 else own_id
        yield stored(text or record.chat())._replace(key=key, id=identity)


def _passages(texts: list[str]) -> list[list[str]]:
    """Halves the longest passage until there are enough."""
    passages = [[text] for text in texts]
    while sum(map(len, passages)) < _PASSAGES:
        places = [(own, at) for own in passages for at in range(len(own))]
        for own, at in sorted(places, key=lambda place: -len(place[0][place[1]])):
            if halves := _halves(own[at]):
                own[at : at + 1] = halves
                break
        else:
            break
    return passages


def _halves(text: str) -> list[str] | None:
    size = len(text)
    for end in _ENDS if size >= _SHORTEST_TO_CUT else ():
        if cuts := [found.end() for found in end.finditer(text, size // 4, size * 3 // 4)]:
            cut = min(cuts, key=lambda at: abs(2 * at - size))
            if text[:cut].strip() and text[cut:].strip():
                return [text[:cut].rstrip(), text[cut:]]
    return None
