"""API keys and tokens, by the rules that Kingfisher maintains. Only its scanner is used, which calls no server."""

import re
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from lmloom.data.secrets.patterns import LONG_WORD, looks_random, may_be_key

_LONG_WORD = re.compile(LONG_WORD)
_PUNCTUATION = bytes([*b",()[]{}<>*?!&|#\\", *range(9), *range(128, 256)])
_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
# These end in a letter or digit, which would hide the start of a key: JSON's escapes, colour codes, and a URL's.
_ESCAPES = [
    re.compile(each) for each in (rb"\\(?:[nrt]|u001b\[[0-9;]*m|u[0-9a-f]{4})", rb"\x1b\[[0-9;]*m", rb"%(?:2[02]|3D)")
]
_FULL_STOP = re.compile(rb"\.(?![\w-])")
# Names of accounts, and what `patterns` replaces more exactly.
_NOT_A_KEY = re.compile(r"-id\b|-pub-|-public-|credential-uri|mongodb-connection-string|\.private-key$")
_HIDDEN_KEY = re.compile(r"-secret|-security-token|-passphrase")  # Kingfisher shows these only beside their id.


def as_source_code(text: bytes) -> bytes:
    """Turns punctuation into spaces, since most rules would miss a key before a comma or a full stop."""
    for escape in _ESCAPES:
        text = escape.sub(b"\n", text)
    return _FULL_STOP.sub(b" ", text).translate(_TO_SPACES) + b"\n"


def keys_in(texts: Sequence[bytes], known: Container[str] = ()) -> Iterator[tuple[int, str]]:
    """Yields each key with its text's index. The texts come from `as_source_code`. `known` keys may be left out."""
    words = (word[0] for text in texts for word in _LONG_WORD.finditer(text.decode()) if word[0] not in known)
    if not any(map(may_be_key, words)):  # The rules take half a second to load.
        return
    ends = list(accumulate(map(len, texts)))
    for finding in _scanner().scan(b"".join(texts)):
        if not _NOT_A_KEY.search(finding.rule_id) and (finding.visible or _HIDDEN_KEY.search(finding.rule_id)):
            first, last = (bisect_right(ends, finding.location[end]) for end in ("start_offset", "end_offset"))
            words_found = finding.secret.split()  # A few rules match a whole block of settings.
            keys = words_found if len(words_found) == 1 else filter(looks_random, _LONG_WORD.findall(finding.secret))
            yield from ((at, key) for key in keys if len(key) >= 8 for at in range(first, min(last + 1, len(texts))))


@cache
def _scanner() -> Any:
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)
