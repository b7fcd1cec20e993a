"""Encodes texts a word at a time from a cache, for the tokenizers where that gives the very same ids.

A tokenizer spends most of its time splitting text, and splits the same words again and again. The patterns of
GPT-2, Llama 3 and Qwen never join a space to the non-space before it, and never look behind. So a text can be
cut at each such place, and the parts encoded apart.
"""

import re
from array import array
from itertools import chain
from typing import Any

import orjson

# From one such place to the next.
_WORD = re.compile(r"\s*+\S++(?:(?! )\s*+\S++)*+(?:(?! )\s++\Z)?|\s+")
SAFE_PATTERNS = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")  # Llama 3's, and Qwen's.
]
_MOST_BYTES = 60_000_000
_ENTRY_BYTES, _CHARACTER_BYTES = 180, 3  # Roughly, with the ids.
_WORDS_PER_MISS = 3  # A word encoded alone costs about as much as this many in a text.


class TextEncoder:
    """`backend` must leave the spelling of a special token as text."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._size = backend, 0
        self._known: dict[str, bytes] | None = {} if splits_before_spaces(backend) else None

    def encode(self, texts: list[Any]) -> list[bytes]:
        """Each text's ids, as 32-bit integers."""
        if (known := self._known) is None:
            return self._directly(texts)
        if self._size > _MOST_BYTES:
            known.clear()
            self._size = 0
        words = list(map(_WORD.findall, texts))
        new = list(set(chain.from_iterable(words)).difference(known))
        if _WORDS_PER_MISS * len(new) > sum(map(len, words)):  # As in Chinese, or in a table of numbers.
            return self._directly(texts)
        known.update(zip(new, self._directly(new), strict=True))
        self._size += _ENTRY_BYTES * len(new) + _CHARACTER_BYTES * sum(map(len, new))
        return [b"".join(map(known.__getitem__, each)) for each in words]

    def _directly(self, texts: list[str]) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", encoding.ids).tobytes() for encoding in encodings]


def splits_before_spaces(backend: Any) -> bool:
    """Only what is known to be safe: one of those patterns, alone or with a split at digits."""
    if backend.pre_tokenizer is None:
        return False
    splitter = orjson.loads(backend.pre_tokenizer.__getstate__())
    *others, last = splitter.get("pretokenizers") or [splitter]
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    splits = [each for each in others if each["type"] != "Digits"]
    safe = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in SAFE_PATTERNS
    ]
    return (
        (last["type"], last.get("add_prefix_space")) == ("ByteLevel", False)
        and bool(splits or last["use_regex"])
        and all(each in safe for each in splits)
        and type(backend.normalizer).__name__ in ("NoneType", "NFC")
        and not getattr(backend.model, "dropout", None)
        and not any(token.rstrip or token.single_word or " " in token.content for token in added)
    )
