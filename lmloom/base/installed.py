"""Which libraries this Python has. None of them is imported to find out."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from lmloom.base.errors import UserError


def require_extra(package: str, extra: str, key: str) -> None:
    if find_spec(package) is None:
        raise UserError(
            f"{key}: {package} is not installed. Install lmloom with its `{extra}` extra, or run: "
            f"{sys.executable} -m pip install {package}"
        )


def installed_versions(names: Iterable[str]) -> dict[str, str | None]:
    """Returns each library's version, or None for one that is not installed."""
    found: dict[str, str | None] = dict.fromkeys(names)
    for name in found:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
