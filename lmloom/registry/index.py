"""`index.json`: a model's numbers, pins, deletions and history of production, which change by one compare-and-swap.

So a promotion and a deletion cannot pass each other. `index.copy.json` is written next, and stands in for a lost index.
"""

import copy
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from lmloom.storage.store import Store
from lmloom.stored.registry import (
    INDEX_VERSION,
    MANIFEST,
    MANIFEST_VERSION,
    POINTER_VERSION,
    VERDICT_VERSION,
    Manifest,
    Pointer,
    RegistryIndex,
)

_FIELDS = ("numbers", "deleted", "pinned", "uploaded")
_GAP = 100
"""How many numbers are passed over when nothing says which were given to versions that have been deleted."""


def change(store: Store, name: str, edit: Callable[[RegistryIndex], object]) -> RegistryIndex:
    """Applies `edit`, which works in place and may be called several times. Both files are whole afterwards."""
    while True:
        index, stored, tag = load(store, name)
        edit(index)
        if index == stored:
            break
        index["revision"] += 1
        if store.swap_json(f"{name}/index.json", index, tag):
            break
        time.sleep(random.uniform(0, 0.05))
    while True:
        spare, tag = _stored(store, name, "index.copy.json")
        if _revision(spare) >= index["revision"] or store.swap_json(f"{name}/index.copy.json", index, tag):
            return index


def is_damaged(store: Store, name: str) -> bool:
    """Says whether either file has been lost. An index of format 1 had no copy."""
    (first, _), (spare, _) = (_stored(store, name, file) for file in ("index.json", "index.copy.json"))
    return first is None or (spare is None and first["format_version"] > 1)


def stored_pointer(store: Store, name: str) -> tuple[Pointer | None, str | None]:
    """Returns what `production.json` holds, and its tag."""
    return store.read_json(f"{name}/production.json", POINTER_VERSION, "version", "model_uri", "adapter_uri", "history")


def once_promoted(store: Store, name: str) -> Iterator[Manifest]:
    """Yields the manifests of the versions that a run promoted: all the evidence, once the history is lost."""
    for number, manifest in _manifests(store, name).items():
        latest = store.read_json(f"{name}/verdicts/{number}.json", VERDICT_VERSION, "verdict")[0]
        if manifest and any(((each or {}).get("verdict") or {}).get("promoted") for each in (manifest, latest)):
            yield manifest


def load(store: Store, name: str) -> tuple[RegistryIndex, RegistryIndex | None, str | None]:
    """Returns the index in today's format, what `index.json` itself holds, and that file's tag.

    It writes nothing, so that a registry which can only be read opens too.
    """
    while True:
        stored, tag = _stored(store, name, "index.json")
        index = copy.deepcopy(max(stored, _stored(store, name, "index.copy.json")[0], key=_revision))
        pointer, pointer_tag = stored_pointer(store, name)
        index = index or _rebuilt(store, name, pointer)
        if index["format_version"] == 1:
            is_lost = not pointer and bool(pointer_tag or any(once_promoted(store, name)))
            index |= {"format_version": INDEX_VERSION, "revision": 0, "only_bases": []}
            index |= {"history": [], "has_adapter": False, "is_history_lost": is_lost}
        if pointer and len(pointer["history"]) > len(index["history"]):
            index |= {"history": pointer["history"], "has_adapter": bool(pointer["adapter_uri"])}
            index["is_history_lost"] = False
        if stored or _stored(store, name, "index.json")[1] == tag:  # Or the first publisher has just written it.
            return index, stored, tag


def _rebuilt(store: Store, name: str, pointer: Pointer | None) -> Any:
    """Nothing says which versions were pinned, so all are, until a person takes the pins off."""
    manifests = _manifests(store, name)
    entries: list[Any] = [*(pointer["history"] if pointer else []), *filter(None, manifests.values())]
    numbers = {each["identity"]: each["version"] for each in entries}
    highest = max([*numbers.values(), *manifests], default=0)
    deleted = [highest + _GAP] if highest else []
    return {"format_version": 1, "numbers": numbers, "deleted": deleted, "pinned": sorted(manifests), "uploaded": {}}


def files_of(store: Store, name: str) -> Iterator[tuple[int, str]]:
    """Yields each file under `versions/`, as its version's number and its name there."""
    keys = (key.partition("/") for key in store.keys(f"{name}/versions"))
    return ((int(number), file) for number, _, file in keys if number.isdecimal())


def _manifests(store: Store, name: str) -> dict[int, Manifest | None]:
    numbers = sorted(number for number, file in files_of(store, name) if file == MANIFEST)
    files = {each: f"{name}/versions/{each}/{MANIFEST}" for each in numbers}
    fields = "identity", "version", "created"
    return {each: store.read_json(file, MANIFEST_VERSION, *fields)[0] for each, file in files.items()}


def _stored(store: Store, name: str, file: str) -> tuple[RegistryIndex | None, str | None]:
    return store.read_json(f"{name}/{file}", INDEX_VERSION, *_FIELDS)


def _revision(index: RegistryIndex | None) -> int:
    return index.get("revision", 0) if index else -1
