"""Which versions may go, and how one does."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lmloom.base.errors import UserError
from lmloom.catalog.versions import copy_checksums, versions_named
from lmloom.registry import approval, pointer
from lmloom.registry.versions import Damaged, Versions, every_version
from lmloom.storage.store import Store
from lmloom.stored.registry import RegistryIndex, is_only_adapter, rejection_of

Key = tuple[str, int]
"""A model's name and a version's number."""
_LEAST_IN_LINE = 3  # Production, and the targets of two rollbacks.
_log = logging.getLogger(__name__)


class Ancestors:
    """What the versions of every model in a registry were made from."""

    def __init__(self, store: Store) -> None:
        self.manifests: dict[Key, Mapping[str, Any]] = {}
        self._by_files: dict[str, set[Key]] = {}
        for versions, number, manifest in every_version(store):
            self.manifests[key := (versions.name, number)] = manifest
            for checksum in copy_checksums(manifest):
                self._by_files.setdefault(checksum, set()).add(key)

    def to_reproduce(self, key: Key) -> set[Key]:
        """Returns the versions that `reproduce` needs: the base, the tokenizer and the adapter's base."""
        manifest = self.manifests.get(key, {})
        return {each for pin in pins_in(manifest) for each in self._named_by(pin)} - {key}

    def under_adapter(self, key: Key) -> set[Key]:
        """Returns the versions that are the base of this version's adapter."""
        manifest = self.manifests.get(key, {})
        pins = (pin for pin in pins_in(manifest) if pin["reference"] == manifest.get("adapter_base"))
        return {each for pin in pins for each in self._named_by(pin)} - {key}

    def to_load(self, keys: Collection[Key]) -> set[Key]:
        """Returns these versions and, down the chain, the base of each that is only an adapter."""
        found, pending = set(), list(keys)
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                if is_only_adapter(self.manifests.get(key, {})):
                    pending += self.under_adapter(key)
        return found

    def _named_by(self, pin: dict[str, Any]) -> set[Key]:
        """Another project's path may lead here through a link, so a folder is also known by its files."""
        return versions_named(pin["reference"]) | self._by_files.get(pin.get("sha256", ""), set())


def pins_in(made_from: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the models that a manifest, a snapshot, a checkpoint's origin or an adapter's note names."""
    base, tokenizer = made_from.get("base") or {}, made_from.get("tokenizer") or {}
    resumed = ((made_from.get("params") or {}).get("train") or {}).get("resume_from")
    paths = [made_from.get("adapter_base"), resumed, tokenizer.get("file", {}).get("path")]
    pins = [base, base.get("in"), tokenizer.get("model"), *({"reference": each} for each in paths)]
    yield from (pin for pin in pins if pin and pin.get("reference"))


def require_unneeded(versions: Versions, number: int, *, force: bool) -> None:
    """Refuses a person's deletion of what is needed. With `force`, what only `reproduce` needs may go."""
    ancestors, key = Ancestors(versions.store), (versions.name, number)
    label = f"Version {number} of `{versions.name}`"
    _require_unprotected(versions, number, versions.index())
    for other in ancestors.manifests:
        if key in ancestors.under_adapter(other) and (not force or key in ancestors.to_load([other])):
            raise UserError(
                f"{label} is the base model that the adapter of {other[0]}@{other[1]} needs. Delete "
                f"{other[0]}@{other[1]} first."
            )
        if not force and key in ancestors.to_reproduce(other):
            raise UserError(
                f"{label} was used to make {other[0]}@{other[1]}. Delete {other[0]}@{other[1]} first, or add --force. "
                f"After --force, you may no longer be able to reproduce {other[0]}@{other[1]}."
            )


def delete(versions: Versions, number: int) -> None:
    """Deletes a version, or what is left of a version whose deletion was cut short."""

    def mark(index: RegistryIndex) -> None:
        _require_unprotected(versions, number, index)
        index["deleted"] = sorted({*index["deleted"], number})

    if number not in versions.index()["deleted"]:
        versions.change_index(mark)
    pointer.refresh(versions)  # If a promotion was cut short, `production.json` may still name this version.
    versions.remove(number)


def expired(versions: Versions, keep: int, named: Collection[Key], ancestors: Ancestors) -> tuple[list[int], list[int]]:
    """Returns the versions that may go, and those that stay only because another was made from them.

    A version of the second kind need only load, so its own base may go. That is what bounds a chain of retrainings.
    """
    try:
        wanted = {*named, *((versions.name, number) for number in _wanted(versions, keep))}
        others = [Versions(versions.store, name) for name in versions.store.names() if name != versions.name]
        for other in others:
            own = set(other.numbers()) - set(other.index()["only_bases"]) | _protected(other, _LEAST_IN_LINE)
            wanted |= {(other.name, number) for number in own}
        for name, number in wanted - ancestors.manifests.keys():
            if number in Versions(versions.store, name).numbers():
                Versions(versions.store, name).manifest(number)  # It is damaged, so what it needs is unknown.
    except (Damaged, pointer.Lost) as error:
        _log.warning("warning: no version is deleted until this problem is fixed. %s", error)
        return [], versions.index()["only_bases"]
    theirs = [key for key in ancestors.manifests if key[0] != versions.name]
    needed = ancestors.to_load([*wanted, *theirs, *(each for key in wanted for each in ancestors.to_reproduce(key))])
    rest = [number for number in versions.numbers() if (versions.name, number) not in wanted]
    bases = [number for number in rest if (versions.name, number) in needed]
    return [number for number in rest if number not in bases and not versions.is_linked(number)], bases


def _wanted(versions: Versions, keep: int) -> set[int]:
    """Each kind counts apart, so experiments push out neither what was in production nor what waits for a person."""
    numbers, history = versions.numbers(), pointer.history_of(pointer.production(versions))
    known, verdicts = versions.index(), {number: versions.verdict(number) for number in numbers}
    promoted = {entry["version"] for entry in history}
    undecided = [number for number in numbers if number not in promoted and not rejection_of(known, number)]
    held = [number for number in undecided if (verdict := verdicts[number]) and verdict.get("held")]
    waiting = [number for number in numbers if approval.is_awaited(known, number, verdicts[number])]
    return {*numbers[-keep:], *held[-keep:], *waiting, *_protected(versions, max(keep, _LEAST_IN_LINE))}


def _protected(versions: Versions, count: int) -> set[int]:
    """The pinned versions, those that were in production last, and those that the next rollbacks would go to."""
    current, stored = pointer.production(versions), versions.numbers()
    latest = dict.fromkeys(entry["version"] for entry in reversed(pointer.history_of(current)))
    targets = pointer.rollback_targets(versions, current)
    return {*versions.index()["pinned"], *[each for each in latest if each in stored][:count], *targets[: count - 1]}


def _require_unprotected(versions: Versions, number: int, index: RegistryIndex) -> None:
    label = f"Version {number} of `{versions.name}`"
    if pointer.version_of(pointer.of_index(versions, index)) == number:
        raise UserError(f"{label} is in production. First promote another version, or roll back.")
    if number in index["pinned"]:
        raise UserError(
            f"{label} is pinned. To remove the pin, run: lmloom models pin {versions.name}@{number} --remove"
        )
