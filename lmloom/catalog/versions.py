"""Versions in a registry as MODELs. This is the one place that reads and writes `registry:NAME@VERSION`."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.hashing import hash_value
from lmloom.params.schema import NAME
from lmloom.registry import pointer
from lmloom.registry.versions import Damaged, Versions
from lmloom.storage.store import Store
from lmloom.stored.registry import Manifest, is_only_adapter

_PREFIX = "registry:"
_THROUGH_FOLDER = re.compile(r"(?:^|/)([^/]+)/versions/(\d+)(?:/|$)")


class VersionName(NamedTuple):
    name: str
    version: str = ""
    """A number, `latest` or `production`. Empty means `production`."""

    @classmethod
    def parse(cls, text: str) -> "VersionName":
        """Reads `NAME[@VERSION]`, with or without `registry:`."""
        name, _, version = text.removeprefix(_PREFIX).partition("@")
        return cls(name, version)

    @classmethod
    def in_model(cls, reference: str | None) -> "VersionName | None":
        """The version that a MODEL names, or None if the MODEL is of another kind."""
        return cls.parse(reference) if reference and reference.startswith(_PREFIX) else None


def reference_to(name: str, version: int | str) -> str:
    return f"{_PREFIX}{name}@{version}"


def find_version(store: Store, wanted: VersionName, key: str) -> tuple[Versions, int]:
    """The model's versions and the wanted number. `key` says, in errors, where the name came from."""
    (name, version), versions = wanted, Versions(store, wanted.name)
    if not (numbers := versions.numbers() if NAME.fullmatch(name) else []):
        hint = did_you_mean(name, set(store.names()) - {name})
        raise UserError(f"{key}: {store.uri()} has no model `{name}`. {hint}")
    if version in ("", "production"):
        version = str(pointer.version_of(pointer.production(versions)) or "")
    elif version == "latest":
        version = str(numbers[-1])
    if version not in map(str, numbers):
        raise UserError(
            f"{key}: `{name}` has no {f'version {version}' if version else 'version in production'}. The stored "
            f"versions are: {', '.join(map(str, numbers[-20:]))}. Name a stored version, such as "
            f"{reference_to(name, numbers[-1])}."
        )
    return versions, int(version)


def versions_named(reference: str) -> set[tuple[str, int]]:
    """The versions that a text names by number: as a MODEL, or by a path or URL through a version's folder."""
    found = [named] if (named := VersionName.in_model(reference)) else _THROUGH_FOLDER.findall(reference)
    return {(name, int(version)) for name, version in found if version.isdecimal()}


def top_checksum(checksums: Mapping[str, str]) -> str:
    """The `sha256` of a folder's pin, from the checksums of its files."""
    return hash_value({name: each for name, each in checksums.items() if "/" not in name})


def copy_checksums(manifest: Manifest) -> set[str]:
    """The `sha256` by which a copy of the version's `model/` or `adapter/` is pinned."""
    files = manifest["files"].items()
    return {
        top_checksum({name.removeprefix(part): each for name, each in files if name.startswith(part)})
        for part in ("model/", "adapter/")
    }


def faults(versions: Versions, number: int, known: dict[str, str], *, with_inputs: bool = True) -> Iterator[str]:
    """What is wrong with a version's files and, if it is only an adapter, with those of its base."""
    yield from versions.faults(number, known, with_inputs=with_inputs)
    manifest = versions.manifest(number) if versions.has(number) else None
    if manifest and is_only_adapter(manifest) and (base := VersionName.in_model(manifest.get("adapter_base"))):
        found = faults(Versions(versions.store, base.name), int(base.version), known, with_inputs=False)
        yield from (f"The base model of its adapter has a problem: {fault}" for fault in found)


def require_loadable(versions: Versions, number: int, known: dict[str, str] | None = None) -> None:
    if fault := next(faults(versions, number, known or {}, with_inputs=False), None):
        raise Damaged(f"Version {number} of `{versions.name}` cannot go into production. {fault}")
