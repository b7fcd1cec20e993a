"""Turns one JSON value into a text or a conversation, whichever known shape it has."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from lmloom.data.conversations import TurnReader, as_context, decoded, is_trained, transcript
from lmloom.data.fields import folded, has_field, listed, lookup, plain, required, truth, within_depth
from lmloom.data.findings import Findings
from lmloom.data.records import BadRecord, Chat, Content, Filtered, Message, Tool
from lmloom.params.sources import FieldSettings, SourceSettings

FILE_FORMATS = {"json": "json", "csv": "table", "unquoted": "table"}
"""The values of `format` that name a file's reader, and leave the records' shape open."""
TEXT_FORMATS = ("text", "lines", "wikitext")
NAME_THE_FIELDS = "Set `fields.text`, `fields.messages`, or `fields.prompt` and `fields.completion`"
Fields = dict[str, Any]
Shape = Callable[[Fields], Content | None]
_MESSAGES = ("messages", "conversations", "conversation")
_PREFERRED = ("chosen", "preferred_output")
_PREFERENCE = {*_PREFERRED, "rejected", "non_preferred_output"}
_QUESTIONS = ("prompt", "instruction", "question", "query", "input")
_ANSWERS = ("completion", "output", "response", "answer")
_USUAL_PAIRS = [("prompt", "completion"), ("instruction", "output")]
_LABELS = ("label", "kto_tag")
_EXTRAS = {"system", "system_prompt", "tools", "functions", *_LABELS}
_BY_COLUMN = 'it holds a whole table, column by column. In pandas, save it with orient="records"'
_PREFERENCE_NOTE = "are preference pairs. Only the preferred answer of each is trained"


def shape_of(settings: SourceSettings) -> str:
    """Returns the records' shape that `format` names, or `auto`."""
    return "auto" if settings.format in FILE_FORMATS else settings.format


class _Layout(NamedTuple):
    """What follows from a record's field names alone."""

    renames: dict[str, str]
    shapes: list[Shape]
    has_extras: bool
    note: str


class Shapes:
    """Reads the records of one source."""

    def __init__(self, settings: SourceSettings) -> None:
        self.found = Findings()
        self._format, self._names = shape_of(settings), settings.fields
        self.declared = self._names.text or self._names.messages or self._names.prompt
        self._verdicts = _verdict_fields(settings.fields)
        self._turns = TurnReader(settings.fields, self.found.notes)
        self._layout = lru_cache(256)(self._layout_of)

    def content(self, value: Any) -> Content:
        """Returns the text or the conversation, or raises BadRecord or Filtered. An unused field cannot fail it."""
        row = value if type(value) is dict else self.as_row(value)
        renames, shapes, has_extras, note = self._layout(tuple(row))
        if renames:
            row = {**row, **{usual: row[name] for name, usual in renames.items()}}
        for shape in shapes:
            try:
                content = shape(row)
            except BadRecord:
                if all(isinstance(each, dict) and "0" in each for each in row.values()):
                    raise BadRecord(_BY_COLUMN) from None
                raise
            if content is not None:
                if note:
                    self.found.notes[note] += 1
                if isinstance(content, str):
                    return content
                if has_extras:
                    content = self._with_extras(content, row)
                messages = content.messages
                if not (messages and is_trained(messages[-1])) and not any(map(is_trained, messages)):
                    raise BadRecord("the conversation has no assistant turn to learn from")
                return content
        raise self._unknown(value if isinstance(value, dict) else row, has_empty_shape=bool(shapes))

    def as_row(self, value: Any) -> Fields:
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str):
            return {self._names.text or "text": value}
        if isinstance(value, list):
            return {self._names.messages or "messages": value}
        if not isinstance(value, dict):
            raise BadRecord(f"expected a JSON object, not {'null' if value is None else 'a lone number or boolean'}")
        return value

    def fits(self, columns: Iterable[str]) -> bool:
        """Whether a table with these columns holds records."""
        names = set(map(folded, columns))
        if self.declared:
            return bool({folded(self.declared), folded(self.declared.partition(".")[0])} & names)
        return bool(self._shapes_for(names))

    def _layout_of(self, keys: tuple[str, ...]) -> _Layout:
        renames = {key: folded(key) for key in keys if folded(key) not in keys}
        names = {*keys, *renames.values()}
        extras = _EXTRAS & names or self._names.system or self._names.label
        return _Layout(renames, self._shapes_for(names), bool(extras), self._left_unread(names))

    def _left_unread(self, names: set[str]) -> str:
        """Returns a note if a field looks like a part of the record, and its shape has no place for that field."""
        if self._format != "auto" or self.declared or names.intersection(_MESSAGES):
            return ""
        is_text = "text" in names and not any(map(names.issuperset, _USUAL_PAIRS))
        unread = [name for name in (_ANSWERS if is_text else ("choices", "options")) if name in names]
        return f"are read without their `{unread[0]}`. To use it, set `fields` or a Python filter" if unread else ""

    def _shapes_for(self, names: set[str]) -> list[Shape]:
        """Lists the shapes that these fields fit, best first. A shape whose values are null gives way to the next."""
        declared = self._names
        if declared.text:
            return [partial(self._text, declared.text)]
        if declared.completion:
            return [self._declared_exchange]
        preference = [self._preference] if names & _PREFERENCE else []
        if declared.messages:
            return [*preference, self._declared_chat]
        text: list[Shape] = [partial(self._text, "text")] if "text" in names else []
        if self._format in TEXT_FORMATS:
            return text
        chats = [partial(self._chat, name) for name in _MESSAGES if name in names and self._format != "alpaca"]
        usual = [partial(self._exchange, *pair) for pair in _USUAL_PAIRS if names.issuperset(pair)]
        question, answer = (next((name for name in known if name in names), "") for known in (_QUESTIONS, _ANSWERS))
        other = [partial(self._exchange, question, answer)] if question and answer and not usual else []
        if self._format != "auto":
            return [*preference, *chats, *usual, *other]
        # `rejected` can be a mere flag beside a text.
        return [*(preference if chats or question or not text else []), *chats, *usual, *(text or other)]

    def _text(self, name: str, row: Fields) -> str:
        text = row[name] if name in row else required(row, name, "text")
        if type(text) is not str:
            if text is not None and text == text:  # pandas writes an empty cell as NaN.
                raise BadRecord(f"the text is of type {type(text).__name__}, not a string")
            text = ""
        if not text or text.isspace():
            raise Filtered("empty text")
        return text

    def _chat(self, name: str, row: Fields) -> Chat | None:
        return None if row[name] is None else Chat(self._turns.read(row[name]))

    def _declared_chat(self, row: Fields) -> Chat:
        return Chat(self._turns.read(required(row, str(self._names.messages), "messages")))

    def _declared_exchange(self, row: Fields) -> Chat:
        prompt = required(row, str(self._names.prompt), "prompt")
        return Chat(self._prompt(prompt) + self._answer(required(row, str(self._names.completion), "completion")))

    def _exchange(self, question: str, answer: str, row: Fields) -> Chat | None:
        if row[answer] is None or (prompt := self._question(question, row)) is None:
            return None
        if (question, answer) not in _USUAL_PAIRS:
            self.found.notes[f"are read as a question in `{question}` and its answer in `{answer}`"] += 1
        return Chat(prompt + self._answer(row[answer]))

    def _question(self, name: str, row: Fields) -> list[Message] | None:
        """Returns the exchanges of `history`, then the question with Alpaca's `input` or Dolly's `context` added."""
        question = row[name]
        detail = (name != "input" and row.get("input")) or row.get("context") or None
        if name == "prompt" and isinstance(question, str) and str(detail) in question:  # It was filled in already.
            detail = None
        if isinstance(detail, str | int | float) and detail == detail and isinstance(question, str | None):
            question = f"{question}\n\n{detail}" if question else detail
        if question is None:
            return None
        if question == "" and name != "prompt":  # OpenAI's old format has empty prompts, for free writing.
            raise BadRecord(f"`{name}` is empty")
        history = decoded(row.get("history") or [], "`history`") if name in ("instruction", "query") else []
        if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
            raise BadRecord("`history` must be a list of [question, answer] pairs")
        earlier = [turn for asked, answered in history for turn in self._prompt(asked) + self._answer(answered)]
        return earlier + self._prompt(question)

    def _prompt(self, prompt: Any) -> list[Message]:
        if isinstance(prompt, str) and prompt.rstrip().endswith("Assistant:") and (turns := transcript(prompt)):
            return as_context(turns)
        return as_context(self._said("user", prompt))

    def _answer(self, answer: Any) -> list[Message]:
        return self._said("assistant", answer)

    def _said(self, role: str, value: Any) -> list[Message]:
        """Reads a string, one turn or a list of turns as turns."""
        if isinstance(value, str) and value.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'")):
            value = decoded(value, "the conversation")
        if isinstance(value, dict | list):
            return self._turns.read([value] if isinstance(value, dict) else value)
        return _USUAL_TURNS.read([{"role": role, "content": value}])

    def _preference(self, row: Fields) -> Chat | None:
        chosen = next((row[name] for name in _PREFERRED if isinstance(row.get(name), str | list | dict)), None)
        if chosen is None:
            if any(isinstance(row.get(name), list | dict) for name in _PREFERENCE):
                raise BadRecord("it has a rejected answer, but no `chosen` one")
            return None
        turns = (isinstance(chosen, str) and transcript(chosen)) or self._answer(chosen)
        given = row["input"] if isinstance(row.get("input"), dict) else {}  # OpenAI's prompt, with its tools.
        if turns and turns[0]["role"] != "assistant":  # The prompt is in there too.
            prompt, turns = turns[:-1], turns[-1:]
        else:
            prompt = self._prompt_of_pair({**row, **given})
        self.found.notes[_PREFERENCE_NOTE] += 1
        return Chat(as_context(prompt) + turns, _tools(given))

    def _prompt_of_pair(self, row: Fields) -> list[Message]:
        for name in [self._names.messages] if self._names.messages else _MESSAGES:
            if (turns := lookup(row, name)) is not None:
                messages = self._turns.read(turns)
                while messages and messages[-1]["role"] == "assistant":  # Some files repeat an answer here.
                    messages.pop()
                return messages
        for name in _QUESTIONS:
            if name in row and (prompt := self._question(name, row)):
                return prompt
        raise BadRecord(f"it is a preference pair with no `prompt` or `messages` among its fields {listed(row)}")

    def _with_extras(self, chat: Chat, row: Fields) -> Chat:
        """Applies the fields beside the turns: a verdict on the last answer, a system prompt and tools."""
        messages, names = chat.messages, self._names
        for name in self._verdicts:
            label = plain(lookup(row, name) if names.label else row.get(name))
            if label is None or label == "" or label != label:  # pandas writes an empty cell as NaN.
                continue
            verdict = truth(label)
            if name == "label" and not names.label:
                self.found.add_label(label, messages[-1]["content"] if messages else "")
            elif verdict is None and not str(label).replace(".", "", 1).isdecimal():
                raise BadRecord(f"`{name}` is neither a yes nor a no. Write true or false, or use a filter")
            if verdict is False:
                raise Filtered(f'`{name}` marks the answer as bad (if it means something else, set `fields.label: ""`)')
            if verdict:  # The verdict says nothing of the earlier answers.
                messages = as_context(messages[:-1]) + messages[-1:]
        self.found.seen.update(name for name in (names.label, names.system) if name and has_field(row, name))
        system = lookup(row, names.system) if names.system else row.get("system") or row.get("system_prompt")
        if isinstance(system, str) and system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": system}, *messages]
        return Chat(messages, chat.tools or _tools(row))

    def _unknown(self, row: Fields, has_empty_shape: bool) -> BadRecord:
        empty = [name for name, value in row.items() if value is None]
        if has_empty_shape and empty:
            return BadRecord(f"it has no value in {listed(empty)}")
        if any(isinstance(inner, list) and len(inner) > 1 and isinstance(inner[0], dict) for inner in row.values()):
            fix = "If a list there holds records, save it as the whole file. If it holds turns, set `fields.messages`"
        elif "role" in row or "from" in row:
            fix = "This is one turn. Save a conversation's turns together, as `messages`"
        else:
            fix = NAME_THE_FIELDS
        wanted = "text or conversation" if self._format == "auto" else f"{self._format} record"
        return BadRecord(f"no {wanted} among the fields {listed(row)}. {fix}")


def _verdict_fields(names: FieldSettings) -> list[str]:
    """Names the fields that can judge an answer. A field that holds the question or the answer cannot."""
    parts = {folded(name) for name in (names.prompt, names.completion) if name}
    return [name for name in (_LABELS if names.label is None else [names.label]) if name and folded(name) not in parts]


def _tools(row: Fields) -> list[Tool] | None:
    """Returns the record's tools in OpenAI's form, which templates expect."""
    tools = row.get("tools") or row.get("functions")
    if not isinstance(tools, str | list | dict):
        return None
    tools = within_depth(decoded(tools, "`tools`"))
    tools = [tools] if isinstance(tools, dict) else tools or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord("`tools` must be a list of objects")
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools] or None


_USUAL_TURNS = TurnReader(FieldSettings(), Counter())
