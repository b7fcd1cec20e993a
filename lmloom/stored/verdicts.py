"""What publish decides about a model, as `metrics/publish.json` and the registry hold it."""

from typing import Literal, NotRequired, TypedDict

from lmloom.stored.metrics import ModelFigures

Outcome = Literal["passed", "failed", "inconclusive", "held"]


class Comparison(TypedDict):
    """Of the new model with its baseline. The deciding metric's two figures stand under `NAME` and `rival_NAME`."""

    documents: int
    groups: int
    saving: float | None
    """The share of the baseline's loss that the new model saves."""
    interval: list[float] | None
    is_judged: NotRequired[bool]


class Gate(Comparison):
    outcome: Outcome
    reason: str
    rival: str
    """The baseline's name, such as `version 3` or `its base`."""
    confidence: float
    could_miss: float | None
    """A loss on a smaller share of the documents may be missing from the test split altogether."""
    left_out: dict[str, int]
    refused: int
    sources: dict[str, Comparison]
    earlier_records: NotRequired[dict[str, Comparison]]
    """For each source, on the test records that production was judged on."""


class ProductionFigures(ModelFigures):
    version: int


class Carried(TypedDict):
    """The share by which a model is behind the best version before it. The next model inherits these losses."""

    overall: float
    sources: dict[str, float]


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


class PublishMetrics(Verdict):
    version: int
    model_uri: str


def state_of(verdict: Verdict) -> str:
    return "in production" if verdict["promoted"] else "waits for a person" if verdict.get("held") else "not promoted"
