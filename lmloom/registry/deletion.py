"""Which versions may go, and how one does."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lmloom.base.errors import UserError
from lmloom.registry import pointer
from lmloom.registry.versions import Damaged, Versions, every_version


def delete(versions: Versions, number: int) -> None:
    """Also what is left of one whose deletion was cut short."""
    name, label = versions.name, f"Version {number} of `{versions.name}`"

    def mark(index: dict[str, Any]) -> None:
        if (pointer.of_index(versions, index) or {}).get("version") == number:
            raise UserError(f"{label} is in production. Promote another, or roll back, first.")
        if number in index["pinned"]:
            raise UserError(f"{label} is pinned. First run: lmloom models pin {name}@{number} --remove")
        index["deleted"] = sorted({*index["deleted"], number})

    if number not in versions.index()["deleted"]:
        if other := _adapters_on(versions).get(number):
            raise UserError(f"{label} is the base of the adapter of {other}. Delete that first.")
        versions.change_index(mark)
    pointer.refresh(versions)
    versions.remove(number)


def expired(versions: Versions, keep: int, named: Iterable[str | None]) -> list[int]:
    """All but the newest and the protected. What a protected one was trained from stays too, for `reproduce`."""
    numbers, current = versions.numbers(), pointer.production(versions)
    if not numbers[:-keep]:
        return []
    protected = {(current or {}).get("version"), pointer.predecessor(versions, current), *versions.index()["pinned"]}
    references = list(named)
    for number in (each for each in numbers if each in protected):
        with suppress(Damaged, UserError):
            references.append((versions.manifest(number).get("base") or {}).get("reference"))
    protected |= {*_numbers_in(references, versions), *_adapters_on(versions)}
    return [number for number in numbers[:-keep] if number not in protected]


def _adapters_on(versions: Versions) -> dict[int, str]:
    """For each version that is the base of an adapter, one such adapter's version."""
    return {
        base: f"{other.name}@{number}"
        for other, number, manifest in every_version(versions.store)
        for base in _numbers_in([manifest.get("adapter_base")], versions)
    }


def _numbers_in(references: Iterable[str | None], versions: Versions) -> Iterator[int]:
    for name, _, number in (each.partition("@") for each in references if each):
        if name == f"registry:{versions.name}" and number.isdecimal():
            yield int(number)
