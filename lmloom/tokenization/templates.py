"""Chat templates: those that lmloom brings, the call that renders any, and a probe that learns a template's habits."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from lmloom.base.errors import UnusableTokenizer, first_line
from lmloom.data.conversations import shared_start
from lmloom.data.records import BadRecord, Message, Tool

_BUILT_IN = {
    "plain": r"""
{%- if tools %}{{ 'Tools: \n' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant: \n' + message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- ('\n' if message.content or not loop.first else '') + call.function | tojson }}
        {%- endfor %}
        {{- eos_token }}
    {%- else %}
        {{- ('Human' if message.role == 'user' else message.role | capitalize) + ': \n' + message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant: \n' }}{% endif %}""",
    "chatml": r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- ('\n' if message.content or not loop.first else '') + call.function | tojson }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
}
# Some templates print today's date, which would give other tokens every day.
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)
_TURNS = [Message(role=("user", "assistant")[number % 2], content=f"Probe{number}") for number in range(4)]
_PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "N."}}, "required": ["n"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS}}]
_NOTHING = "(?!)"


def built_in(name: str, *, with_bos: bool) -> str:
    return ("{{- bos_token }}\n" if with_bos else "") + _BUILT_IN[name].lstrip()


class Renderer:
    """Gives the text that `apply_chat_template` does, with no need for the tokenizer or for torch."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render, self._special_tokens = render_jinja_template, special_tokens
        self._source = _CLOCK_CALL.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), source)

    def __call__(self, messages: list[Message], tools: list[Tool] | None = None, *, for_reply: bool = False) -> str:
        try:
            return self._render(
                [messages], tools, chat_template=self._source, add_generation_prompt=for_reply, **self._special_tokens
            )[0][0]
        except Exception as error:  # A template is a program, and can fail in any way.
            line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
            raise BadRecord(f"the chat template refuses it: {first_line(error).rstrip('.')}{line}") from None


class Probed(NamedTuple):
    header: str
    """What stands before every answer and nowhere else. Empty if the template has no such text."""
    cue: str
    """The header, if the template ignores `add_generation_prompt` and so leaves it out of a prompt."""
    stop: str | None
    """The token that ends an answer. It may be the one that opens the next turn."""
    last_stop: str | None
    """The token that ends a conversation's last answer."""
    call_stop: str | None
    """The token that ends an answer that calls a tool."""
    text: str
    """The rendered probe."""

    @property
    def stops(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.last_stop, self.stop, self.call_stop))))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=lambda text: -len(text)))) or _NOTHING)


def probe(render: Renderer, tokens: Iterable[str], eos: str) -> Probed:
    """Renders made-up conversations and reads the template's habits off them. `tokens` may end an answer."""
    token = any_of(tokens)
    try:
        text = render(_TURNS)
        prompt, closing = (render(_TURNS[:1], for_reply=each).partition("Probe0")[2] for each in (True, False))
    except BadRecord as error:
        raise _unusable(f"in a trial with a plain conversation of two questions and answers, {error}") from None
    if len(parts := re.split(r"Probe\d", text)) != 5:
        raise _unusable("this chat template does not show each turn's `content` exactly once")
    _, before_answer, after_answer, before_last, after_last = parts

    # What follows the question both in training and when a reply is asked for.
    shared = shared_start(prompt, before_answer, before_last)
    header, cue = shared.removeprefix(closing) or shared, ""
    if prompt == closing and (unasked := shared_start(before_answer, before_last).removeprefix(shared)).strip():
        header = cue = unasked
    if not header.strip() or text.count(header) != 2:
        header = ""

    def ending(after: str, own: str) -> str | None:
        """`own` is the part of `after` that surely belongs to the answer's turn."""
        found = token.match(after.lstrip()) or token.search(own)
        return eos if own.strip().endswith(eos) and not own[: own.index(eos)].count("\n") else found and found.group()

    stop = ending(after_answer, shared_start(after_answer, after_last))
    last_stop = stop if stop and after_last.lstrip().startswith(stop) else ending(after_last, after_last) or stop
    return Probed(header, cue, stop, last_stop, _call_stop(render, token, {stop, last_stop, eos}), text)


def _call_stop(render: Renderer, token: re.Pattern[str], usual: set[str | None]) -> str | None:
    """Finds the first token before the tool's result that does not also stand between two calls."""
    for count in (2, 1):
        calls: list[Tool] = [
            {"id": f"probe000{at}", "type": "function", "function": {"name": "probe", "arguments": {"n": 86420}}}
            for at in range(count)
        ]
        result = Message(role="tool", name="probe", tool_call_id=calls[0]["id"], content="Probe1")
        with suppress(BadRecord, ValueError):
            text = render([_TURNS[0], {"role": "assistant", "content": "", "tool_calls": calls}, result], _TOOLS)
            _, *between, after = text[: text.index("Probe1")].split("86420")
            tokens = token.findall(after)
            within = token.findall("".join(between))
            return next((each for each in tokens if each in usual), None) or next(
                (each for each in tokens if each not in within), None
            )
    return None


def _unusable(cause: str) -> UnusableTokenizer:
    return UnusableTokenizer(f"tokenize.template: {cause}. Correct the template, or use `plain` or `chatml`.")
