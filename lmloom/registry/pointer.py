"""Which version is in production, and how it got there.

The index holds the history. `production.json` is written from it, and is all that a model server needs.
"""

from collections.abc import Callable

from lmloom.base.errors import UserError
from lmloom.registry import index
from lmloom.registry.versions import Versions, now
from lmloom.stored.registry import POINTER_VERSION, Manifest, Pointer, Promotion, RegistryIndex, rejection_of

# What moved the pointer: a run, or a person.
PUBLISH, APPROVE, PROMOTE, ROLLBACK = "publish", "approve", "promote", "rollback"
Check = Callable[[Versions, int], None]
"""Raises `Damaged` unless a version can be loaded. That may take other versions, which only the catalog can find."""


class Lost(UserError):
    """Nothing says any more which version is in production. Only a person's promotion ends that."""


def production(versions: Versions) -> Pointer | None:
    """Returns the pointer to the version in production, or None if no version ever was there. Raises `Lost`."""
    return of_index(versions, versions.index())


def version_of(pointer: Pointer | None) -> int | None:
    return pointer["version"] if pointer else None


def history_of(pointer: Pointer | None) -> list[Promotion]:
    return pointer["history"] if pointer else []


def is_by_verdict(pointer: Pointer) -> bool:
    """Says whether the last move followed a run's verdict. A promotion by hand or a rollback overrules it."""
    return pointer["history"][-1]["action"] in (PUBLISH, APPROVE)


def refresh(versions: Versions) -> None:
    """Mends the index and `production.json` where one is lost, and the URIs after the registry was moved or copied."""
    if index.is_damaged(versions.store, versions.name) and versions.expected():
        versions.change_index(lambda known: None)
    while True:
        stored, tag = index.stored_pointer(versions.store, versions.name)
        known = versions.index()  # Read second, so that an older state never replaces a newer one.
        wanted = of_index(versions, known) if known["history"] else stored
        if wanted is None or wanted == stored:
            return
        if versions.store.swap_json(f"{versions.name}/production.json", wanted, tag):
            return


def fault(versions: Versions) -> str | None:
    """Says why a model server that reads `production.json` would miss the version in production, if it would."""
    try:
        if index.stored_pointer(versions.store, versions.name)[0] == production(versions):
            return None
    except Lost as error:
        return str(error)
    return (
        f"{versions.store.uri(f'{versions.name}/production.json')} does not point to the version in production, and "
        "cannot be written. To repair the file, run `lmloom models verify` again with write access to the registry."
    )


def publish(versions: Versions, version: int, reason: str, seen: Pointer | None, check: Check) -> bool:
    """Moves the pointer only if it is still the one that the decision was made against. Raises `Damaged`."""

    def is_due(known: RegistryIndex) -> bool:
        return of_index(versions, known) == seen and version_of(seen) != version and not rejection_of(known, version)

    return move(versions, PUBLISH, version, reason, is_due, check) == version


def promote(versions: Versions, version: int, reason: str, check: Check) -> None:
    """Puts a version into production, as a person asks. Raises `Damaged`."""
    move(versions, PROMOTE, version, reason, lambda known: True, check)


def rollback(versions: Versions, reason: str, check: Check) -> tuple[int, int]:
    """Undoes the last promotion, and returns the versions in production before and after. Raises `Damaged`."""
    seen = production(versions)
    if not (seen and (targets := rollback_targets(versions, seen))):
        raise UserError(
            f"`{versions.name}` has no earlier version that was in production. Use `lmloom models promote`."
        )
    moved = move(versions, ROLLBACK, targets[0], reason, lambda known: of_index(versions, known) == seen, check)
    if moved != targets[0]:
        raise UserError(f"Production has just changed to version {moved}. Check that version, and try again.")
    return seen["version"], targets[0]


def rollback_targets(versions: Versions, pointer: Pointer | None) -> list[int]:
    """Returns the versions that rollbacks would go to, in order. Each rollback undoes one promotion."""
    if pointer is None:
        return []
    stack: list[int] = []
    for entry in pointer["history"]:
        while entry["action"] == ROLLBACK and stack and stack.pop() != entry["version"]:
            pass
        stack.append(entry["version"])
    others = set(versions.numbers()) - {pointer["version"]}
    return [version for version in dict.fromkeys(reversed(stack)) if version in others]


def awaits_person(pointer: Pointer | None) -> bool:
    """Says whether runs must wait: from a rollback or a promotion of an older version, until a person promotes."""
    history = history_of(pointer)
    return bool(history and history[-1].get("withdrawn")) or (len(history) > 1 and _goes_back(*history[-2:]))


def was_withdrawn(pointer: Pointer | None, identity: str) -> bool:
    """Says whether a person has taken this model out of production for an older one, and not put it back."""
    withdrawn, before = False, None
    for entry in history_of(pointer):
        if entry["identity"] == identity:
            withdrawn = False
        elif identity in entry.get("withdrawn", ()):
            withdrawn = True
        elif before and before["identity"] == identity:
            withdrawn = _goes_back(before, entry)
        before = entry
    return withdrawn


def _goes_back(before: Promotion, entry: Promotion) -> bool:
    return entry["action"] == ROLLBACK or (entry["action"] == PROMOTE and entry["version"] < before["version"])


def move(
    versions: Versions,
    action: str,
    version: int,
    reason: str,
    is_due: Callable[[RegistryIndex], bool],
    check: Check,
    by: str | None = None,
) -> int | None:
    """Puts the version into production if that is still due. Returns the version that is in production afterwards."""

    def require_kept(known: RegistryIndex) -> None:
        if version in known["deleted"]:
            raise UserError(f"Version {version} of `{versions.name}` has been deleted. Choose another version.")

    def change(known: RegistryIndex) -> None:
        if not is_due(known):
            return
        require_kept(known)
        entry = _entry(manifest, action, now(), reason)
        if by:
            entry["by"] = by
        known.get("rejected", {}).pop(manifest["identity"], None)
        if known["is_history_lost"]:
            known["history"], entry["withdrawn"] = _inferred(versions, version)
        known["history"].append(entry)
        known["is_history_lost"] = False
        known["has_adapter"] = any(name.startswith("adapter/") for name in manifest["files"])

    try:
        check(versions, version)
        manifest = versions.manifest(version)
    finally:
        require_kept(versions.index())  # A deletion that is going on is no damage.
    moved = of_index(versions, versions.change_index(change))
    refresh(versions)
    return version_of(moved)


def _inferred(versions: Versions, version: int) -> tuple[list[Promotion], list[str]]:
    """In place of a lost history: the promotions before this version, and the models after it, as withdrawn."""
    promoted = list(index.once_promoted(versions.store, versions.name))
    reason = "inferred from its verdict, since the history was lost"
    earlier = [_entry(each, PUBLISH, each["created"], reason) for each in promoted if each["version"] < version]
    return earlier, [each["identity"] for each in promoted if each["version"] > version]


def _entry(manifest: Manifest, action: str, time: str, reason: str) -> Promotion:
    return Promotion(
        time=time, action=action, version=manifest["version"], identity=manifest["identity"], reason=reason
    )


def of_index(versions: Versions, known: RegistryIndex) -> Pointer | None:
    """Returns the pointer that follows from an index. Raises `Lost`."""
    if known["is_history_lost"]:
        raise Lost(
            f"{versions.store.uri(f'{versions.name}/production.json')} is missing or damaged, and no other file says "
            "which version is in production. Restore the file from a backup, or choose a version from `lmloom models "
            f"list` and run: lmloom models promote {versions.name}@VERSION"
        )
    if not known["history"]:
        return None
    last = known["history"][-1]
    return {
        "format_version": POINTER_VERSION,
        "version": last["version"],
        "model_uri": versions.uri(last["version"], "model"),
        "adapter_uri": versions.uri(last["version"], "adapter") if known["has_adapter"] else None,
        "reason": last["reason"],
        "history": known["history"],
    }
