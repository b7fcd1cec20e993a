"""A worker's part of tokenize: one row group of records to tokens."""

from pathlib import Path
from typing import NamedTuple

from lmloom.data.records import read_file
from lmloom.tokenization.encoder import Encoded, Encoder


class Piece(NamedTuple):
    encoded: Encoded
    records: int
    source: str
    dropped_ids: list[str]


class ShardWorker:
    def __init__(self, encoder: Encoder, with_prompts: bool) -> None:
        self._encoder, self._with_prompts = encoder, with_prompts

    def __call__(self, task: tuple[Path, int]) -> Piece:
        records = read_file(*task)
        # The validation loss is of the answers alone, so that runs with different prompt weights compare.
        self._encoder.with_prompts = self._with_prompts and task[0].parent.name == "train"
        encoded = self._encoder.encode(records)
        encoded.dropped.sort()
        return Piece(encoded, len(records), records[0].source, [records[at].id for at, _ in encoded.dropped])
