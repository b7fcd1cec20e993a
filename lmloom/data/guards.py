"""Cuts the few texts of an `evaluate_only` source into enough passages for the gate to compare two models on."""

import re
from dataclasses import replace

import numpy as np

from lmloom.data.convert import Converted
from lmloom.data.records import Record, Row, stored
from lmloom.data.split import Placement
from lmloom.data.spool import Batch, read_spool

ENOUGH_RECORDS = 10
_PASSAGES = 16  # More than enough, since the gate leaves out those that repeat or that a model has seen.
_SHORTEST_TO_CUT = 60
# The end of a paragraph, a line, a sentence or a word. Chinese has no spaces.
_ENDS = [re.compile(end) for end in (r"\n\s*\n", r"\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\s", r"[^\x00-\u2e7f]")]


def cut_finer(parts: list[Converted]) -> Converted | None:
    """Returns one part that holds the passages of all `parts`, or None if none of their records can be cut."""
    records = [record for part in parts for record in read_spool(part.spool)]
    passages = _passages([record.text or "" for record in records])
    if all(len(each) == 1 for each in passages):
        return None
    rows: list[Row] = []
    ids = {}
    for record, texts in zip(records, passages, strict=True):
        for number, text in enumerate(texts, 1):
            if record.id != record.hash:
                ids[len(rows)] = record.id if len(texts) == 1 else f"{record.id}#{number}"
            rows.append(_row(record, text))
    first = parts[0]
    size, hashes, _ = Batch(rows, ids).write(first.spool, first.source, is_grouped=bool(records[0].group))
    return replace(first, size=size, hashes=hashes, placements=np.full(len(rows), Placement.GIVEN_TEST, np.uint8))


def _row(record: Record, text: str) -> Row:
    key = bytes.fromhex(record.group or record.hash)
    if text:
        return *stored(text)[:4], key
    messages, tools = (each.encode() if each else None for each in (record.messages, record.tools))
    return None, messages, tools, bytes.fromhex(record.hash), key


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
