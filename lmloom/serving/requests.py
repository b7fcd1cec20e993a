"""What a client may send. A field that would have no effect is refused, and no field reaches an engine unread."""

from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BaseModel, Field, StrictBool, ValidationError

from lmloom.data.conversations import as_context
from lmloom.data.fields import lookup
from lmloom.data.records import BadRecord, Chat, Message
from lmloom.data.turns import USUAL_TURNS, tools_of
from lmloom.stored.served import Json

# With these values, a field asks for nothing. Many clients send them unasked.
_NEUTRAL: Json = {
    **{"n": 1, "best_of": 1, "logprobs": False, "top_logprobs": 0, "echo": False, "suffix": ""},
    **{"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "response_format": {"type": "text"}},
    **{"tool_choice": "auto", "parallel_tool_calls": True, "modalities": ["text"], "service_tier": "auto", "top_p": 1},
}
_Stop = Annotated[str, Field(min_length=1, max_length=200)]


class Refusal(Exception):
    """An error for the client, with its HTTP status and the field at fault."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.field, self.status = field, status


class _Body(BaseModel, extra="forbid", allow_inf_nan=False):
    unknown: ClassVar[str] = "lmloom serve does not support this option. Leave it out"

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = orjson.loads(body)
        except ValueError as error:
            raise Refusal(f"The request is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise Refusal("The request must be a JSON object.")
        try:
            return cls.model_validate({name: each for name, each in given.items() if not _is_neutral(name, each)})
        except ValidationError as error:
            faults = [
                (_path_in(given, each["loc"], is_missing=each["type"] == "missing"), each) for each in error.errors()
            ]
            field = faults[0][0][0]
            # A field of several types has a fault for each. The deepest is of the type that the client meant.
            path, fault = max((each for each in faults if each[0][0] == field), key=lambda each: len(each[0]))
            cause = cls.unknown if fault["type"] == "extra_forbidden" else fault["msg"]
            raise Refusal(f"`{'.'.join(path)[:60]}`: {cause}.", field[:60]) from None


def _path_in(value: Any, place: tuple[int | str, ...], *, is_missing: bool) -> list[str]:
    """Returns pydantic's place of a fault, without the names of types that it puts among the client's fields."""
    path = []
    for part in place:
        if isinstance(part, int) or (isinstance(value, dict) and part in value):
            path.append(str(part))
            value = value[part]
    return [*path, str(place[-1])] if is_missing else path


def _is_neutral(name: str, value: Any) -> bool:
    neutral = _NEUTRAL.get(name)
    return value is None or (value == neutral and isinstance(value, bool) == isinstance(neutral, bool))


class _StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool = False


class _Schema(BaseModel):
    content: Json = Field(alias="schema")


class _Format(BaseModel, extra="forbid"):
    type: Literal["json_object", "json_schema"]
    json_schema: _Schema | None = None


class Generation(_Body):
    """The options that a chat and a text completion share."""

    model: Any = None
    """Production answers, whatever this names."""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None
    response_format: _Format | None = None
    user: str | None = Field(default=None, max_length=1000)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def json_schema(self) -> Json | None:
        """The schema that the answer must follow, if it must be JSON."""
        if not (wanted := self.response_format):
            return None
        return wanted.json_schema.content if wanted.json_schema else {"type": "object"}


class TextRequest(Generation):
    prompt: str


class ChatRequest(Generation):
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] = []
    tool_choice: Literal["auto", "none"] = "auto"
    store: bool | None = None
    metadata: dict[str, str] = {}

    def chat(self) -> Chat:
        """Returns the turns and the tools in the form that training has them in."""
        messages = _turns([turn | {"weight": 0} for turn in self.messages], "messages")
        if messages[-1]["role"] not in ("user", "tool"):
            raise Refusal("`messages`: the last message must be from the user, or a tool's result.", "messages")
        try:
            chat = Chat(as_context(messages), tools_of(self.tools) if self.tool_choice == "auto" else None)
        except BadRecord as error:
            raise Refusal(f"`tools`: {error}.", "tools") from None
        if any(lookup(tool, "function.strict") for tool in chat.tools or ()):
            raise Refusal(
                "`tools`: nothing holds a call to its schema, so `strict` has no effect. Leave it out.", "tools"
            )
        return chat


class FeedbackRequest(_Body):
    unknown: ClassVar[str] = "feedback has no such field. Send `id`, with `good` or `correction`"

    id: str = Field(max_length=200)
    good: StrictBool | None = None
    correction: str | Json | None = None

    def corrected(self) -> Message | None:
        """Returns the correction as the assistant's turn."""
        if self.correction is None:
            if self.good is None:
                raise Refusal("Send `good`, which is true or false, or the right answer as `correction`.", "good")
            return None
        if self.good:
            raise Refusal("A good answer needs no correction. Send either `good` or `correction`.", "correction")
        given = {"content": self.correction} if isinstance(self.correction, str) else self.correction
        turn = {"role": "assistant", "content": given.get("content"), "tool_calls": given.get("tool_calls")}
        return _turns([turn], "correction")[0]


def _turns(given: list[Json], field: str) -> list[Message]:
    try:
        return USUAL_TURNS.read(given)
    except BadRecord as error:
        raise Refusal(f"`{field}`: {error.cause}.", field) from None
    except RecursionError:
        raise Refusal(f"`{field}` is nested too deeply.", field) from None
