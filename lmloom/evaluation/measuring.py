"""Has several models score records, answer questions and write samples, in one launch.

All of that is kept under `.lmloom/scores/`, so a model that an earlier run has met is loaded only for what is new.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, OutOfMemory, UserError
from lmloom.base.events import Events
from lmloom.base.hashing import hash_value
from lmloom.base.plurals import plural
from lmloom.base.workspace import Workspace
from lmloom.evaluation.answers.local import answers_of
from lmloom.evaluation.answers.questions import Answer, Answers, Question
from lmloom.evaluation.samples import SamplePrompt, draw
from lmloom.evaluation.scoring import Method, Scored, score_records
from lmloom.params.schema import EvaluateSettings
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.trainer.launch.ranks import launcher, run_on_ranks
from lmloom.trainer.settings import SampleSettings


@dataclass(frozen=True)
class Exam:
    """What every model is given."""

    method: Method
    settings: EvaluateSettings
    questions: list[Question]
    drawing: SampleSettings = field(default_factory=SampleSettings)


@dataclass(frozen=True)
class Subject:
    """A model to measure."""

    label: str
    identity: object
    """The same for the same files, in every run."""
    records: list[Path]
    """The folders of records to score."""
    prompts: list[SamplePrompt] = field(default_factory=list)
    tolerated: tuple[type[LmloomError], ...] = ()
    """The errors that end only this model's measuring."""


@dataclass
class Measured:
    """All that is known of one model under one exam."""

    scored: Scored = field(default_factory=Scored)
    answered: dict[str, Answer | None] = field(default_factory=dict)
    """By each record's hash."""
    samples: dict[str, list[str | None]] = field(default_factory=dict)
    """By the hash of the prompts and of how they are drawn."""

    def answers(self, exam: Exam) -> Answers:
        return [self.answered[each.record.hash] for each in exam.questions]

    def samples_for(self, subject: Subject, exam: Exam) -> list[str | None]:
        return self.samples.get(_drawing(subject, exam), [])

    def lacks_nothing(self, subject: Subject, exam: Exam) -> bool:
        has_samples = len(self.samples_for(subject, exam)) == len(subject.prompts)
        return has_samples and not _unanswered(self, exam) and self.scored.covers(subject.records)


Results = dict[str, Measured | LmloomError]


def measure(
    subjects: dict[str, tuple[Subject, Callable[[], Path]]], exam: Exam, workspace: Workspace, events: Events, log: Path
) -> Results:
    """Returns what each model gave, or its tolerated error.

    Each comes with a function for its folder. That may mean a download, and is called only if the model must be loaded.
    """
    if exam.method.precision == "fp32" and launcher().has_tf32():  # Before the look-up: kept scores must be alike too.
        exam = replace(exam, method=exam.method._replace(precision="tf32"))
    files = {name: _file(subject, exam, workspace) for name, (subject, _) in subjects.items()}
    known = {file: _read(file) for file in files.values()}  # The base may be production itself, and is measured once.
    results: Results = {name: known[file] for name, file in files.items()}
    due = {}
    for name, (subject, find) in subjects.items():
        try:
            if not known[files[name]].lacks_nothing(subject, exam):
                due[name] = subject, find(), known[files[name]]
        except subject.tolerated as error:
            results[name] = error
    results |= _launch(due, exam, events, log) if due else {}
    for name in due:
        if isinstance(found := results[name], Measured):
            content = [found.scored.rows, found.scored.protocol, found.answered, found.samples]
            atomic.write_text(files[name], json.dumps(content))  # A loss may not be finite.
    return results


def _launch(due: dict[str, tuple[Subject, Path, Measured]], exam: Exam, events: Events, log: Path) -> Results:
    """Ranks make their batches smaller by themselves, unless the system kills them for their memory."""
    settings = exam.settings
    reads = tuple(path for subject, folder, _ in due.values() for path in (folder, *subject.records))
    try:
        return run_on_ranks(partial(_on_rank, due, exam), settings.workers, events, log, reads)
    except OutOfMemory as error:
        if settings.batch_size == "auto":
            events.warn(f"{error} Going on with evaluate.batch_size 1.")
            return _launch(due, replace(exam, settings=replace(settings, batch_size=1)), events, log)
        fixes = ["lower evaluate.max_length"]
        fixes += ["set evaluate.batch_size to `auto`"] * (settings.batch_size > 1)
        fixes += ["set evaluate.precision to bf16"] * (settings.precision == "fp32")
        raise UserError(f"{error} To need less memory, {', or '.join(fixes)}.") from None


def _on_rank(due: dict[str, tuple[Subject, Path, Measured]], exam: Exam, events: Events) -> Results:
    results: Results = {}
    for name, (subject, folder, found) in due.items():
        try:
            if not found.scored.covers(subject.records):
                events.activity(f"scoring {subject.label}")
                score_records(folder, subject.records, found.scored, exam.method, exam.settings.batch_size, events)
            if questions := _unanswered(found, exam):
                events.activity(f"{subject.label} answers {plural(len(questions), 'conversation')}")
                answers = answers_of(folder, questions, exam.settings, events)
                found.answered |= {each.record.hash: given for each, given in zip(questions, answers, strict=True)}
            if len(found.samples_for(subject, exam)) < len(subject.prompts):
                events.activity(f"{subject.label} writes its samples")
                found.samples[_drawing(subject, exam)] = draw(folder, subject.prompts, exam.drawing, events)
            results[name] = found
        except subject.tolerated as error:
            results[name] = error
    return results


def _unanswered(found: Measured, exam: Exam) -> list[Question]:
    return list({each.record.hash: each for each in exam.questions if each.record.hash not in found.answered}.values())


def _drawing(subject: Subject, exam: Exam) -> str:
    return hash_value([subject.prompts, vars(exam.drawing)])


def _file(subject: Subject, exam: Exam, workspace: Workspace) -> Path:
    key = [subject.identity, exam.method, exam.settings.answers.max_new_tokens, STAGE_VERSIONS["evaluate"]]
    return workspace.cached("scores", f"{hash_value(key)[:32]}.json")


def _read(file: Path) -> Measured:
    with suppress(OSError, ValueError, TypeError):  # A damaged file counts as missing, and is written anew.
        rows, protocol, answers, samples = json.loads(file.read_bytes())
        return Measured(Scored(rows, protocol), {key: each and Answer(*each) for key, each in answers.items()}, samples)
    return Measured()
