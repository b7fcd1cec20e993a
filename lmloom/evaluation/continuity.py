"""Whether a model holds up on the data that production was judged on.

When a source goes bad, today's test records go bad with it, and the model that has learnt the bad data wins on them.
Production's own test records have not changed, and so they show what the new model has lost.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from lmloom.base.plurals import plural
from lmloom.evaluation.answers.gains import Gains
from lmloom.evaluation.comparison import compare, is_clearly_worse, with_loss
from lmloom.evaluation.scores import of_sources
from lmloom.params.answers import LOSS
from lmloom.params.schema import PublishSettings
from lmloom.stored.registry import LossComparison

_LEAST_SHARE = 0.5  # A source that keeps less than this of its records, or of its size, has changed.


@dataclass
class Continuity:
    changes: list[str] = field(default_factory=list)
    """Signs that a source has gone bad. A person should hear of these even if the model fails the gate anyway."""
    losses: list[str] = field(default_factory=list)
    """Where the model is worse than publish.max_regression allows, on data that is much as it was."""
    sources: dict[str, LossComparison] = field(default_factory=dict)
    """The comparison on production's test records."""
    carried: dict[str, float] = field(default_factory=dict)
    """By how much the model is behind the best before it, on each source."""


@dataclass(frozen=True)
class Data:
    """What one version was judged on."""

    pairs: pa.Table
    """The candidate's and production's losses on its test records that neither was trained on."""
    sizes: dict[str, int]
    """How many records each source had."""
    evaluate_only: Collection[str]


def check(
    then: Data, today: Data, baseline: str, carried: dict[str, float], settings: PublishSettings, unguarded: set[str]
) -> Continuity:
    """`carried` holds production's own losses, so that small losses cannot add up night after night.

    The loss on the `unguarded` sources is only reported.
    """
    found, allowed = Continuity(carried=dict(carried)), f"publish.max_regression allows {settings.max_regression:.1%}"
    for name in sorted(then.sizes.keys() - set(settings.ignore_sources)):
        before, now, stored = then.sizes[name], today.sizes.get(name), of_sources(then.pairs, [name])
        if (before and now == 0) or (not len(stored) and (now or 0) < _LEAST_SHARE * before):
            found.changes.append(
                f"the source `{name}` has {plural(now or 0, 'record')}, but had {before:,} for {baseline}"
            )
        pairs = then.pairs if len(stored) else today.pairs
        compared = compare(of_sources(pairs, [name]), settings.confidence)
        if len(stored):
            found.sources[name] = compared
        if compared["saving"] is None or name in unguarded:
            continue
        earlier = carried.get(name, 0.0)
        loss = found.carried[name] = with_loss(earlier, compared["saving"])
        if loss <= settings.max_regression:
            continue
        worse = f"the new model is {loss:.1%} worse than {'the best version so far' if earlier else baseline}"
        if _has_changed(stored, today.pairs):
            found.changes.append(f"the source `{name}` has changed, and {worse} on that source's earlier test records")
        elif is_clearly_worse(pairs, [name], settings.confidence, earlier):
            found.losses.append(f"on the earlier test records of the source `{name}` {worse}, and {allowed}")

    exempt = [*then.evaluate_only, *settings.ignore_sources, *unguarded]
    overall = compare(of_sources(then.pairs, exempt, inverted=True), settings.confidence)
    # A model that is chosen for its answers may have a higher loss by chance.
    is_clear = settings.decide_by == LOSS or (overall["interval"] or [0.0])[-1] < 0
    if overall["documents"] and (
        overall["saving"] is None or (is_clear and -overall["saving"] > settings.max_regression)
    ):
        loss_in_words = "not finite" if overall["saving"] is None else f"{-overall['saving']:.1%} higher"
        found.losses.append(f"on the test records of {baseline} its loss is {loss_in_words}, and {allowed}")
    return found


def lost_preferences(gains: Gains, baseline: str, settings: PublishSettings) -> list[str]:
    """If today's labels have gone bad, the model that has learnt them wins today, and loses on the earlier records."""
    return [f"on the test records of {baseline}, {each}" for each in gains.losses(baseline, {}, settings).values()]


def _has_changed(stored: pa.Table, today: pa.Table) -> bool:
    return sum(pc.is_in(stored["hash"], today["hash"]).to_pylist()) < _LEAST_SHARE * len(stored)
