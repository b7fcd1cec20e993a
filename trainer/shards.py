"""The token shards under `artifacts/tokens/`: written once, then memory-mapped.

A shard is four `.npy` arrays. `tokens` holds its documents end to end, `mask` is 1 where a token is a
target, `bounds` holds each document's start and the last one's end, and `records` gives each document's
row in the Parquet file of the same name. `index.json` lists the shards of each split.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmloom.base.atomic import read_json, write_json

FORMAT_VERSION = 1
_ARRAYS = ("tokens", "mask", "bounds", "records")


@dataclass(frozen=True)
class Document:
    """One record as tokens. Nothing predicts the first token, so its mask is always 0."""

    record: int
    tokens: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class Shard:
    tokens: np.ndarray
    mask: np.ndarray
    bounds: np.ndarray
    records: np.ndarray

    @classmethod
    def of(cls, documents: Iterable[Document], vocab_size: int) -> "Shard":
        kept = list(documents)
        dtype = np.uint16 if vocab_size <= 1 << 16 else np.uint32
        return cls(
            tokens=np.concatenate([np.empty(0, dtype), *(each.tokens.astype(dtype) for each in kept)]),
            mask=np.concatenate([np.empty(0, np.uint8), *(each.mask.astype(np.uint8) for each in kept)]),
            bounds=np.cumsum([0, *(len(each.tokens) for each in kept)], dtype=np.int64),
            records=np.array([each.record for each in kept], dtype=np.int64),
        )

    @classmethod
    def open(cls, stem: Path) -> "Shard":
        return cls(*(np.load(f"{stem}.{array}.npy", mmap_mode="r") for array in _ARRAYS))

    def save(self, stem: Path) -> None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        for array in _ARRAYS:
            np.save(f"{stem}.{array}.npy", getattr(self, array))


def write_index(folder: Path, max_length: int, vocab_size: int, stop_ids: list[int], shards: dict[str, Any]) -> None:
    index = {"max_length": max_length, "vocab_size": vocab_size, "stop_ids": stop_ids, "shards": shards}
    write_json(folder / "index.json", {"format_version": FORMAT_VERSION, **index})


class Tokens:
    """The output of the tokenize stage."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json", FORMAT_VERSION)
        self.max_length: int = index["max_length"]
        self.vocab_size: int = index["vocab_size"]
        self.stop_ids: list[int] = index["stop_ids"]
        self.tokenizer_folder = folder / "tokenizer"
        self._folder = folder
        self._shards: dict[str, list[dict[str, str]]] = index["shards"]

    def split(self, name: str) -> Sequence[Shard]:
        return [Shard.open(self._folder / name / shard["name"]) for shard in self._shards[name]]
