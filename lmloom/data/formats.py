"""Turns one JSON value into a text or a conversation, by the names of its fields.

A shape takes the fields that it reads out of `rest`. If a part of the conversation is still there at the end,
`beside.py` rejects the record. All else there is metadata.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from lmloom.data import layouts, preferences, served
from lmloom.data.beside import Beside, left_out
from lmloom.data.columns import ANSWERS, QUESTIONS, Questions, spread
from lmloom.data.conversations import as_context, is_trained
from lmloom.data.exchanges import Exchanges, require_success, transcript, with_system
from lmloom.data.fields import Fields, folded, is_empty, listed, lookup, parsed, required
from lmloom.data.findings import Findings
from lmloom.data.layouts import templated
from lmloom.data.layouts.layout import Layout
from lmloom.data.preferences import SFT
from lmloom.data.prompts import PromptTemplate
from lmloom.data.records import BadRecord, Chat, Content, Filtered, Message, UnnamedFields
from lmloom.data.turns import USUAL_TURNS, TurnReader
from lmloom.params.sources import SourceSettings
from lmloom.stored.served import CONVERSATION

FILE_FORMATS = {"json": "json", "csv": "table", "unquoted": "table"}
"""The values of `format` that name a file's reader, and leave the records' shape open."""
TEXT_FORMATS = ("text", "lines", "wikitext")
NAME_THE_FIELDS = "Set `fields.text`, `fields.messages`, or `fields.prompt` and `fields.completion`"
Shape = Callable[[Fields, Fields], Content | None]
"""Takes the record as it was written, and `rest`: a copy with its names in lower case."""
MESSAGES = ("messages", "conversations", "conversation", "contents")
_PREFERRED = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_PREFERENCE = {*_PREFERRED, *_REJECTED}
_WHOLE_PAIR = {"chosen_messages": "chosen", "rejected_messages": "rejected"}  # LLaMA-Factory's second format.
_USUAL_PAIRS = [("prompt", "completion"), ("instruction", "output")]
_LIKE_ANSWERS = ("reply", "assistant", "target", "ideal", "reference", "expected", "expected_output", "ground_truth")
_CLASSES = ("labels", "label_text", "category", "class", "intent", "sentiment", "target")
_BY_COLUMN = 'it holds a whole table, column by column. In pandas, save it with orient="records"'
_PREFERENCE_NOTE = "are preference pairs. Only the preferred answer of each is trained"


def shape_of(settings: SourceSettings) -> str:
    """Returns the records' shape that `format` names, or `auto`."""
    return "auto" if settings.format in FILE_FORMATS else settings.format


class _Plan(NamedTuple):
    """What follows from a record's field names alone."""

    names: dict[str, str] | None
    """Each field that is not ignored, with its name in lower case. None if that would change nothing."""
    layouts: list[Layout]
    shapes: list[Shape]


class Shapes:
    """Reads the records of one source."""

    def __init__(self, settings: SourceSettings, objective: str = SFT) -> None:
        self.found, self._settings, self._objective = Findings(), settings, objective
        self._format, self._names = shape_of(settings), (names := settings.fields)
        self._prompt = PromptTemplate(names.prompt or [], names.optional)
        self.declared = names.text or names.messages or next(iter(self._prompt.columns()), names.chosen)
        """The first field that the settings name for a record's content."""
        self._turns = TurnReader(names, self.found.notes)
        self._exchanges = Exchanges(self._turns)
        self._questions = Questions(names, self._exchanges, self.found)
        others = [names.id, names.group, names.label, *(each.field for each in settings.filters)]
        self._used_elsewhere = {"_id", *map(_root, filter(None, others))}
        self._no_metadata = self._used_elsewhere | set(map(folded, filter(None, others)))  # A name can hold a dot.
        self._beside = Beside(names, self._used_elsewhere, self.found, objective)
        self._plan = lru_cache(256)(self._plan_for)

    def content(self, value: Any) -> Content:
        """Returns the text or the conversation, or raises BadRecord or Filtered."""
        row = value if type(value) is dict else self.as_row(value)
        if CONVERSATION in row:
            row = served.as_example(row, self._settings)
        names, marked, shapes = self._plan(tuple(row))
        fields = row if names is None else {usual: row[name] for name, usual in names.items()}
        for layout in marked:
            fields = layout.record(fields) or fields
            shapes = self._plan(tuple(fields)).shapes
        for shape in shapes:
            try:
                content = shape(row, rest := dict(fields))
            except BadRecord:
                if all(isinstance(each, dict) and "0" in each for each in row.values()):
                    raise BadRecord(_BY_COLUMN) from None
                raise
            except RecursionError:
                raise BadRecord("it is nested too deeply to be read") from None
            if content is not None:
                content = content if isinstance(content, str) and not rest else self._completed(content, row, rest)
                if self._objective == SFT or self._settings.evaluate_only:
                    return content
                return preferences.to_train(content, self._objective, self._settings)
        raise self._unknown(value if isinstance(value, dict) else row, has_empty_shape=bool(shapes))

    def asked(self, row: Fields) -> Chat:
        """Returns the turns that training saw before the answer. It needs `fields.prompt`, and no answer in the row."""
        names = self._plan(tuple(row)).names
        rest = dict(row) if names is None else {usual: row[name] for name, usual in names.items()}
        chat = self._beside.with_system_and_tools(self._declared_prompt(row, rest), row, rest)
        has_own = chat.messages and chat.messages[0]["role"] == "system"
        return chat if has_own else Chat(with_system(chat.messages, self._settings.system), chat.tools)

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

    def fits(self, names: Iterable[str]) -> bool:
        """Whether a table with these columns holds records."""
        usual = set(map(folded, names))
        if not self.declared:
            return bool(self._shapes_for(usual))
        return any({folded(each), _root(each)} & usual for each in self._prompt.columns(usual) or [self.declared])

    def _plan_for(self, keys: tuple[str, ...]) -> _Plan:
        ignored = set(map(folded, self._names.ignore))
        names = {key: key if folded(key) in keys else folded(key) for key in keys if folded(key) not in ignored}
        if self._objective != SFT:
            names = {key: _WHOLE_PAIR.get(name, name) for key, name in names.items()}
        usual = set(names.values())
        marked = [] if self.declared or self._format in TEXT_FORMATS else layouts.marked_by(usual)
        return _Plan(None if tuple(names.values()) == keys else names, marked, self._shapes_for(usual))

    def _shapes_for(self, names: set[str]) -> list[Shape]:
        """Lists the shapes that these fields fit, best first. A shape whose values are null gives way to the next."""
        declared = self._names
        if declared.text:
            return [partial(self._text, declared.text)]
        if declared.chosen:
            return [self._declared_pair]
        if declared.completion:
            return [self._declared_exchange]
        preference = [self._preference] if names & _PREFERENCE else []
        if declared.messages:
            return [*preference, self._declared_chat]
        text: list[Shape] = [partial(self._text, "text")] if "text" in names else []
        if self._format in TEXT_FORMATS:
            return text
        chats = [partial(self._chat, name) for name in MESSAGES if name in names and self._format != "alpaca"]
        usual = [pair for pair in _USUAL_PAIRS if names.issuperset(pair)]
        answer = next((name for name in ANSWERS if name in names), "")
        pairs = [*((question, answer) for question in QUESTIONS), *layouts.PAIRS]
        other = [pair for pair in pairs if names.issuperset(pair) and pair not in usual]
        first, last = ([partial(self._exchange, *pair) for pair in each] for each in (usual, other))
        if self._format != "auto":
            return [*preference, *chats, *first, *last]
        # `rejected` can be a mere flag beside a text.
        return [*(preference if chats or names & set(QUESTIONS) or not text else []), *chats, *first, *text, *last]

    def _text(self, name: str, row: Fields, rest: Fields) -> Content | None:
        text = rest.pop(name) if name in rest else _declared(row, rest, name, "text")
        if type(text) is not str:
            if not self.declared and "input" in rest and isinstance(text, dict):  # A setting of the Responses API.
                return None
            if not is_empty(text):
                raise BadRecord(f"the text is of type {type(text).__name__}, not a string")
            text = ""
        if not text or text.isspace():
            raise Filtered("empty text")
        if self._format in TEXT_FORMATS:
            return text
        if text[0] in "<[ \n" and (turns := templated.turns_of(text)):
            self.found.notes["are conversations in a chat template, and are read as turns"] += 1
            return Chat(USUAL_TURNS.read(turns))
        if rest and not self.declared:
            _require_no_answer(text, {name: each for name, each in rest.items() if name not in self._used_elsewhere})
        return text

    def _chat(self, name: str, row: Fields, rest: Fields) -> Chat | None:
        turns = rest.pop(name)
        if turns is None or (name == "contents" and not self._exchanges.are_turns(parsed(turns))):
            return None
        chat = Chat(self._turns.read(turns))
        return self._with_reply(name, self._questions.with_named_context(chat, row, rest), row, rest) if rest else chat

    def _declared_chat(self, row: Fields, rest: Fields) -> Chat:
        chat = Chat(self._turns.read(_declared(row, rest, path := str(self._names.messages), "messages")))
        return self._with_reply(path, self._questions.with_named_context(chat, row, rest), row, rest)

    def _with_reply(self, turns_name: str, chat: Chat, row: Fields, rest: Fields) -> Chat:
        """Adds an answer that stands beside the turns. Beside turns that end with an answer, text is only a copy."""
        name = next((each for each in ANSWERS if not is_empty(rest.get(each))), "")
        reply = layouts.adapted("reply", row) or layouts.adapted("reply", parsed(rest.get(name)))
        is_open = bool(chat.messages) and chat.messages[-1]["role"] != "assistant"
        if reply is None and not (name and is_open):
            if is_open and (other := left_out(rest, _LIKE_ANSWERS, [])):
                fix = f"If that is the answer, set `fields: {{prompt: {turns_name}, completion: {other}}}`"
                raise BadRecord(f"its last turn has no answer, and its `{other}` would be left out. {fix}")
            return chat
        given = rest.pop(name, None) if reply is None else reply
        require_success(rest)
        for each in (name, "choices", "candidates", "message"):
            rest.pop(each, None)
        if not is_open and self._exchanges.answer(given)[-1:] == chat.messages[-1:]:
            return chat
        return self._exchanges.answered(Chat(as_context(chat.messages), chat.tools), given)

    def _declared_exchange(self, row: Fields, rest: Fields) -> Chat:
        name, question = self._declared_question(row, rest)
        reply = _declared(row, rest, str(self._names.completion), "completion")
        self._take_question(row, rest)  # Last, since the answer's path may lead past the question's.
        return self._questions.exchange(name, question, reply, row, rest)

    def _declared_prompt(self, row: Fields, rest: Fields) -> Chat:
        name, question = self._declared_question(row, rest)
        self._take_question(row, rest)
        rest.pop(folded(self._names.completion), None)
        return self._questions.prompt(*spread(name, question, rest), row, rest)

    def _declared_question(self, row: Fields, rest: Fields) -> tuple[str, Any]:
        """Returns the name of the question's column, and the question. One built from several parts is a `prompt`."""
        if path := self._prompt.only_column(row):
            return folded(path.rpartition(".")[2]), _declared(row, rest, path, "prompt")
        return "prompt", self._prompt.of(row)

    def _take_question(self, row: Fields, rest: Fields) -> None:
        for path in self._prompt.columns(row):
            for each in (path, *path.split(".")):
                rest.pop(folded(each), None)

    def _exchange(self, name: str, answer: str, row: Fields, rest: Fields) -> Chat | None:
        question, reply = rest.pop(name), rest.pop(answer)
        if reply is None or name in ("request", "request_body"):
            require_success(rest)
        if reply is None or (question is None and not isinstance(rest.get("input") or rest.get("context"), str)):
            return None
        if (name, answer) not in _USUAL_PAIRS:
            self.found.notes[f"are read as a question in `{name}` and its answer in `{answer}`"] += 1
        if answer == "output" and isinstance(reply, list | dict):  # The record may itself be a server's reply.
            reply = layouts.adapted("reply", rest | {answer: reply}) or reply
        return self._questions.exchange(name, question, reply, row, rest)

    def _preference(self, row: Fields, rest: Fields) -> Chat | None:
        chosen = next((rest[name] for name in _PREFERRED if isinstance(rest.get(name), str | list | dict)), None)
        if chosen is None:
            if any(isinstance(rest.get(name), list | dict) for name in _PREFERENCE):
                raise BadRecord("it has a rejected answer, but no `chosen` one")
            return None
        rejected = next((rest[name] for name in _REJECTED if isinstance(rest.get(name), str | list | dict)), None)
        for name in _PREFERENCE:
            rest.pop(name, None)
        return self._pair(chosen, rejected, row, rest)

    def _declared_pair(self, row: Fields, rest: Fields) -> Chat:
        chosen = _declared(row, rest, str(self._names.chosen), "chosen")
        return self._pair(chosen, _declared(row, rest, str(self._names.rejected), "rejected"), row, rest)

    def _pair(self, chosen: Any, rejected: Any, row: Fields, rest: Fields) -> Chat:
        turns = self._side(chosen)
        is_whole = turns and turns[0]["role"] != "assistant"  # The prompt is in there too.
        self.found.verdicts["pair"] += 1
        if self._objective == SFT:
            prompt, turns = (Chat(turns[:-1]), turns[-1:]) if is_whole else (self._prompt_of_pair(row, rest), turns)
            self.found.notes[_PREFERENCE_NOTE] += 1
            return Chat(as_context(prompt.messages) + turns, prompt.tools)
        if is_empty(rejected):
            raise BadRecord("it has a chosen answer, but no rejected one")
        others = self._side(rejected)
        if is_whole and others and others[0]["role"] != "assistant":
            return preferences.paired(*preferences.parted(turns, others))
        if is_whole:
            return preferences.paired(Chat(turns[:-1]), turns[-1:], others)
        has_prompt = self._names.prompt or self._names.messages or not rest.keys().isdisjoint((*MESSAGES, *QUESTIONS))
        are_texts = isinstance(chosen, str) and isinstance(rejected, str)
        if not has_prompt and are_texts and (words := preferences.common_words(chosen, rejected)).strip():
            sides = (self._side(each.removeprefix(words).lstrip()) for each in (chosen, rejected))
            return preferences.paired(self._exchanges.prompt(words, is_text=True), *sides)
        return preferences.paired(self._prompt_of_pair(row, rest), turns, others)

    def _side(self, answer: Any) -> list[Message]:
        return (isinstance(answer, str) and transcript(answer)) or self._exchanges.answer(answer)

    def _prompt_of_pair(self, row: Fields, rest: Fields) -> Chat:
        if self._names.prompt:
            return self._declared_prompt(row, rest)
        for name in [self._names.messages] if self._names.messages else MESSAGES[:-1]:
            if (turns := lookup(row, name)) is not None:
                rest.pop(folded(name), None)
                messages = self._turns.read(turns)
                while messages and messages[-1]["role"] == "assistant":  # Some files repeat an answer here.
                    messages.pop()
                return Chat(messages)
        for name in QUESTIONS:
            if not is_empty(rest.get(name)):
                return self._questions.prompt(name, rest.pop(name), row, rest)
        raise BadRecord(f"it is a preference pair with no `prompt` or `messages` among its fields {listed(row)}")

    def _completed(self, content: Content, row: Fields, rest: Fields) -> Content:
        """Applies the fields beside a conversation, and makes sure that no part of it is left unread."""
        if isinstance(content, Chat):
            if rest or self._beside.named:
                content = self._beside.applied(content, row, rest)
            messages = content.messages
            if not (messages and is_trained(messages[-1])) and not any(map(is_trained, messages)):
                raise BadRecord("the conversation has no assistant turn to learn from")
        if rest and len(self.found.passed_over) < 100:
            self.found.passed_over.update(rest.keys() - self._no_metadata)
        return content

    def _unknown(self, row: Fields, has_empty_shape: bool) -> BadRecord:
        empty = [name for name, value in row.items() if value is None]
        if has_empty_shape and empty:
            return BadRecord(f"it has no value in {listed(empty)}")
        if any(layouts.adapted("reply", each) for each in (row, row.get("response"))):
            return BadRecord("it is a model's reply without the request. Log each request and its reply in one record")
        wanted = "text or conversation" if self._format == "auto" else f"{self._format} record"
        cause = f"no {wanted} among the fields {listed(row)}"
        if any(isinstance(inner, list) and len(inner) > 1 and isinstance(inner[0], dict) for inner in row.values()):
            return BadRecord(
                f"{cause}. If one of these fields is a list of records, save that list as a file of its own. If the "
                "field is a list of turns, set `fields.messages`"
            )
        if "role" in row or "from" in row:
            return BadRecord(
                f"{cause}. This record is a single turn. Name the field that tells the conversations apart in "
                "`fields.conversation`"
            )
        return UnnamedFields(f"{cause}. {NAME_THE_FIELDS}")


def _declared(row: Fields, rest: Fields, path: str, role: str) -> Any:
    """Returns the value at a dotted path. The fields beside each step of the path are beside the record's too."""
    for name in (folded(path), _root(path)):
        rest.pop(name, None)
    steps = path.split(".")
    for at in range(1, len(steps)):
        if isinstance(parent := parsed(lookup(row, ".".join(steps[:at]))), dict):
            beside = {folded(name): each for name, each in parent.items() if folded(name) != folded(steps[at])}
            rest |= beside | rest
    return required(row, path, role)


def _root(path: str) -> str:
    return folded(path.partition(".")[0])


def _require_no_answer(text: str, rest: Fields) -> None:
    """A `category` is an answer only in a table that has nothing else, and is metadata in a corpus."""
    classes = ["label", *(_CLASSES if len(rest.keys() - {"id", "idx", "index"}) == 1 else ())]
    name = next((each for each in classes if not is_empty(rest.get(each))), None)
    name = name or left_out(rest, ANSWERS, [text])
    if name:
        question = next((each for each in QUESTIONS if each in rest), None)
        prompt = f"prompt: {question}, context: [text]" if question else "prompt: text"
        raise UnnamedFields(
            f"it has a `text` and a `{name}`. To train a model to give the `{name}`, set `fields: {{{prompt}, "
            f"completion: {name}}}`. To train on the text alone, set `fields.text: text`"
        )
