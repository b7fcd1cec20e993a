"""Reads a file of questions that need have no answers, with the readers and the rules that training data has."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.events import Events
from lmloom.base.workspace import Workspace
from lmloom.data.columns import QUESTIONS
from lmloom.data.containers import RECORD_SUFFIXES, read_container, suffix_of
from lmloom.data.containers.tables import UnknownColumns
from lmloom.data.fields import Fields, has_field, is_empty, listed, lookup
from lmloom.data.formats import MESSAGES, Shapes
from lmloom.data.prompts import PromptTemplate
from lmloom.data.reading import CHUNK_BYTES, FILE_ARGUMENT, Reading, file_settings
from lmloom.data.records import BadRecord, Chat, Filtered, stored
from lmloom.data.secrets import masked
from lmloom.params.load import apply, flatten
from lmloom.params.schema import IngestSettings
from lmloom.params.sources import FieldSettings, SourceSettings

_OBVIOUS = (*MESSAGES, *QUESTIONS, "text", "message")
_FIRST_ROWS = 100
_NAME_WORDS = 3  # A lone column with a longer name may be the first prompt of a file that has no header.
_SHAPING = ("system", "context", "optional", "ignore", "role", "content", "roles")
"""The keys under `fields` that shape a question, beside those that name its column."""


class Asked(NamedTuple):
    row: Fields
    """As the file has it. A line of text stands under the name of the prompt's column."""
    chat: Chat | None
    """The turns up to the question."""
    problem: str | None = None
    """Why there is no chat."""


class QuestionFile:
    """`keys` are a source's keys for this file, such as `sheet`."""

    def __init__(self, path: Path, keys: Mapping[str, Any] | None, workspace: Workspace, events: Events) -> None:
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "does not exist"
            raise UserError(f"--input: {path} {cause}. Name one file, such as a workbook, CSV, JSONL or text.")
        self._path, self._keys, self._workspace, self._events = path, flatten(keys), workspace, events

    def read(self, prompt: str | list[str] | None, trained: Iterable[Mapping[str, Any]]) -> Iterator[Asked]:
        """Yields each row. `trained` are the sources of the model's params, which count unless `prompt` is given."""
        settings = self._chosen(prompt or self._keys.get("fields.prompt"), [*trained])
        shapes, columns = Shapes(settings), PromptTemplate(settings.fields.prompt or [], settings.fields.optional)
        self._columns(settings)  # This refuses a file that has only a header.
        lone = next(iter(_needed(settings, {})), "prompt")
        for place, value in self._values(self._reading(settings)):
            row = value if isinstance(value, dict) else {} if isinstance(value, BadRecord) else {lone: value}
            try:
                if isinstance(value, BadRecord):
                    raise value
                if (column := columns.only_column(row)) and is_empty(lookup(row, column)):
                    raise BadRecord(f"its `{column}` is empty")
                yield Asked(row, _up_to_question(shapes.asked(row)))
            except RecursionError:
                yield Asked({}, None, f"{place}: it is nested too deeply to be read")
            except (BadRecord, Filtered) as error:
                yield Asked(row, None, f"{place}: {masked(str(error))}")
        for note, count in shapes.found.notes.items():
            self._events.info(f"{count:,} rows {note}.")

    def _chosen(self, prompt: str | list[str] | None, trained: list[Mapping[str, Any]]) -> SourceSettings:
        if prompt:
            settings = self._settings(prompt, {})
            if missing := _missing(settings, row := self._columns(settings)):
                hint = did_you_mean(missing[0], map(masked, row))
                raise UserError(f"--prompt: {self._path} has no column `{missing[0]}`. {hint}")
            return settings
        named = [(_prompt_of(source), source) for source in trained]
        like = next((source for own, source in named if not own), {})
        usual = "auto" if suffix_of(self._path.name) in RECORD_SUFFIXES else "lines"
        lines = self._keys.get("format", usual) == "lines" and self._settings("prompt", like, format="lines")
        if lines and self._columns(lines).keys() == {"prompt"}:  # JSON without a suffix still has its columns.
            return self._for_lines(named) or lines
        wanted = list[str]()
        for settings in (self._settings(own, source) for own, source in named if own):
            if not (missing := _missing(settings, self._columns(settings))):
                return settings
            wanted = wanted or missing
        # Asked for a column that no file has, a table's reader finds the header by the table's shape alone.
        row = self._columns(self._settings("(no column)", {}))
        lack = f"{self._path} has no column `{'` or `'.join(wanted)}`, which the model was trained on. " * bool(wanted)
        if not (column := _obvious(row)):
            raise UserError(
                f"{lack or f'{self._path}: it is not clear which column holds the prompts. '}Its columns are "
                f"{listed(map(masked, row))}. Choose a column with --prompt COLUMN. If the file has no header and one "
                "prompt on each line, give it the suffix .txt."
            )
        (self._events.warn if lack else self._events.info)(f"{lack}The prompts come from the column `{column}`.")
        return self._settings(column, like)

    def _for_lines(self, named: list[tuple[Any, Mapping[str, Any]]]) -> SourceSettings | None:
        """If training took its prompts from one column, each line stands for that column, also within a template."""
        if not (declared := [(own, source) for own, source in named if own]):
            return None
        for own, source in declared:
            if len(_needed(settings := self._settings(own, source, format="lines"), {})) == 1:
                return settings
        self._events.warn(
            f"The model was trained on prompts from several columns, and {self._path} has only lines of text, with no "
            "columns."
        )
        return None

    def _settings(self, prompt: str | list[str], like: Mapping[str, Any], **more: str) -> SourceSettings:
        """The settings that build this prompt as the source `like` does, whatever kind of file that source read."""
        own = like.get("fields") or {}
        fields = {name: own[name] for name in _SHAPING if own.get(name)}
        fields |= {"completion": own.get("completion") or "completion"}
        raw = {"path": str(self._path), "system": like.get("system"), "fields": fields, **more}
        apply(raw, {**self._keys, "fields.prompt": prompt})
        return file_settings(raw)

    def _columns(self, settings: SourceSettings) -> Fields:
        """The fields of the first rows, each with one of its values. A table's header depends on the settings."""
        found: Fields = {}
        try:
            reading = replace(self._reading(settings), warn=lambda message: None)
            values = [value for _, value in islice(self._values(reading), _FIRST_ROWS)]
        except UnknownColumns as error:
            return dict.fromkeys(error.columns)
        for value in values:
            if not isinstance(value, BadRecord):
                row = value if isinstance(value, dict) else {"prompt": value}
                found |= {name: each for name, each in row.items() if found.get(name) is None}
        if not found:
            cause = f"no row that can be read: {masked(str(values[0]))}" if values else "no rows"
            raise UserError(f"--input: {self._path} has {cause}.")
        return found

    def _reading(self, settings: SourceSettings) -> Reading:
        if settings.format == "lines":  # The reader of plain text refuses a source that names columns.
            settings = replace(settings, fields=FieldSettings())
        limit = IngestSettings().max_record_bytes
        return Reading(FILE_ARGUMENT, settings, self._workspace, limit, self._events.warn, for_answering=True)

    def _values(self, reading: Reading) -> Iterator[tuple[str, Any]]:
        with cast(io.BufferedReader, self._path.open("rb", buffering=CHUNK_BYTES)) as file:
            for chunk in read_container(file, str(self._path), reading):
                yield from ((chunk.locate(number), value) for number, value in chunk.items())


def _prompt_of(source: Mapping[str, Any]) -> str | list[str] | None:
    fields = source.get("fields") or {}
    return fields.get("prompt") or fields.get("messages")


def _needed(settings: SourceSettings, row: Fields) -> list[str]:
    names = settings.fields
    columns = dict.fromkeys([*PromptTemplate(names.prompt or []).columns(row), *names.context])
    return [name for name in columns if name not in names.optional]


def _missing(settings: SourceSettings, row: Fields) -> list[str]:
    return [name for name in _needed(settings, row) if not has_field(row, name)]


def _obvious(row: Fields) -> str | None:
    lone = [name for name in row if len(row) == 1 and len(name.split()) <= _NAME_WORDS and name[-1:].isalnum()]
    return next((name for name in (*_OBVIOUS, *lone) if has_field(row, name)), None)


def _up_to_question(chat: Chat) -> Chat:
    """A conversation that ends with an answer is asked again from just before that answer."""
    messages = chat.messages.copy()
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] == "system":
        raise BadRecord("the conversation has no question")
    stored(asked := Chat(messages, chat.tools))  # This refuses bytes that are not UTF-8.
    return asked
