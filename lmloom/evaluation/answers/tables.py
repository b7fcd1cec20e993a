"""Scores each model's answers, and keeps them as a table with a row for each question and a column for each metric."""

from collections import Counter
from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lmloom.base.errors import LmloomError
from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.base.workspace import Workspace
from lmloom.data.conversations import answer_text
from lmloom.evaluation import metrics
from lmloom.evaluation.answers.questions import Answer, Answers, Question
from lmloom.evaluation.metrics import judge, text
from lmloom.params.answers import AnswerSettings
from lmloom.stored.metrics import AnswerFigures

_SCORE = "score:"
_FAULT = b"lmloom_judge_fault"
_CONFUSIONS = 10


def score_answers(
    questions: list[Question],
    by_model: dict[str, Answers],
    settings: AnswerSettings,
    scores: metrics.Scores,
    needed: str | None,
    workspace: Workspace,
    events: Events,
    unjudged: Collection[str] = (),
) -> dict[str, pa.Table]:
    """Returns each model's table. The judge compares the first model with the last, or alone with the references."""
    chosen = metrics.choose(questions, settings, needed, events)
    tables = {name: _table(questions, answers, scores, chosen) for name, answers in by_model.items()}
    ours, *others = (name for name in tables if name not in unjudged)
    if unread := tables[ours]["answer"].null_count:
        events.warn(
            f"The score is 0 for {plural(unread, 'prompt')} that the model cannot take, for example because of the "
            "length."
        )
    for name in figure_names(tables[ours]):
        if scores_of(tables[ours], name).null_count == len(questions):
            events.warn(
                f"The metric {name} has no value, because it suits none of the reference answers or always returns "
                "None."
            )
    if judging := next((entry.judge for entry in settings.entries if entry.judge), None):
        theirs = by_model[others[-1]] if others else [question.reference for question in questions]
        try:
            preferences = judge.Judge(judging, workspace).compare(questions, by_model[ours], [*theirs], events)
        except LmloomError as error:
            return tables | {ours: tables[ours].replace_schema_metadata({_FAULT: str(error)})}
        tables[ours] = with_scores(tables[ours], judge.NAME, preferences)
        for name in others[-1:]:
            tables[name] = with_scores(tables[name], judge.NAME, [None if it is None else 1 - it for it in preferences])
    return tables


def _table(
    questions: list[Question], answers: Answers, scores: metrics.Scores, chosen: dict[str, list[str]]
) -> pa.Table:
    """`chosen` has the names of each source's metrics.

    A prompt that the model cannot read scores 0 in every metric that suits its reference.
    """

    def score(name: str, question: Question, answer: Answer | None) -> float | None:
        if name not in chosen[question.record.source]:
            return None
        reference = question.reference
        value = scores[name](question.prompt, reference, answer or reference)
        return None if value is None else float(value) * (answer is not None)

    texts = {name: [getattr(each.record, name) for each in questions] for name in ("id", "hash", "source", "group")}
    texts["prompt"] = [answer_text(question.prompt[-1]) for question in questions]
    texts["reference"] = [str(question.reference) for question in questions]
    texts["answer"] = [None if each is None else str(each) for each in answers]
    table = pa.table({name: pa.array(values, pa.string()) for name, values in texts.items()})
    for name in sorted(dict.fromkeys(each for own in chosen.values() for each in own), key="stops".__eq__):
        table = with_scores(table, name, [score(name, *pair) for pair in zip(questions, answers, strict=True)])
    return table


def judge_fault(table: pa.Table | None) -> str | None:
    """Why the judge gave these answers no scores, if it was asked to."""
    return None if table is None else (table.schema.metadata or {}).get(_FAULT, b"").decode() or None


def with_scores(table: pa.Table, name: str, scores: Iterable[float | None]) -> pa.Table:
    others = table.select([each for each in table.column_names if each != _SCORE + name])
    return others.append_column(_SCORE + name, pa.array(scores).cast(pa.float64()))


def figure_names(table: pa.Table) -> list[str]:
    return [name.removeprefix(_SCORE) for name in table.column_names if name.startswith(_SCORE)]


def scores_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Each record's score, which is null where the metric does not apply."""
    return table[_SCORE + name]


def answer_figures(table: pa.Table) -> AnswerFigures:
    """The number of records and each metric's mean, with macro-F1 after the accuracy if the references are labels."""
    figures: AnswerFigures = {"records": len(table)}
    for name in figure_names(table):
        if (mean := pc.mean(scores_of(table, name)).as_py()) is not None:
            figures[name] = mean
        if name == "exact_match" and (labelled := _labelled(table)):
            figures["macro_f1"] = text.macro_f1(*labelled)
    return figures


def confusions(table: pa.Table) -> list[dict[str, object]]:
    """The commonest wrong answers, if the references are labels."""
    labelled = _labelled(table) if "exact_match" in figure_names(table) else None
    return text.confusions(*labelled)[:_CONFUSIONS] if labelled else []


def by_constant_answer(table: pa.Table) -> list[bool | None]:
    """Whether each question would be answered rightly by its source's commonest reference."""
    columns = (table["source"], table["reference"], scores_of(table, "exact_match"))
    rows = list(zip(*(each.to_pylist() for each in columns), strict=True))
    counts = Counter((source, reference) for source, reference, score in rows if score is not None)
    commonest = dict(pair for pair, _ in reversed(counts.most_common()))
    return [None if score is None else commonest[source] == reference for source, reference, score in rows]


def _labelled(table: pa.Table) -> tuple[list[str], list[str]] | None:
    rows = table.filter(scores_of(table, "exact_match").is_valid())
    references = rows["reference"].to_pylist()
    return (references, rows["answer"].fill_null("").to_pylist()) if text.are_labels(references) else None
