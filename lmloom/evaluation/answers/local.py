"""Has a model's folder answer questions, in the chat template that it ships with: test records, or a user's file."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.data.conversations import without_reasoning
from lmloom.data.records import BadRecord, Chat, Message, Tool
from lmloom.evaluation.answers.questions import Answer, Answers, Question
from lmloom.evaluation.samples import Writer
from lmloom.params.schema import EvaluateSettings
from lmloom.trainer.settings import SampleSettings

if TYPE_CHECKING:
    from lmloom.trainer.inference.answer import Batcher, Reply, Request

SPARE_TOKENS = 64
"""An answer may have twice its reference's tokens, and this many more."""


def answers_of(model: Path, questions: list[Question], settings: EvaluateSettings, events: Events) -> Answers:
    """Runs on a launcher's ranks. A prompt that the template refuses, or that leaves no room, gets no answer."""
    from lmloom.trainer.inference.answer import answer

    writer = Writer(model)
    requests, read = requests_of(writer, questions, settings.answers.max_new_tokens), _reader(writer)
    options = writer.limit, settings.precision, settings.batch_size, events
    replies = dict(zip(requests, answer(model, list(requests.values()), *options) if requests else (), strict=True))
    return [read(each.turns, each.tools, replies[at]) if at in replies else None for at, each in enumerate(questions)]


def requests_of(writer: Writer, questions: list[Question], max_new_tokens: int | None) -> dict[int, "Request"]:
    """The prompt and the longest answer, by the place of each question that the model can take."""
    from lmloom.trainer.inference.answer import Request

    encoder, requests = writer.encoder, {}
    for at, question in enumerate(questions):
        with suppress(BadRecord):
            prompt, reference = encoder.asking(question.prompt, question.tools), question.turns[-1].copy()
            reference["content"] += reference.get("reasoning_content", "")
            if (needed := encoder.length_of(reference)) <= (room := writer.limit - len(prompt)):
                requests[at] = Request(prompt, min(max_new_tokens or 2 * needed + SPARE_TOKENS, room))
    return requests


class RowAnswer(NamedTuple):
    answer: str | None
    problem: str | None = None


class Asker:
    """Answers a user's `total` questions, a block at a time. Answers that are drawn at random are not batched."""

    def __init__(
        self, writer: Writer, settings: SampleSettings, seed: int, total: int, events: Events, *, as_chat: bool
    ) -> None:
        self._writer, self._settings, self._seed, self._as_chat = writer, settings, seed, as_chat
        self._events, self._done, self._total = events, 0, total
        self._read = _reader(writer)

    def answers(self, chats: list[Chat | None]) -> list[RowAnswer]:
        outcomes, requests = [RowAnswer(None)] * len(chats), dict[int, "Request"]()
        for at, chat in enumerate(chats):
            try:
                requests |= {at: self._request(chat)} if chat else {}
            except (BadRecord, UserError) as error:
                outcomes[at] = RowAnswer(None, str(error))
        self._done += len(chats) - len(requests)
        for batch in self._replies(requests) if requests else ():
            for at, reply in batch.items():
                outcomes[at] = self._outcome(cast(Chat, chats[at]), requests[at], reply)
            self._done += len(batch)
            self._events.emit("progress", f"row {self._done:,}/{self._total:,}", done=self._done, total=self._total)
        return outcomes

    def _request(self, chat: Chat) -> "Request":
        from lmloom.trainer.inference.answer import Request

        encoder, limit = self._writer.encoder, self._writer.limit
        if self._as_chat:
            ids = encoder.asking(*chat)
        elif len(chat.messages) == 1:
            ids = encoder.prompt_ids(chat.messages[0]["content"], "the prompt", as_chat=False, limit=limit)
        else:
            raise BadRecord("it has several turns, and without a chat template the model only continues a text")
        if len(ids) >= limit:
            raise BadRecord(f"the prompt is {len(ids):,} tokens long, but the model reads only {limit:,} at once")
        return Request(ids, min(self._settings.max_new_tokens, limit - len(ids)))

    def _replies(self, requests: dict[int, "Request"]) -> Iterator[dict[int, "Reply"]]:
        from lmloom.trainer.inference.answer import Reply

        settings, sample = self._settings, self._writer.load()
        if not settings.temperature:
            yield from self._batcher.replies(requests)
            return
        for at, (ids, count) in requests.items():
            new = sample(ids, count, settings.temperature, self._seed, top_k=settings.top_k, top_p=settings.top_p)
            yield {at: Reply(new[:-1], True) if new[-1] in sample.stops else Reply(new, False)}

    @cached_property
    def _batcher(self) -> "Batcher":
        from lmloom.trainer.inference.answer import Batcher

        return Batcher(self._writer.load().model, self._writer.limit, "auto", self._events)

    def _outcome(self, chat: Chat, request: "Request", reply: "Reply") -> RowAnswer:
        if not self._as_chat:
            text = self._writer.continuation(request.prompt, reply.tokens)
        else:
            text = str(self._read([*chat.messages, {"role": "assistant", "content": ""}], chat.tools, reply))
        cut_off = None if reply.has_stopped else self._writer.cut_off(request.limit, self._settings)
        if text.strip():
            return RowAnswer(text, cut_off)
        return RowAnswer(None, "the model's answer is empty" + (f", and was {cut_off}" if cut_off else ""))


def _reader(writer: Writer) -> Callable[[list[Message], list[Tool] | None, "Reply"], Answer]:
    """Returns a function that turns a reply into words and tool calls. Its turns end with the reference answer."""
    from lmloom.tokenization.tokenizer import special_pattern
    from lmloom.tokenization.tool_calls import CallSyntax

    backend, special = writer.tokenizer.backend_tokenizer, special_pattern(writer.tokenizer)
    syntax = cache(lambda has_tools: CallSyntax(writer.encoder.chat(has_tools)))

    def read(turns: list[Message], tools: list[Tool] | None, reply: "Reply") -> Answer:
        text, calls = without_reasoning(backend.decode(reply.tokens, skip_special_tokens=False)), list[Tool]()
        if tools or turns[-1].get("tool_calls"):
            text, calls = syntax(bool(tools)).read(text, turns, tools)
        return Answer(special.sub("", text).strip(), calls, reply.has_stopped)

    return read
