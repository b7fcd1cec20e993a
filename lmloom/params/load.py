"""Reads params.yaml as DVC does (YAML 1.2, UTF-8), and applies overrides: dotted keys with one run's values."""

import datetime
import io
import json
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from lmloom.base.errors import UserError, did_you_mean, first_line
from lmloom.params.schema import Params
from lmloom.params.validate import Key, dotted, validate

_ODD_SPACE = re.compile(r"""^[^#"'\n]*?[\u00a0\u2007\u202f]""", re.MULTILINE)  # Before any quote or comment.


def load(path: Path, overrides: Mapping[str, Any] | None = None) -> tuple[Params, dict[str, Any]]:
    """Returns the validated params, and the file's own content with the overrides applied."""
    text = _read(path)
    try:
        return _loaded(text, path, overrides)
    except UserError as error:
        if not (found := _ODD_SPACE.search(text)):
            raise
        line = text.count("\n", 0, found.end()) + 1
        cause = "this line has a no-break space, as text copied from a web page does. Type a plain space in its place."
        raise UserError(f"{path}:{line}: {cause}\n{error}") from None


def _loaded(text: str, path: Path, overrides: Mapping[str, Any] | None) -> tuple[Params, dict[str, Any]]:
    raw = parse(text, str(path))
    if not isinstance(raw, dict):
        raise UserError(f"{path}: expected a mapping with `sources` and `model`. See docs/reference/params.md.")
    raw, overrides = as_a_file_means(raw), flatten(overrides)
    apply(raw, overrides)

    def place(key: Key) -> str:
        prefix = f"{dotted(key)}."
        if any(prefix.startswith(f"{each}.") or each.startswith(prefix) for each in overrides):
            return "override"
        return f"{path}{_line_of(text, key)}"

    return validated(raw, place), raw


def validated(raw: dict[str, Any], place: Callable[[Key], str]) -> Params:
    """Validates params that will be saved as a file. `place` says, in an error, where a key came from."""
    if _has_empty_lora(raw):  # A None from Python or from an override means no LoRA, and must not be saved as `lora:`.
        del raw["model"]["lora"]
    _refuse_unstorable(raw, (), place)
    return validate(Params, raw, place)


def as_a_file_means(raw: dict[str, Any]) -> dict[str, Any]:
    """In a params file, an empty `lora:` means LoRA with its defaults."""
    return raw | {"model": raw["model"] | {"lora": {}}} if _has_empty_lora(raw) else raw


def _has_empty_lora(raw: dict[str, Any]) -> bool:
    return isinstance(model := raw.get("model"), dict) and "lora" in model and model["lora"] is None


def named_text(path: Path, place: str, errors: str = "strict") -> str:
    """Reads a config file that params name, which may be in UTF-8, UTF-16 or UTF-32."""
    if not path.is_file():
        raise UserError(f"{place}: there is no such file. Correct the path, which is relative to the project.")
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), errors)


def parse(text: str, place: str) -> Any:
    """Reads YAML. `place` says, in an error, where the text came from."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" with value ")[0]
        raise UserError(
            f"{place}{line}: not valid YAML: {problem}. Give each key once, indent with spaces, and quote "
            "text that holds `:` or starts with `*`."
        ) from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{place}: not valid YAML: {first_line(error)} Correct it, or quote the value.") from None


def parse_leniently(text: str) -> dict[str, Any]:
    """Returns the mapping that the YAML holds, or an empty mapping if it holds none or is damaged."""
    with suppress(UserError):
        if isinstance(content := parse(text, ""), dict):
            return content
    return {}


def read_leniently(path: Path) -> dict[str, Any]:
    """Returns the mapping in a YAML file, or an empty mapping if the file is missing or damaged."""
    with suppress(OSError, UserError):
        return parse_leniently(_read(path))
    return {}


def value_at(content: Any, key: str) -> Any:
    """Returns the value at a dotted key, or None. Letter case counts."""
    for name in key.split("."):
        content = content.get(name) if isinstance(content, dict) else None
    return content


def dump(raw: Mapping[str, Any]) -> str:
    stream = io.StringIO()
    YAML().dump(raw, stream)
    return stream.getvalue()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):
        fix = "Go to your project's folder, or start one with `lmloom init`."
        if path.name != "params.yaml" and (others := sorted(each.name for each in path.parent.glob("*.yaml"))):
            fix = did_you_mean(path.name, others)
        raise UserError(f"{path}: no such file. {fix}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, which DVC requires. Save it as UTF-8.") from None


def _refuse_unstorable(value: Any, key: Key, place: Callable[[Key], str]) -> None:
    """DVC crashes on anything in params that JSON could not hold, and a bare date is an easy slip."""
    if isinstance(value, datetime.date):
        raise UserError(
            f"{place(key)}: {dotted(key)}: DVC cannot read a bare date. Put the date in quotes, or in a MongoDB query "
            f'write {{$date: "{value:%Y-%m-%d}T00:00:00Z"}}.'
        )
    if len(key) > 50 or not isinstance(value, dict | list | str | int | float | None):
        raise UserError(f"{place(key)}: {dotted(key)[:200]}: use only text, numbers, lists and mappings.")
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_unstorable(each, (*key, name), place)


def _line_of(text: str, key: Key) -> str:
    """Returns `:LINE` for the deepest part of the key that the file has."""
    line = ""
    with suppress(LookupError, TypeError, AttributeError, YAMLError):
        node = YAML().load(text)
        for name in key:
            start = node.lc.item(name) if type(name) is int else node.lc.key(name)
            line, node = f":{start[0] + 1}", node[name]
    return line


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
    for key, value in overrides.items():
        *parents, last = key.split(".")
        section = raw
        for depth, name in enumerate(parents, 1):
            if not isinstance(section.get(name), dict | None):
                parent = ".".join(parents[:depth])
                raise UserError(
                    f"override: {key}: `{parent}` is a single value and has no keys. Set `{parent}` itself."
                )
            section[name] = dict(section.get(name) or {})  # A copy, since YAML anchors share their mappings.
            section = section[name]
        if value is None and last in section:
            del section[last]
        else:
            section[last] = value  # Also a None for an absent key, so that a misspelt one is still refused.


def as_options(overrides: Mapping[str, Any]) -> str:
    """Returns the `--set` options that give these overrides, quoted for a shell."""
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items())
    return shlex.join(each for pair in pairs for each in ("--set", pair))


def _plain(value: Any) -> Any:
    """Returns a copy that YAML can hold. Sweeps pass NumPy numbers, and scripts pass paths."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, PathLike):
        return fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
