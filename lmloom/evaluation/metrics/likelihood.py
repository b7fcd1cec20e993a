"""The metrics of how well a model predicts the test text, token by token."""

import math

import numpy as np
import pyarrow as pa

from lmloom.evaluation.metrics.metric import Arrays, Metric

_BYTE_NATS = math.log(256)  # What a byte costs a model that knows nothing.
_WORST_LOSS = 1e30  # Stands for a baseline's loss that is not finite.


def _columns(scores: pa.Table, score: str, weight: str, unit: float = 1) -> Arrays:
    return scores[score].to_numpy(), unit * scores[weight].to_numpy()


def _exp(nats: float) -> float:
    return math.exp(min(nats, 700))


def _fair_losses(candidate: pa.Table, baseline: pa.Table) -> Arrays:
    """Text that only one model skips or cannot spell costs that model what a blind guess would."""
    refused, lost = candidate["tokens"].to_numpy() == 0, candidate["lost"].to_numpy() - baseline["lost"].to_numpy()
    charge = _BYTE_NATS * lost + candidate["unscored"].to_numpy() - baseline["unscored"].to_numpy()
    theirs = np.nan_to_num(baseline["loss"].to_numpy(), nan=_WORST_LOSS, posinf=_WORST_LOSS)
    theirs = theirs + np.where(refused, 0, np.maximum(-charge, 0))
    ours = np.where(
        refused, _BYTE_NATS * candidate["bytes"].to_numpy(), candidate["loss"].to_numpy() + np.maximum(charge, 0)
    )
    return np.where(refused | (lost > 0), np.maximum(ours, theirs), ours), theirs


PERPLEXITY = Metric("Perplexity", ",.2f", lambda scores: _columns(scores, "loss", "tokens"), _exp)
WORD_PERPLEXITY = Metric("Word perplexity", ",.2f", lambda scores: _columns(scores, "loss", "words"), _exp)
TOKEN_ACCURACY = Metric("Token accuracy", ".1%", lambda scores: _columns(scores, "hits", "tokens"))
BITS_PER_BYTE = Metric(
    "Bits per byte", ".4f", lambda scores: _columns(scores, "loss", "bytes", math.log(2)), losses=_fair_losses
)
