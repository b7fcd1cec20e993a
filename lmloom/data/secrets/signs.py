"""Finds the few records that can hold a secret, with NumPy over a whole column. A regex is several times slower."""

from typing import Any

import numpy as np

from lmloom.data.secrets.patterns import may_be_key

_BLOCK = 1 << 17  # Larger arrays leave the processor's cache, and cost page faults.
_WORD = 16


def rows_with_signs(column: Any) -> tuple[set[int], set[int]]:
    """Returns the rows of a string array that hold a word like a key, and the rows with a sign of another secret."""
    _, offsets, buffer = column.buffers()
    ends, text = np.frombuffer(offsets, np.int32)[1:], np.frombuffer(buffer, np.uint8)
    blocks = [[at + each for each in _places(text[at : at + _BLOCK + _WORD - 1])] for at in range(0, len(text), _BLOCK)]
    words, others = map(np.concatenate, zip(*blocks, strict=True))
    starts, stops = words[np.diff(words, prepend=-2) > 1], words[np.diff(words, append=len(text) + 1) > 1] + _WORD
    rows = np.searchsorted(ends, starts, "right"), np.searchsorted(ends, stops - 1, "right")
    worded: set[int] = set()
    for start, stop, first, last in zip(*(each.tolist() for each in (starts, stops, *rows)), strict=True):
        if first != last:  # No gap lies between one row and the next.
            worded.update(range(first, last + 1))
        elif first not in worded and may_be_key(buffer[start:stop].to_pybytes().decode()):
            worded.add(first)
    return worded, set(np.searchsorted(ends, others, "right").tolist())


def _places(text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds where 16 characters of one word start, and where the other signs do."""
    is_digit, is_dash, is_slash = text - ord("0") < 10, text == ord("-"), text == ord("/")
    in_word = ((text | 0x20) - ord("a") < 26) | is_digit | is_dash | is_slash
    for sign in b"_+=":
        in_word |= text == sign
    four_digits = _runs(is_digit, 4)
    others = [
        four_digits[:-7] & four_digits[5:-2] & is_digit[10:],  # A card, however it is grouped.
        (text[:-2] == ord(":")) & is_slash[1:-1] & is_slash[2:],  # A URL.
        (text[:-4] > ord("A")) & _runs(is_dash, 4)[1:],  # The end of a private key's first line.
    ]
    return np.flatnonzero(_runs(in_word, _WORD)), np.concatenate(list(map(np.flatnonzero, others)))


def _runs(mask: np.ndarray, length: int) -> np.ndarray:
    """Marks where `length` true values in a row start. `length` is a power of two."""
    for step in (1 << power for power in range(length.bit_length() - 1)):
        mask = mask[:-step] & mask[step:]
    return mask
