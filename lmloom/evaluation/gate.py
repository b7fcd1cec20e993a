"""Decides whether a model beats its baseline on today's test records. It reads nothing but scores and settings.

The model must be clearly better in the figure that decides, and clearly worse in no other and on no source.
A guard is an `evaluate_only` source that can stop a promotion. A tiny guard would guard nothing.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.evaluation import intervals, preference
from lmloom.evaluation.answers.gains import Gains, in_words, tolerance_of
from lmloom.evaluation.comparison import compare, is_clearly_worse, paired, with_loss
from lmloom.evaluation.likelihood import LIKELIHOODS
from lmloom.evaluation.scores import of_sources, sources_in, summarize
from lmloom.params.answers import LOSS, PREFERENCE
from lmloom.params.schema import PublishSettings
from lmloom.stored.registry import Carried, Gate

NO_LOSSES: Carried = {"overall": 0.0, "sources": {}}
_LEAST_GUARD_DOCUMENTS = 5


class Lead(NamedTuple):
    """How far the model is ahead in the figure that decides."""

    figure: float | None
    """The model's own value, if any record has given one."""
    gain: float
    interval: list[float] | None
    records: int
    groups: int
    facts: str
    carried: float
    """What earlier promotions have lost in this figure."""


class _Bar(NamedTuple):
    """What the lead must surely be above, and the setting that says so."""

    margin: float
    key: str


def decide(
    candidate: pa.Table,
    baseline: pa.Table,
    baseline_name: str,
    settings: PublishSettings,
    *,
    trained_on: np.ndarray | None = None,
    evaluate_only: Collection[str] = (),
    gains: Gains | None = None,
    carried: Carried = NO_LOSSES,
    may_tie: bool = False,
    unguarded: Collection[str] = (),
) -> Gate:
    """`gains` compares the two models' answers, and `carried` is what earlier promotions have lost already.

    With `may_tie`, the model need only be shown to be no worse than the deciding figure's tolerance allows.
    On the `unguarded` sources, its loss may be higher by any amount.
    """
    pairs, confidence = paired(candidate, baseline, trained_on), settings.confidence
    counted = of_sources(pairs.table, evaluate_only, inverted=True)
    gate: Gate = {
        "outcome": "failed",
        "reason": "",
        "rival": baseline_name,
        "confidence": confidence,
        "decided_by": settings.decide_by,
        **compare(counted, confidence),
        "could_miss": None,
        "left_out": {"trained_on": pairs.trained_on, "unreadable": pairs.unreadable},
        "refused": pairs.refused,
        "sources": {name: compare(of_sources(pairs.table, [name]), confidence) for name in sources_in(pairs.table)},
        "answers": gains.overall if gains else {},
    }
    for each in gate["sources"].values():
        each["is_judged"] = each["interval"] is not None
    if fault := _fault(gate, of_sources(candidate, evaluate_only, inverted=True), settings):
        return gate | {"reason": fault, "worse": fault}
    lead = lead_of(gate, carried)
    gate["could_miss"] = intervals.rarest_visible(lead.groups, confidence) if lead.groups else None
    if lack := _lack(gate, lead, settings):
        return gate | {"outcome": "inconclusive", "reason": f"inconclusive: {lack}"}
    bar = _bar(settings, may_tie)
    assert lead.interval
    worse = gains.losses(baseline_name, carried.get("answers", {}), settings, settings.decide_by) if gains else {}
    settings = replace(settings, ignore_sources=[*settings.ignore_sources, *unguarded])
    if worse := worse | _higher_losses(gate, pairs.table, evaluate_only, carried["overall"], settings):
        first, *others = worse
        also = f"; it is also worse in {', '.join(f'`{name}`' for name in others)}" if others else ""
        gate["worse"] = worse[first] + also
    if lead.interval[1] < min(bar.margin, 0):
        gate["worse"] = f"it is worse than {baseline_name}, {lead.facts}"
    by_length = gains.by_length if gains and settings.decide_by == PREFERENCE and bar.margin >= 0 else {}
    if reason := _shortfall(gate, lead, bar) or gate.get("worse") or _only_length(gate, lead, by_length):
        return gate | {"reason": reason}
    return gate | {"outcome": "passed", "reason": "; ".join(_remarks(gate, lead, bar, by_length, settings))}


def _fault(gate: Gate, scores: pa.Table, settings: PublishSettings) -> str | None:
    """What is wrong with the model, however it compares. A figure's ceiling is the setting `max_NAME`."""
    is_broken = any(each["saving"] is None for each in gate["sources"].values())
    if is_broken or not np.isfinite(scores["loss"].to_numpy()).all():
        return "its test loss is not finite"
    for name, figure in summarize(scores).items():
        if (ceiling := getattr(settings, f"max_{name}", None)) and figure and figure > ceiling:
            return f"its {LIKELIHOODS[name].label.lower()}, {figure:.5g}, is above publish.max_{name}"
    return None


def lead_of(gate: Gate, carried: Carried = NO_LOSSES) -> Lead:
    """Reads the deciding figure from a comparison. A sweep ranks its trials by this too."""
    return _lead_in_loss(gate, carried) if gate["decided_by"] == LOSS else _lead_in_answers(gate, carried)


def _lead_in_loss(gate: Gate, carried: Carried) -> Lead:
    facts, saving = "", gate["saving"] or 0.0
    ours, theirs = (cast(Mapping[str, float | None], gate)[each] for each in (LOSS, f"rival_{LOSS}"))
    if ends := gate["interval"]:
        facts = (
            f"{ours:.4f} against {theirs:.4f} bits per byte "
            f"(saving {saving:.1%}, {100 * gate['confidence']:g}% interval {ends[0]:.1%} to {ends[1]:.1%})"
        )
    if gate["refused"]:
        facts += f", with a penalty for {plural(gate['refused'], 'record')} that its chat template refuses"
    return Lead(ours, saving, gate["interval"], gate["documents"], gate["groups"], facts, carried["overall"])


def _lead_in_answers(gate: Gate, carried: Carried) -> Lead:
    name = gate["decided_by"]
    if not (found := gate["answers"].get(name)):
        return Lead(None, 0.0, None, 0, 0, "", 0.0)
    facts, earlier = in_words(name, found, gate["confidence"]), carried.get("answers", {}).get(name, 0.0)
    return Lead(found["new"], found["gain"], found["interval"], found["records"], found["groups"], facts, earlier)


def _lack(gate: Gate, lead: Lead, settings: PublishSettings) -> str | None:
    """Why there are too few test records for a verdict, if there are."""
    groups, by_loss = intervals.least_groups(settings.confidence), settings.decide_by == LOSS
    groups = min(groups, settings.min_documents) if by_loss else groups
    if lead.records < settings.min_documents:
        seen, scored = gate["left_out"]["trained_on"], "" if by_loss else f" with a score in `{settings.decide_by}`"
        aside = f", not counting {seen:,} that one of the models was trained on" if seen else ""
        if settings.decide_by == PREFERENCE and not lead.records:
            scored = f" with at least {preference.LEAST_ANSWERS} good and {preference.LEAST_ANSWERS} bad answers,"
        lack = f"the gate needs {settings.min_documents} test records{scored} and has {lead.records}{aside}"
    elif lead.groups < groups:
        lack = f"the gate needs {groups} independent {_units(lead)} in the test split and has {lead.groups}"
    else:
        return None
    per_group = lead.records / lead.groups if lead.groups else 1
    more = max(settings.min_documents - lead.records, math.ceil((groups - lead.groups) * per_group))
    return f"{lack}. {_advice(gate, more, 'would give a verdict')}"


def _bar(settings: PublishSettings, may_tie: bool) -> _Bar:
    usual = _Bar(settings.margin, "publish.margin")
    tolerance, key = tolerance_of(settings.decide_by, settings)
    return min(usual, _Bar(-tolerance, key)) if may_tie else usual


def _shortfall(gate: Gate, lead: Lead, bar: _Bar) -> str | None:
    """Why the lead is not enough, if it is not."""
    assert lead.interval
    low, margin, missed = lead.interval[0], bar.margin, f"it does not beat {gate['rival']}"
    if low <= margin:
        by = f" by {bar.key}, {margin:.1%}" if margin else ""
        if lead.gain <= margin:
            return f"{missed}{by}: {lead.facts}"
        # An interval narrows with the root of the count. A third more allows for a gain that then looks smaller.
        more = lead.records * (4 / 3 * ((lead.gain - low) / (lead.gain - margin)) ** 2 - 1)
        advice = _advice(gate, more, "would settle the question, if the gain is real")
        return f"{missed}{by} with confidence: {lead.facts}. {advice}"
    if low <= 0 and (1 + lead.carried) * (1 - low) >= 1 - margin:
        spent = f"earlier promotions have lost {lead.carried:.1%} of the {-margin:.1%} that {bar.key} allows"
        return f"{missed}, and {spent}: {lead.facts}"
    return None


def _only_length(gate: Gate, lead: Lead, by_length: dict[str, float]) -> str | None:
    """A model that has only learnt to like long answers gains nothing where the good answer is the short one."""
    for kind, gain in by_length.items():
        if gain <= 0:
            return (
                f"its lead over {gate['rival']} may come from length alone: {lead.facts}, but {100 * gain:+z.1f} where "
                f"the good answer is the {kind} one"
            )
    return None


def _advice(gate: Gate, more: float, effect: str) -> str:
    """Also notes the number in the gate."""
    gate["more_records"] = count = math.ceil(float(format(more, ".2g")))
    sample = (
        ""
        if gate["decided_by"] in (LOSS, PREFERENCE)
        else ", and make sure that evaluate.answers.max_records is high enough to include them"
    )
    return f"About {plural(count, 'more test record')} {effect}. Add records, or raise split.test{sample}"


def _higher_losses(
    gate: Gate, pairs: pa.Table, evaluate_only: Collection[str], carried: float, settings: PublishSettings
) -> dict[str, str]:
    """A sentence if the loss is clearly higher than is allowed: on a source or, where the answers decide, overall."""
    allowed = f"and publish.max_regression allows {settings.max_regression:.1%}"
    for name, loss in _source_losses(gate, settings):
        if is_clearly_worse(pairs, [name], settings.confidence):
            return {LOSS: f"on the source `{name}` it is {loss:.1%} worse than {gate['rival']} in its loss, {allowed}"}
    sources, saving = gate["sources"].keys() - set(evaluate_only), gate["saving"] or 0.0
    is_guarded = settings.decide_by != LOSS and not sources <= set(settings.ignore_sources)
    is_higher = saving < 0 and (loss := with_loss(carried, saving)) > settings.max_regression
    if is_guarded and is_higher and is_clearly_worse(pairs, sources, settings.confidence, carried):
        return {LOSS: f"its loss is {loss:.1%} higher than that of the best version so far, {allowed}"}
    return {}


def _source_losses(gate: Gate, settings: PublishSettings) -> Iterator[tuple[str, float]]:
    """The sources on which the loss has risen by more than is allowed, be it by chance."""
    for name, each in gate["sources"].items():
        if (loss := -(each["saving"] or 0)) > settings.max_regression and name not in settings.ignore_sources:
            yield name, loss


def _remarks(
    gate: Gate, lead: Lead, bar: _Bar, by_length: dict[str, float], settings: PublishSettings
) -> Iterator[str]:
    """Why the model passes, and what it may have got away with."""
    assert lead.interval and gate["could_miss"]
    within = f"it is within {bar.key} of"
    yield f"{'it beats' if lead.interval[0] > 0 else within} {gate['rival']}, {lead.facts}"
    if len(by_length) == 1:
        kind = next(iter(by_length))
        yield f"the good test answers are nearly always the {kind} ones, so length may be all that it has learnt"
    for name, loss in _source_losses(gate, settings):
        yield f"on the source `{name}` its loss is {loss:.1%} worse, which chance can explain"
    for name, each in gate["answers"].items():
        if -each["gain"] > tolerance_of(name, settings)[0]:
            yield f"in `{name}` it is {-100 * each['gain']:.1f} points worse, which chance can explain"
    rarest, units = float(format(100 * gate["could_miss"], ".2g")), _units(lead)
    yield (
        f"with {lead.groups:,} {units} in the test, a problem that affects under {rarest:g}% of {units} could go "
        "unnoticed"
    )


def _units(lead: Lead) -> str:
    return "records" if lead.groups == lead.records else "groups"


def too_small(documents: Mapping[str, int], settings: PublishSettings) -> Iterator[str]:
    """A sentence for each guard that cannot be judged, given the usable documents of each `evaluate_only` source."""
    for name, count in sorted(documents.items()):
        if count < _LEAST_GUARD_DOCUMENTS and name not in settings.ignore_sources:
            yield f"the guard `{name}` needs {_LEAST_GUARD_DOCUMENTS} usable documents, and has {count}"


def require_large_enough(documents: Mapping[str, int], settings: PublishSettings, events: Events) -> None:
    """Stops a run whose model could not pass the gate, before its hours of training."""
    for fault in too_small(documents, settings) if settings.is_gated else ():
        message = (
            f"sources: {fault}. Add records to this source. To report its metrics without letting them decide, list "
            "the source in publish.ignore_sources."
        )
        events.refuse(message, public=message)
