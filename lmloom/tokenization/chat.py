"""Renders a conversation with any chat template, and finds the assistant's words in the result.

An answer runs from the template's header through the next token that ends one. This needs no
`{% generation %}` tags, and holds for templates that render a turn differently once it is no longer the last.
"""

import re
from typing import Any, NamedTuple

from lmloom.data.conversations import shared_start
from lmloom.data.fields import with_leaves
from lmloom.data.records import BadRecord, Message, Tool
from lmloom.tokenization.templates import Renderer, any_of, probe

_MARK = "Lm7oomMark"
_TAG = re.compile(r"(?!.*think)[<\[].*[>\]]")


class AnswerSpan(NamedTuple):
    """The characters of an assistant's turn, with its end token."""

    turn: Message
    start: int
    end: int
    is_whole: bool
    """False if the template left out its tool call. It would then teach the model to answer with nothing."""


class Rendered(NamedTuple):
    text: str
    answers: list[AnswerSpan]
    markers: list[tuple[int, int]] | None
    """Where the template wrote its own tokens. Given only if the user's text spells one too."""


class ChatTemplate:
    """A template with what probing found out about it. `added` maps each added token to whether it is special."""

    def __init__(self, render: Renderer, added: dict[str, bool], eos: str) -> None:
        self.renderer, self._eos = render, eos
        special = [token for token, is_special in added.items() if is_special]
        # Some tokenizers do not call their turn markers special.
        text = probe(render, special, eos).text
        self.markers = special + [token for token in added if not added[token] and token in text and _TAG.match(token)]
        self.probed = probe(render, self.markers, eos)
        self._marker = any_of(self.markers)
        self._stop = any_of([self.probed.stop or "", self.probed.last_stop or "", eos])
        self.stops = [*self.probed.stops, eos]
        self._call_stop = any_of(self.stops)
        self._misleading = any_of([*self.markers, self.probed.header.rstrip()])

    def render(self, messages: list[Message], tools: list[Tool] | None, *, for_reply: bool = False) -> Rendered:
        text = structure = self.renderer(messages, tools, for_reply=for_reply)
        # Text that spells a header or a marker would mislead the search. So search a twin rendering of
        # the same length, in which such text is defaced.
        twin, twin_tools, markers = messages, tools, None
        if tools or any(len(each) > 2 or self._misleading.search(each["content"]) for each in messages):
            twin, twin_tools = with_leaves([messages, tools], self._defaced)
        if (twin, twin_tools) != (messages, tools):
            structure = self.renderer(twin, twin_tools, for_reply=for_reply)
            if len(structure) != len(text):
                raise BadRecord("its text contains a token that has a special meaning in the chat template")
            markers = [match.span() for match in self._marker.finditer(structure + self.probed.cue * for_reply)]
        if for_reply:
            return Rendered(text + self.probed.cue, [], markers)

        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [match.end() for match in re.finditer(re.escape(self.probed.header or _MARK), structure)]
        if len(starts) != len(turns):
            starts = [self._start_by_mark(twin, twin_tools, at) for at in turns]
        answers = []
        for at, start, limit in zip(turns, starts, [*starts[1:], len(structure)], strict=True):
            turn, is_last = messages[at], at == len(messages) - 1
            calls = turn.get("tool_calls", ())
            # Where no token ends such a turn, the next one would be that of another's turn.
            before_result = calls and not is_last and messages[at + 1]["role"] == "tool"
            has_stop = is_last or (self.probed.call_stop if before_result else self.probed.stop)
            end = self._end(structure, start, limit, bool(calls)) if has_stop else None
            if end is None and is_last:  # Some templates end an answer only with the next turn's token.
                stop = (calls and self.probed.call_stop) or self.probed.last_stop or self._eos
                markers = markers if markers is None else [*markers, (len(text), len(text) + len(stop))]
                text += stop
                end = len(text)
            elif end is None:
                so_far = shared_start(self.renderer(twin[: at + 1], twin_tools), structure)
                end = max(len(so_far), start if calls else self._position_of_mark(twin, twin_tools, at)[0])
            is_whole = all(call["function"]["name"] in text[start:end] for call in calls)
            answers.append(AnswerSpan(turn, start, end, is_whole and start < end))
        return Rendered(text, answers, markers)

    def _end(self, structure: str, start: int, limit: int, has_calls: bool) -> int | None:
        """Finds an answer's end. An answer can have several parts, each with the header, as when it has reasoning."""
        header, end = self.probed.header, None
        while found := (self._call_stop if has_calls else self._stop).search(structure, end or start, limit):
            end = found.end()
            if not (header and structure.startswith(header, end) and end + len(header) < limit):
                break
        return end

    def _start_by_mark(self, messages: list[Message], tools: list[Tool] | None, at: int) -> int:
        """Finds an answer's start: where the rendering parts from the prompt for it. This costs two renderings."""
        position, after = self._position_of_mark(messages, tools, at - 1)
        prompt = self.renderer(_marked(messages[:at], at - 1), tools, for_reply=True).partition(_MARK)[2]
        return position + len(shared_start(prompt + self.probed.cue, after))

    def _position_of_mark(self, messages: list[Message], tools: list[Tool] | None, at: int) -> tuple[int, str]:
        """Returns the position at which this turn's words end, and the text after it."""
        parts = self.renderer(_marked(messages, at), tools).split(_MARK) if at >= 0 else []
        if len(parts) != 2:
            raise BadRecord("the chat template does not show where one of its answers starts or ends")
        return len(parts[0]), parts[1]

    def _defaced(self, value: Any, name: str) -> Any:
        if not isinstance(value, str) or name == "role":
            return value
        return self._misleading.sub(lambda match: re.sub(r"[^\s\"\\]", "~", match.group()), value)


def _marked(messages: list[Message], at: int) -> list[Message]:
    words = messages[at]["content"]
    end = len(words.rstrip())  # Before the white space, which templates may trim.
    return [*messages[:at], {**messages[at], "content": words[:end] + _MARK + words[end:]}, *messages[at + 1 :]]
