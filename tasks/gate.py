"""Decides whether a model replaces its rival. It reads nothing but scores and settings."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from lmloom.params.schema import PublishSettings
from lmloom.tasks.figures import of_sources, sources_in, summarize

_RESAMPLES = 10_000
_MOST_GROUPS = 2000  # More documents are summed into this many random groups, which leaves the interval as it is.
LEAST_IN_SOURCE = 5  # Five documents that are all worse are the fewest that chance does not explain.
_WORST_LOSS = 1e30  # Stands for a rival's loss that is not finite.


def decide(
    candidate: pa.Table,
    rival: pa.Table,
    rival_name: str,
    settings: PublishSettings,
    *,
    trained_on: np.ndarray | None = None,
    evaluate_only: Collection[str] = (),
) -> dict[str, Any]:
    """The tables hold the same records in the same order. `trained_on` marks those that either model has seen."""
    readable = (candidate["tokens"].to_numpy() > 0) & (rival["tokens"].to_numpy() > 0)
    unseen = np.ones(len(candidate), bool) if trained_on is None else ~trained_on
    theirs = np.nan_to_num(rival["loss"].to_numpy(), nan=_WORST_LOSS, posinf=_WORST_LOSS)
    pairs = candidate.append_column("rival", pa.array(theirs)).filter(pa.array(readable & unseen))
    overall = _compare(of_sources(pairs, evaluate_only, inverted=True), settings.confidence)
    by_source = {name: _compare(of_sources(pairs, [name]), settings.confidence) for name in sources_in(pairs)}
    gate = {
        "rival": rival_name,
        "confidence": settings.confidence,
        **overall,
        "left_out": {"trained_on": int((~unseen).sum()), "unreadable": int((unseen & ~readable).sum())},
        "sources": by_source,
    }
    for each in by_source.values():
        each["is_judged"] = each["documents"] >= LEAST_IN_SOURCE
    outcome, reason = _judge(gate, summarize(of_sources(candidate, evaluate_only, inverted=True)), settings)
    return {"outcome": outcome, "reason": reason, **gate}


def interval(ours: np.ndarray, theirs: np.ndarray, confidence: float) -> list[float]:
    """Of the share of the loss that is saved. Both models get the same resamples of the documents."""
    random = np.random.default_rng(0)
    losses = np.stack([ours, theirs], axis=1)
    if len(losses) > _MOST_GROUPS:
        groups = np.array_split(random.permutation(losses), _MOST_GROUPS)
        losses = np.array([group.sum(0) for group in groups])
    draws = (random.integers(len(losses), size=(500, len(losses))) for _ in range(_RESAMPLES // 500))
    totals = np.concatenate([losses[each].sum(1) for each in draws])
    savings = 1 - totals[:, 0] / np.maximum(totals[:, 1], 1e-12)
    return np.quantile(savings, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()


def _compare(pairs: pa.Table, confidence: float) -> dict[str, Any]:
    ours, theirs, sizes = (pairs[name].to_numpy() for name in ("loss", "rival", "bytes"))
    if not (sizes.sum() and np.isfinite(ours).all()):
        return {
            "documents": len(pairs),
            **dict.fromkeys(("bits_per_byte", "rival_bits_per_byte", "saving", "interval")),
        }
    return {
        "documents": len(pairs),
        "bits_per_byte": float(ours.sum() / np.log(2) / sizes.sum()),
        "rival_bits_per_byte": float(theirs.sum() / np.log(2) / sizes.sum()),
        "saving": float(1 - ours.sum() / max(theirs.sum(), 1e-12)),
        "interval": interval(ours, theirs, confidence),
    }


def _judge(gate: dict[str, Any], figures: dict[str, Any], settings: PublishSettings) -> tuple[str, str]:
    rival, broken = gate["rival"], [each for each in gate["sources"].values() if each["saving"] is None]
    if broken or (figures["documents"] and figures["perplexity"] is None):
        return "failed", "its test loss is not finite"
    for name in ("bits_per_byte", "perplexity"):
        ceiling = getattr(settings, f"max_{name}")
        if ceiling and (figures[name] or 0) > ceiling:
            return "failed", f"its {name.replace('_', ' ')}, {figures[name]:.5g}, is above publish.max_{name}"
    if gate["documents"] < settings.min_documents:
        seen = gate["left_out"]["trained_on"]
        aside = f", beside {seen:,} that a model was trained on" if seen else ""
        return "inconclusive", (
            f"inconclusive: the gate needs {settings.min_documents} test documents and has {gate['documents']}{aside}. "
            "Add records, or raise split.test"
        )

    low, high = gate["interval"]
    facts = (
        f"{gate['bits_per_byte']:.4f} to {gate['rival_bits_per_byte']:.4f} bits per byte "
        f"(saving {gate['saving']:.1%}, {100 * settings.confidence:g}% interval {low:.1%} to {high:.1%})"
    )
    if low <= settings.margin:
        by = f" by publish.margin, {settings.margin:.1%}" if settings.margin else ""
        sure = " with confidence" if gate["saving"] > settings.margin else ""
        return "failed", f"it does not beat {rival}{by}{sure}: {facts}"
    verdict = f"it beats {rival}, {facts}" if low > 0 else f"it is within publish.margin of {rival}, {facts}"
    for name, each in gate["sources"].items():
        if -each["saving"] <= settings.max_regression or name in settings.ignore_sources:
            continue
        worse = f"on the source `{name}` it is {-each['saving']:.1%} worse"
        if not each["is_judged"]:
            verdict += f"; {worse}, but that has too few documents to judge by"
        elif each["interval"][1] < 0:
            return "failed", f"{worse} than {rival}, and publish.max_regression allows {settings.max_regression:.1%}"
    return "passed", verdict
