"""Finds the few records that can hold a secret, with NumPy over a whole column. A regex is several times slower."""

import numpy as np

from lmloom.data.secrets.patterns import may_be_key

_BLOCK = 1 << 17  # Larger arrays leave the processor's cache, and cost page faults.
_WORD = 16


def rows_with_signs(texts: list[bytes]) -> tuple[set[int], set[int]]:
    """Returns the indices of the texts that hold a word like a key, and of those with a sign of another secret."""
    joined = b"\n".join(texts)
    ends, text = np.cumsum([len(each) + 1 for each in texts]), np.frombuffer(joined, np.uint8)
    blocks = [[at + each for each in _places(text[at : at + _BLOCK + _WORD - 1])] for at in range(0, len(text), _BLOCK)]
    words, others = map(np.concatenate, zip(*blocks, strict=True))
    starts, stops = words[np.diff(words, prepend=-2) > 1], words[np.diff(words, append=len(text) + 1) > 1] + _WORD
    places = zip(starts.tolist(), stops.tolist(), np.searchsorted(ends, starts, "right").tolist(), strict=True)
    worded = {row for start, stop, row in places if may_be_key(joined[start:stop].decode())}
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
