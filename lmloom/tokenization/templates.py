"""The chat templates that lmloom brings, and the one call that renders any template."""

import re
from datetime import datetime

from lmloom.base.errors import first_line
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
