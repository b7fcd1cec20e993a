"""Records conversations and feedback. A store that is slow or down never fails a chat, and feedback waits for disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

import orjson

from lmloom.base.errors import LmloomError, TransientError, explain
from lmloom.data.recordings import Recording
from lmloom.data.records import BadRecord, Chat, Message, stored
from lmloom.data.secrets import replace_secrets, without_secrets
from lmloom.serving.prompts import EncodedPrompt
from lmloom.serving.replies import Piece
from lmloom.serving.requests import ChatRequest, FeedbackRequest, Refusal
from lmloom.stored.served import FORMAT_VERSION, Feedback, RecordedConversation

_WAIT_SECONDS = 0.05  # After this long, the client gets its answer while the conversation is still written.
_MOST_WAITING, _LAST_SECONDS = 1000, 10


class Recorder:
    def __init__(self, recording: Recording, alert: Callable[[LmloomError], None], *, keep_secrets: bool) -> None:
        self._recording, self._alert, self._keep_secrets = recording, alert, keep_secrets
        self._writer, self._raters = ThreadPoolExecutor(1), ThreadPoolExecutor(4)
        self._waiting: dict[str, asyncio.Future[None]] = {}

    async def add(self, identity: str, model: str, request: ChatRequest, prompt: EncodedPrompt, reply: Piece) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            cause = f"{self._recording.place} is too slow, so some conversations are not recorded"
            self._alert(TransientError.quoting_nothing(f"serve.record: {cause}. Check the disk or the server."))
            return
        arguments = identity, model, request, prompt, reply
        written = self._waiting[identity] = asyncio.wrap_future(self._writer.submit(self._add, *arguments))
        written.add_done_callback(lambda _: self._finish(identity))
        await asyncio.wait([written], timeout=_WAIT_SECONDS)

    async def rate(self, request: FeedbackRequest) -> None:
        """Returns only when the feedback would survive a crash."""
        correction = request.corrected()
        if written := self._waiting.get(request.id):
            await asyncio.wait([written])
        try:
            is_known = await asyncio.wrap_future(self._raters.submit(self._rate, request, correction))
        except BadRecord as error:
            raise Refusal(f"`correction`: {error}.", "correction") from None
        except (LmloomError, OSError) as error:
            self._report(error)
            raise Refusal("The feedback could not be stored. Send it again later.", status=503) from None
        if not is_known:
            raise Refusal("`id`: no recorded conversation has this id. Send the `id` of a chat's response.", "id", 404)

    async def close(self) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting.values(), timeout=_LAST_SECONDS)
        for threads in (self._writer, self._raters):
            threads.shutdown(wait=False, cancel_futures=True)

    def _finish(self, identity: str) -> None:
        written = self._waiting.pop(identity)
        if not written.cancelled() and (error := written.exception()):
            self._report(error)

    def _report(self, error: BaseException) -> None:
        cause, start = explain(error), "A conversation or its feedback was not recorded."
        self._alert(LmloomError(f"{start} {cause}", public=f"{start} {cause.public or ''}"))

    def _add(self, identity: str, model: str, request: ChatRequest, prompt: EncodedPrompt, reply: Piece) -> None:
        assert prompt.chat
        asked = [{name: each for name, each in turn.items() if name != "weight"} for turn in prompt.chat.messages]
        turns: list[Any] = [*asked, {"role": "assistant", "content": "", **reply.as_fields()}]
        (*messages, answer), tools = self._cleaned(Chat(turns, prompt.chat.tools))
        clean = str if self._keep_secrets else without_secrets
        conversation = RecordedConversation(
            id=identity,
            lmloom_conversation=FORMAT_VERSION,
            model=model,
            time=datetime.now(UTC),
            messages=messages,
            reply=answer,
            finish_reason=str(reply.finish_reason),
        )
        if tools:
            conversation["tools"] = tools
        if prompt.default_system:
            conversation["default_system"] = prompt.default_system
        if request.user:
            conversation["user"] = clean(request.user)
        if request.metadata:
            conversation["metadata"] = {name: clean(each) for name, each in request.metadata.items()}
        self._recording.add(conversation)

    def _rate(self, request: FeedbackRequest, correction: Message | None) -> bool:
        good = bool(request.good)
        feedback = Feedback(id=request.id, lmloom_feedback=FORMAT_VERSION, time=datetime.now(UTC), good=good)
        if correction:
            feedback["correction"] = self._cleaned(Chat([correction])).messages[0]
        return self._recording.rate(feedback)

    def _cleaned(self, chat: Chat) -> Chat:
        """Replaces the secrets as ingest does, so that they never reach the disk."""
        rows = [stored(chat)]
        if not self._keep_secrets:
            replace_secrets(rows, "")
        return Chat(*(orjson.loads(each or b"null") for each in (rows[0].messages, rows[0].tools)))
