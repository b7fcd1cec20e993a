"""Brings the turns of any layout to our own form: `{role, content}`, with tool calls, reasoning and a weight."""

from collections import Counter
from typing import Any

from lmloom.data import layouts
from lmloom.data.conversations import is_trained
from lmloom.data.fields import (
    Fields,
    as_text,
    decoded,
    folded,
    has_field,
    listed,
    lookup,
    parsed,
    required,
    truth,
    within_depth,
)
from lmloom.data.records import BadRecord, Message, Tool
from lmloom.params.sources import FieldSettings

_CALLERS = ("function_call", "tool_call")  # The content of such a turn is the call.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_COMMON_ROLES = {name: _ROLES[name] for name in ("system", "user", "human", "assistant", "gpt")}
_SAYING = {"content", "value", "tool_calls", "function_call", "refusal"}
REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
MEDIA = (
    *("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos"),
    *("attachments", "attachment_url", "attachment_urls"),
)
_MEDIA_PARTS = (*MEDIA, "document", "input_image", "input_audio", "input_file", "inlineData", "fileData")
_ODD_WEIGHT = "have a turn whose weight is neither 0 nor 1. Such a weight counts as 1"


class TurnReader:
    def __init__(self, names: FieldSettings, notes: Counter[str]) -> None:
        self._names, self._notes = names, notes
        self._roles = _ROLES | {folded(name): role for name, role in names.roles.items()}
        self._common = {} if names.role or names.content or names.roles else _COMMON_ROLES

    def read(self, turns: Any) -> list[Message]:
        if type(turns) is not list and not isinstance(turns := decoded(turns, "the conversation"), list):
            raise BadRecord("the conversation is not a list of turns")
        messages: list[Message] = []
        for turn in turns:
            # Nearly every turn is a common role and some words, which needs none of the checks.
            if type(turn) is dict and len(turn) == 2:
                speaker, words = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
                if type(words) is str and type(speaker) is str and speaker in self._common and words.strip():
                    messages.append({"role": self._common[speaker], "content": words})
                    continue
            return self._read_carefully(turns)
        return messages

    def is_turn(self, value: Any, *, of_any_role: bool = False) -> bool:
        """Tells a turn from a JSON value that is itself a question or an answer."""
        if layouts.adapted("turn", value) is not None:
            return True
        if not isinstance(value, dict):
            return False
        role = lookup(value, self._names.role or "role") or lookup(value, "from")
        says = self._names.content or _SAYING.intersection(map(folded, value))
        return bool(role and says and (of_any_role or folded(role) in self._roles))

    def _read_carefully(self, turns: list[Any]) -> list[Message]:
        messages, numbers = list[Message](), list[int]()
        for number, given in enumerate(turns, 1):
            try:
                adapted = None if self._names.role or self._names.content else layouts.adapted("turn", given)
                for message in (each for turn in adapted or [given] for each in self._messages(turn)):
                    if not (messages and _joined(messages[-1], message)):
                        messages.append(message)
                        numbers.append(number)
            except BadRecord as error:
                raise type(error)(f"turn {number}: {error.cause}", error.advice) from None
        for number, message in zip(numbers, messages, strict=True):
            if (is_trained(message) or message["role"] == "user") and _is_blank(message):
                raise BadRecord(f"turn {number}: the {'answer' if is_trained(message) else 'question'} is empty")
        return messages

    def _messages(self, given: Any) -> list[Message]:
        """Returns the tools' results among the turn's parts, and then the turn itself."""
        if not isinstance(given, dict):
            raise BadRecord("expected an object with `role` and `content`")
        turn = {key.lower(): value for key, value in given.items() if value is not None and isinstance(key, str)}
        speaker = self._speaker(given, turn)
        content = lookup(given, self._names.content) if self._names.content else turn.get("content", turn.get("value"))
        role, calls = self._roles[speaker], turn.get("tool_calls") or turn.get("function_call")
        if speaker in _CALLERS:
            content, calls = None, calls or content
        if not content and isinstance(turn.get("refusal"), str):
            content = turn["refusal"]
        if content is None and not calls:
            name = self._names.content or "content"
            if has_field(given, name):
                raise BadRecord(f"its `{name}` is empty")
            fix = "If that field has another name, set `fields.content`"
            raise BadRecord(f"it has no `{name}` among its fields {listed(given)}", fix)
        if medium := next((name for name in MEDIA if parsed(turn.get(name))), None):
            raise BadRecord(f"it has `{medium}`, and a text model reads only text")

        parts = parts_of("" if content is None else content, role)
        results = [each for part in parts if "role" in part for each in USUAL_TURNS._messages(within_depth(part))]
        parts = [part for part in parts if "role" not in part]
        message = Message(role=role, content="".join(part.get("content", "") for part in parts))
        # LangChain has each call among the parts, and in `tool_calls` too.
        if calls := decoded(calls or [each for part in parts for each in part.get("tool_calls", ())], "the tool call"):
            message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        thoughts = "\n\n".join(filter(None, (part.get("reasoning_content") for part in parts)))
        turn["reasoning_content"] = thoughts or _reasoning(turn, role)
        for name in ("name", "tool_call_id", "reasoning_content"):
            if isinstance(turn.get(name), str) and turn[name]:
                message[name] = turn[name]  # type: ignore[literal-required]
        if role == "assistant" and not self._is_trained(turn):
            message["weight"] = 0
        if not results or _is_blank(message):
            return results or [message]
        return [message, *results] if role == "assistant" else [*results, message]

    def _is_trained(self, turn: Fields) -> bool:
        weight = turn.get("weight", turn.get("loss_weight", 1))
        if weight in (0, "0") or any(truth(turn.get(name)) is False for name in ("train", "training", "loss")):
            return False
        if weight not in (1, "1"):
            self._notes[_ODD_WEIGHT] += 1
        return True

    def _speaker(self, given: Fields, turn: Fields) -> str:
        name = required(given, self._names.role, "role") if self._names.role else turn.get("role", turn.get("from"))
        if name is None and str(turn.get("type")).endswith(("_call", "_output", "_reference", "reasoning")):
            raise BadRecord(f"it is of type `{str(turn['type'])[:40]}`, which cannot be read as a turn")
        if name is None:
            raise BadRecord(f"it has no `role` among its fields {listed(given)}", "Set `fields.role`")
        if folded(name) not in self._roles:
            raise BadRecord(
                f"the role `{str(name)[:40]}` is not one of system, user, assistant and tool",
                "If this is your own name for one of these roles, map it in `fields.roles`",
            )
        return folded(name)


def is_part(value: Any) -> bool:
    """Whether this is a part of a turn's content, be it one that cannot be read, and not just some JSON."""
    if not isinstance(value, dict):
        return False
    part = _without_nulls(value)
    kinds = [part.get("type"), *(name for name, each in part.items() if len(part) == 1 and isinstance(each, dict))]
    return any(kind in _MEDIA_PARTS for kind in kinds) or layouts.adapted("part", part) is not None


def parts_of(content: Any, role: str) -> list[Fields]:
    """Reads a turn's content. A list of objects must be parts, except in a tool's result. Other JSON is text."""
    if isinstance(content, dict) and role != "tool" and is_part(content):
        content = [content]
    if not isinstance(content, list):
        return [{"content": as_text(content)}]
    if role == "tool" and content and not any(map(is_part, content)):
        return [{"content": as_text(content)}]
    if not any(isinstance(each, dict) for each in content):
        are_lines = role != "assistant" and all(isinstance(each, str) for each in content)
        return [{"content": "\n".join(content) if are_lines or not content else as_text(content)}]
    return [_part(each) for each in content]


def _part(given: Any) -> Fields:
    if isinstance(given, str):
        return {"content": given}
    part = _without_nulls(given) if isinstance(given, dict) else {}
    if (found := layouts.adapted("part", part)) is None:
        kind = str(part.get("type") or listed(part))[:60]
        raise BadRecord(f"it holds a part of type `{kind}`, and only text, reasoning and tool use can be read")
    return found


def _without_nulls(value: Fields) -> Fields:
    return {name: each for name, each in value.items() if each is not None}


def _reasoning(turn: Fields, role: str) -> str | None:
    for name in REASONING if role == "assistant" else REASONING[:1]:
        given = turn.get(name)
        steps: list[Any] = given if isinstance(given, list) else [given] if isinstance(given, str) else []
        texts = [each if isinstance(each, str) else _step(each, name) for each in steps]
        if text := "\n\n".join(filter(None, texts)):
            return text
    return None


def _step(step: Any, name: str) -> str:
    match step:
        case {"text": str(text)} | {"thinking": str(text)} | {"summary": str(text)}:
            return text
        case {"type": "reasoning.encrypted"}:  # State for the server, as a signature is.
            return ""
    raise BadRecord(f"its `{name}` holds something other than text")


def _tool_call(call: Any) -> Tool:
    """Templates expect the arguments as a mapping: given OpenAI's JSON string, they would encode it twice."""
    call = decoded(call, "the tool call")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecord("a tool call has no `name`")
    given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    arguments = within_depth(decoded(given, "a tool call's `arguments`"))
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def _joined(first: Message, second: Message) -> bool:
    """Adds the second turn to the first if they are one answer. Some layouts give each call a turn of its own."""
    if not (first["role"] == second["role"] == "assistant" and first.get("weight") == second.get("weight")):
        return False
    if not ("tool_calls" in first or "tool_calls" in second or _is_blank(first)):
        return False
    first["content"] = "\n\n".join(each["content"] for each in (first, second) if each["content"].strip())
    if thoughts := [each["reasoning_content"] for each in (first, second) if "reasoning_content" in each]:
        first["reasoning_content"] = "\n\n".join(thoughts)
    if "tool_calls" in second:
        first.setdefault("tool_calls", []).extend(second["tool_calls"])
    return True


def tools_of(given: Any) -> list[Tool] | None:
    """Returns a request's tools in OpenAI's form, which templates expect."""
    tools = within_depth(decoded(given, "`tools`"))
    tools = [tools] if isinstance(tools, dict) else tools or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord("`tools` must be a list of objects")
    functions: list[Fields] = []
    for tool in tools:
        functions += [tool] if (found := layouts.adapted("tool", tool)) is None else found
    return [{"type": "function", "function": each} if "name" in each else each for each in functions] or None


USUAL_TURNS = TurnReader(FieldSettings(), Counter())
