"""The HTTP routes, and who may call them."""

import hmac
from contextlib import aclosing

from aiohttp import web
from aiohttp.typedefs import Handler

from lmloom.base.errors import LmloomError
from lmloom.serving.deployment import Deployment, EngineLost
from lmloom.serving.production import Alerts, Production
from lmloom.serving.recorder import Recorder
from lmloom.serving.replies import Piece
from lmloom.serving.requests import ChatRequest, FeedbackRequest, Generation, Refusal, TextRequest
from lmloom.serving.responses import Responder, error_of, json_response

_ATTEMPTS = 2  # A request that itself kills the engine must not do so for ever.
_NOT_RECORDING = "This server records no conversations. To record them, set serve.record in params.yaml."


class Endpoint:
    def __init__(
        self, production: Production, recorder: Recorder | None, alerts: Alerts, key: str, max_request_mb: float
    ) -> None:
        self._production, self._recorder, self._alerts = production, recorder, alerts
        self._key, self._max_request_mb = key, max_request_mb

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guarded], client_max_size=int(self._max_request_mb * 1e6))
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._text)
        app.router.add_post("/v1/feedback", self._feedback)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        return app

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._admit(request)
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = Refusal(f"The request is over {self._max_request_mb:g} MB (serve.max_request_mb).", status=413)
        except web.HTTPException as error:
            routes = "POST /v1/chat/completions, /v1/completions and /v1/feedback, and GET /v1/models and /health"
            refusal = Refusal(f"{error.reason}. This server answers {routes}.", status=error.status)
        except web.RequestPayloadError:
            refusal = Refusal("The request's body is damaged.")
        except ConnectionError:  # The client has left.
            raise
        except Exception as error:
            public = f"A request has failed with an unexpected {type(error).__name__}."
            self._alerts.hourly(LmloomError(f"{public} {error}", public=public))
            refusal = Refusal(public, status=500)
        return json_response(error_of(refusal), refusal.status)

    def _admit(self, http: web.Request) -> None:
        """Any web page that a user of this machine opens can reach loopback. Its browser then sends `Origin`."""
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        if not self._key:
            if "Origin" in http.headers:
                raise Refusal("Without a key, this server takes no requests from web pages.", status=403)
        elif not (scheme.lower() == "bearer" and hmac.compare_digest(_bytes(given.strip()), _bytes(self._key))):
            raise Refusal("The key is missing or wrong. Send it as `Authorization: Bearer KEY`.", status=401)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        asked = ChatRequest.read(await http.read())
        if asked.store and not self._recorder:
            raise Refusal(f"`store`: {_NOT_RECORDING}", "store")
        return await self._generate(http, asked)

    async def _text(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, TextRequest.read(await http.read()))

    async def _generate(self, http: web.Request, asked: Generation) -> web.StreamResponse:
        lost = Refusal("The model's engine has died during this request. Send the request again.", status=503)
        for _ in range(_ATTEMPTS):
            async with self._production.answering() as deployment:
                answer = Responder(http, asked, deployment.name)
                try:
                    return await self._answer(deployment, asked, answer)
                except (EngineLost, Refusal) as error:
                    if answer.stream is not None:
                        return await answer.fail(error if isinstance(error, Refusal) else lost)
                    if isinstance(error, Refusal):
                        raise
        raise lost

    async def _answer(self, deployment: Deployment, asked: Generation, answer: Responder) -> web.StreamResponse:
        prompt = deployment.prompts.of(asked)
        reader = deployment.prompts.reader(prompt, asked)
        async with aclosing(deployment.pieces(prompt, asked)) as pieces:
            async for piece in pieces:
                await answer.send(reader.read(piece))
        await answer.send(reader.read(Piece(), is_last=True))
        if self._recorder and isinstance(asked, ChatRequest) and asked.store is not False:
            await self._recorder.add(answer.id, deployment.name, asked, prompt, reader.whole)
        return await answer.end(reader.whole, len(prompt.ids))

    async def _feedback(self, http: web.Request) -> web.Response:
        if not self._recorder:
            raise Refusal(_NOT_RECORDING, status=404)
        await self._recorder.rate(feedback := FeedbackRequest.read(await http.read()))
        return json_response({"id": feedback.id, "object": "feedback"})

    async def _models(self, http: web.Request) -> web.Response:
        model = {"id": self._production.current.name, "object": "model", "created": 0, "owned_by": "lmloom"}
        return json_response({"object": "list", "data": [model]})

    async def _health(self, http: web.Request) -> web.Response:
        is_lost = self._production.current.is_lost
        return json_response({"status": "restarting" if is_lost else "ok"}, 503 if is_lost else 200)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
