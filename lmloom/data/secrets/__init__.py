"""Replaces API keys, private keys, passwords in URLs and card numbers, in records and in messages."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from lmloom.data.records import string_array
from lmloom.data.secrets import catalog, patterns
from lmloom.data.secrets.signs import rows_with_signs

_KINDS = {"[SECRET]": "keys", "[PRIVATE_KEY]": "private keys", "[PASSWORD]": "passwords", "[CARD]": "card numbers"}
_SHAPED = "|".join([patterns.KEY_MARK, r"://[^\s/:@]*:[^\s/]+@", patterns.MANY_DIGITS])
_ANY_SIGN = f"{_SHAPED}|{patterns.LONG_WORD.replace(',}', '}')}"
_OWN_SIGN = "|".join([_SHAPED, patterns.PREFIXED_KEY.removeprefix(r"\b"), patterns.NAMED_KEY])


def suspects(column: Any, values: Sequence[Any]) -> set[int]:
    """Returns the indices of the texts or JSON strings that may hold a secret. `column` is `values` in Arrow.

    Most records show no sign of one. RE2 and Kingfisher read the others all at once, and each distinct value only once.
    """
    import pyarrow.compute as pc

    if column.null_count == len(column):
        return set()
    worded, shaped = ({at for at in rows if values[at]} for rows in rows_with_signs(column))
    if not (texts := list(dict.fromkeys(values[at] for at in sorted(worded | shaped)))):
        return set()
    matches = pc.match_substring_regex(string_array(texts).view(pa.binary()), _OWN_SIGN)
    found = {texts[at] for at in pc.indices_nonzero(matches).to_pylist()}
    texts = list(dict.fromkeys(values[at] for at in sorted(worded) if values[at] not in found))
    found.update(texts[at] for at, _ in catalog.keys_in(list(map(catalog.as_source_code, texts))))
    return {at for at in worded | shaped if values[at] in found} if found else set()


def scrubbed(value: Any, written: bytes, counts: Counter[str], name: str = "") -> Any:
    """Returns a copy of a JSON value without its secrets, and adds those to `counts` by kind.

    Keys are looked for in `written`, the value as text, where a tool's argument stands beside its name.
    """
    text = catalog.as_source_code(written)
    keys = patterns.keys_in(text.decode())
    keys |= {key for _, key in catalog.keys_in([text], known=keys)}
    return _walk(value, name, sorted(keys, key=lambda key: (-len(key), key)), counts)


def _walk(value: Any, name: str, keys: list[str], counts: Counter[str]) -> Any:
    if isinstance(value, list):
        return [_walk(each, name, keys, counts) for each in value]
    if isinstance(value, dict):
        return {_walk(key, "", keys, counts): _walk(each, key, keys, counts) for key, each in value.items()}
    if type(value) not in (str, int):
        return value
    given = str(value)
    text = patterns.without_passwords(patterns.without_private_keys(given))
    for key in keys:
        text = text.replace(key, "[SECRET]")
    text = patterns.without_cards(text, name)
    if text == given:
        return value
    counts += Counter({kind: text.count(mark) - given.count(mark) for mark, kind in _KINDS.items()})
    return text


def without_secrets(text: str) -> str:
    """Replaces the secrets in a file's name, an id or another place, and leaves the rest of it whole."""
    return scrubbed(text, text.encode(errors="replace"), Counter()) if re.search(_ANY_SIGN, text) else text


@lru_cache(1024)
def masked(message: str) -> str:
    """Replaces the secrets in a message. A quote may be cut in mid-key, so every word that looks random goes too."""
    text = without_secrets(message)
    return re.sub(r"[\w+=-]{16,}", lambda word: "[SECRET]" if patterns.looks_random(word[0]) else word[0], text)
