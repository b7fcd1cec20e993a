"""Scores and samples several models in one launch. A model that earlier runs have met is loaded only for what is new.

The scores and samples of a base and of production are kept under `.lmloom/scores/`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, OutOfMemory, UserError
from lmloom.base.events import Events
from lmloom.base.hashing import hash_value
from lmloom.base.workspace import Workspace
from lmloom.evaluation.samples import Prompt, draw
from lmloom.evaluation.scores import protocol_of, read_table
from lmloom.evaluation.scoring import Method, Scored, score_records
from lmloom.params.schema import EvaluateSettings
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.trainer.launch.ranks import run_on_ranks
from lmloom.trainer.settings import SampleSettings


@dataclass
class Subject:
    """A model to measure. `measure` fills in the last three fields."""

    label: str
    folder: Path | Callable[[], Path] | None
    """A function is called only if the model must be loaded, since that may mean a download."""
    records: list[Path]
    """Folders of records."""
    prompts: list[Prompt] = field(default_factory=list)
    drawing: SampleSettings = field(default_factory=SampleSettings)
    identity: object = None
    """Of a model that later runs will meet again."""
    tolerated: tuple[type[LmloomError], ...] = ()
    """The errors that end only this model's measuring."""
    scored: Scored = field(default_factory=Scored)
    samples: list[str | None] = field(default_factory=list)
    error: LmloomError | None = None

    def is_done(self) -> bool:
        return bool(self.error) or (len(self.samples) == len(self.prompts) and self.scored.covers(self.records))

    def tables(self) -> list[pa.Table]:
        """The scores on each folder of records."""
        return [] if self.error else [self.scored.table(folder) for folder in self.records]


Subjects = dict[str, Subject]


def measure(
    subjects: Subjects, method: Method, settings: EvaluateSettings, workspace: Workspace, events: Events, log: Path
) -> Subjects:
    """Returns the subjects with their scores and samples, or with their tolerated errors."""
    known: dict[Path, Scored] = {}  # The base may be production itself, and is then scored once.
    for each in subjects.values():
        if each.identity:
            each.scored = known.setdefault(file := _file([each.identity, method], "parquet", workspace), Scored())
            if (table := _cached(file)) is not None:
                each.scored.add(table)
            with suppress(OSError, UserError):
                each.samples = atomic.read_json(_samples_file(each, workspace))
        try:
            each.folder = None if each.is_done() else each.folder() if callable(each.folder) else each.folder
        except each.tolerated as error:
            each.folder, each.error = None, error
    try:
        subjects = run_on_ranks(partial(_on_rank, subjects, method, settings.batch_size), settings.workers, events, log)
    except OutOfMemory as error:
        raise UserError(f"{error} In `evaluate`, lower the batch size or the length, or use precision bf16.") from None
    for each in subjects.values():
        if each.identity and each.folder and not each.error:
            atomic.write_json(_samples_file(each, workspace), each.samples)
            for table in each.tables():
                remember(each.identity, table, workspace, method)
    return subjects


def remember(identity: object, scores: pa.Table, workspace: Workspace, method: Method | None = None) -> None:
    """Adds a model's scores to those that are kept. The method is by default the one that the table records."""
    protocol = dict(protocol_of(scores))
    method = method or Method._make(protocol[name] for name in Method._fields)
    path = _file([identity, method], "parquet", workspace)
    if (known := _cached(path)) is not None:
        new = scores.filter(pc.invert(pc.is_in(scores["hash"], known["hash"])))
        if not len(new):
            return
        scores = pa.concat_tables([known, new])
    with atomic.replacing(path) as aside:
        pq.write_table(scores, aside)


def _on_rank(subjects: Subjects, method: Method, batch_size: int | str, events: Events) -> Subjects:
    for each in subjects.values():
        try:
            if isinstance(each.folder, Path) and not each.scored.covers(each.records):
                events.info(f"scoring {each.label}")
                score_records(each.folder, each.records, each.scored, method, batch_size, events)
            if isinstance(each.folder, Path) and len(each.samples) < len(each.prompts):
                drawn = draw(each.folder, each.prompts, each.drawing)
                each.samples = [None if isinstance(sample, UserError) else sample.text for sample in drawn]
        except each.tolerated as error:
            each.error = error
    return subjects


def _cached(path: Path) -> pa.Table | None:
    with suppress(OSError, pa.ArrowInvalid):  # A damaged file counts as missing, and is written anew.
        return read_table(path)
    return None


def _samples_file(subject: Subject, workspace: Workspace) -> Path:
    return _file([subject.identity, subject.prompts, vars(subject.drawing)], "json", workspace)


def _file(key: list[object], suffix: str, workspace: Workspace) -> Path:
    return workspace.cached("scores", f"{hash_value([*key, STAGE_VERSIONS['evaluate']])[:32]}.{suffix}")
