"""Turns one JSON value into a record's content, whichever known shape it has."""

import json
from collections.abc import Callable
from typing import Any

from lmloom.data.conversations import conversation
from lmloom.data.records import BadRecord, Content, Filtered
from lmloom.params.schema import SourceSettings

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PREFERENCE_FIELDS = ("chosen", "rejected", "preferred_output", "non_preferred_output")
Row = dict[str, Any]


def content_of(value: Any, settings: SourceSettings) -> Content:
    """Raises BadRecord or Filtered. A field that is not used cannot fail a record."""
    if isinstance(value, BadRecord):
        raise value
    if isinstance(value, str):
        value = {settings.fields.text or "text": value}
    elif isinstance(value, list):
        value = {"messages": value}
    elif not isinstance(value, dict):
        raise BadRecord(f"expected a JSON object, not {str(value)[:40]}")

    if settings.fields.text:
        return _text(required(value, settings.fields.text, "text"))
    if value.get("label") is False and value.get("text") is None:
        raise Filtered("marked as a bad answer (`label: false`)")
    if settings.fields.messages:
        return conversation(required(value, settings.fields.messages, "messages"), value)
    if any(value.get(name) is not None for name in _PREFERENCE_FIELDS):
        raise BadRecord("this is a preference pair. Save the prompt and the preferred answer as `messages`")
    for shape in _SHAPES[settings.format]:
        if content := shape(value):
            return content
    if len(value) == 1 and isinstance(inner := next(iter(value.values())), list) and len(inner) > 1:
        fix = "If that list holds the records, save it as the whole file. If it holds turns, set `fields.messages`"
    else:
        fix = "Set `fields.text` or `fields.messages`, or rename a question and its answer to `prompt` and `completion`"
    wanted = "text or conversation" if settings.format == "auto" else f"{settings.format} record"
    raise BadRecord(f"no {wanted} among the fields {', '.join(list(value)[:12]) or '(none)'}. {fix}")


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key that itself holds dots wins."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for name in path.split("."):
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict):
            value = value.get(name)
        else:
            return None
    return value


def required(value: Any, path: str, role: str) -> Any:
    found = lookup(value, path)
    if found is None:
        has = f", only {', '.join(list(value)[:12])}" if isinstance(value, dict) and value else ""
        raise BadRecord(f"`fields.{role}` names `{path}`, but the record has no such field{has}")
    return found


def key_text(value: Any) -> str:
    """An id or a group as text, the same whether it came from MongoDB or from a file."""
    if isinstance(value, dict) and list(value) == ["$oid"]:
        value = value["$oid"]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def _text(text: Any) -> Content:
    if not isinstance(text, str):
        raise BadRecord(f"the text is of type {type(text).__name__}, not a string")
    if not text.strip():
        raise Filtered("empty text")
    return Content(text=text)


def _plain(row: Row) -> Content | None:
    return None if row.get("text") is None else _text(row["text"])


def _chat(row: Row) -> Content | None:
    return next((conversation(row[name], row) for name in _MESSAGE_FIELDS if row.get(name) is not None), None)


def _prompt_completion(row: Row) -> Content | None:
    if row.get("prompt") is None or row.get("completion") is None:
        return None
    if isinstance(row["prompt"], list) and isinstance(row["completion"], list):
        context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in row["prompt"]]
        return conversation(context + row["completion"], row)
    return conversation(_exchange(row["prompt"], row["completion"]), row)


def _alpaca(row: Row) -> Content | None:
    if row.get("instruction") is None or row.get("output") is None:
        return None
    parts, history = [row["instruction"], row.get("input") or ""], row.get("history") or []
    if not all(isinstance(part, str) for part in parts):
        raise BadRecord("`instruction` and `input` must be strings")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise BadRecord("`history` must be a list of [question, answer] pairs")
    pairs = [*history, ("\n\n".join(filter(None, parts)), row["output"])]
    return conversation([turn for pair in pairs for turn in _exchange(*pair)], row)


def _exchange(question: Any, answer: Any) -> list[Row]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


_SHAPES: dict[str, list[Callable[[Row], Content | None]]] = {
    "auto": [_chat, _alpaca, _prompt_completion, _plain],
    "chat": [_chat, _prompt_completion],
    "alpaca": [_alpaca],
    "text": [_plain],
    "lines": [_plain],
    "wikitext": [_plain],
}
