"""A person's decision on a version that has passed the gate and waits, under `publish.promote: approve`.

An approval is an entry in the history of production, and a rejection is an entry in the same index. So of two people
who decide at once, one is refused.
"""

from lmloom.base.errors import UserError
from lmloom.registry import pointer
from lmloom.registry.versions import Versions, now
from lmloom.stored.registry import Pointer, RegistryIndex, Rejection, Standing, Verdict, rejection_of


def standing_of(current: Pointer | None) -> Standing:
    """Returns what a verdict remembers of production, so that a later approval can tell whether it still holds."""
    return Standing(version=pointer.version_of(current), moves=len(pointer.history_of(current)))


def in_words(rejection: Rejection) -> str:
    return f"rejected by {rejection['by']}" + (f": {rejection['reason']}" if rejection["reason"] else "")


def is_awaited(known: RegistryIndex, number: int, verdict: Verdict | None) -> bool:
    """Says whether the version can be approved now."""
    return _obstacle(known, number, verdict) is None


def approve(versions: Versions, number: int, by: str, reason: str, check: pointer.Check) -> str:
    """Puts a waiting version into production, and returns the reason that is recorded. Raises `Damaged`."""
    verdict = versions.verdict(number)

    def is_due(known: RegistryIndex) -> bool:
        if obstacle := _obstacle(known, number, verdict):
            anyway = f"To put it into production anyway, run: lmloom models promote {versions.name}@{number}"
            fix = "" if _in_production(known) == number else f" {anyway}"
            raise UserError(f"Version {number} of `{versions.name}` cannot be approved. {obstacle}.{fix}")
        return True

    is_due(versions.index())  # Before the files are checked, which takes a while.
    assert verdict
    found = verdict["gate"]["reason"] if verdict["gate"] else "only its exported files are new"
    reason = f"approved by {by}: {reason or found}"
    pointer.move(versions, pointer.APPROVE, number, reason, is_due, check, by)
    verdict.pop("awaits_approval")
    versions.set_verdict(number, verdict | {"promoted": True, "held": False, "reason": reason})
    return reason


def reject(versions: Versions, number: int, by: str, reason: str) -> None:
    """Ends a version's wait. No run promotes or holds the same model again."""
    verdict, identity = versions.verdict(number), versions.manifest(number)["identity"]
    label = f"Version {number} of `{versions.name}`"

    def change(known: RegistryIndex) -> None:
        if _in_production(known) == number:
            raise UserError(f"{label} is in production. To take it out, run: lmloom models rollback {versions.name}")
        if not (verdict and verdict.get("held")) and not rejection_of(known, number):
            raise UserError(f"{label} does not wait for a person. `lmloom models list` shows the versions that do.")
        rejection = Rejection(version=number, time=now(), by=by, reason=reason)
        known.setdefault("rejected", {}).setdefault(identity, rejection)

    versions.change_index(change)


def _obstacle(known: RegistryIndex, number: int, verdict: Verdict | None) -> str | None:
    """Why the version cannot be approved, if it cannot."""
    current = _in_production(known)
    if current == number:
        return "It is in production already"
    if rejection := rejection_of(known, number):
        return f"It was {in_words(rejection)}".rstrip(".")
    if not (verdict and (then := verdict.get("awaits_approval"))):
        return f"It does not wait for approval. Its verdict is: {verdict['reason'] if verdict else 'lost'}".rstrip(".")
    if {current, *(entry["version"] for entry in known["history"][then["moves"] :])} != {then["version"]}:
        baseline = f"version {then['version']}" if then["version"] else "its base"
        return (
            f"Production has changed since the gate compared this version with {baseline}. Run the pipeline again to "
            "compare the model with the version that is in production now"
        )
    return None


def _in_production(known: RegistryIndex) -> int | None:
    return known["history"][-1]["version"] if known["history"] else None
