"""Asks an OpenAI-compatible server: a MODEL that is a URL, or the judge."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from lmloom.base.errors import LmloomError, TransientError, UserError, is_transient
from lmloom.base.events import Events
from lmloom.data.conversations import without_reasoning
from lmloom.data.records import Message, Tool
from lmloom.evaluation.answers.local import SPARE_TOKENS
from lmloom.evaluation.answers.questions import Answer, Answers, Question

T = TypeVar("T")
_AT_ONCE, _RETRIES = 4, 3


class Refused(UserError):
    """The server will not take this one request, as when its prompt is too long."""


class Server:
    """`place` starts each error, and `key_fix` says how to give the key. No error repeats what the server said.

    A server that lmloom has started `is_own`. No proxy lies on the way there, and asking again changes nothing.
    """

    def __init__(
        self, url: str, model: str | None, key: str, seconds: float, place: str, key_fix: str, *, is_own: bool = False
    ) -> None:
        import openai

        self._place, self._key_fix, self._unwanted, self._is_own = f"{place}: {url}", key_fix, set[str](), is_own
        # The client would take these and the key from OPENAI_* variables, which may be meant for another server.
        others: Any = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project"], openai.omit)
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key or "none",
            timeout=seconds,
            max_retries=0 if is_own else _RETRIES,
            default_headers=others,
            http_client=openai.DefaultHttpxClient(trust_env=False) if is_own else None,
        )
        try:
            with self._explained():
                self.model = model or str(self._client.models.list().data[0].id)
        except LmloomError as error:
            raise type(error)(f"{error} If the server cannot list its models, give --model-name.") from None

    def answers(self, questions: list[Question], max_new_tokens: int | None, events: Events) -> Answers:
        """The server's tokenizer is unknown, so an answer may have a token for each byte of its reference."""
        asked = [(each, max_new_tokens or len(str(each.reference).encode()) + SPARE_TOKENS) for each in questions]
        found = self.replies(asked, events)
        if found and all(isinstance(each, Refused) for each in found):
            raise UserError(str(found[0]))
        if 2 * sum(isinstance(each, Answer) and not each.has_stopped for each in found) > len(found):
            events.warn("Most answers were cut off. A model that reasons first needs a higher --max-new-tokens.")
        return [None if isinstance(each, Refused) else each for each in found]

    def replies(
        self, asked: list[tuple[Question, int]], events: Events, at_once: int = _AT_ONCE
    ) -> list[Answer | Refused]:
        """Asks each question, which comes with the most tokens that its answer may have."""

        def ask(pair: tuple[Question, int]) -> Answer | Refused:
            question, limit = pair
            try:
                return self.complete(question.prompt, question.tools, limit)
            except Refused as error:
                return error

        return list(self.each(ask, asked, "answer", events, at_once))

    def each(
        self, ask: Callable[[Any], T], items: list[Any], unit: str, events: Events, at_once: int = _AT_ONCE
    ) -> Iterator[T]:
        """Asks about a few items at once, and yields the results in order. The first error ends the asking."""
        threads = ThreadPoolExecutor(at_once)
        try:
            for done, result in enumerate(threads.map(ask, items), 1):
                events.emit("progress", f"{unit} {done:,}/{len(items):,}", done=done, total=len(items))
                yield result
        finally:  # After Ctrl-C, llama-server leaves its requests open until the caller kills it.
            threads.shutdown(wait=not self._is_own, cancel_futures=True)

    def complete(self, turns: list[Message], tools: list[Tool] | None, max_tokens: int) -> Answer:
        """Returns the greedy answer. Some models take neither that nor a limit, and are asked again without."""
        import openai

        options: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
        options = {name: each for name, each in options.items() if name not in self._unwanted}
        request: dict[str, Any] = {"messages": _for_openai(turns), **({"tools": tools} if tools else {}), **options}
        with self._explained():
            try:
                choice = self._client.chat.completions.create(model=self.model, **request).choices[0]
            except openai.BadRequestError as error:
                if error.param not in options:
                    raise
                self._unwanted.add(str(error.param))
                return self.complete(turns, tools, max_tokens)
            calls = [_from_openai(call) for call in choice.message.tool_calls or ()]
            text = without_reasoning(choice.message.content or "").encode(errors="replace").decode()
            return Answer(text, calls, choice.finish_reason != "length")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.APIConnectionError:
            fix = "Check the URL and the server."
            raise TransientError(f"{self._place} does not answer, or not in time. {fix}") from None
        except openai.APIStatusError as error:
            raise self._error_for(error.status_code) from None
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
            fix = "Give the server's base URL, which often ends in /v1."
            raise UserError(f"{self._place} does not answer as an OpenAI-compatible server does. {fix}") from None

    def _error_for(self, status: int) -> LmloomError:
        said = f"{self._place} answers with HTTP {status}."
        if status == 500 and self._is_own:  # As llama-server does for an answer that it cannot parse.
            return Refused(said)
        if is_transient(status):
            return TransientError(f"{said} Try again later.")
        if status in (401, 403):
            return UserError(f"{said} {self._key_fix}")
        if status in (400, 413, 422):
            return Refused(
                f"{said} Check the model's name, and that the model accepts prompts of this length and kind."
            )
        return UserError(f"{said} Check the model's name, and the base URL, which often ends in /v1.")


def _for_openai(turns: list[Message]) -> list[dict[str, Any]]:
    """A server wants each call's arguments as text, and an id that ties the call to its result."""
    messages, waiting = [], list[str]()
    for at, turn in enumerate(turns):
        message: dict[str, Any] = {"role": turn["role"], "content": turn["content"]}
        if calls := turn.get("tool_calls"):
            waiting = [call.get("id") or f"c{at:04}n{number:03}" for number, call in enumerate(calls)]
            functions = (call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls)
            pairs = zip(waiting, functions, strict=True)
            message["tool_calls"] = [{"id": name, "type": "function", "function": each} for name, each in pairs]
        if turn["role"] == "tool":
            message["tool_call_id"] = turn.get("tool_call_id") or (waiting.pop(0) if waiting else "")
        messages.append(message)
    return messages


def _from_openai(call: Any) -> Tool:
    arguments: Any = call.function.arguments or {}
    with suppress(ValueError, TypeError, RecursionError):  # They then stay as they came, and equal no reference.
        arguments = json.loads(arguments)
    return {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
