"""Declares a setting once: its default, its help, its bounds, and whether it shapes results."""

from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any


class SettingError(ValueError):
    """A section's `__post_init__` refuses its values. `key` leads from the section to the setting at fault."""

    def __init__(self, message: str, *key: str) -> None:
        super().__init__(message)
        self.key = key


def setting(default: Any, description: str, *, operational: bool = False, **bounds: Any) -> Any:
    """Returns a dataclass field. `bounds` are `ge`, `gt`, `le`, `lt`, `min_length` and `pattern`.

    A callable default is a factory, and `...` means required. An operational setting changes how a
    result is reached and not what it is, so changing one reruns nothing.
    """
    metadata = {"description": description, "operational": operational, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=MISSING if default is ... else default, metadata=metadata)


def variable_name(default: str, description: str) -> Any:
    """Declares a setting that names an environment variable. Its key ends in `_env`."""
    return setting(default, description, pattern="^[A-Za-z_][A-Za-z0-9_]*$")


def shaping(settings: Any) -> Any:
    """Returns the result-shaping settings that differ from their defaults, as plain data.

    So a key that a later release adds changes no identity. A release that changes a default must migrate what was
    stored without that key: see `lmloom/stored/snapshot.py`.
    """
    if isinstance(settings, dict):
        return {key: shaping(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [shaping(each) for each in settings]
    if not is_dataclass(settings):
        return settings
    values = ((entry, shaping(getattr(settings, entry.name))) for entry in shaping_fields(settings))
    return {entry.name: value for entry, value in values if value != shaping(default_of(entry))}


def shaping_fields(settings: Any) -> list[Field[Any]]:
    return [entry for entry in fields(settings) if not entry.metadata["operational"]]


def default_of(entry: Field[Any]) -> Any:
    """Returns the setting's default, or `MISSING` if it is required."""
    return entry.default if entry.default_factory is MISSING else entry.default_factory()
