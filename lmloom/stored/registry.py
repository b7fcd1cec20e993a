"""The files of a registry: each version's manifest, and each model's index and `production.json`."""

from typing import Any, NotRequired, TypedDict

from lmloom.stored.metrics import StageMetrics
from lmloom.stored.pins import ModelPin, SourcePin, TokenizerPins
from lmloom.stored.verdicts import Verdict

MANIFEST = "manifest.json"
MANIFEST_VERSION, VERDICT_VERSION, INDEX_VERSION, POINTER_VERSION = 1, 1, 2, 1


class Lineage(TypedDict):
    """What a model was made from, and what each stage measured."""

    params: dict[str, Any]
    base: ModelPin | None
    sources: dict[str, SourcePin]
    tokenizer: TokenizerPins
    adapter_base: str | None
    training_hash: NotRequired[str | None]
    data: dict[str, str]
    """The hashes of each split's records, and of the tokens."""
    metrics: StageMetrics
    git_commit: str | None
    git_changed: bool
    code: dict[str, int | str]
    """Each stage's version."""
    libraries: dict[str, str | None]


class Description(Lineage):
    """What a version's card and report show."""

    name: str
    version: int
    verdict: Verdict


class Manifest(Description):
    format_version: int
    created: str
    identity: str
    files: dict[str, str]
    """The SHA-256 of each file in the version's folder."""
    inputs: dict[str, str]
    """The SHA-256 of each file that `reproduce` needs, which is its name under `blobs/`."""


class Promotion(TypedDict):
    """An entry in the history of production."""

    time: str
    action: str
    version: int
    identity: str
    reason: str
    withdrawn: NotRequired[list[str]]
    """After a lost history: the identities of the later models, which count as rolled back."""


class Pointer(TypedDict):
    format_version: int
    version: int
    model_uri: str
    adapter_uri: str | None
    reason: str
    history: list[Promotion]


class RegistryIndex(TypedDict):
    format_version: int
    revision: int
    numbers: dict[str, int]
    """Each identity's version."""
    deleted: list[int]
    pinned: list[int]
    only_bases: list[int]
    """The versions that stay only because another was made from them."""
    uploaded: dict[str, int]
    """The version that each Hub repository has."""
    history: list[Promotion]
    has_adapter: bool
    is_history_lost: bool
