"""The test conversations that models answer, each cut before the answer that is its reference."""

import heapq
from collections import defaultdict
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from lmloom.base.hashing import hash_value
from lmloom.data.conversations import answer_text, trained_turns, without_reasoning
from lmloom.data.preferences import to_imitate
from lmloom.data.records import Message, Record, Tool, in_turn, judged_in, record_files


class Answer(NamedTuple):
    text: str
    """Without reasoning, special tokens and the white space around it."""
    calls: list[Tool]
    has_stopped: bool = True

    def __str__(self) -> str:
        """The words, followed by each tool call as JSON."""
        return answer_text({"role": "assistant", "content": self.text, "tool_calls": self.calls})


Answers = list[Answer | None]
"""One for each question. None stands for a prompt that the model cannot read."""


class Question(NamedTuple):
    record: Record
    turns: list[Message]
    """The prompt, and then the reference."""
    tools: list[Tool] | None

    @property
    def prompt(self) -> list[Message]:
        return self.turns[:-1]

    @property
    def reference(self) -> Answer:
        return Answer(without_reasoning(self.turns[-1]["content"]), self.turns[-1].get("tool_calls", []))


def questions_in(folder: Path, count: int, turns: str, *, is_trial: bool = False) -> list[Question]:
    """Takes each source's conversations with the lowest hashes in turn, so the sample hardly changes as data grows.

    A sweep's trials get the same sample whatever their system prompts.
    """
    key = key_among_trials if is_trial else attrgetter("hash")
    by_source: dict[str, list[Record]] = defaultdict(list)
    for path in record_files(folder) if count else ():
        if chats := [record for record in map(to_imitate, judged_in(path)) if record and record.messages is not None]:
            own = by_source[chats[0].source]
            own[:] = heapq.nsmallest(count, own + chats, key)
    records = in_turn(by_source.values())
    return list(islice(filter(None, (_question(record, turns) for record in records)), count))


def key_among_trials(record: Record) -> str:
    """A conversation stays the same record under another system prompt, so that a sweep can try several."""
    turns = [each for each in record.chat().messages if each["role"] != "system"]
    return hash_value([record.text, turns, record.tools])


def _question(record: Record, turns: str) -> Question | None:
    """The reference is the last trained answer that calls a tool, or else the last trained answer."""
    messages, tools = record.chat()
    trained = trained_turns(messages, turns)
    reference = next((each for each in reversed(trained) if each.get("tool_calls")), trained[-1])
    at = next(at for at, each in enumerate(messages) if each is reference)
    return Question(record, messages[: at + 1], tools) if at else None
