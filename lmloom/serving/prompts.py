"""Turns a request into the very tokens that training gave the model, with the version's own system prompt."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from lmloom.base.errors import UserError
from lmloom.catalog.models import NO_LIMIT, length_limit
from lmloom.data.fields import lookup
from lmloom.data.records import BadRecord, Chat, Message, Tool
from lmloom.serving.replies import Calls, ReplyReader
from lmloom.serving.requests import ChatRequest, Generation, Refusal, TextRequest
from lmloom.tokenization.encoder import Encoder
from lmloom.tokenization.tokenizer import load_tokenizer, special_pattern
from lmloom.tokenization.tool_calls import CallSyntax

DEFAULT_MAX_TOKENS = 1024


class EncodedPrompt(NamedTuple):
    text: str
    ids: list[int]
    tokens: list[str]
    """The vocabulary's entry for each id."""
    max_tokens: int
    end_tokens: list[str]
    chat: Chat | None = None
    """What the request asked, unless it only continues a text."""
    default_system: str | None = None


class Prompts:
    def __init__(self, folder: Path, system: str | None) -> None:
        tokenizer = load_tokenizer(folder, "serve")
        self._encoder, self._system = Encoder(tokenizer), system
        self._token_of = tokenizer.backend_tokenizer.id_to_token
        self._limit, self._eos = length_limit(folder) or NO_LIMIT, str(tokenizer.eos_token)
        self._special = special_pattern(tokenizer)
        self._syntax = CallSyntax(self._encoder.chat(True))
        self._can_call = self._syntax.is_known()

    def of(self, request: Generation) -> EncodedPrompt:
        if isinstance(request, ChatRequest):
            return self._of_chat(request)
        assert isinstance(request, TextRequest)
        try:
            ids = self._encoder.prompt_ids(request.prompt, "`prompt`", as_chat=False, limit=self._limit)
        except UserError as error:
            raise Refusal(str(error), "prompt") from None
        return EncodedPrompt(request.prompt, ids, [*map(self._token_of, ids)], self._room(request, ids), [self._eos])

    def reader(self, prompt: EncodedPrompt, request: Generation) -> ReplyReader:
        tools = prompt.chat and prompt.chat.tools
        calls = Calls(self._syntax.start, partial(self._calls_in, tools)) if tools else None
        stops = [*request.stops, *prompt.end_tokens]
        return ReplyReader(stops, self._special, calls, after=prompt.text if prompt.chat else None)

    def _of_chat(self, request: ChatRequest) -> EncodedPrompt:
        messages, tools = chat = request.chat()
        if tools and not self._can_call:
            cause = "This model's chat template writes no tool calls that lmloom can read"
            raise Refusal(f"`tools`: {cause}. Leave the tools out, or train with another template.", "tools")
        has_own = messages[0]["role"] == "system"
        system = None if has_own else self._system
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        elif has_own and not messages[0]["content"].strip():  # This is how a client asks for no system prompt.
            messages = messages[1:]
            chat = Chat(messages, tools)
        template = self._encoder.chat(bool(tools))
        try:
            rendered = template.render(messages, tools, for_reply=True)
            ids = self._encoder.asking(messages, tools)
        except BadRecord as error:
            raise Refusal(f"`messages`: {error}.", "messages") from None
        if len(ids) >= self._limit:
            cause = f"the conversation is {len(ids):,} tokens long, but the model reads only {self._limit:,} at once"
            raise Refusal(f"`messages`: {cause}. Shorten the conversation.", "messages")
        tokens = [*map(self._token_of, ids)]
        return EncodedPrompt(rendered.text, ids, tokens, self._room(request, ids), template.stops, chat, system)

    def _room(self, request: Generation, ids: list[int]) -> int:
        """Some engines fail, and others answer wrongly, past the end of the model's context."""
        return min(request.max_completion_tokens or request.max_tokens or DEFAULT_MAX_TOKENS, self._limit - len(ids))

    def _calls_in(self, tools: list[Tool], text: str) -> tuple[str, list[Tool]]:
        """Some templates write the text "7" and the number 7 alike. A made-up reference says which are texts."""
        schemas = (each for tool in tools if isinstance(each := lookup(tool, "function.parameters.properties"), dict))
        texts = {name: "" for each in schemas for name in each if lookup(each[name], "type") == "string"}
        call = {"type": "function", "function": {"name": "", "arguments": texts}}
        return self._syntax.read(text, [Message(role="assistant", content="", tool_calls=[call])], tools)
