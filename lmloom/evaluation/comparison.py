"""Sets a new model's losses beside its baseline's, record by record, and says how much it saves."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmloom.evaluation import intervals
from lmloom.evaluation.likelihood import fair_losses
from lmloom.evaluation.preference import has_reference
from lmloom.evaluation.scores import of_sources
from lmloom.params.answers import LOSS
from lmloom.stored.registry import LossComparison

_FEW_GROUPS = 10


@dataclass(frozen=True)
class Paired:
    table: pa.Table
    """A row for each record that counts, with the candidate's `loss`, the `baseline`'s, and their `weight`."""
    trained_on: int
    unreadable: int
    """Left out, because the baseline cannot read them."""
    refused: int
    """Counted against the candidate, which alone cannot read them."""


def paired(candidate: pa.Table, baseline: pa.Table, trained_on: np.ndarray | None = None) -> Paired:
    """The tables hold the same records in the same order. `trained_on` marks those that either model has seen."""
    ours, theirs = fair_losses(candidate, baseline)
    unseen = np.ones(len(candidate), bool) if trained_on is None else ~trained_on
    readable, refused = baseline["tokens"].to_numpy() > 0, candidate["tokens"].to_numpy() == 0
    columns = {name: candidate[name] for name in ("source", "hash")}
    columns["group"] = pc.coalesce(candidate["group"], candidate["hash"])
    columns["weight"] = np.log(2) * candidate["bytes"].to_numpy()  # Nats over this are bits per byte.
    counted = unseen & readable
    counts = (int(each.sum()) for each in (~unseen, unseen & ~readable & has_reference(candidate), counted & refused))
    return Paired(pa.table(columns | {"loss": ours, "baseline": theirs}).filter(pa.array(counted)), *counts)


def compare(pairs: pa.Table, confidence: float) -> LossComparison:
    """Documents of one group, and copies of one document, rise and fall together. So each group counts once."""
    ours, theirs = _by_group(pairs)
    loss, baseline, weight = (float(pairs[name].to_numpy().sum()) for name in ("loss", "baseline", "weight"))
    can_compare = weight and np.isfinite(loss)
    return cast(
        LossComparison,
        {
            "documents": len(pairs),
            "groups": len(ours),
            LOSS: loss / weight if can_compare else None,
            f"rival_{LOSS}": baseline / weight if can_compare else None,
            "saving": intervals.saving(ours, theirs) if can_compare else None,
            "interval": intervals.interval(ours, theirs, confidence) if can_compare else None,
        },
    )


def is_clearly_worse(pairs: pa.Table, sources: Collection[str], confidence: float, carried: float = 0.0) -> bool:
    """Whether chance cannot explain the loss on these sources. A small source is judged by the scatter in the others.

    `carried` is a loss from earlier promotions, which adds to today's.
    """
    ours, theirs = _by_group(of_sources(pairs, sources))
    ours = ours * (1 + carried)
    if (found := intervals.interval(ours, theirs, confidence)) and found[1] < 0:
        return True
    others = intervals.savings_of(*_by_group(of_sources(pairs, sources, inverted=True)))
    return len(ours) < _FEW_GROUPS and intervals.stand_out(intervals.savings_of(ours, theirs), others, confidence)


def with_loss(carried: float, saving: float) -> float:
    """The share by which a model is behind the best before it, if its baseline was behind by `carried`."""
    return max((1 + carried) * (1 - saving) - 1, 0.0)


def _by_group(pairs: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    groups = pairs["group"].combine_chunks().dictionary_encode().indices.to_numpy()
    return np.bincount(groups, pairs["loss"].to_numpy()), np.bincount(groups, pairs["baseline"].to_numpy())
