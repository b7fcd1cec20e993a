"""The snapshot: a file for each later stage, with all outside `artifacts/` that shapes the stage's result.

A file leaves out the settings that are at their defaults. So where a default changes, the format's version rises, and
a migration here writes in the old default. `reproduce` and `--resume` then do what was recorded.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal, NotRequired, TypedDict, cast

from lmloom.base import atomic
from lmloom.base.workspace import Workspace
from lmloom.stored.checkpoints import VERSION_1
from lmloom.stored.pins import FilePin, ModelPin, ProductionPin, SourcePin, StartPins, TokenizerPins
from lmloom.stored.stages import STAGE_VERSIONS

FORMAT_VERSION = 2
Settings = dict[str, Any]
"""A section of params.yaml."""


class PinnedSource(SourcePin):
    settings: Settings


class IngestPins(TypedDict):
    sources: dict[str, PinnedSource]
    split: Settings
    ingest: Settings
    objective: NotRequired[str]
    """If it is not `sft`, which keeps no rejected or bad answer."""
    forgotten: NotRequired[list[str]]
    """The hashes of what has been forgotten, if anything has."""


class ReplayPins(TypedDict):
    """All that decides which train records a retraining with `retrain.replay` trains on."""

    ratio: float
    """Tokens of old records for each token of new records."""
    seed: int
    mixture: dict[str, float] | None
    version: int
    trained: str | None
    """The checksum of that version's list of what it and its ancestors were trained on."""
    max_length: int
    """That version's. Rows stay as long, so that the window of the evaluation does not change from night to night."""


class TokenizePins(TypedDict):
    base: ModelPin | None
    limit: int | None
    """The most tokens that a new model reads."""
    grows: bool
    """Whether the new model is a preset, which gets as many positions as a row has."""
    max_length: int | Literal["auto"]
    tokenize: Settings
    files: TokenizerPins
    replay: NotRequired[ReplayPins]
    preferences: NotRequired[bool]
    """Each answer of a record is a document of its own."""


class TrainPins(StartPins):
    train: Settings
    scheduler: Settings | None
    resume_from: ModelPin | None
    rules: dict[str, bool]
    blend: NotRequired[float]
    """A replay's `retrain.blend`."""


class AnswerPins(TypedDict):
    files: list[FilePin]
    """The code and the schemas that the metrics name."""
    decide_by: str | None
    """The figure that the gate will need, if it is one of the answers."""
    attempt: int
    """Rises when publish asks for the judge to be tried again, which reruns evaluate."""


class EvaluatePins(TypedDict):
    base: ModelPin | None
    production: ProductionPin | None
    evaluate: Settings
    targets: Settings
    samples: Settings
    evaluate_only: list[str]
    answers: AnswerPins
    forgotten: NotRequired[str]
    """The hash of that list, which also thins out production's own test records."""
    export: NotRequired[Settings]


class PublishPins(TypedDict):
    base: ModelPin | None
    sources: dict[str, SourcePin]
    tokenizer: TokenizerPins
    params: Settings
    chosen: Settings
    """The overrides that a retraining has chosen, such as its starting model."""
    training_hash: str | None
    """Of the pins that shape the weights: those of ingest, tokenize and train."""


class Snapshot(TypedDict):
    ingest: IngestPins
    tokenize: TokenizePins
    train: TrainPins
    evaluate: EvaluatePins
    publish: PublishPins


def write_all(workspace: Workspace, snapshot: Snapshot) -> None:
    for stage, pins in snapshot.items():
        write(workspace, stage, cast(Settings, pins))


def write(workspace: Workspace, stage: str, pins: Mapping[str, Any]) -> None:
    head = {"format_version": FORMAT_VERSION, "code": None if stage == "publish" else STAGE_VERSIONS[stage]}
    atomic.write_json(workspace.pinned(stage), {**head, **pins})


def read(workspace: Workspace, stage: str) -> Any:
    """The stage's pins, in today's form, with their `format_version` and the stage's version as `code`."""
    pins = atomic.read_json(workspace.pinned(stage), FORMAT_VERSION)
    if pins["format_version"] == 1:
        pins = _ADDED_IN_VERSION_2.get(stage, {}) | pins
        if stage == "tokenize":
            pins["tokenize"]["may_omit"] = ["system", "tools", "reasoning"]
        elif stage == "ingest":
            pins["ingest"]["near_duplicates"] = False
        elif stage == "evaluate":
            pins["evaluate"]["answers"] = {"max_records": 0}
    return pins


_ADDED_IN_VERSION_2: dict[str, Settings] = {
    "train": {"rules": asdict(VERSION_1)},
    "evaluate": {"production": None, "answers": {"files": [], "decide_by": None, "attempt": 0}},
    "publish": {"chosen": {}, "training_hash": None},
}
