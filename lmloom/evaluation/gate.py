"""Decides whether a model beats its rival on today's test records. It reads nothing but scores and settings."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from lmloom.evaluation import intervals
from lmloom.evaluation.comparison import compare, is_clearly_worse, paired
from lmloom.evaluation.figures import of_sources, sources_in, summarize
from lmloom.params.schema import PublishSettings


def decide(
    candidate: pa.Table,
    rival: pa.Table,
    rival_name: str,
    settings: PublishSettings,
    *,
    trained_on: np.ndarray | None = None,
    evaluate_only: Collection[str] = (),
    carried: float = 0.0,
) -> dict[str, Any]:
    """`carried` is the share that earlier promotions have lost already, under a negative margin."""
    pairs, confidence = paired(candidate, rival, trained_on), settings.confidence
    overall = compare(of_sources(pairs.table, evaluate_only, inverted=True), confidence)
    gate = {
        "rival": rival_name,
        "confidence": confidence,
        **overall,
        "could_miss": intervals.rarest_visible(overall["groups"], confidence) if overall["groups"] else None,
        "left_out": {"trained_on": pairs.trained_on, "unreadable": pairs.unreadable},
        "refused": pairs.refused,
        "sources": {name: compare(of_sources(pairs.table, [name]), confidence) for name in sources_in(pairs.table)},
    }
    for each in gate["sources"].values():
        each["is_judged"] = each["interval"] is not None
    figures = summarize(of_sources(candidate, evaluate_only, inverted=True))
    if fault := _fault(gate, figures, settings):
        return {"outcome": "failed", "reason": fault, **gate}
    if lack := _lack(gate, settings):
        return {"outcome": "inconclusive", "reason": f"inconclusive: {lack}. Add records, or raise split.test", **gate}
    outcome, reason = _judge(gate, pairs.table, settings, carried)
    return {"outcome": outcome, "reason": reason, **gate}


def _fault(gate: dict[str, Any], figures: dict[str, Any], settings: PublishSettings) -> str | None:
    """What is wrong with the model, however it compares."""
    is_broken = any(each["saving"] is None for each in gate["sources"].values())
    if is_broken or (figures["documents"] and figures["perplexity"] is None):
        return "its test loss is not finite"
    for name in ("bits_per_byte", "perplexity"):
        ceiling = getattr(settings, f"max_{name}")
        if ceiling and (figures[name] or 0) > ceiling:
            return f"its {name.replace('_', ' ')}, {figures[name]:.5g}, is above publish.max_{name}"
    return None


def _lack(gate: dict[str, Any], settings: PublishSettings) -> str | None:
    if gate["documents"] < settings.min_documents:
        seen = gate["left_out"]["trained_on"]
        aside = f", beside {seen:,} that a model was trained on" if seen else ""
        return f"the gate needs {settings.min_documents} test documents and has {gate['documents']}{aside}"
    if gate["groups"] < (needed := min(intervals.least_groups(settings.confidence), settings.min_documents)):
        return f"the gate needs {needed} independent {_units(gate)} in the test split and has {gate['groups']}"
    return None


def _judge(gate: dict[str, Any], pairs: pa.Table, settings: PublishSettings, carried: float) -> tuple[str, str]:
    rival, (low, high) = gate["rival"], gate["interval"]
    facts = (
        f"{gate['bits_per_byte']:.4f} to {gate['rival_bits_per_byte']:.4f} bits per byte "
        f"(saving {gate['saving']:.1%}, {100 * settings.confidence:g}% interval {low:.1%} to {high:.1%})"
    )
    if gate["refused"]:
        facts += f", counting against it {gate['refused']:,} records that its chat template refuses"
    if low <= settings.margin:
        by = f" by publish.margin, {settings.margin:.1%}" if settings.margin else ""
        sure = " with confidence" if gate["saving"] > settings.margin else ""
        return "failed", f"it does not beat {rival}{by}{sure}: {facts}"
    if low <= 0 and (1 + carried) * (1 - low) >= 1 - settings.margin:
        spent = f"earlier promotions have lost {carried:.1%} of the {-settings.margin:.1%} that publish.margin allows"
        return "failed", f"it does not beat {rival}, and {spent}: {facts}"
    verdict = f"it beats {rival}, {facts}" if low > 0 else f"it is within publish.margin of {rival}, {facts}"
    for name, each in gate["sources"].items():
        if -each["saving"] <= settings.max_regression or name in settings.ignore_sources:
            continue
        worse = f"on the source `{name}` it is {-each['saving']:.1%} worse"
        if is_clearly_worse(pairs, name, settings.confidence):
            return "failed", f"{worse} than {rival}, and publish.max_regression allows {settings.max_regression:.1%}"
        verdict += f"; {worse}, which chance can explain"
    blind = f"{gate['groups']:,} {_units(gate)} could miss a loss on under {_rounded(gate['could_miss'])} of them"
    return "passed", f"{verdict}; {blind}"


def _units(gate: dict[str, Any]) -> str:
    return "documents" if gate["groups"] == gate["documents"] else "groups"


def _rounded(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
