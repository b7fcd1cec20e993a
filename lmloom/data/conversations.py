"""What a conversation in our own form says: which turns are trained, and an answer's text."""

import json
from os.path import commonprefix

from lmloom.data.records import Message

END_OF_REASONING = "</think>"


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def trained_turns(messages: list[Message], turns: str) -> list[Message]:
    """Returns the answers that `tokenize.turns` chooses."""
    answers = [message for message in messages if is_trained(message)]
    return answers[-1:] if turns == "last" else answers


def answer_text(message: Message) -> str:
    """Returns an answer's words and tool calls as text, without any template."""
    return message["content"] + "".join(json.dumps(call["function"]) for call in message.get("tool_calls", ()))


def without_reasoning(text: str) -> str:
    """Returns what follows a model's `<think>` block, without the white space around it."""
    return text.rpartition(END_OF_REASONING)[2].strip()


def excerpt(text: str, length: int) -> str:
    """Returns the text or, if it is longer than that, its two ends."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def shared_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are no paths)


def as_context(messages: list[Message]) -> list[Message]:
    """Returns a copy of the turns in which no answer is trained."""
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]
