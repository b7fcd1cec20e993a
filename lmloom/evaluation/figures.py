"""From each document's score to the figures of a test set."""

from collections.abc import Collection, Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lmloom.evaluation.metrics import METRICS
from lmloom.evaluation.scores import of_sources, protocol_of, sources_in
from lmloom.stored.metrics import Figures, ModelFigures

LABELS = {name: metric.label for name, metric in METRICS.items()}


def shown(figures: Mapping[str, Any] | None, name: str) -> str:
    """A metric's figure as text."""
    value = (figures or {}).get(name)
    return "-" if value is None else format(value, ".2e" if value >= 1e9 else METRICS[name].format)


def summarize(scores: pa.Table) -> Figures:
    """Each figure is a total over a total, and never a mean over documents."""
    scores = scores.filter(pa.array(scores["tokens"].to_numpy() > 0))
    is_finite, figures = np.isfinite(scores["loss"].to_numpy().sum()), {}
    for name, metric in METRICS.items():
        total, weight = (each.sum() for each in metric.per_record(scores))
        figures[name] = metric.figure(float(total / weight)) if is_finite and weight else None
    return cast(Figures, {**figures, "scored_tokens": int(scores["tokens"].to_numpy().sum()), "documents": len(scores)})


def figures_of(scores: pa.Table, evaluate_only: Collection[str]) -> ModelFigures:
    """The figures for each source and overall, which is without the sources that are only evaluated."""
    by_source = {name: summarize(of_sources(scores, [name])) for name in sources_in(scores)}
    overall = summarize(of_sources(scores, evaluate_only, inverted=True))
    return {**overall, "sources": by_source, "protocol": protocol_of(scores)}
