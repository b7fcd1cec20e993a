"""`production.json`: all that a model server needs in order to find the current model, and how it got there."""

from collections.abc import Callable
from typing import Any

from lmloom.base.errors import UserError
from lmloom.registry.store import read_json, update
from lmloom.registry.versions import Versions, now

FORMAT_VERSION = 1
# What moved the pointer: a run, or a person.
PUBLISH, PROMOTE, ROLLBACK = "publish", "promote", "rollback"
Pointer = dict[str, Any]


def production(versions: Versions) -> Pointer | None:
    return read_json(versions.store, _key(versions), FORMAT_VERSION)


def publish(versions: Versions, version: int, reason: str, seen: Pointer | None) -> bool:
    """Moves the pointer only if it is still the one that the decision was made against."""
    moved = _move(versions, PUBLISH, reason, lambda current: version if current == seen else None)
    return moved["version"] == version


def promote(versions: Versions, version: int, reason: str) -> Pointer:
    return _move(versions, PROMOTE, reason, lambda _: version)


def rollback(versions: Versions, reason: str) -> Pointer:
    seen = production(versions)
    if (version := predecessor(versions, seen)) is None:
        raise UserError(
            f"`{versions.name}` has no earlier version that was in production. Use `lmloom models promote`."
        )
    moved = _move(versions, ROLLBACK, reason, lambda current: version if current == seen else None)
    if moved["version"] != version:
        raise UserError(f"Production has just changed to version {moved['version']}. Look at it, and try again.")
    return moved


def predecessor(versions: Versions, pointer: Pointer | None) -> int | None:
    """Where a rollback goes. Each undoes one promotion, so a second one goes further back."""
    if pointer is None:
        return None
    stack: list[int] = []
    for entry in pointer.get("history", []):
        while entry["action"] == ROLLBACK and stack and stack.pop() != entry["version"]:
            pass
        stack.append(entry["version"])
    others = set(versions.numbers()) - {pointer["version"]}
    return next((version for version in reversed(stack) if version in others), None)


def was_withdrawn(pointer: Pointer | None, identity: str) -> bool:
    """Whether a person has taken this model out of production for an older one, and not put it back."""
    withdrawn, before = False, None
    for entry in (pointer or {}).get("history", []):
        if entry["identity"] == identity:
            withdrawn = False
        elif before and before["identity"] == identity:
            is_older = entry["version"] < before["version"]
            withdrawn = entry["action"] == ROLLBACK or (entry["action"] == PROMOTE and is_older)
        before = entry
    return withdrawn


def _move(versions: Versions, action: str, reason: str, choose: Callable[[Pointer | None], int | None]) -> Pointer:
    def change(current: Pointer | None) -> Pointer | None:
        version = choose(current)
        if version is None or (current and current["version"] == version):
            return current
        manifest = versions.manifest(version)
        if version in versions.index()["deleted"]:
            raise UserError(f"Version {version} of `{versions.name}` has been deleted. Choose another.")
        has_adapter = any(name.startswith("adapter/") for name in manifest["files"])
        entry = {"time": now(), "action": action, "version": version, "identity": manifest["identity"]}
        return {
            "format_version": FORMAT_VERSION,
            "version": version,
            "model_uri": versions.uri(version, "model"),
            "adapter_uri": versions.uri(version, "adapter") if has_adapter else None,
            "reason": reason,
            "history": [*(current or {}).get("history", []), {**entry, "reason": reason}],
        }

    return update(versions.store, _key(versions), FORMAT_VERSION, change)


def _key(versions: Versions) -> str:
    return f"{versions.name}/production.json"
