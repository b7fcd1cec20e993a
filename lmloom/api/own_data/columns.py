"""Settles which columns hold the prompt and the answer: by the options, by their usual names, or by asking."""

import re
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from lmloom.api.own_data.draft import OptionError, ParamsDraft
from lmloom.api.own_data.reading import DataSample, read_any_table, read_sample
from lmloom.base.errors import did_you_mean
from lmloom.base.workspace import Workspace
from lmloom.data.columns import ANSWERS
from lmloom.data.containers import RECORD_SUFFIXES, suffix_of, workbooks
from lmloom.data.containers.tables import UnknownColumns
from lmloom.data.fields import Fields, folded, has_field, is_empty, lookup
from lmloom.data.formats import MESSAGES, Shapes, shape_of
from lmloom.data.prompts import PromptTemplate
from lmloom.data.records import BadRecord, Filtered, NotJson, UnnamedFields
from lmloom.data.secrets import masked
from lmloom.params.sources import SourceSettings

_LIKE_ANSWERS = re.compile(r"(^|_)(answer|reply|response|resolution|category|label|intent|class|topic|sentiment)s?$")
_LISTED, _TRIED = 40, 200
_NAME_WORDS = 8  # A longer name is more likely a cell's text.
_NO_HEADER = (
    "These names look like data, so the header may be missing. If so, add a first row that names the columns, such as "
    "`prompt,completion`."
)


class ColumnQuestion(NamedTuple):
    """What is asked about data whose columns have no usual names."""

    examples: dict[str, str]
    """Each column, with the start of its first value."""
    prompt: list[str]
    completion: str | None
    """These two are what was given, or else a guess."""
    remark: str


Ask = Callable[[ColumnQuestion], tuple[list[str], str | None]]
"""Returns the prompt's columns and the answer's column. With no answer, the prompt's column is learned as text."""


def settle(
    draft: ParamsDraft, prompt: list[str], completion: str | None, ask: Ask | None, scratch: Workspace
) -> DataSample:
    """Chooses the source's `fields` and `filters`, and returns a sample that was read with them."""
    if not (prompt and completion):
        sample, doubt = _read_unnamed(draft, scratch, can_ask=ask is not None)
        if doubt is None and not (prompt or completion):
            _skip_empty_cells(draft, sample)
            return sample
        question = _question(sample, prompt, completion, doubt or "")
        if not ask:
            raise OptionError(_request_for_options(str(draft.value("path")), question))
        prompt, completion = ask(question)
    if not completion:
        draft.choose("fields.text", prompt[0], "the column whose text the model learns")
        return read_sample(draft.source(), draft.params(), scratch)

    _choose_exchange(draft, prompt, completion)
    try:
        sample = read_sample(draft.source(), draft.params(), scratch)
    except UnknownColumns as error:
        _require_columns(prompt, completion, [dict.fromkeys(error.columns)], error.place)
        raise
    if rows := sample.rows:
        _require_columns(prompt, completion, rows, str(draft.value("path")))
        _require_values(PromptTemplate(prompt).columns(sample.columns), completion, rows)
        spelt = {folded(name): name for name in sample.columns} | {name: name for name in sample.columns}
        *prompt, completion = (spelt.get(each) or spelt.get(folded(each), each) for each in (*prompt, completion))
        _choose_exchange(draft, prompt, completion)
        _skip_empty_cells(draft, sample)
    return sample


def unused_answer(sample: DataSample) -> str | None:
    """Names a column that looks like an answer or a label."""
    return next((name for name in sample.columns if _LIKE_ANSWERS.search(folded(name))), None)


def cells(rows: list[Fields], name: str) -> list[Any]:
    """Returns the column's values, without the empty ones."""
    return [cell for row in rows if not is_empty(cell := lookup(row, name)) and str(cell).strip()]


def listing(columns: list[str]) -> str:
    more = f" and {len(columns) - _LISTED:,} more" if len(columns) > _LISTED else ""
    return ", ".join(masked(name)[:60] for name in columns[:_LISTED]) + more


def _read_unnamed(draft: ParamsDraft, scratch: Workspace, *, can_ask: bool) -> tuple[DataSample, str | None]:
    """Returns the sample with None if the readers know its records, and else with a remark that may be empty."""
    settings, params = draft.source(), draft.params()
    try:
        sample = read_sample(settings, params, scratch)
    except UnknownColumns:
        if Shapes(settings).declared:
            raise
        sheets = _sheets(settings, scratch)
        if len(sheets) < 2:
            return read_any_table(settings, params, scratch), ""
        tables = {each: read_any_table(replace(settings, sheet=each), params, scratch) for each in sheets}
        largest = max(tables, key=lambda each: len(tables[each].rows) * len(tables[each].columns))
        return tables[largest], f"These columns are on the sheet `{largest}`. For another sheet, add --set sheet=NAME."
    shapes, rows = Shapes(settings), sample.rows[:_TRIED]
    if shapes.declared or shape_of(settings) != "auto":
        return sample, None
    reasons, has_text = list(filter(None, (_rejection(settings, row) for row in rows))), _has_text(sample)
    if 2 * len(reasons) <= len(rows):
        # In a corpus, a `category` beside the `text` is metadata. In a spreadsheet it is more likely the answer.
        is_table = RECORD_SUFFIXES.get(suffix_of(str(settings.path))) in ("table", "workbook")
        return sample, "" if has_text and unused_answer(sample) and (can_ask or is_table) else None
    if shapes.fits(sample.columns) and not has_text and not isinstance(reasons[0], NotJson):
        return sample, None  # The columns are not the trouble, and ingest will say what is.
    if isinstance(reasons[0], UnnamedFields):
        return sample, ""
    return sample, f"As it stands, the first record cannot be read: {masked(str(reasons[0]))}."


def _has_text(sample: DataSample) -> bool:
    usual = set(map(folded, sample.columns))
    return "text" in usual and usual.isdisjoint((*MESSAGES, "completion", "output"))


def _sheets(settings: SourceSettings, scratch: Workspace) -> list[str]:
    """Names the visible sheets, if the data is one workbook on this machine and no sheet is chosen."""
    path = scratch.resolve(str(settings.path))
    if settings.sheet or path.suffix.lower() not in workbooks.SUFFIXES or not path.is_file():
        return []
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True)) as book:
        return [each.title for each in book.worksheets if each.sheet_state == "visible"]


def _rejection(settings: SourceSettings, row: Fields) -> BadRecord | None:
    try:
        Shapes(settings).content(row)
    except BadRecord as reason:
        return reason
    except Filtered:
        pass
    return None


def _question(sample: DataSample, prompt: list[str], completion: str | None, remark: str) -> ColumnQuestion:
    """Guesses that the prompt is the column with the most letters, and the answer a column that is named like one."""
    rows = sample.rows[:_TRIED]
    if not rows:
        raise OptionError(
            "--data: there is no row below a header. Give a table, or JSON records, with columns to name."
        )
    texts = {name: [" ".join(str(each).split()) for each in cells(rows, name)] for name in sample.columns}
    by_words = sorted(filter(texts.get, texts), key=lambda name: -sum(map(str.isalpha, "".join(texts[name]))))
    others = [name for name in by_words if folded(name) not in map(folded, [*prompt, completion or ""])]
    examples = {name: masked(own[0])[:60] if own else "" for name, own in texts.items()}
    if any(name in own or len(name.split()) > _NAME_WORDS for name, own in texts.items()):
        return ColumnQuestion(examples, prompt, completion, f"{remark} {_NO_HEADER}".strip())
    completion = completion or next((name for name in others if _LIKE_ANSWERS.search(folded(name))), None)
    prompt = prompt or [name for name in others if name != completion][:1]
    if len(by_words) == 2:
        completion = completion or next((name for name in others if name not in prompt), None)
    return ColumnQuestion(examples, prompt, completion, remark)


def _request_for_options(path: str, question: ColumnQuestion) -> str:
    prompts = " ".join(f"--prompt {shlex.quote(each)}" for each in question.prompt or ["COLUMN"])
    lines = [
        f"{path} has the columns {listing(list(question.examples))}.",
        "Say which column the model reads and which column it should answer with. For example, add:",
        f"  {prompts} --completion {shlex.quote(question.completion or 'COLUMN')}",
        "To learn one column as plain text, add --set fields.text=COLUMN instead.",
    ]
    return "\n".join(filter(None, [*lines, question.remark]))


def _choose_exchange(draft: ParamsDraft, prompt: list[str], completion: str) -> None:
    draft.choose("fields.prompt", prompt if len(prompt) > 1 else prompt[0], "what the model reads")
    draft.choose("fields.completion", completion, "what it learns to answer")


def _require_columns(prompt: list[str], completion: str, rows: list[Fields], place: str) -> None:
    columns = DataSample(list(rows)).columns
    asked = PromptTemplate(prompt).columns(columns)
    for option, name in [*(("--prompt", each) for each in asked), ("--completion", completion)]:
        if not any(has_field(row, name) for row in rows):
            near = did_you_mean(name, map(masked, columns), otherwise="")
            near = near and f" {near}"
            several = " For several columns, repeat --prompt." if option == "--prompt" and "," in name else ""
            raise OptionError(
                f"{option}: {place} has no column `{name}`.{near} Its columns are {listing(columns)}.{several}"
            )


def _require_values(asked: list[str], completion: str, rows: list[Fields]) -> None:
    for option, names in (("--prompt", asked), ("--completion", [completion])):
        if not any(cells(rows, name) for name in names):
            raise OptionError(f"{option}: the column `{names[0]}` is empty in every row. Name another column.")
    if folded(completion) in map(folded, asked):
        raise OptionError(f"--completion: `{completion}` is part of the prompt too. Name another column as the answer.")


def _skip_empty_cells(draft: ParamsDraft, sample: DataSample) -> None:
    """A table often has rows that nobody has answered yet. Without a filter, many such rows would stop a run."""
    names, rows, usual = draft.source().fields, sample.rows, {folded(name): name for name in sample.columns}
    is_table = not (names.text or names.messages or usual.keys() & {*MESSAGES, "text"})
    answer = names.completion or next((usual[name] for name in ANSWERS if name in usual and is_table), None)
    if not (answer and rows):
        return
    answers = cells(rows, answer)
    needed = [answer] if answers and (names.completion or len(answers) < len(rows)) else []
    if any(str(each).startswith("[") for each in answers):  # The filter would take the answer `[]` for no answer.
        needed = []
    if names.prompt:
        prompt = PromptTemplate(names.prompt)
        if not (only := prompt.only_column(dict.fromkeys(sample.columns))):
            lacking = [name for name in prompt.columns(sample.columns) if not all(has_field(row, name) for row in rows)]
            if lacking:
                draft.choose("fields.optional", lacking, "some records do not have these")
        elif len(cells(rows, only)) < len(rows):
            needed.append(only)
    if needed:
        filters = [{"field": name, "exists": True} for name in needed]
        draft.choose("filters", filters, "skips rows where this is empty")
