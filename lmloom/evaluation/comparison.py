"""Sets two models' scores side by side, so that neither gains from what it leaves out."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmloom.evaluation import intervals
from lmloom.evaluation.figures import of_sources

_BYTE_NATS = math.log(256)  # What a byte costs a model that knows nothing.
_WORST_LOSS = 1e30  # Stands for a rival's loss that is not finite.
_FEW_GROUPS = 10


@dataclass(frozen=True)
class Paired:
    table: pa.Table
    """A row for each record that counts, with the candidate's `loss` and the rival's as `rival`."""
    trained_on: int
    unreadable: int
    """Left out, because the rival cannot read them."""
    refused: int
    """Counted against the candidate, which alone cannot read them."""


def paired(candidate: pa.Table, rival: pa.Table, trained_on: np.ndarray | None = None) -> Paired:
    """The tables hold the same records in the same order. `trained_on` marks those that either model has seen."""
    unseen = np.ones(len(candidate), bool) if trained_on is None else ~trained_on
    readable, refused = rival["tokens"].to_numpy() > 0, candidate["tokens"].to_numpy() == 0
    lost = candidate["lost"].to_numpy() - rival["lost"].to_numpy()
    # Text that only one model skips or cannot spell costs that model what a blind guess would.
    charge = _BYTE_NATS * lost + candidate["unscored"].to_numpy() - rival["unscored"].to_numpy()
    theirs = np.nan_to_num(rival["loss"].to_numpy(), nan=_WORST_LOSS, posinf=_WORST_LOSS)
    theirs = theirs + np.where(refused, 0, np.maximum(-charge, 0))
    ours = np.where(
        refused, _BYTE_NATS * candidate["bytes"].to_numpy(), candidate["loss"].to_numpy() + np.maximum(charge, 0)
    )
    ours = np.where(refused | (lost > 0), np.maximum(ours, theirs), ours)
    columns = {name: candidate[name] for name in ("source", "hash", "bytes")}
    columns |= {"group": pc.coalesce(candidate["group"], candidate["hash"]), "loss": ours, "rival": theirs}
    counted = unseen & readable
    counts = (int(each.sum()) for each in (~unseen, unseen & ~readable, counted & refused))
    return Paired(pa.table(columns).filter(pa.array(counted)), *counts)


def compare(pairs: pa.Table, confidence: float) -> dict[str, Any]:
    """Documents of one group, and copies of one document, rise and fall together. So each group counts once."""
    ours, theirs = _by_group(pairs)
    counts, bits = {"documents": len(pairs), "groups": len(ours)}, math.log(2) * pairs["bytes"].to_numpy().sum()
    if not (bits and np.isfinite(ours).all()):
        return counts | dict.fromkeys(("bits_per_byte", "rival_bits_per_byte", "saving", "interval"))
    return {
        **counts,
        "bits_per_byte": float(ours.sum() / bits),
        "rival_bits_per_byte": float(theirs.sum() / bits),
        "saving": intervals.saving(ours, theirs),
        "interval": intervals.interval(ours, theirs, confidence),
    }


def is_clearly_worse(pairs: pa.Table, source: str, confidence: float, carried: float = 0.0) -> bool:
    """`carried` is a loss from earlier promotions, which adds to this one. A small source is judged by the others."""
    ours, theirs = _by_group(of_sources(pairs, [source]))
    ours = ours * (1 + carried)
    if (found := intervals.interval(ours, theirs, confidence)) and found[1] < 0:
        return True
    others = _savings(*_by_group(of_sources(pairs, [source], inverted=True)))
    return len(ours) < _FEW_GROUPS and intervals.stand_out(_savings(ours, theirs), others, confidence)


def with_loss(carried: float, saving: float) -> float:
    """The share by which a model is behind the best before it, if its rival was behind by `carried`."""
    return max((1 + carried) * (1 - saving) - 1, 0.0)


def _by_group(pairs: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    groups = pairs["group"].combine_chunks().dictionary_encode().indices.to_numpy()
    return np.bincount(groups, pairs["loss"].to_numpy()), np.bincount(groups, pairs["rival"].to_numpy())


def _savings(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return 1 - ours / np.maximum(theirs, 1e-12)
