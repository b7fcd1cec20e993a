"""Sets a model against a baseline: the gate on today's test records, and the continuity check on the baseline's own."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmloom.evaluation import continuity, exported, gate, preference
from lmloom.evaluation.ancestry import NO_KEYS, Ancestry
from lmloom.evaluation.answers.gains import Gains
from lmloom.evaluation.answers.tables import judge_fault
from lmloom.evaluation.comparison import paired, with_loss
from lmloom.evaluation.scores import ScoreTables
from lmloom.params.answers import LOSS
from lmloom.params.schema import PublishSettings
from lmloom.stored.metrics import ExportFigures, IngestMetrics
from lmloom.stored.registry import Carried, Gate, Lineage
from lmloom.stored.snapshot import Settings


class Sources(NamedTuple):
    """The sources that a model was judged on."""

    sizes: dict[str, int]
    """How many records each source had."""
    evaluate_only: Collection[str]

    @classmethod
    def of(cls, settings: dict[str, Settings], ingested: IngestMetrics) -> "Sources":
        sizes = {name: each["kept"] for name, each in ingested["sources"].items()}
        return cls(sizes, [name for name, each in settings.items() if each.get("evaluate_only")])


def sources_of(lineage: Lineage) -> Sources:
    return Sources.of(lineage["params"]["sources"], lineage["metrics"]["ingest"])


class Baseline(NamedTuple):
    """The model to beat."""

    name: str
    scores: pa.Table
    answers: pa.Table | None
    trained: np.ndarray = NO_KEYS
    """The keys of the records that it has seen."""
    carried: Carried = gate.NO_LOSSES
    must_go: bool = False
    """It has learnt from forgotten records, so a model that is as good replaces it."""


@dataclass
class Judgement:
    gate: Gate
    gains: Gains | None
    doubts: list[str] = field(default_factory=list)
    """Why only a person can decide."""
    setbacks: list[str] = field(default_factory=list)
    """What the continuity check has found against the model."""
    carried: Carried | None = None


@dataclass(frozen=True)
class Contest:
    """A model's scores, with all that it is judged by."""

    scores: ScoreTables
    sources: Sources
    ancestry: Ancestry
    settings: PublishSettings
    exports: dict[str, ExportFigures] = field(default_factory=dict)

    def today(self, baseline: Baseline) -> Judgement:
        """Asks the gate about today's test records."""
        model, ours, guards, gains = self.scores.model, self.scores.model_answers, self.sources.evaluate_only, None
        trained_on = self.ancestry.has_seen(model, baseline.trained)
        if preference.has_preferences(model):
            gains = Gains(model, baseline.scores, trained_on, guards, self.settings.confidence)
        if ours is not None and baseline.answers is not None:
            answers = ours, baseline.answers, self.ancestry.has_seen(ours, baseline.trained)
            if gains:
                gains.add(*answers)
            else:
                gains = Gains(*answers, guards, self.settings.confidence)
        decided = gate.decide(
            model,
            baseline.scores,
            baseline.name,
            self.settings,
            trained_on=trained_on,
            evaluate_only=guards,
            gains=gains,
            carried=baseline.carried,
            may_tie=baseline.must_go,
            unguarded=self._unguarded(self.sources),
        )
        if fault := judge_fault(ours):
            decided |= {"outcome": "inconclusive", "reason": f"inconclusive: {fault} The next run asks the judge again"}
        lost, unshown = exported.check(self.exports, self.scores, self.settings)
        if lost and decided["outcome"] != "failed":
            decided |= {"outcome": "failed", "reason": lost}
        documents = dict.fromkeys(guards, 0)
        documents |= {each: found["documents"] for each, found in decided["sources"].items() if each in guards}
        doubts = [*gate.too_small(documents, self.settings), *unshown] if decided["outcome"] == "passed" else []
        return Judgement(decided, gains, doubts)

    def today_and_then(self, baseline: Baseline, then: Sources) -> Judgement:
        """Also checks that the model holds up on the test records and the sources that the baseline was judged on."""
        found, scores, carried = self.today(baseline), self.scores, baseline.carried

        def unseen(ours: pa.Table, theirs: pa.Table) -> pa.Table:
            return paired(ours, theirs, self.ancestry.has_seen(ours, baseline.trained)).table

        now = unseen(scores.model, baseline.scores)
        has_earlier = scores.model_earlier is not None
        earlier = unseen(scores.model_earlier, scores.production_earlier) if has_earlier else now.slice(0, 0)
        data = continuity.Data(earlier, *then), continuity.Data(now, *self.sources)
        unguarded = self._unguarded(then)
        checked = continuity.check(*data, baseline.name, carried["sources"], self.settings, unguarded)
        if unguarded and has_earlier and preference.has_preferences(scores.model_earlier):
            seen = self.ancestry.has_seen(scores.model_earlier, baseline.trained)
            gains = Gains(
                scores.model_earlier, scores.production_earlier, seen, then.evaluate_only, self.settings.confidence
            )
            checked.losses += continuity.lost_preferences(gains, baseline.name, self.settings)
        found.gate["earlier_records"] = checked.sources
        found.setbacks = checked.changes or (checked.losses if found.gate["outcome"] == "passed" else [])
        found.carried = {
            "overall": 0.0 if unguarded else with_loss(carried["overall"], found.gate["saving"] or 0),
            "sources": checked.carried,
            "answers": found.gains.carried(carried.get("answers", {})) if found.gains else carried.get("answers", {}),
        }
        return found

    def _unguarded(self, sources: Sources) -> set[str]:
        """Those of the sources whose loss may rise by any amount."""
        guards = {*sources.evaluate_only, *self.sources.evaluate_only}
        is_by_loss = self.settings.decide_by == LOSS
        return set() if is_by_loss else preference.trained_sources(self.scores.model, sources.sizes, guards)
