"""Keeps secrets out of every message, event and log."""

import os
import re
from urllib.parse import unquote

_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^\s/]+)@")
_known: set[str] = set()


def read_secret(variable: str) -> str:
    """Returns the variable's value, or "". From now on `redact` hides it."""
    value = os.environ.get(variable, "").strip()
    passwords = [password for _, password in _URL_PASSWORD.findall(value)]
    _known.update(form for form in (value, *value.split(), *passwords, *map(unquote, passwords)) if len(form) >= 8)
    return value


def redact(text: str) -> str:
    """Hides the secrets that have been read, and the password in any URL."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _URL_PASSWORD.sub(r"\1***@", text)
