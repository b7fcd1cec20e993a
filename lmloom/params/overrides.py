"""Overrides: dotted keys with the values that one run gives them."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from lmloom.base.errors import UserError


def flatten(overrides: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Gives each value a dotted key, so that `{"train": {"epochs": 2}}` leaves the rest of `train` alone.

    A mapping under `sources` stays whole and replaces what was there: half of one query or source
    merged into another would mean neither.
    """
    if not isinstance(overrides, Mapping | None):
        raise UserError('overrides: expected a mapping, such as {"train.epochs": 2}.')
    flat: dict[str, Any] = {}
    for name, value in (overrides or {}).items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and key.partition(".")[0] != "sources":
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = _plain(value)
    return flat


def apply(raw: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Changes the content of a params file in place. None removes a key."""
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        section = raw
        for depth, name in enumerate(parents, 1):
            if not isinstance(section.get(name), dict | None):
                parent = ".".join(parents[:depth])
                raise UserError(f"override: {dotted}: `{parent}` is a value and has no keys. Set it whole.")
            section[name] = dict(section.get(name) or {})  # A copy, since YAML anchors share their mappings.
            section = section[name]
        if value is None and last in section:
            del section[last]
        else:
            section[last] = value  # Also a None for an absent key, so that a misspelt one is still refused.


def _plain(value: Any) -> Any:
    """Returns a copy that YAML can hold. Sweeps pass NumPy numbers, and scripts pass paths."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, PathLike):
        return fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
