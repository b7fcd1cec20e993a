"""An answer in OpenAI's form: one JSON object, or a stream of events."""

import time

import orjson
from aiohttp import web

from lmloom.data.recordings import new_id
from lmloom.serving.replies import Piece
from lmloom.serving.requests import ChatRequest, Generation, Refusal
from lmloom.stored.served import Json


def json_response(value: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(value), status=status, content_type="application/json")


def error_of(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": None}}


class Responder:
    """A stream begins only with its first words. Until then, another deployment can still take the request."""

    def __init__(self, http: web.Request, asked: Generation, model: str) -> None:
        self._http, self._asked, self._is_chat = http, asked, isinstance(asked, ChatRequest)
        kind = ("chat.completion.chunk" if asked.stream else "chat.completion") if self._is_chat else "text_completion"
        self.id = new_id()
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self.stream: web.StreamResponse | None = None

    async def send(self, piece: Piece) -> None:
        if self._asked.stream and (fields := piece.as_fields()):
            if piece.calls:  # They all come in the last piece.
                fields["tool_calls"] = [{"index": at, **call} for at, call in enumerate(piece.calls)]
            await self._choice(fields, None)

    async def end(self, whole: Piece, prompt_tokens: int) -> web.StreamResponse:
        tokens = whole.tokens or 0
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
        if not self._asked.stream:
            message = {"role": "assistant", "content": None if whole.calls else "", **whole.as_fields()}
            said = {"message": message} if self._is_chat else {"text": whole.text}
            choice = {"index": 0, **said, "logprobs": None, "finish_reason": whole.finish_reason}
            return json_response(self._head | {"choices": [choice], "usage": usage})
        await self._choice({}, whole.finish_reason)
        if self._asked.stream_options.include_usage:
            await self._event(orjson.dumps(self._head | {"choices": [], "usage": usage}))
        return await self._event(b"[DONE]")

    async def fail(self, refusal: Refusal) -> web.StreamResponse:
        """Ends a stream that has begun. OpenAI's clients raise an error when they read this event."""
        return await self._event(orjson.dumps(error_of(refusal)))

    async def _choice(self, fields: Json, finish_reason: str | None) -> None:
        delta = fields if self.stream is not None else {"role": "assistant", "content": "", **fields}
        said = {"delta": delta} if self._is_chat else {"text": fields.get("content", "")}
        choice = {"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}
        await self._event(orjson.dumps(self._head | {"choices": [choice]}))

    async def _event(self, data: bytes) -> web.StreamResponse:
        if self.stream is None:
            self.stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
            await self.stream.prepare(self._http)
        await self.stream.write(b"data: %b\n\n" % data)
        return self.stream
