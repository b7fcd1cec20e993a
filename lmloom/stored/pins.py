"""Pins name the exact content of a file or a model. Snapshots, checkpoints, adapters and manifests hold them.

A model's pin keeps the `reference` that the user wrote, and its other key tells the kinds apart.
"""

from typing import Any, NotRequired, TypedDict, final

Architecture = dict[str, Any]
"""The content of a model's `config.json`."""


class FilePin(TypedDict):
    path: str
    size: int
    sha256: NotRequired[str | None]
    etag: NotRequired[str]
    """On S3, in place of the hash."""


@final
class HubPin(TypedDict):
    reference: str
    revision: str


@final
class VersionPin(TypedDict):
    reference: str
    identity: str


@final
class CheckpointPin(TypedDict):
    reference: str
    checkpoint: str


@final
class FolderPin(TypedDict):
    reference: str
    sha256: str
    """Of the files at the folder's top."""
    templates: NotRequired[str]
    """The hash of its `additional_chat_templates/`."""


@final
class TokenizerPin(TypedDict):
    """A folder of which only the tokenizer is used."""

    reference: str
    tokenizer_sha256: str
    templates: NotRequired[str]


_Inside = TypedDict("_Inside", {"in": Any})


@final
class StateDictPin(_Inside):
    """Weights to put `in` a pinned model, or in an `Architecture`."""

    reference: str
    weights: FilePin


ModelPin = HubPin | VersionPin | CheckpointPin | FolderPin | TokenizerPin | StateDictPin


class StartPins(TypedDict):
    """What a run's model is before its first step."""

    base: ModelPin | None
    adapter: str | None
    """The hash of the base's adapter, if the run goes on training it."""
    architecture: Architecture | None
    seed: int
    model: dict[str, Any]
    """The `model` settings that shape the result."""


class TokenizerPins(TypedDict):
    """What the `tokenize` section names."""

    template: str
    """A template's name, or a template file's text."""
    file: NotRequired[FilePin]
    merges: NotRequired[FilePin]
    model: NotRequired[ModelPin]


class SourcePin(TypedDict):
    filter_files: list[FilePin]
    pin: Any
    """Of the data. Each kind of source has its own form."""


class ProductionPin(TypedDict):
    version: int
    identity: str
    attempt: int
    """Rises when publish asks for this version to be scored again, which reruns evaluate."""
