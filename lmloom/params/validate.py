"""Checks plain data against the schema, and says where each mistake is and how to mend it."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from lmloom.base.errors import UserError, did_you_mean

T = TypeVar("T")
Key = tuple[Any, ...]
_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", Any: "any value"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_NOT_A_FILE = ("", "override", "params")
# Other trainers' names that are too unlike ours for the nearest spelling to find.
_ALIASES = {
    "lr": "learning_rate",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "micro_batch_size",
    "max_seq_length": "max_length",
    "sequence_len": "max_length",
    "model_name_or_path": "base",
    "base_model": "base",
}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def validate(
    section: type[T], data: Any, place: Callable[[Key], str] = lambda key: "", *, name: Callable[[Key], str] = dotted
) -> T:
    """Builds the dataclass, or raises one error that lists every mistake.

    A mistake's line starts with the `place` of its key, such as a file and line, and then the key's `name`.
    """
    problems: list[tuple[Key, str]] = []
    built = _build(section, _with_lora_settled(data, place), (), problems)
    if problems:
        lines = ([place(key), name(key), text] for key, text in problems)
        raise UserError("\n".join(": ".join(filter(None, line)) for line in lines))
    return built


def _with_lora_settled(data: Any, place: Callable[[Key], str]) -> Any:
    """In a file, an empty `lora:` means LoRA with its defaults.

    A None from an override or from Python means no LoRA. Its key is removed, since those params are saved as a file.
    """
    model = data.get("model") if isinstance(data, dict) else None
    if not isinstance(model, dict) or model.get("lora", ...) is not None:
        return data
    if place(("model", "lora")) in _NOT_A_FILE:
        del model["lora"]
        return data
    return data | {"model": model | {"lora": {}}}


def _build(section: Any, data: Any, key: Key, problems: list[tuple[Key, str]]) -> Any:
    """Walks the sections itself, and leaves each value to pydantic, whose errors on unions name no one cause."""
    known = {entry.name: entry for entry in fields(section)}
    if not isinstance(data, dict):
        problems.append((key, f"expected a mapping with keys such as `{next(iter(known))}`."))
        return None
    before, values = len(problems), {}
    for name, value in data.items():
        if name not in known:
            problems.append(((*key, name), f"unknown key. {_fix_for(str(name), known)}"))
        elif value is not None:  # An empty key means its default.
            values[name] = _build_field(known[name], value, (*key, name), problems)
    if len(problems) == before:  # After a misspelt key, "missing" would only repeat the mistake.
        for name, entry in known.items():
            if name not in values and entry.default is MISSING and entry.default_factory is MISSING:
                problems.append(((*key, name), f"this key is required. {entry.metadata['description']}"))
    if len(problems) > before:
        return None
    try:
        return section(**values)
    except ValueError as error:
        message, *inner_key = error.args  # A section may say which of its keys is at fault.
        problems.append(((*key, *inner_key), message if message.endswith("?") else f"{message}."))
        return None


def _fix_for(name: str, known: dict[str, Field[Any]]) -> str:
    if _ALIASES.get(name) in known:
        return f"Did you mean `{_ALIASES[name]}`?"
    inner = ((outer, *section_of(entry.type)) for outer, entry in known.items())
    homes = [
        f"`{outer}`"
        for outer, section, several in inner
        if section and not several and name in {entry.name for entry in fields(section)}
    ]
    return f"It goes under {' or '.join(homes)}." if homes else did_you_mean(name, known)


def _build_field(entry: Field[Any], value: Any, key: Key, problems: list[tuple[Key, str]]) -> Any:
    section, several = section_of(entry.type)
    if section and not several:
        return _build(section, value, key, problems)
    if several is list:
        listed = value if isinstance(value, list) else [value]
        return [_build(section, each, (*key, at), problems) for at, each in enumerate(listed)]
    try:
        if not section:
            return _checked(entry, value)
        if not isinstance(value, dict) or (not value and entry.metadata.get("min_length")):
            raise ValueError
    except ValueError:
        shape = f" Write {key[-1]}: {{NAME: {{{fields(section)[0].name}: ...}}}}." if section else ""
        problems.append((key, f"expected {describe(entry)}{_got(key, value)}.{shape}"))
        return None
    allowed = get_args(get_args(entry.type)[0])
    for name in value:
        if allowed and name not in allowed:
            problems.append(((*key, name), f"unknown key. {did_you_mean(str(name), allowed)}"))
    return {str(name): _build(section, each or {}, (*key, name), problems) for name, each in value.items()}


def _checked(entry: Field[Any], value: Any) -> Any:
    if isinstance(value, bool) and not {bool, Any} & set(_options(entry.type)):
        raise ValueError
    annotation: Any = entry.type
    config: Any = {"allow_inf_nan": False, "coerce_numbers_to_str": True}
    try:
        value = TypeAdapter(annotation, config=config).validate_python(value)
    except ValidationError:
        raise ValueError from None
    bounds = entry.metadata
    if isinstance(value, int | float):
        if not all(getattr(operator, bound)(value, bounds[bound]) for bound in _BOUNDS if bound in bounds):
            raise ValueError
    elif len(value) < bounds.get("min_length", 0):
        raise ValueError
    return value


def _got(key: Key, value: Any) -> str:
    return "" if str(key[-1]).endswith("_env") else f", not {repr(value)[:80]}"


def section_of(annotation: Any) -> tuple[Any, type | None]:
    """The dataclass that a field holds, if any, and `dict` or `list` if it holds several."""
    for option in _options(annotation):
        if is_dataclass(option):
            return option, None
        if get_origin(option) in (dict, list) and is_dataclass(get_args(option)[-1]):
            return get_args(option)[-1], get_origin(option)
    return None, None


def describe(entry: Field[Any]) -> str:
    """The values that a setting takes, in words."""
    limits = " and ".join(
        f"{words} {entry.metadata[bound]}" for bound, words in _BOUNDS.items() if bound in entry.metadata
    )
    return _describe(entry.type, f" ({limits})" if limits else "")


def _describe(annotation: Any, limits: str = "") -> str:
    words: list[str] = []
    for option in _options(annotation):
        origin, arguments = get_origin(option), get_args(option)
        if origin is Literal:
            words += [f"`{each}`" for each in arguments]
        elif origin is list:
            each = _describe(arguments[0])
            words.append("a list" if arguments[0] is Any else f"a list of {each.replace('a mapping', 'mappings')}")
        elif origin is dict:
            sides = zip(("from", "to"), arguments, strict=True)
            named = (f"{side} {_describe(each)}" for side, each in sides if get_origin(each) is Literal)
            words.append(" ".join(["a mapping", *named]))
        else:
            words.append(_NOUNS.get(option, "a mapping") + (limits if option in (int, float) else ""))
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _options(annotation: Any) -> Iterator[Any]:
    is_union = get_origin(annotation) in (Union, UnionType)
    return (each for each in (get_args(annotation) if is_union else (annotation,)) if each is not type(None))
