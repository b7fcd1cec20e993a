"""Declares a setting once: its default, its help, its bounds, and whether it shapes results."""

from dataclasses import MISSING, field, fields, is_dataclass
from typing import Any


def setting(default: Any, description: str, *, operational: bool = False, **bounds: Any) -> Any:
    """A dataclass field. `bounds` are `ge`, `gt`, `le`, `lt` and `min_length`.

    A callable default is a factory, and `...` means required. An operational setting changes how a
    result is reached and not what it is, so changing one reruns nothing.
    """
    metadata = {"description": description, "operational": operational, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=MISSING if default is ... else default, metadata=metadata)


def shaping(settings: Any, *, keep_defaults: bool = True) -> Any:
    """The result-shaping settings as plain data.

    Without the defaults, the result stays the same when a later release adds a setting.
    """
    if isinstance(settings, dict):
        return {key: shaping(value, keep_defaults=keep_defaults) for key, value in settings.items()}
    if isinstance(settings, list):
        return [shaping(each, keep_defaults=keep_defaults) for each in settings]
    if not is_dataclass(settings):
        return settings
    return {
        entry.name: shaping(getattr(settings, entry.name), keep_defaults=keep_defaults)
        for entry in fields(settings)
        if not entry.metadata["operational"] and (keep_defaults or getattr(settings, entry.name) != entry.default)
    }
