"""How sure we can be that one model's loss is lower than another's on the same test documents."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

_SUBSETS = 4096
_MOST_GROUPS = 500  # More are summed into this many at random, which hardly changes the interval.
_UNSEEN_SKEW = 1.0  # Real losses are skewed, and a small sample often lacks the outliers that would show it.
_TINY = 1e-12


def savings_of(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The share of each of their losses that we save."""
    return 1 - ours / np.maximum(theirs, _TINY)


def saving(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(savings_of(ours.sum(), theirs.sum()))


def interval(ours: np.ndarray, theirs: np.ndarray, confidence: float) -> list[float] | None:
    """Of the saving, from the two losses on each independent group of documents. None for a single group.

    It spans two intervals. The first is exact for any number and size of groups, if neither model is the one with
    the rare large losses. The second allows for a model that is.
    """
    if len(ours) < 2:
        return None
    tail = (1 + confidence) / 2
    if len(ours) < least_groups(confidence):  # Too few for the exact interval, so Student's t has to do.
        ends = _by_skew(ours, theirs, np.quantile(np.random.default_rng(0).standard_t(len(ours) - 1, 100_000), tail))
    else:
        ends = [*_by_sign_flips(ours, theirs, confidence), *_by_skew(ours, theirs, NormalDist().inv_cdf(tail))]
    return [float(min(ends)), float(max(ends))]


def least_groups(confidence: float) -> int:
    """The fewest for which winning on every one is not explained by chance."""
    return math.ceil(-math.log2((1 - confidence) / 2))


def rarest_visible(groups: int, confidence: float) -> float:
    """A loss on a smaller share of the groups may well be missing from this many altogether."""
    return 1 - ((1 - confidence) / 2) ** (1 / groups)


def stand_out(savings: np.ndarray, others: np.ndarray, confidence: float) -> bool:
    """Whether a few groups' savings lie further below zero than the scatter among other groups explains.

    Each is ranked among the others, and the ranks are combined by Stouffer's method.
    """
    if not len(others):
        return False
    scatter, normal = np.sort(others - np.median(others)), NormalDist()
    ranks = (np.searchsorted(scatter, savings, side="right") + 0.5) / (len(scatter) + 1)
    return sum(map(normal.inv_cdf, ranks)) / math.sqrt(len(savings)) < normal.inv_cdf((1 - confidence) / 2)


def _by_sign_flips(ours: np.ndarray, theirs: np.ndarray, confidence: float) -> tuple[float, float]:
    """The savings that a paired permutation test does not reject, which are quantiles of the saving on subsets."""
    losses = np.stack([ours, theirs], axis=1)
    if len(losses) > _MOST_GROUPS:
        starts = np.arange(_MOST_GROUPS) * len(losses) // _MOST_GROUPS
        losses = np.add.reduceat(np.random.default_rng(0).permutation(losses), starts)
    subsets = _subsets(len(losses))
    totals = subsets @ losses
    savings = np.sort(savings_of(totals[:, 0], totals[:, 1]))
    tail = int((len(subsets) + 1) * (1 - confidence) / 2)  # The empty subset counts in each tail.
    return savings[tail - 1], savings[-tail]


@lru_cache(maxsize=4)
def _subsets(size: int) -> np.ndarray:
    """A row of zeros and ones for each subset but the empty one, or for a fixed sample of them."""
    if 2**size <= _SUBSETS:
        return (np.arange(1, 2**size)[:, None] >> np.arange(size) & 1).astype(float)
    drawn = np.random.default_rng(0).integers(2, size=(_SUBSETS, size))
    return drawn[drawn.any(axis=1)].astype(float)


def _by_skew(ours: np.ndarray, theirs: np.ndarray, z: float) -> list[float]:
    """A score interval, like Wilson's for a rate: it reaches further on the side where the outliers are."""
    middle = saving(ours, theirs)
    # How far each group moves the saving, as the jackknife measures it.
    pulls = ((1 - middle) * theirs - ours) / np.maximum(theirs.sum() - theirs, _TINY)
    if not (variance := (pulls**2).sum()):
        return [middle, middle]
    seen, unseen = (pulls**3).sum() / variance, _UNSEEN_SKEW * math.sqrt(variance / len(pulls))
    down, up = z**2 / 2 * (seen - unseen), z**2 / 2 * (seen + unseen)
    return [middle + down - math.sqrt(z**2 * variance + down**2), middle + up + math.sqrt(z**2 * variance + up**2)]
