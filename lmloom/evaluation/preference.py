"""The figure `preference`: how much likelier a model finds the good test answers than the bad ones.

Each answer has its bits per byte, without the token that ends it. That needs no reference model and no common
tokenizer, and it does not fall with an answer's length as a summed log-probability does. A good and a bad answer then
score 1 / (1 + 2 ^ (good bits - bad bits)), which is the good answer's share of their two probabilities for a byte.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = ("good_bits", "good_bytes", "bad_bits", "bad_bytes")
"""Further columns of a table of scores. They are null for a record without such an answer, and bits are NaN for an
answer that the model cannot read."""
LEAST_ANSWERS = 5
"""Of each kind, if the answers do not come in pairs. With fewer, an interval would rest on a few answers' luck."""
_PARTNERS = 32
_LEAST_OF_A_LENGTH = 3


class Matches(NamedTuple):
    """Which good answers are set against which bad ones, as rows of a table. Each record's own matches weigh 1."""

    good: np.ndarray
    bad: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    """The records that take part."""

    @classmethod
    def of(cls, scores: pa.Table, counted: np.ndarray) -> "Matches | None":
        """A pair is a match. An answer that stands alone meets some answers of the other kind, each in its turn."""
        has_good, has_bad = (counted & np.array(scores[f"{kind}_bytes"].is_valid()) for kind in ("good", "bad"))
        if not (has_good.any() and has_bad.any()):
            return None
        by_hash, pairs = pc.sort_indices(scores["hash"]).to_numpy().astype(np.int64), np.flatnonzero(has_good & has_bad)
        parts = [(pairs, pairs, np.ones(len(pairs)))]
        for own, other in ((has_good, has_bad), (has_bad, has_good)):
            alone, partners = by_hash[(own & ~other)[by_hash]], by_hash[other[by_hash]]
            count = min(_PARTNERS, len(partners))
            sides = np.repeat(alone, count), partners[np.arange(len(alone) * count) % len(partners)]
            good, bad = sides if own is has_good else sides[::-1]
            parts.append((good, bad, np.full(len(good), 1 / count)))
        good, bad, weights = (np.concatenate(each) for each in zip(*parts, strict=True))
        return cls(good, bad, weights, np.flatnonzero(has_good | has_bad))

    @property
    def are_enough(self) -> bool:
        return bool((self.good == self.bad).all()) or _distinct(self.good, self.bad) >= LEAST_ANSWERS

    def shares(self, scores: pa.Table) -> np.ndarray:
        """Each match's score. It is 0 if the model cannot read one of the answers."""
        lead = scores["bad_bits"].to_numpy()[self.bad] - scores["good_bits"].to_numpy()[self.good]
        return np.nan_to_num(0.5 + 0.5 * np.tanh(lead * np.log(2) / 2))

    def by_record(self, scores: pa.Table) -> np.ndarray:
        """Values for `rows` whose mean is the figure, and whose scatter is its uncertainty.

        A pair's value is its score. An answer that stands alone is also answerable for the matches that it is a
        partner in, so that a few bad answers among many good ones do not pass for many independent records.
        """
        shares = self.shares(scores)
        mean, is_apart = np.average(shares, weights=self.weights), self.good != self.bad
        pulls = self.weights * (shares - mean)
        sums = sum(
            np.bincount(rows, each, len(scores)) for rows, each in ((self.good, pulls), (self.bad, pulls * is_apart))
        )
        own = np.asarray(sums)[self.rows]
        return mean + own - own.mean()

    def gains_by_length(self, ours: pa.Table, theirs: pa.Table) -> Iterator[tuple[str, float]]:
        """The gain where the good answer is the `longer`, and where it is the `shorter`, given enough of such."""
        longer = ours["good_bytes"].to_numpy()[self.good] - ours["bad_bytes"].to_numpy()[self.bad]
        gains = self.shares(ours) - self.shares(theirs)
        for name, own in {"longer": longer > 0, "shorter": longer < 0}.items():
            if _distinct(self.good[own], self.bad[own]) >= _LEAST_OF_A_LENGTH:
                yield name, float(np.average(gains[own], weights=self.weights[own]))


def has_preferences(scores: pa.Table) -> bool:
    return COLUMNS[0] in scores.column_names


def figure_of(scores: pa.Table) -> float | None:
    matches = Matches.of(scores, np.ones(len(scores), bool)) if has_preferences(scores) else None
    return matches and float(matches.by_record(scores).mean())


def is_readable(scores: pa.Table) -> np.ndarray:
    """Whether the model has a finite score for each of a record's answers."""
    return np.isfinite(sum(scores[name].fill_null(0).to_numpy() for name in COLUMNS))


def has_reference(scores: pa.Table) -> np.ndarray:
    """False for a record whose only answer is bad. It has no loss, which is how well a model writes good answers."""
    if not has_preferences(scores):
        return np.ones(len(scores), bool)
    return np.array(pc.or_(scores["good_bytes"].is_valid(), scores["bad_bytes"].is_null()), bool)


def trained_sources(scores: pa.Table, sources: Collection[str], evaluate_only: Collection[str]) -> set[str]:
    """Those of the `sources` on which a model that has learnt from preferences may have a higher loss.

    Such training lowers the probability of the good answers too, as a rule. Only the answers' metrics show harm.
    """
    if not has_preferences(scores):
        return set()
    judged = scores.filter(pc.or_(scores["good_bytes"].is_valid(), scores["bad_bytes"].is_valid()))
    has_learnt = not set(judged["source"].unique().to_pylist()) <= set(evaluate_only)
    return set(sources) - set(evaluate_only) if has_learnt else set()


def indifferent(scores: pa.Table) -> pa.Table:
    """The scores of a model that finds every answer as likely as any other."""
    for name in COLUMNS[::2] if has_preferences(scores) else ():
        zeros = pc.if_else(scores[name].is_valid(), 0.0, pa.scalar(None, pa.float64()))
        scores = scores.set_column(scores.schema.get_field_index(name), name, zeros)
    return scores


def _distinct(good: np.ndarray, bad: np.ndarray) -> int:
    return min(len(np.unique(good)), len(np.unique(bad)))
