"""The files of a registry: each version's verdict and manifest, and each model's index and `production.json`."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from lmloom.stored.checkout import GitLineage
from lmloom.stored.metrics import ModelFigures, StageMetrics
from lmloom.stored.pins import ModelPin, SourcePin, TokenizerPins

GateOutcome = Literal["passed", "failed", "inconclusive", "held"]
MANIFEST = "manifest.json"
MANIFEST_VERSION, VERDICT_VERSION, INDEX_VERSION, POINTER_VERSION = 1, 1, 2, 1


class LossComparison(TypedDict):
    """Of the new model with its baseline. It also has `bits_per_byte` and `rival_bits_per_byte`."""

    documents: int
    groups: int
    saving: float | None
    """The share of the baseline's loss that the new model saves."""
    interval: list[float] | None
    is_judged: NotRequired[bool]


class Gain(TypedDict):
    """Of the new model's answers over its baseline's, in one figure."""

    records: int
    groups: int
    new: float
    rival: float
    gain: float
    interval: list[float] | None


class Gate(LossComparison):
    """Its own comparison is that of the loss."""

    outcome: GateOutcome
    reason: str
    rival: str
    """The baseline's name, such as `version 3` or `its base`."""
    confidence: float
    could_miss: float | None
    """A loss on a smaller share of the documents may be missing from the test split altogether."""
    left_out: dict[str, int]
    refused: int
    sources: dict[str, LossComparison]
    decided_by: NotRequired[str]
    answers: NotRequired[dict[str, Gain]]
    worse: NotRequired[str]
    """Where the model is clearly worse than its baseline, if it is. A model can also fail by being no better."""
    more_records: NotRequired[int]
    """About how many more test records would settle an open verdict."""
    earlier_records: NotRequired[dict[str, LossComparison]]
    """For each source, on the test records that production was judged on."""


class ProductionFigures(ModelFigures):
    version: int


class Carried(TypedDict):
    """The share by which a model is behind the best version before it. The next model inherits these losses."""

    overall: float
    sources: dict[str, float]
    answers: NotRequired[dict[str, float]]
    """The same in points, for each figure of the answers, and for each `FIGURE:SOURCE`."""


class Standing(TypedDict):
    """The state of production at some moment."""

    version: int | None
    moves: int
    """How many entries its history had."""


class Verdict(TypedDict):
    promoted: bool
    held: bool
    """Whether it waits for a person."""
    reason: str
    gate: Gate | None
    production: ProductionFigures | None
    """Of the version in production, on today's test records."""
    carried: Carried | None
    outdated: NotRequired[bool]
    """Evaluate has not scored the version that is in production now, and must run again."""
    lacks_judge: NotRequired[bool]
    """The judge has failed, and the next run tries it again."""
    awaits_approval: NotRequired[Standing]
    """It has passed the gate, and a person may approve it for as long as production stays as it was then."""


class PublishMetrics(Verdict):
    version: int
    model_uri: str


def state_of(verdict: Verdict) -> str:
    return "in production" if verdict["promoted"] else "waits for a person" if verdict.get("held") else "not promoted"


def choices_of(verdict: Verdict, version: str) -> dict[str, str]:
    """The commands with which a person decides on a version that is held. `version` is `NAME@NUMBER`."""
    if "awaits_approval" in verdict:
        return {f"To {verb} it": f"lmloom models {verb} {version}" for verb in ("approve", "reject")}
    return {"To accept it": f"lmloom models promote {version}"} if verdict.get("held") else {}


class Lineage(GitLineage):
    """What a model was made from, and what each stage measured."""

    params: dict[str, Any]
    base: ModelPin | None
    sources: dict[str, SourcePin]
    tokenizer: TokenizerPins
    adapter_base: str | None
    system_prompt: NotRequired[str | None]
    """The one that all train conversations share. It is record text, so no card, report or message shows it."""
    training_hash: NotRequired[str | None]
    data: dict[str, str]
    """The hashes of each split's records, and of the tokens."""
    metrics: StageMetrics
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
    forgotten_from: NotRequired[list[str]]
    """The splits from which records have been forgotten since. `data` and `metrics` still say what was there."""


def is_only_adapter(manifest: Mapping[str, Any]) -> bool:
    """Says whether the version's `model/` is an adapter, which cannot be loaded without its base."""
    return "model/adapter_config.json" in manifest.get("files", ())


class Promotion(TypedDict):
    """An entry in the history of production."""

    time: str
    action: str
    version: int
    identity: str
    reason: str
    withdrawn: NotRequired[list[str]]
    """After a lost history: the identities of the later models, which count as rolled back."""
    by: NotRequired[str]
    """Who has approved the version."""


class Rejection(TypedDict):
    version: int
    time: str
    by: str
    reason: str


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
    rejected: NotRequired[dict[str, Rejection]]
    """By identity: the models that a person has turned down, and not promoted since."""


def rejection_of(known: RegistryIndex, version: int) -> Rejection | None:
    """A rejection is of the model, which has a new number if it was deleted and made again."""
    for identity, rejection in known.get("rejected", {}).items():
        if known["numbers"].get(identity, rejection["version"]) == version:
            return rejection
    return None
