"""The params that `lmloom init` is choosing, with a comment on each choice, and the file that they become."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from lmloom.base.errors import UserError
from lmloom.data.fields import folded
from lmloom.params.load import apply, flatten, validated, value_at
from lmloom.params.schema import Params
from lmloom.params.sources import SourceSettings

SOURCE = "sources.data"
_PLAIN = re.compile(r"[^\W\d_][\w ./-]*(?<! )|/[\w./-]+")
_NOT_TEXT = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
_SECTIONS = [each.name for each in fields(Params)]
_HEADING = "# `lmloom run` trains by these settings. After an edit, `lmloom check` tries them without training.\n"


class OptionError(UserError):
    """A mistake that is mended with an option of `lmloom init`, and not with a key of the params."""


class ParamsDraft:
    """A key is dotted. A key of the source, such as `fields.prompt`, needs no `sources.data.` before it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        """What the user has `given` wins over every choice."""
        self._given = flatten({_in_full(key): value for key, value in given.items()})
        self._chosen: dict[str, Any] = {}
        self._comments: dict[str, str] = {}

    def choose(self, key: str, value: Any, comment: str = "") -> None:
        self._chosen[_in_full(key)], self._comments[_in_full(key)] = value, comment

    def raw(self) -> dict[str, Any]:
        content: dict[str, Any] = {}
        apply(content, self._chosen)
        apply(content, self._given)
        return content

    def value(self, key: str) -> Any:
        return value_at(self.raw(), _in_full(key))

    def params(self) -> Params:
        return validated(self.raw(), lambda key: "--set")

    def source(self) -> SourceSettings:
        return self.params().sources["data"]

    def agrees_with(self, existing: dict[str, Any], prompt: list[str], completion: str | None) -> bool:
        """Whether a project's params already have the data, the model and the columns that the options name."""
        keys = (self._chosen.keys() | self._given.keys()) - {"name"}
        columns = {"prompt": prompt if len(prompt) != 1 else prompt[0], "completion": completion}
        return all(value_at(existing, key) == self.value(key) for key in keys) and all(
            folded(value_at(existing, f"{SOURCE}.fields.{key}")) == folded(value)
            for key, value in columns.items()
            if value
        )

    def text(self) -> str:
        content = self.raw()
        sections = ("".join(self._lines([name], content[name])) for name in _SECTIONS if name in content)
        return _HEADING + "\n".join(filter(None, sections))

    def _lines(self, path: list[str], value: Any) -> Iterator[str]:
        key, start = ".".join(path), "  " * (len(path) - 1) + _as_yaml(path[-1])
        if isinstance(value, dict) and value and key not in self._chosen:
            yield f"{start}:\n"
            for name, each in value.items():
                yield from self._lines([*path, name], each)
        elif value is not None:
            comment = self._comments.get(key) if value == self._chosen.get(key) else ""
            yield f"{start}: {_as_yaml(value)}{f'  # {comment}' if comment else ''}\n"


def _in_full(key: str) -> str:
    return key if key.partition(".")[0] in _SECTIONS else f"{SOURCE}.{key}"


def _as_yaml(value: Any) -> str:
    """Writes a value on one line. A text is quoted unless YAML can read it in no other way."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(name)}: {_as_yaml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
