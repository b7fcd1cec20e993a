"""The versions of one model, under `<registry>/<name>/`.

`index.json` hands out the numbers. A version exists once its `manifest.json` does, which is written last.
What several versions share, such as their records, is under `blobs/` by its SHA-256.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.hashing import hash_file, hash_value
from lmloom.registry.store import Store, read_json, update

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class Damaged(LmloomError):
    """A stored file is not what its manifest says."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def identity_of(checksums: dict[str, str]) -> str:
    """The model's own files make a version, and not what is said about it."""
    return hash_value({name: each for name, each in checksums.items() if name.startswith(("model/", "adapter/"))})


class Versions:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    def uri(self, version: int, part: str = "") -> str:
        return self.store.uri(f"{self._folder(version)}/{part}".rstrip("/"))

    def index(self) -> dict[str, Any]:
        return read_json(self.store, f"{self.name}/index.json", FORMAT_VERSION) or self._new_index()

    def change_index(self, change: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """`change` works in place."""

        def changed(index: dict[str, Any] | None) -> dict[str, Any]:
            change(index := index or self._new_index())
            return index

        return update(self.store, f"{self.name}/index.json", FORMAT_VERSION, changed)

    def numbers(self) -> list[int]:
        return sorted(set(self._stored()) - set(self.index()["deleted"]))

    def manifest(self, version: int) -> dict[str, Any]:
        key = f"{self._folder(version)}/{_MANIFEST}"
        manifest = read_json(self.store, key, FORMAT_VERSION)
        if manifest is None:
            raise UserError(f"`{self.name}` has no version {version}. `lmloom models list` shows those that it has.")
        rest = {name: value for name, value in manifest.items() if name != "checksum"}
        if {"checksum", "inputs"} & manifest.keys() and manifest.get("checksum") != hash_value(rest):
            raise Damaged(f"{self.store.uri(key)} differs from its own checksum. Restore it from a backup.")
        return {"inputs": {}, **manifest}

    def reserve(self, identity: str) -> int:
        """The same files get the same number, also after a crash. No number is ever given to other files."""

        def claim(index: dict[str, Any]) -> None:
            if index["numbers"].get(identity) in (None, *index["deleted"]):
                index["numbers"][identity] = max([*index["numbers"].values(), *index["deleted"]], default=0) + 1

        return self.change_index(claim)["numbers"][identity]

    def add(
        self,
        version: int,
        files: dict[str, tuple[Path, str]],
        notes: dict[str, bytes],
        inputs: dict[str, Path],
        lineage: dict[str, Any],
    ) -> None:
        """Stores a reserved version. Each file comes with its checksum. Two publishers may do this at once."""
        shared = {name: hash_file(path) for name, path in inputs.items()}
        self._add_blobs(inputs, shared)
        checksums = {name: checksum for name, (_, checksum) in files.items()}
        with self.store.staging(self._folder(version)) as folder:
            for name, (path, _) in files.items():
                self.store.upload(f"{folder}/{name}", path)
            for name, content in notes.items():  # These differ from run to run, so the first one stands.
                self.store.swap(f"{folder}/{name}", content, None)
                checksums[name] = self._checksum(f"{folder}/{name}")
            head = {"format_version": FORMAT_VERSION, "name": self.name, "version": version, "created": now()}
            manifest = {**head, "identity": identity_of(checksums), "files": checksums, "inputs": shared, **lineage}
            signed = {**manifest, "checksum": hash_value(manifest)}
            self.store.swap(f"{folder}/{_MANIFEST}", atomic.to_json(signed).encode(), None)
        self._add_blobs(inputs, shared)  # A deletion may have freed one in the meantime.

    def pull(self, version: int, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Copies files into a folder, and checks each."""
        manifest = self.manifest(version)
        for name in filter(wanted, manifest["files"]):
            self._copy(f"{self._folder(version)}/{name}", manifest["files"][name], folder, name)
        atomic.write_json(folder / _MANIFEST, manifest)

    def pull_inputs(self, version: int, folder: Path) -> None:
        for name, checksum in self.manifest(version)["inputs"].items():
            self._copy(f"{self.name}/blobs/{checksum}", checksum, folder, name)

    def faults(self, version: int, known: dict[str, str], *, with_inputs: bool = True) -> Iterator[str]:
        """What is wrong with a version. `known` collects checksums, so that a shared file is read once."""
        try:
            manifest = self.manifest(version)
        except (Damaged, UserError) as error:
            yield str(error)
            return
        folder = self._folder(version)
        expected = {f"{folder}/{name}": each for name, each in manifest["files"].items()}
        for name in sorted(set(self.store.keys(folder)) - {_MANIFEST, *manifest["files"]}):
            yield f"{self.store.uri(f'{folder}/{name}')} is not in the manifest."
        if with_inputs:
            expected |= {f"{self.name}/blobs/{each}": each for each in manifest["inputs"].values()}
        for key, checksum in expected.items():
            known[key] = known.get(key) or self._checksum(key)
            if known[key] != checksum:
                yield f"{self.store.uri(key)} {'differs from its checksum' if known[key] else 'is missing'}."
        name, _, base = (manifest.get("adapter_base") or "").partition("@")
        if name.startswith("registry:") and "model/adapter_config.json" in manifest["files"]:  # It cannot do without.
            faults = Versions(self.store, name.removeprefix("registry:")).faults(int(base), known, with_inputs=False)
            yield from (f"In the base of its adapter: {fault}" for fault in faults)

    def remove(self, version: int) -> None:
        """Of a version that the index marks as deleted: its files, and the blobs that no other has."""
        try:
            unused = set(self.manifest(version)["inputs"].values())
            unused -= {each for other in self.numbers() for each in self.manifest(other)["inputs"].values()}
        except (Damaged, UserError):  # Whatever is in doubt stays.
            unused = set()
        for checksum in unused:
            self.store.remove(f"{self.name}/blobs/{checksum}")
        self.store.remove(f"{self._folder(version)}/{_MANIFEST}")
        self.store.remove(self._folder(version))
        self.store.remove(self._verdict_key(version))

    def verdict(self, version: int) -> dict[str, Any] | None:
        """What the last run that published this version decided. It is all that changes of a version."""
        stored = read_json(self.store, self._verdict_key(version), FORMAT_VERSION)
        return stored and stored["verdict"]

    def set_verdict(self, version: int, verdict: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, "verdict": verdict}
        update(self.store, self._verdict_key(version), FORMAT_VERSION, lambda _: stored)

    def _folder(self, version: int) -> str:
        return f"{self.name}/versions/{version}"

    def _verdict_key(self, version: int) -> str:
        return f"{self.name}/verdicts/{version}.json"

    def _stored(self) -> Iterator[int]:
        for number, _, name in (key.partition("/") for key in self.store.keys(f"{self.name}/versions")):
            if name == _MANIFEST and number.isdecimal():
                yield int(number)

    def _new_index(self) -> dict[str, Any]:
        """A registry whose index was lost gets one from its manifests."""
        numbers = {self.manifest(version)["identity"]: version for version in sorted(self._stored())}
        return {"format_version": FORMAT_VERSION, "numbers": numbers, "deleted": [], "pinned": [], "uploaded": {}}

    def _add_blobs(self, inputs: dict[str, Path], checksums: dict[str, str]) -> None:
        present = set(self.store.keys(f"{self.name}/blobs"))
        for checksum, path in {checksums[name]: path for name, path in inputs.items()}.items():
            if checksum not in present:
                self.store.upload(f"{self.name}/blobs/{checksum}", path)

    def _checksum(self, key: str, sink: Callable[[bytes], object] = len) -> str:
        """Empty if the file is missing."""
        digest = hashlib.sha256()
        try:
            for block in self.store.blocks(key):
                digest.update(block)
                sink(block)
        except FileNotFoundError:
            return ""
        return digest.hexdigest()

    def _copy(self, key: str, checksum: str, folder: Path, name: str) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise Damaged(f"The manifest names `{name}`, which is outside its version. Restore it from a backup.")
        with atomic.replacing(folder / name) as aside, aside.open("wb") as file:
            if (found := self._checksum(key, file.write)) != checksum:
                cause = "differs from its checksum" if found else "is missing"
                raise Damaged(f"{self.store.uri(key)} {cause}. Restore it from a backup, or use another version.")


def every_version(store: Store) -> Iterator[tuple[Versions, int, dict[str, Any]]]:
    """Of every model, with its manifest."""
    for versions in (Versions(store, name) for name in store.names()):
        for number in versions.numbers():
            with suppress(Damaged, UserError):  # An old version's damage is for `verify` to find.
                yield versions, number, versions.manifest(number)
