"""The last word on a new model: the gate and the continuity check, weighed with what people have decided."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from lmloom.base.errors import UserError
from lmloom.evaluation import exported, gate, preference
from lmloom.evaluation.ancestry import has_learnt
from lmloom.evaluation.answers.tables import by_constant_answer, figure_names, judge_fault, with_scores
from lmloom.evaluation.contest import Baseline, Contest, Judgement, sources_of
from lmloom.evaluation.scores import figures_of, summarize
from lmloom.registry import approval, pointer
from lmloom.registry.versions import Damaged, Versions, weights_of
from lmloom.stored.checkout import Checkout
from lmloom.stored.registry import Carried, GateOutcome, Lineage, Pointer, ProductionFigures, Verdict

_NO_REGISTRY = (
    "the project's dvc.lock shows that a version has been published before, but this clone does not have that "
    "registry, so the model in production is unknown. Set `registry` to a place that the team shares"
)
_INHERITED = "it descends from a model that was trained on forgotten records, so set model.base to another model"
_WOULD_HAVE = {
    "passed": "promoted it",
    "held": "asked a person",
    "failed": "declined it",
    "inconclusive": "declined it",
}


class Assessment(NamedTuple):
    """What the comparison alone says, before `publish.promote` and rollbacks are weighed in."""

    outcome: GateOutcome
    reason: str
    judgement: Judgement | None = None
    production: ProductionFigures | None = None

    @classmethod
    def of(cls, found: Judgement) -> "Assessment":
        doubts = "; ".join([*found.doubts, *found.setbacks])
        return cls("held", doubts, found) if doubts else cls(found.gate["outcome"], found.gate["reason"], found)


@dataclass(frozen=True)
class Candidate:
    """A new model, and where it comes from."""

    contest: Contest
    versions: Versions
    lineage: Lineage
    checkout: Checkout

    def against_base(self) -> Assessment:
        """For the first model to reach production."""
        scores, by_accuracy = self.contest.scores, self.contest.settings.decide_by == "exact_match"
        model, base = scores.model, scores.base
        if self.checkout["lacks_registry"]:
            return Assessment("held", _NO_REGISTRY)
        if base is not None and (summarize(base)["documents"] or not summarize(model)["documents"]):
            return Assessment.of(self.contest.today(Baseline("its base", base, scores.base_answers)))
        name = "a constant answer" if by_accuracy else "a uniform guess"
        found = self.contest.today(Baseline(name, *self._uniform(by_accuracy)))
        if self.lineage["base"] and Assessment.of(found).outcome == "passed":
            found.doubts.append("its base cannot be scored, so nothing shows that training has improved it")
        return Assessment.of(found)

    def against(self, current: Pointer) -> Assessment:
        """Evaluate has scored the version in production, or has said why it could not."""
        try:
            return self._against(current)
        except (Damaged, UserError) as error:
            cause = f"it cannot be compared with version {current['version']}, which is in production. {error}"
            return Assessment("held", cause.rstrip("."))

    def as_other_export(self, current: Pointer) -> Assessment:
        """For a version with production's own weights, which need not be better. Only its exported files are judged."""
        lost, doubts = exported.check(self.contest.exports, self.contest.scores, self.contest.settings)
        if lost or doubts:
            return Assessment("failed" if lost else "held", lost or "; ".join(doubts))
        return Assessment("passed", f"it has the weights of version {current['version']}, and other exported files")

    def _against(self, current: Pointer) -> Assessment:
        scores, ancestry, number = self.contest.scores, self.contest.ancestry, current["version"]
        if scores.production is None:
            raise UserError(scores.production_fault or "")
        name, theirs = f"version {number}", ancestry.seen_by(self.versions, number)
        must_go = has_learnt(theirs, ancestry.forgotten)
        baseline = Baseline(
            name, scores.production, scores.production_answers, theirs, self.carried_by(current), must_go
        )
        found = self.contest.today_and_then(baseline, sources_of(self.versions.manifest(number)))
        outcome, reason, *_ = Assessment.of(found)
        if must_go:
            cause = f"{name} has learnt from forgotten records"
            if outcome == "passed":
                reason = f"{cause}, so this version replaces it: {reason}"
            else:
                outcome = "held"
                reason = (
                    f"{cause} and is still in production, since the new version is not shown to be as good: {reason}"
                )
        figures = figures_of(scores.production, scores.production_answers, self.contest.sources.evaluate_only)
        return Assessment(outcome, reason, found, {"version": number, **figures})

    def carried_by(self, current: Pointer) -> Carried:
        """A promotion by hand starts the count afresh, and an approval does not."""
        verdict = self.versions.verdict(current["version"]) if pointer.is_by_verdict(current) else None
        return (verdict.get("carried") if verdict else None) or gate.NO_LOSSES

    def _uniform(self, by_accuracy: bool) -> tuple[pa.Table, pa.Table | None]:
        """What a model with no base must beat: every token as likely as any other, and no answer of any worth.

        Where accuracy decides, it must beat always giving the commonest answer.
        """
        model, answers = self.contest.scores.model, self.contest.scores.model_answers
        losses = pa.array(model["tokens"].to_numpy() * math.log(self.lineage["metrics"]["tokenize"]["vocab_size"]))
        if answers is not None:
            for name in figure_names(answers):
                is_constant = by_accuracy and name == "exact_match"
                scores = by_constant_answer(answers) if is_constant else [False] * len(answers)
                answers = with_scores(answers, name, scores)
        return preference.indifferent(model.set_column(model.schema.get_field_index("loss"), "loss", losses)), answers


def verdict_on(number: int, identity: str, candidate: Candidate) -> tuple[Verdict, Pointer | None]:
    """Returns the verdict on this version, and the state of production that the verdict holds for."""
    policy, scores, why = candidate.contest.settings.promote, candidate.contest.scores, candidate.checkout["experiment"]
    never = f"this run is an experiment, since {why}" if why else "publish.promote is `never` for this run"
    try:
        current = pointer.production(candidate.versions)
    except pointer.Lost as error:
        return _verdict("failed", never) if policy == "never" else _verdict("held", str(error)), None
    if current and current["version"] == number:
        return _in_production(current, candidate), current

    serving = current["history"][-1]["identity"] if current else None
    has_same_weights = bool(serving and weights_of(serving) == weights_of(identity))
    is_outdated = bool(serving and serving != scores.production_identity and not has_same_weights)
    if is_outdated:
        outcome, reason, found, production = Assessment("held", "")
    elif current and has_same_weights:
        outcome, reason, found, production = candidate.as_other_export(current)
    else:
        outcome, reason, found, production = candidate.against(current) if current else candidate.against_base()
    if policy == "never":
        outcome, reason = "failed", never + (reason and f". The gate would have {_WOULD_HAVE[outcome]}: {reason}")
    elif pointer.was_withdrawn(current, identity):
        outcome, reason = "failed", f"it was rolled back. Only `lmloom models promote {number}` brings it back"
    elif rejection := candidate.versions.index().get("rejected", {}).get(identity):
        outcome, reason = "failed", f"it was {approval.in_words(rejection)}"
    elif policy == "always":
        outcome, reason = "passed", "publish.promote is `always`"
    elif is_outdated:
        reason = (
            f"the evaluate stage has not scored version {pointer.version_of(current)}, which is in production now. "
            "Run again"
        )
        return _verdict("failed", reason) | {"outdated": True}, current
    if outcome == "passed" and candidate.contest.ancestry.is_affected:
        outcome, reason = "held", f"{_INHERITED}. The run would have promoted it: {reason}"
    if outcome == "passed" and not has_same_weights and (twin := _turned_down(identity, candidate.versions, current)):
        cause = f"it has the weights of version {twin}, which a person has turned down"
        outcome, reason = "held", f"{cause}. The run would have promoted it: {reason}"
    awaits_approval = outcome == "passed" and policy == "approve"
    if outcome == "passed" and pointer.awaits_person(current):
        outcome, reason = "held", f"there has been a rollback. The run would have promoted it: {reason}"
    elif awaits_approval:
        outcome, reason = "held", f"it has passed the gate, and needs approval: {reason}"
    verdict = _verdict(outcome, reason) | {"gate": found.gate if found else None, "production": production}
    if awaits_approval:
        verdict["awaits_approval"] = approval.standing_of(current)
    if judge_fault(scores.model_answers) and policy != "always":
        verdict["lacks_judge"] = True
    has_passed = awaits_approval or (policy == "gate" and outcome == "passed")
    carried = candidate.carried_by(current) if current and has_same_weights else found.carried if found else None
    return verdict | {"carried": carried if has_passed else None}, current


def _turned_down(identity: str, versions: Versions, current: Pointer | None) -> int | None:
    """A version with these weights that a person has rejected or rolled back. Other exported files do not undo that."""
    known = versions.index()
    twins = ((other, number) for other, number in known["numbers"].items() if weights_of(other) == weights_of(identity))
    rejected = known.get("rejected", {})
    return next((number for other, number in twins if other in rejected or pointer.was_withdrawn(current, other)), None)


def _in_production(current: Pointer, candidate: Candidate) -> Verdict:
    """A retry repeats the verdict that has just put the version there. Any older comparison is not about today."""
    versions, number = candidate.versions, current["version"]
    before = versions.verdict(number)
    if before and before["promoted"] and pointer.is_by_verdict(current) and versions.has(number):
        stored = versions.manifest(number)["metrics"]["evaluate"]["protocol"]
        if stored == candidate.lineage["metrics"]["evaluate"]["protocol"]:
            return _verdict("passed", current["reason"]) | before
    verdict = _verdict("passed", "it was in production already")
    return verdict | {"carried": before.get("carried") if before else None}


def _verdict(outcome: GateOutcome, reason: str) -> Verdict:
    return Verdict(
        promoted=outcome == "passed", held=outcome == "held", reason=reason, gate=None, production=None, carried=None
    )
