"""Brings OpenAI and ShareGPT turns to one form: `{role, content}`, with `tool_calls` and `weight` where given."""

import json
from typing import Any

from lmloom.data.records import BadRecord, Content

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}


def conversation(turns: Any, row: dict[str, Any]) -> Content:
    """`row` is the whole record, which may hold a `system` prompt and `tools` beside the turns."""
    turns = _decoded(turns, "the conversation")
    if not isinstance(turns, list):
        raise BadRecord("the conversation is not a list of turns")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except BadRecord as error:
            raise BadRecord(f"turn {number}: {error}") from None
    if not any(map(is_trained, messages)):
        raise BadRecord("the conversation has no assistant turn to learn from")
    if isinstance(row.get("system"), str) and row["system"] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    tools = _decoded(row.get("tools") or None, "`tools`")
    return Content(messages=_json(messages), tools=_json(tools) if tools else None)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord("expected an object with `role` and `content`")
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"the role `{speaker[:40]}` is not one of system, user, assistant and tool")
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = None, _decoded(content, "the function call")
    if content is None and not calls:
        raise BadRecord("it has no `content`")

    message: Message = {"role": _ROLES[speaker], "content": "" if content is None else _text(content)}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    message.update((name, turn[name]) for name in ("name", "tool_call_id") if isinstance(turn.get(name), str))
    if message["role"] == "assistant":
        if 0 in (turn.get("weight"), turn.get("loss_weight")):
            message["weight"] = 0
        elif not (calls or message["content"].strip()):
            raise BadRecord("the answer is empty")
    return message


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRecord(f"its content is of type {type(content).__name__}, not a string")
    texts: list[Any] = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise BadRecord(f"it holds a part of type `{str(part['type'])[:40]}`, and a text model reads only text")
        texts.append(part.get("text", part.get("value")) if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("a part of its content has no text")
    return "".join(texts)


def _tool_call(call: Any) -> Message:
    """Templates expect the arguments as a mapping: given OpenAI's JSON string, they would encode it twice."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecord("a tool call has no `name`")
    arguments = _decoded(function.get("arguments") or {}, "a tool call's `arguments`")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecord(f"{what} is a string that is not valid JSON") from None


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except RecursionError:
        raise BadRecord("it is nested too deeply") from None
