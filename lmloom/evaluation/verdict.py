"""The last word on a new model: the judgement, weighed with `publish.promote` and with what people have decided."""

from lmloom.evaluation.judging import Judge, Judgement
from lmloom.registry import pointer
from lmloom.stored.registry import Pointer
from lmloom.stored.verdicts import Outcome, Verdict

_NEVER = "publish.promote is `never`, as it is for every experiment that does not set it"


def verdict_on(number: int, identity: str, judge: Judge) -> tuple[Verdict, Pointer | None]:
    """Returns the verdict on this version, and the state of production that the verdict holds for."""
    policy = judge.settings.promote
    try:
        current = pointer.production(judge.versions)
    except pointer.Lost as error:
        return _verdict("failed", _NEVER) if policy == "never" else _verdict("held", str(error)), None
    if current and current["version"] == number:
        return _in_production(current, judge), current

    is_outdated = bool(current and current["history"][-1]["identity"] != judge.scores.production_identity)
    found = Judgement() if is_outdated else judge.against(current) if current else judge.against_base()
    outcome, reason = found.outcome()
    if policy == "never":
        outcome, reason = "failed", _NEVER
    elif pointer.was_withdrawn(current, identity):
        outcome, reason = "failed", f"it was rolled back. Only `lmloom models promote {number}` brings it back"
    elif policy == "always":
        outcome, reason = "passed", "publish.promote is `always`"
    elif is_outdated:
        reason = f"evaluate has not scored version {pointer.version_of(current)}, which is in production now. Run again"
        return _verdict("failed", reason) | {"outdated": True}, current
    if outcome == "passed" and pointer.awaits_person(current):
        outcome, reason = "held", f"there has been a rollback. The run would have promoted it: {reason}"
    verdict = _verdict(outcome, reason) | {"gate": found.gate, "production": found.production}
    return verdict | {"carried": found.carried if policy == "gate" and outcome == "passed" else None}, current


def _in_production(current: Pointer, judge: Judge) -> Verdict:
    """A retry repeats the verdict that has just put the version there. Any older comparison is not about today."""
    versions, number = judge.versions, current["version"]
    before = versions.verdict(number)
    if before and before["promoted"] and current["history"][-1]["action"] == pointer.PUBLISH and versions.has(number):
        stored = versions.manifest(number)["metrics"]["evaluate"]["protocol"]
        if stored == judge.lineage["metrics"]["evaluate"]["protocol"]:
            return _verdict("passed", current["reason"]) | before
    verdict = _verdict("passed", "it is the version that is there already")
    return verdict | {"carried": before.get("carried") if before else None}


def _verdict(outcome: Outcome, reason: str) -> Verdict:
    return Verdict(
        promoted=outcome == "passed", held=outcome == "held", reason=reason, gate=None, production=None, carried=None
    )
