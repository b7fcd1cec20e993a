"""Sets a new model's answers beside its baseline's, and finds the figures in which it has got worse."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmloom.evaluation import intervals, preference
from lmloom.evaluation.answers.tables import figure_names, scores_of
from lmloom.evaluation.metrics import label_of
from lmloom.params.answers import PREFERENCE
from lmloom.params.schema import PublishSettings
from lmloom.stored.registry import Gain

_DIGITS = 9  # Sums of scores that are equal differ after this many.


def gain_of(ours: np.ndarray, theirs: np.ndarray, groups: np.ndarray, confidence: float) -> Gain:
    """Compares the scores record by record. A group counts once, and with too few groups there is no interval."""
    numbers = np.unique(groups, return_inverse=True)[1]
    count = int(numbers.max()) + 1
    return Gain(
        records=len(ours),
        groups=count,
        new=float(ours.mean()),
        rival=float(theirs.mean()),
        gain=round(float((ours - theirs).mean()), _DIGITS),
        interval=_interval(ours - theirs, numbers, confidence) if count >= intervals.least_groups(confidence) else None,
    )


def _interval(differences: np.ndarray, groups: np.ndarray, confidence: float) -> list[float]:
    sizes, gains = np.bincount(groups).astype(float), np.bincount(groups, differences)
    order = np.lexsort((gains, sizes))  # So that the records' order changes no verdict.
    # If each record costs the baseline 1, and us 1 less our gain, then the share that we save is the mean gain.
    ends = intervals.interval((sizes - gains)[order], sizes[order], confidence) or []
    if not (2 * differences % 1).any():
        # Scores that are right or wrong can agree on every group, which leaves that interval no width. Yet a kind of
        # record on which the models differ may be too rare to be among the groups.
        rare, largest = intervals.rarest_visible(len(sizes), confidence), abs(gains / sizes).max() or 1
        ends += [(1 - rare) * differences.mean() + rare * each for each in (-largest, largest)]
    return [round(float(each), _DIGITS) for each in (min(ends), max(ends))]


class Gains:
    """Of each figure: `overall`, and for each source if that is not the same. A source's key is `FIGURE:SOURCE`."""

    def __init__(
        self, ours: pa.Table, theirs: pa.Table, seen: np.ndarray, evaluate_only: Collection[str], confidence: float
    ) -> None:
        """Begins with the figures in these tables, as `add` does."""
        self._evaluate_only, self._confidence = list(evaluate_only), confidence
        self.overall: dict[str, Gain] = {}
        self.by_length: dict[str, float] = {}
        """The gain in preference where the good answer is the `longer`, and where it is the `shorter`."""
        self._sources: dict[str, set[str]] = {}
        self._by_source: dict[str, Gain] = {}
        self.add(ours, theirs, seen)

    def add(self, ours: pa.Table, theirs: pa.Table, seen: np.ndarray) -> None:
        """Takes two tables of answers, or of scores with preferences, which hold the same records.

        Left out are the records that a model has `seen`, or that `theirs` cannot read.
        """
        sources = np.array(ours["source"].to_pylist())
        groups = np.array(pc.coalesce(ours["group"], ours["hash"]).to_pylist())

        def in_answers(a: np.ndarray, b: np.ndarray, own: np.ndarray) -> Gain:
            return gain_of(a[own], b[own], groups[own], self._confidence)

        def in_preference(own: np.ndarray) -> Gain | None:
            if not ((matches := preference.Matches.of(ours, own)) and matches.are_enough):
                return None
            return gain_of(matches.by_record(ours), matches.by_record(theirs), groups[matches.rows], self._confidence)

        for name in (each for each in figure_names(ours) if each in figure_names(theirs)):
            a, b = (scores_of(table, name).to_numpy() for table in (ours, theirs))
            scored = ~seen & np.array(theirs["answer"].is_valid()) & ~np.isnan(a + b)
            self._add(name, partial(in_answers, a, b), scored, sources)
        if preference.has_preferences(ours):
            scored = ~seen & preference.is_readable(theirs)
            self._add(PREFERENCE, in_preference, scored, sources)
            if matches := preference.Matches.of(ours, scored & ~np.isin(sources, self._evaluate_only)):
                self.by_length = dict(matches.gains_by_length(ours, theirs))

    def _add(
        self, name: str, gain_on: Callable[[np.ndarray], Gain | None], scored: np.ndarray, sources: np.ndarray
    ) -> None:
        overall = scored & ~np.isin(sources, self._evaluate_only)
        if overall.any() and (gain := gain_on(overall)):
            self.overall[name], self._sources[name] = gain, set(sources[overall])
        for source in np.unique(sources[scored]):
            if ((own := scored & (sources == source)) != overall).any() and (gain := gain_on(own)):
                self._by_source[f"{name}:{source}"] = gain

    def carried(self, before: dict[str, float]) -> dict[str, float]:
        """By how much the model is behind the best before it, if its baseline was behind by `before`."""
        found = (self.overall | self._by_source).items()
        return before | {key: max(round(before.get(key, 0.0) - each["gain"], _DIGITS), 0.0) for key, each in found}

    def losses(
        self, baseline: str, before: dict[str, float], settings: PublishSettings, deciding: str | None = None
    ) -> dict[str, str]:
        """A sentence for each figure that is clearly worse beyond its tolerance, counting the losses `before`.

        The loosest figures come first, since an answer that does not stop is seldom right. The `deciding` figure is
        left to the gate.
        """
        behind, found = self.carried(before), dict[str, str]()
        for key, each in (*reversed(self.overall.items()), *reversed(self._by_source.items())):
            (name, _, source), earlier = key.partition(":"), before.get(key, 0.0)
            is_ignored = ({source} if source else self._sources[name]) <= set(settings.ignore_sources)
            tolerance, setting = tolerance_of(name, settings)
            is_clear = each["gain"] < 0 and each["interval"] is not None and each["interval"][1] < earlier
            if is_clear and behind[key] > tolerance and key != deciding and not is_ignored:
                where = f"in `{name}`{f' on the source `{source}`' if source else ''}"
                than = "the best version so far" if earlier else baseline
                allowed = f"{setting} allows {100 * tolerance:g}: {in_words(name, each, settings.confidence)}"
                found.setdefault(name, f"{where} it is {100 * behind[key]:.1f} points worse than {than}, and {allowed}")
        return found


def tolerance_of(name: str, settings: PublishSettings) -> tuple[float, str]:
    """By how much a figure may get worse, and the setting that says so."""
    if name in settings.tolerances:
        return settings.tolerances[name], f"publish.tolerances.{name}"
    return settings.max_regression, "publish.max_regression"


def in_words(name: str, gain: Gain, confidence: float) -> str:
    """Such as `accuracy 78.0% against 71.0% (+7.0, 95% interval +3.0 to +11.0)`."""
    return f"{lower_label(name)} {gain['new']:.1%} against {gain['rival']:.1%} ({in_points(gain, confidence, 1)})"


def in_points(gain: Gain, confidence: float, digits: int = 0) -> str:
    middle, *ends = (f"{100 * each:+z.{digits}f}" for each in (gain["gain"], *(gain["interval"] or ())))
    return f"{middle}, {100 * confidence:g}% interval {' to '.join(ends)}" if ends else middle


def lower_label(name: str) -> str:
    """A figure's label, for the middle of a sentence."""
    label = label_of(name)
    return label if label == name else label[0].lower() + label[1:]
