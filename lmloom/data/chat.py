"""Renders a conversation with any chat template, and finds the assistant's words in the result.

A probe conversation shows what the template writes before an answer (the header) and which token ends
one. An answer then runs from a header through the next such token. This needs no `{% generation %}`
tags, and holds for templates that render a turn differently once it is no longer the last.
"""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from lmloom.base.errors import UserError, first_line
from lmloom.data.conversations import Message, is_trained
from lmloom.data.records import BadRecord

Span = tuple[int, int]

_PLAIN = """\
{%- if tools %}{{ 'Tools: \\n' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant: \\n' + message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- ('\\n' if message.content or not loop.first else '') + call.function | tojson }}
        {%- endfor %}
        {{- eos_token }}
    {%- else %}
        {{- ('Human' if message.role == 'user' else message.role | capitalize) + ': \\n' + message.content + '\\n\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant: \\n' }}{% endif %}"""
_PROBE = [
    {"role": role, "content": f"Probe{number}"}
    for number, role in enumerate(["user", "assistant", "user", "assistant"])
]
# Some templates print today's date, which would give other tokens every day.
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)


def plain_template(with_bos: bool) -> str:
    return ("{{- bos_token }}\n" if with_bos else "") + _PLAIN


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[Span]
    """The characters to train on: each answer with its end token."""
    markers: list[Span] | None
    """Where the template wrote special tokens. Given only if the user's text spells one too."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = _CLOCK_CALL.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), tokenizer.get_chat_template())
        self.omitted: Counter[str] = Counter()
        """How often the template left out a turn of each role, or tool calls."""
        added = tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)))
        try:
            self._header, self.stop = self._probe()
        except (BadRecord, ValueError) as error:
            raise UserError(
                f"tokenize.template: the answers cannot be found in this model's chat template: "
                f"{first_line(error)} Set `template: plain`."
            ) from None
        self._stops = re.compile("|".join(map(re.escape, (self.stop, tokenizer.eos_token))))
        self._misleading = re.compile("|".join(map(re.escape, (*special, self._header.rstrip()))))

    def _probe(self) -> tuple[str, str]:
        _, before_answer, after_answer, before_last, _ = re.split(r"Probe\d", self._apply(_PROBE))
        prompt = self._apply(_PROBE[:1], for_reply=True).partition("Probe0")[2]
        closing = self._apply(_PROBE[:1]).partition("Probe0")[2]
        # What follows the question both in training and when a reply is asked for.
        shared = commonprefix([prompt, before_answer, before_last])  # noqa: RUF071 (these are no paths)
        header = shared.removeprefix(closing) or shared
        stop = self._special.match(after_answer.lstrip())
        if not header.strip() or stop is None:
            raise ValueError("no special token ends an answer" if header.strip() else "nothing marks an answer's start")
        return header, stop.group()

    def render(self, messages: list[Message], tools: Any, *, for_reply: bool = False) -> Rendered:
        text = structure = self._apply(messages, tools, for_reply)
        # Text that spells a header or a special token would mislead the search. So search a twin
        # rendering of the same length, in which such text is defaced.
        twin = self._defaced([messages, tools])
        if twin != [messages, tools]:
            structure = self._apply(twin[0], twin[1], for_reply)
            if len(structure) != len(text):
                raise BadRecord("its text spells a token that the chat template acts on")
        markers = None if structure is text else [match.span() for match in self._special.finditer(structure)]
        if for_reply:
            return Rendered(text, [], markers)

        turns = [message for message in messages if message["role"] == "assistant"]
        starts = [match.end() for match in re.finditer(re.escape(self._header), structure)]
        if len(starts) != len(turns):
            raise BadRecord(f"the chat template shows {len(starts)} answers for its {len(turns)} assistant turns")
        answers = []
        for turn, start, limit in zip(turns, starts, [*starts[1:], None], strict=True):
            if stop := self._stops.search(structure, start, limit or len(structure)):
                end = stop.end()
            elif limit is None and messages[-1] is turn:  # Some templates end an answer with the next turn's token.
                markers = markers and [*markers, (len(text), len(text) + len(self.stop))]
                text += self.stop
                end = len(text)
            else:
                raise BadRecord(f"the chat template does not end one of its answers with {self.stop}")
            # Without its tool call, a turn would teach the model to answer with nothing.
            if any(call["function"]["name"] not in text[start:end] for call in turn.get("tool_calls", ())):
                self.omitted["tool calls"] += 1
            elif is_trained(turn):
                answers.append((start, end))
        self._count_omissions(messages, text)
        return Rendered(text, answers, markers)

    def _apply(self, messages: list[Message], tools: Any = None, for_reply: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, add_generation_prompt=for_reply, tokenize=False
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRecord(f"the chat template refuses it: {first_line(error).rstrip('.')}") from None

    def _defaced(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._misleading.sub(lambda match: re.sub(r"[^\s\"\\]", "~", match.group()), value)
        if isinstance(value, list):
            return [self._defaced(each) for each in value]
        if isinstance(value, dict):
            return {self._defaced(key): self._defaced(each) for key, each in value.items()}
        return value

    def _count_omissions(self, messages: list[Message], text: str) -> None:
        for message in messages:
            content = message["content"].rpartition("</think>")[2].strip()  # Old reasoning is left out by design.
            if message["role"] != "tool" and content not in text:
                self.omitted[f"{message['role']} turns"] += 1
