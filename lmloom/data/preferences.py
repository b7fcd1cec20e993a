"""How a conversation holds a preference, for the objectives `dpo` and `kto`.

The turns are those of the chosen answer, and its first turn has the other answer under `rejected`. An answer that
stands alone has `good` instead. So whatever cleans, hashes or searches a conversation reaches both answers.
"""

from typing import Any, NamedTuple, cast

from lmloom.data.conversations import as_context, shared_start
from lmloom.data.records import BadRecord, Chat, Content, Filtered, Message, Record, UnnamedFields, stored
from lmloom.params.sources import SourceSettings

SFT = "sft"
_ONLY_TO_TEST = "To use the source only for testing, set `evaluate_only: true`"
_NEEDS = {
    "dpo": "it is no preference pair, and `dpo` needs pairs. Name the answers in `fields.chosen` and `fields.rejected`",
    "kto": (
        "nothing marks it as good or bad, and `kto` needs that. Name the field in `fields.label`, and for ratings set "
        "`fields.threshold` too. If every answer in the source is good, set `keep_unrated: true`"
    ),
}


class Judged(NamedTuple):
    """One answer after its prompt, as an ordinary conversation."""

    messages: list[Message]
    is_good: bool


def paired(prompt: Chat, chosen: list[Message], rejected: list[Message]) -> Chat:
    if not all(answer and answer[0]["role"] == answer[-1]["role"] == "assistant" for answer in (chosen, rejected)):
        raise BadRecord("its chosen and its rejected conversation must differ only in the answer, and each needs one")
    if any(turn.get("weight") == 0 for turn in (chosen[0], rejected[0])):
        raise BadRecord("an answer of its pair has the weight 0")
    if chosen == rejected:
        raise Filtered("the chosen and the rejected answer are the same")
    return Chat([*as_context(prompt.messages), chosen[0] | {"rejected": rejected}, *chosen[1:]], prompt.tools)


def parted(chosen: list[Message], rejected: list[Message]) -> tuple[Chat, list[Message], list[Message]]:
    """Takes two whole conversations apart into their common turns and the two answers."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return Chat(chosen[:shared]), chosen[shared:], rejected[shared:]


def common_words(chosen: str, rejected: str) -> str:
    """The whole words with which both texts begin. TRL takes them for the prompt of a pair that has none."""
    shared = shared_start(chosen, rejected)
    return shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)]


def rated(messages: list[Message], is_good: bool) -> list[Message]:
    """The verdict says nothing of the earlier answers."""
    return [*as_context(messages[:-1]), *(each | {"good": is_good} for each in messages[-1:])]


def is_pair(messages: list[Message]) -> bool:
    return any("rejected" in each for each in messages)


def answers_in(messages: list[Message]) -> list[Judged]:
    """The good answer comes first. A conversation that holds no preference has none."""
    for at, turn in enumerate(messages):
        if "rejected" in turn or "good" in turn:
            plain = cast(Message, {name: each for name, each in turn.items() if name not in ("rejected", "good")})
            own = Judged([*messages[:at], plain, *messages[at + 1 :]], turn.get("good", True))
            return [own, Judged([*messages[:at], *turn["rejected"]], False)] if "rejected" in turn else [own]
    return []


def answers_of(record: Record) -> list[tuple[Record, bool]]:
    """Each judged answer as a record of its own, with whether it is good. They keep the record's id and hash."""
    if not record.messages or not ('"rejected":' in record.messages or '"good":' in record.messages):
        return []
    found = answers_in(record.chat().messages)
    texts = (stored(Chat(each.messages)).messages or b"" for each in found)
    return [(record._replace(messages=text.decode()), each.is_good) for text, each in zip(texts, found, strict=True)]


def to_imitate(record: Record) -> Record | None:
    """The record without a bad answer, which is no reference for a loss or a metric. None if it has no other."""
    first, is_good = next(iter(answers_of(record)), (record, True))
    return first if is_good else None


def as_fields(messages: Any) -> dict[str, Any]:
    """The fields from which turns that a Python filter has changed are read again."""
    for at, turn in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(turn, dict) and "rejected" in turn:
            return {"messages": None, "prompt": messages[:at], "chosen": messages[at:], "rejected": turn["rejected"]}
        if isinstance(turn, dict) and "good" in turn:
            return {"messages": messages, "kto_tag": turn["good"]}
    return {"messages": messages}


def to_train(content: Content, objective: str, settings: SourceSettings) -> Content:
    """Returns a record that the objective learns from, and raises for any other."""
    found = [] if isinstance(content, str) else answers_in(content.messages)
    if len(found) == 2 or (found and objective == "kto"):
        return content
    if found:
        raise Filtered("it is a single answer, and `dpo` needs pairs (`kto` trains on such answers)")
    if objective == "kto" and isinstance(content, Chat):
        last = content.messages[-1]
        if settings.keep_unrated and last["role"] == "assistant" and "weight" not in last:
            return Chat(rated(content.messages, True), content.tools)
        if settings.fields.label:
            raise Filtered("nobody has rated the answer")
    raise UnnamedFields(f"{_NEEDS[objective]}. {_ONLY_TO_TEST}")
