"""Reads tool calls back from a model's text. Each template's syntax is learnt from how it writes a made-up call.

Three kinds are known: a JSON object with the name and the arguments, a name followed by JSON arguments, and a name
followed by a tag for each argument.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lmloom.data.conversations import shared_start, without_reasoning
from lmloom.data.records import BadRecord, Message, Tool
from lmloom.tokenization.chat import ChatTemplate

_NAME, _ARGUMENTS = "lm7probe", {"lm7a": "Lm7A", "lm7b": "Lm7B"}
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "."} for key in _ARGUMENTS}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": ".", "parameters": _PARAMETERS}}]
_Call = tuple[Any, Any]
"""A name and its arguments."""
_UNREADABLE: _Call = "", {}
"""Stands for a call that was begun and cannot be read."""
_decode = json.JSONDecoder().raw_decode


class CallSyntax:
    """`opener` is what the template writes before a call, and `rest` what it writes after the call's name or object."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._keys = template, list[str]()
        call = {"id": "lm7call00", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        turn = Message(role="assistant", content="", tool_calls=[call])
        self._example = text = self._written([{"role": "user", "content": "?"}, turn], _TOOLS)
        self._opener, _, self._rest = text.partition(_NAME) if _NAME in text else ("", "", "")
        for start, end, value in _objects(text):
            if len(keys := [key for part in (_NAME, _ARGUMENTS) for key in value if value[key] == part]) == 2:
                self._keys, self._opener, self._rest = keys, text[:start], text[end:]

    @property
    def start(self) -> str:
        """The text with which every call begins."""
        return next(iter(self._opener.split()), "{")

    def is_known(self) -> bool:
        """Whether calls can be read with no reference answer."""
        calls = self.read(self._example, [{"role": "assistant", "content": ""}], _TOOLS)[1]
        return [call["function"] for call in calls] == [{"name": _NAME, "arguments": _ARGUMENTS}]

    def read(self, text: str, turns: list[Message], tools: list[Tool] | None) -> tuple[str, list[Tool]]:
        """Returns an answer's words before its first call, and its calls. `turns` end with the reference answer.

        In a syntax of another kind, only an answer that spells the reference as the template does is understood.
        """
        wanted = turns[-1].get("tool_calls", [])
        if wanted and text.split() == (self._written(turns, tools).split() or None):
            return without_reasoning(turns[-1]["content"]), wanted
        before, *pieces = re.split(_loosely(self._opener), text) if self._opener.strip() else (text,)
        if self._keys and not self._opener.strip():
            found = self._whole_calls(text)
            before, calls = text[: found[0][0]] if found else text, [call for *_, call in found]
        else:
            calls = [call for piece in pieces for call in self._calls_in(piece, wanted) or [_UNREADABLE]]
        return before, [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]

    def _calls_in(self, piece: str, wanted: list[Tool]) -> list[_Call]:
        """Reads what follows one opener. A call that the template's closing text does not end is unreadable."""
        if self._keys:
            found = self._whole_calls(piece)
            return (
                [call for *_, call in found] if found and re.match(_loosely(self._rest), piece[found[-1][1] :]) else []
            )
        name, parts = re.match(r"[\w.-]+", piece), re.split("lm7a|Lm7A|lm7b|Lm7B", self._rest)
        if not name or len(parts) != 5:
            return []
        after_name, between, after_first, _, after_last = parts
        if after_name.endswith('{"'):
            return [(name[0], value) for *_, value in _objects(piece)][:1]
        key_start = shared_start(after_name[::-1], after_first[::-1])[::-1].removeprefix(">")
        value_end = shared_start(after_first, after_last)
        pattern = rf"{_loosely(key_start)}([^\n<>]+?){re.escape(between)}(.*?)(?={re.escape(value_end)})"
        arguments = dict(re.findall(pattern, piece, re.DOTALL))
        # Tags hold the text "7" and the number 7 alike, so a value has the type that it has in the reference.
        given = (each for call in wanted if isinstance(each := call["function"]["arguments"], dict))
        for key in arguments.keys() - {key for each in given for key in each if isinstance(each[key], str)}:
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(arguments[key])
        return [(name[0], arguments)] if after_last[after_last.rfind("<") :].strip() in piece else []

    def _whole_calls(self, text: str) -> list[tuple[int, int, _Call]]:
        """The JSON objects that hold a name and arguments, each with its start and its end."""
        name, arguments = self._keys
        found = (each for each in _objects(text) if {name, arguments} <= each[2].keys())
        return [(start, end, (value[name], value[arguments])) for start, end, value in found]

    def _written(self, turns: list[Message], tools: list[Tool] | None) -> str:
        """The template's text for the last answer, without its reasoning and its end token."""
        try:
            rendered = self._template.render(turns, tools)
        except BadRecord:
            return ""
        text = without_reasoning(rendered.text[rendered.answers[-1].start : rendered.answers[-1].end])
        return next((text.removesuffix(stop) for stop in self._template.stops if text.endswith(stop)), text)


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yields each outermost JSON object in the text, with its start and its end."""
    at = 0
    while (at := text.find("{", at)) >= 0:
        try:
            value, end = _decode(text, at)
        except (ValueError, RecursionError):
            at += 1
        else:
            yield at, end, value
            at = end


def _loosely(text: str) -> str:
    """A pattern for the text with any white space around its words."""
    return r"\s*".join(["", *map(re.escape, text.split()), ""])
