"""Each stage's input. What shapes a result comes from the snapshot, and operational settings from today's params."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lmloom.base.events import Events
from lmloom.base.git import git
from lmloom.base.settings import shaping, shaping_fields
from lmloom.base.workspace import Workspace, experiment_baseline
from lmloom.catalog.models import Catalog
from lmloom.data.reading import Reading
from lmloom.params.deepspeed_json import DeepSpeedFile, with_config
from lmloom.params.load import parse
from lmloom.params.schema import (
    EvaluateSettings,
    IngestSettings,
    Params,
    PublishSettings,
    SplitSettings,
    TokenizeSettings,
)
from lmloom.params.sources import SourceSettings
from lmloom.params.validate import validate
from lmloom.registry.versions import Versions
from lmloom.storage import open_store
from lmloom.stored import snapshot
from lmloom.stored.pins import FilePin, ModelPin, ProductionPin, TokenizerPins
from lmloom.stored.snapshot import EvaluatePins, IngestPins, PublishPins, Settings, TrainPins
from lmloom.trainer.launch.training import check_installed
from lmloom.trainer.settings import SampleSettings, TrainSettings

Section = TypeVar("Section")


@dataclass(frozen=True)
class Setup:
    """A run's params and places. It is the snapshot's input, and each other stage's input is taken from it."""

    workspace: Workspace
    params: Params
    raw: Settings
    """The params as the user wrote them, which says whether a key was given."""
    events: Events
    sample: int | None = None
    """In a dry run: about how many of each source's first records to read."""

    @cached_property
    def versions(self) -> Versions:
        params = self.params
        return Versions(open_store(params.registry, params.registry_s3, self.workspace, self.events.warn), params.name)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.workspace, self.versions.store)

    def reading(self, name: str, settings: SourceSettings, limits: IngestSettings) -> Reading:
        events = self.events
        return Reading(name, settings, self.workspace, limits.max_record_bytes, events.warn, self.sample, events.info)

    def with_deepspeed(self) -> tuple[Params, DeepSpeedFile]:
        """The params with what the user's DeepSpeed JSON decides, and the rest of that file."""
        if not (config := self.params.train.deepspeed.config):
            return self.params, DeepSpeedFile()
        check_installed(replace(self.params.train, trackers=[]))
        train, rest = with_config(self.params, self.raw, self.workspace.resolve(config))
        return replace(self.params, train=train), rest


@dataclass(frozen=True)
class IngestInput:
    sources: list[tuple[Reading, Any]]
    """Each with its pin."""
    filter_files: list[FilePin]
    split: SplitSettings
    limits: IngestSettings
    publish: PublishSettings
    workspace: Workspace
    events: Events


def for_ingest(setup: Setup) -> IngestInput:
    pins: IngestPins = snapshot.read(setup.workspace, "ingest")
    params, limits = setup.params, _as_pinned(setup.params.ingest, pins["ingest"])
    sources = []
    for name, source in pins["sources"].items():
        settings = validate(SourceSettings, source["settings"])
        settings.s3 = params.sources.get(name, settings).s3  # The one operational setting.
        sources.append((setup.reading(name, settings, limits), source["pin"]))
    files = [file for source in pins["sources"].values() for file in source["filter_files"]]
    split = _as_pinned(params.split, pins["split"])
    return IngestInput(sources, files, split, limits, params.publish, setup.workspace, setup.events)


@dataclass(frozen=True)
class TokenizeInput:
    settings: TokenizeSettings
    base: ModelPin | None
    files: TokenizerPins
    max_length: int | None
    """None is `auto`."""
    limit: int | None
    grows: bool
    is_first_format: bool
    """The tokens of such a snapshot must come out as they did, to be resumed or reproduced."""
    records: Path
    output: Path
    catalog: Catalog
    events: Events


def for_tokenize(setup: Setup) -> TokenizeInput:
    pins, artifacts = snapshot.read(setup.workspace, "tokenize"), setup.workspace.artifacts
    return TokenizeInput(
        settings=_as_pinned(setup.params.tokenize, pins["tokenize"]),
        **{name: pins[name] for name in ("base", "files", "limit", "grows")},
        max_length=None if pins["max_length"] == "auto" else pins["max_length"],
        is_first_format=pins["format_version"] == 1,
        records=artifacts / "records",
        output=artifacts / "tokens",
        catalog=setup.catalog,
        events=setup.events,
    )


@dataclass(frozen=True)
class TrainInput:
    name: str
    settings: TrainSettings
    pins: TrainPins
    deepspeed: DeepSpeedFile
    trust_remote_code: bool
    catalog: Catalog
    workspace: Workspace
    events: Events


def for_train(setup: Setup) -> TrainInput:
    pins: TrainPins = snapshot.read(setup.workspace, "train")
    params, deepspeed = setup.with_deepspeed()
    settings = replace(_as_pinned(params.train, pins["train"]), samples=params.train.samples)
    if shaping(params.train) != shaping(settings):
        setup.events.warn("`train` has changed in params.yaml since the snapshot, whose settings still apply.")
    trusted = params.model.trust_remote_code
    return TrainInput(params.name, settings, pins, deepspeed, trusted, setup.catalog, setup.workspace, setup.events)


@dataclass(frozen=True)
class EvaluateInput:
    settings: EvaluateSettings
    targets: Settings
    """`turns` and `add_eos`, as in training."""
    drawing: SampleSettings
    evaluate_only: list[str]
    base: ModelPin | None
    production: ProductionPin | None
    train: TrainSettings
    """For its trackers."""
    versions: Versions
    catalog: Catalog
    workspace: Workspace
    events: Events


def for_evaluate(setup: Setup) -> EvaluateInput:
    pins: EvaluatePins = snapshot.read(setup.workspace, "evaluate")
    return EvaluateInput(
        settings=_as_pinned(setup.params.evaluate, pins["evaluate"]),
        targets=pins["targets"],
        drawing=validate(SampleSettings, pins["samples"]),
        evaluate_only=pins["evaluate_only"],
        base=pins["base"],
        production=pins["production"],
        train=setup.params.train,
        versions=setup.versions,
        catalog=setup.catalog,
        workspace=setup.workspace,
        events=setup.events,
    )


@dataclass(frozen=True)
class PublishInput:
    settings: PublishSettings
    pins: PublishPins
    versions: Versions
    catalog: Catalog
    workspace: Workspace
    events: Events


def for_publish(setup: Setup) -> PublishInput:
    settings = setup.params.publish if _may_promote(setup) else replace(setup.params.publish, promote="never")
    pins = snapshot.read(setup.workspace, "publish")
    return PublishInput(settings, pins, setup.versions, setup.catalog, setup.workspace, setup.events)


def _as_pinned(today: Section, pinned: Settings) -> Section:
    """The pinned settings with today's operational ones, so that a smaller micro-batch applies to a resumed run."""
    then = validate(type(today), pinned)
    return replace(today, **{each.name: getattr(then, each.name) for each in shaping_fields(then)})  # type: ignore[type-var]


def _may_promote(setup: Setup) -> bool:
    """Under `dvc exp`, only if the experiment itself set `publish.promote`: its commit says something else."""
    if not (baseline := experiment_baseline()):
        return True
    text = git(setup.workspace.project, "show", f"{baseline}:./params.yaml") or "{}"
    committed = parse(text, "the committed params.yaml")
    ours, theirs = ((each.get("publish") or {}).get("promote") for each in (setup.raw, committed))
    return ours not in (None, theirs)
