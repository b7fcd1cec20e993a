"""The fields beside a conversation of any shape: a verdict, a system prompt, reasoning and tools.

It also holds the rule that a record is read whole or rejected: no part of a conversation may be left among the fields.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from lmloom.data.columns import CONTEXT, HISTORY, OPTIONS
from lmloom.data.conversations import as_context
from lmloom.data.exchanges import with_surroundings, with_system
from lmloom.data.fields import Fields, folded, has_field, is_empty, lookup, parsed, plain, truth
from lmloom.data.findings import Findings
from lmloom.data.layouts import CHECKS
from lmloom.data.layouts.layout import require_finished
from lmloom.data.preferences import SFT, is_pair, rated
from lmloom.data.prompts import PromptTemplate
from lmloom.data.records import BadRecord, Chat, Filtered, Message
from lmloom.data.turns import MEDIA
from lmloom.params.sources import FieldSettings

_LABELS = ("label", "kto_tag")
_REASONING = ("reasoning", "reasoning_content", "thinking", "complex_cot", "cot", "chain_of_thought", "rationale")
_EFFORTS = ("on", "off", "none", "minimal", "low", "medium", "high")  # `reasoning` can be a setting of the call.
_PARTS = (*CONTEXT, *HISTORY, *OPTIONS, *_REASONING, *MEDIA, "tool_calls")


class Beside:
    """`used_elsewhere` names the fields that a filter or an id reads, and that are therefore metadata."""

    def __init__(self, names: FieldSettings, used_elsewhere: Collection[str], found: Findings, objective: str) -> None:
        self._names, self._found, self._keeps_bad = names, found, objective != SFT
        self._parts = [name for name in _PARTS if name not in used_elsewhere]
        asked = PromptTemplate(names.prompt).columns() if names.prompt else []
        own = (*asked, names.completion, names.chosen, names.rejected)
        sides = {folded(name) for name in own if name}  # These cannot judge the answer.
        labels = _LABELS if names.label is None else [names.label]
        self._labels = [name for name in labels if name and folded(name) not in sides]
        self.named = [name for name in (names.label, names.system, names.reasoning) if name]

    def applied(self, chat: Chat, row: Fields, rest: Fields) -> Chat:
        """Takes the fields that it reads out of `rest`."""
        self._found.seen.update(name for name in self.named if has_field(row, name))
        if rest.get("finish_reason") == "length" or rest.get("stop_reason") == "max_tokens":
            require_finished("length")
        messages = self._judged(chat.messages, row, rest)
        has_both = self._keeps_bad and is_pair(messages)  # One column cannot be the reasoning of two answers.
        messages = messages if has_both else self._with_reasoning(messages, row, rest)
        chat = self.with_system_and_tools(Chat(messages, chat.tools), row, rest)
        for check in CHECKS:
            check(chat.messages)
        if parts := [name for name in self._parts if name in rest and not (has_both and name in _REASONING)]:
            said = [each["content"] + each.get("reasoning_content", "") for each in chat.messages]
            if name := left_out(rest, parts, said):
                fix = "If that field is only metadata, list it in `fields.ignore`"
                if name in CONTEXT or name in OPTIONS or name in HISTORY:
                    fix = f"To add that field after the question, list it in `fields.context`. {fix}"
                raise BadRecord(f"its `{name}` would be left out of the conversation. {fix}")
        return chat

    def with_system_and_tools(self, chat: Chat, row: Fields, rest: Fields) -> Chat:
        if name := self._names.system:
            for each in (folded(name), "system", "system_prompt"):
                rest.pop(each, None)
            if not (chat.messages and chat.messages[0]["role"] == "system"):
                chat = Chat(with_system(chat.messages, lookup(row, name)), chat.tools)
        return with_surroundings(chat, rest)

    def _judged(self, messages: list[Message], row: Fields, rest: Fields) -> list[Message]:
        has_both = self._keeps_bad and is_pair(messages)  # A label can then only rule the pair out.
        for name in () if has_both and not self._names.label else self._labels:
            label = plain(lookup(row, name) if self._names.label else rest.get(name))
            if is_empty(label):
                continue
            verdict = truth(label) if self._names.threshold is None else _reaches(label, self._names.threshold, name)
            if verdict is not None:
                self._found.verdicts["good" if verdict else "bad"] += 1
            if self._keeps_bad and not has_both:
                if verdict is None and name == "label" and not self._names.label:  # It names a class.
                    continue
                if verdict is None:
                    fix = f"If it is a rating, set `fields: {{label: {name}, threshold: LEAST_GOOD_RATING}}`"
                    raise BadRecord(f"`{name}` is neither a yes nor a no. {fix}")
                rest.pop(folded(name), None)
                return rated(messages, verdict)
            if name == "label" and not self._names.label:
                self._found.add_label(label, messages[-1]["content"] if messages else "")
            elif verdict is None and not str(label).replace(".", "", 1).isdecimal():
                raise BadRecord(f"`{name}` is neither a yes nor a no. Write true or false, or use a filter")
            if verdict is False:
                raise Filtered(
                    f'`{name}` marks the answer as bad (if the field means something else, set `fields.label: ""`)'
                )
            if verdict and not has_both:  # The verdict says nothing of the earlier answers.
                messages = as_context(messages[:-1]) + messages[-1:]
                rest.pop(name, None)
        return messages

    def _with_reasoning(self, messages: list[Message], row: Fields, rest: Fields) -> list[Message]:
        """Gives the last answer the reasoning of a column, unless it has its own."""
        names = [self._names.reasoning] if self._names.reasoning else [each for each in _REASONING if each in rest]
        for name in names if messages and messages[-1]["role"] == "assistant" else ():
            text, last = _reasoning(lookup(row, name)), messages[-1]
            if text and "reasoning_content" not in last and text.strip() not in last["content"]:
                messages = [*messages[:-1], last | {"reasoning_content": text}]
                rest.pop(folded(name), None)
        return messages


def _reaches(rating: Any, threshold: float, name: str) -> bool:
    with suppress(TypeError, ValueError):
        if not isinstance(rating, bool) and (number := float(rating)) == number:
            return number >= threshold
    raise BadRecord(f"`{name}` is not a number. `fields.threshold` needs a plain number such as 4, and not 4/5")


def _reasoning(value: Any) -> str:
    """The text, or the steps of a list. A flag or a setting is no reasoning."""
    if isinstance(value, list):
        return "\n\n".join(value) if all(isinstance(each, str) for each in value) else ""
    is_text = isinstance(value, str) and value.strip() and truth(value) is None and value.lower() not in _EFFORTS
    return value if is_text else ""


def left_out(rest: Fields, names: Iterable[str], said: list[str]) -> str | None:
    """Names the first of these fields that holds a picture or a sound, or words that are nowhere in what is `said`."""
    for name in names:
        value = _reasoning(rest.get(name)) if name in _REASONING else parsed(rest.get(name))
        if name in (*MEDIA, "tool_calls") and value and not is_empty(value) and truth(value) is not False:
            return name
        if not all(any(words.strip() in each for each in said) for words in _words(value, name in CONTEXT)):
            return name
    return None


def _words(value: Any, in_objects_too: bool) -> Iterator[str]:
    """The strings of a text or a list. A field that is one object is taken for metadata."""
    level = [] if isinstance(value, dict) else [value]
    while level:
        yield from (each for each in level if isinstance(each, str))
        lists = ([*each.values()] if isinstance(each, dict) and in_objects_too else each for each in level)
        level = [inner for each in lists if isinstance(each, list) for inner in each]
