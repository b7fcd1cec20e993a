"""Scores and samples several models in one launch. A model that earlier runs have met is loaded only for what is new.

The scores and samples of a base and of production are kept under `.lmloom/scores/`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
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

Samples = list[str | None]


@dataclass(frozen=True)
class Request:
    """What to measure of one model."""

    label: str
    find: Callable[[], Path]
    """Gives the model's folder, which may mean a download."""
    records: list[Path]
    """Folders of records."""
    prompts: list[Prompt] = field(default_factory=list)
    drawing: SampleSettings = field(default_factory=SampleSettings)
    identity: object = None
    """Of a model that later runs will meet again."""
    tolerated: tuple[type[LmloomError], ...] = ()
    """The errors that end only this request."""


class Measurement(NamedTuple):
    scores: list[pa.Table]
    """A table for each folder of records."""
    samples: Samples


@dataclass
class _Task:
    """A request as the ranks get it, and fill it in. Two tasks of one model share their `scored`."""

    label: str
    records: list[Path]
    prompts: list[Prompt]
    drawing: SampleSettings
    tolerated: tuple[type[LmloomError], ...]
    scored: Scored
    samples: Samples | None
    folder: Path | None = None
    """Set if the model must be loaded."""
    error: LmloomError | None = None


def measure(
    requests: dict[str, Request],
    method: Method,
    settings: EvaluateSettings,
    workspace: Workspace,
    events: Events,
    log: Path,
) -> dict[str, Measurement | LmloomError]:
    """Gives, for each request, its measurement or its tolerated error."""
    known: dict[Path | None, Scored] = {}
    tasks = []
    for request in requests.values():
        file = _scores_file(request.identity, method, workspace) if request.identity else None
        scored = known.setdefault(file, Scored()) if file else Scored()
        if file and (table := _cached(file)) is not None:
            scored.add(table)
        samples = _cached_samples(request, workspace)
        task = _Task(
            request.label, request.records, request.prompts, request.drawing, request.tolerated, scored, samples
        )
        try:
            task.folder = None if samples is not None and scored.covers(request.records) else request.find()
        except request.tolerated as error:
            task.error = error
        tasks.append(task)
    if any(task.folder for task in tasks):
        tasks = run_on_ranks(partial(_on_rank, tasks, method, settings.batch_size), settings.workers, events, log)
    done = zip(requests.items(), tasks, strict=True)
    return {name: task.error or _kept(request, task, workspace, method) for (name, request), task in done}


def remember(identity: object, scores: pa.Table, workspace: Workspace, method: Method | None = None) -> None:
    """Adds a model's scores to those that are kept. The method is by default the one that the table records."""
    protocol = dict(protocol_of(scores))
    path = _scores_file(identity, method or Method._make(protocol[name] for name in Method._fields), workspace)
    if (known := _cached(path)) is not None:
        new = scores.filter(pc.invert(pc.is_in(scores["hash"], known["hash"])))
        if not len(new):
            return
        scores = pa.concat_tables([known, new])
    with atomic.replacing(path) as aside:
        pq.write_table(scores, aside)


def _on_rank(tasks: list[_Task], method: Method, batch_size: int | str, events: Events) -> list[_Task]:
    for task in tasks:
        try:
            if task.folder and not task.scored.covers(task.records):
                events.info(f"scoring {task.label}")
                score_records(task.folder, task.records, task.scored, method, batch_size, events)
            if task.folder and task.samples is None:
                drawn = draw(task.folder, task.prompts, task.drawing)
                task.samples = [None if isinstance(each, UserError) else each.text for each in drawn]
        except task.tolerated as error:
            task.error = error
    return tasks


def _kept(request: Request, task: _Task, workspace: Workspace, method: Method) -> Measurement:
    measurement = Measurement([task.scored.table(folder) for folder in task.records], task.samples or [])
    if request.identity and task.folder:
        for table in measurement.scores:
            remember(request.identity, table, workspace, method)
        atomic.write_json(_samples_file(request, workspace), measurement.samples)
    return measurement


def _cached(path: Path) -> pa.Table | None:
    with suppress(OSError, pa.ArrowInvalid):  # A damaged file counts as missing, and is written anew.
        return read_table(path)
    return None


def _cached_samples(request: Request, workspace: Workspace) -> Samples | None:
    if request.identity and request.prompts:
        with suppress(OSError, UserError):
            return atomic.read_json(_samples_file(request, workspace))
    return None if request.prompts else []


def _scores_file(identity: object, method: Method, workspace: Workspace) -> Path:
    return _cache_file([identity, method], ".parquet", workspace)


def _samples_file(request: Request, workspace: Workspace) -> Path:
    return _cache_file([request.identity, request.prompts, vars(request.drawing)], ".json", workspace)


def _cache_file(key: list[object], suffix: str, workspace: Workspace) -> Path:
    return workspace.cached("scores", hash_value([*key, STAGE_VERSIONS["evaluate"]])[:32] + suffix)
