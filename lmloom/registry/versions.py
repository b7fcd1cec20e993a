"""The versions of one model, under `<registry>/<name>/`.

`index.json` hands out the numbers. A version exists once its `manifest.json` does, which is written last.
What several versions share, such as their records, is under `blobs/` by its SHA-256.
"""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any, cast

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.events import Say
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.workspace import Workspace
from lmloom.params.schema import Params
from lmloom.registry import index
from lmloom.storage import open_store
from lmloom.storage.store import Store
from lmloom.stored.registry import (
    MANIFEST,
    MANIFEST_VERSION,
    VERDICT_VERSION,
    Description,
    Manifest,
    RegistryIndex,
    Verdict,
)
from lmloom.stored.stages import EXPORT_FILES, EXPORTS, MODEL_FILES

_MODEL = ("model/", "adapter/")
_OWN_FILES = (
    *("README.md", "report.html", "trained.npy", *EXPORT_FILES),
    *(part + each for part in _MODEL for each in MODEL_FILES),
)


class Damaged(LmloomError):
    """A stored file is missing, or is not what its checksum says."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def identity_of(checksums: dict[str, str]) -> str:
    """Hashes the model's own files, and any that were exported from it. They make a version, and not what is said."""
    weights = hash_value({name: each for name, each in checksums.items() if name.startswith(_MODEL)})
    exported = {name: each for name, each in checksums.items() if name.partition("/")[0] in EXPORTS}
    return f"{weights}+{hash_value(exported)}" if exported else weights


def weights_of(identity: str) -> str:
    """Returns the identity that the version would have without its exported files."""
    return identity.partition("+")[0]


def _sealed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest with the checksum of all its other keys."""
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return {**rest, "checksum": hash_value(rest)}


class Versions:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    @classmethod
    def of(cls, params: Params, workspace: Workspace, warn: Say = lambda message: None) -> "Versions":
        """Opens the model that these params name, in their registry."""
        return cls(open_store(params.registry, params.registry_s3, workspace, warn), params.name)

    def uri(self, version: int, part: str = "") -> str:
        return self.store.uri(self.file_key(version, part))

    def path(self, version: int) -> Path | None:
        """Returns the version's folder, if the store is on this machine."""
        return self.store.path(self._folder(version))

    def file_key(self, version: int, name: str) -> str:
        return f"{self._folder(version)}/{name}"

    def blob_key(self, checksum: str) -> str:
        return f"{self.name}/blobs/{checksum}"

    def stored_blobs(self) -> set[str]:
        """Returns the names of the files under `blobs/`."""
        return set(self.store.keys(f"{self.name}/blobs"))

    def index(self) -> RegistryIndex:
        return index.load(self.store, self.name)[0]

    def change_index(self, change: Callable[[RegistryIndex], object]) -> RegistryIndex:
        """Applies `change`, which works in place and may be called several times."""
        return index.change(self.store, self.name, change)

    def numbers(self) -> list[int]:
        """Returns the numbers of the stored versions, in order."""
        stored = (number for number, name in index.files_of(self.store, self.name) if name == MANIFEST)
        return sorted(set(stored) - set(self.index()["deleted"]))

    def expected(self) -> list[int]:
        """Returns the stored versions, and those whose files have gone although nobody deleted them."""
        known = self.index()
        judged = (key.removesuffix(".json") for key in self.store.keys(f"{self.name}/verdicts"))
        traces = {*known["pinned"], *(entry["version"] for entry in known["history"])}
        traces |= {int(each) for each in judged if each.isdecimal()}
        return sorted(traces - set(known["deleted"]) | set(self.numbers()))

    def has(self, version: int) -> bool:
        """Says whether the version is stored, with a manifest that is whole."""
        return self._whole_manifest(version)[0] is not None

    def manifest(self, version: int) -> Manifest:
        manifest, tag = self._whole_manifest(version)
        if manifest:
            return manifest
        if tag is None and version not in self.expected():
            raise UserError(f"`{self.name}` has no version {version}. `lmloom models list` shows the stored versions.")
        raise Damaged(self._damage(self.file_key(version, MANIFEST), tag))

    def reserve(self, identity: str) -> int:
        """Returns the number for this model. The same files get the same number, and no other files ever get it."""

        def claim(known: RegistryIndex) -> None:
            if known["numbers"].get(identity) in (None, *known["deleted"]):
                # An index from a backup knows fewer.
                stored = (number for number, _ in index.files_of(self.store, self.name))
                highest = max([*known["numbers"].values(), *known["deleted"], *stored], default=0)
                known["numbers"][identity] = highest + 1

        return self.change_index(claim)["numbers"][identity]

    def add(
        self,
        version: int,
        files: dict[str, tuple[Path, str]],
        notes: dict[str, bytes],
        inputs: dict[str, Path],
        description: Description,
    ) -> None:
        """Stores a reserved version. Each file comes with its checksum. Two publishers may do this at once."""
        shared = {name: hash_file(path) for name, path in inputs.items()}
        self._add_blobs(inputs, shared)
        checksums = {name: checksum for name, (_, checksum) in files.items()}
        with self.store.staging(self._folder(version)) as folder:
            found, tag = self._whole_manifest(version)
            if found:  # Another publisher was first.
                return
            for name, (path, _) in files.items():
                self.store.upload(f"{folder}/{name}", path)
            for name, content in notes.items():  # These differ from run to run, so the first one stands.
                before = self.store.read(f"{folder}/{name}")
                if not (before and before[0]):
                    self.store.swap(f"{folder}/{name}", content, before and before[1])
                checksums[name] = self._checksum(f"{folder}/{name}")
            head = {"format_version": MANIFEST_VERSION, "name": self.name, "version": version, "created": now()}
            manifest = {**head, "identity": identity_of(checksums), "files": checksums, "inputs": shared, **description}
            self.store.swap_json(f"{folder}/{MANIFEST}", _sealed(manifest), tag)
        self._add_blobs(inputs, shared, self.stored_blobs())  # A deletion may have freed one.

    def repair(
        self,
        version: int,
        files: dict[str, tuple[Path, str]],
        inputs: dict[str, Path],
        notes: dict[str, bytes],
        known: dict[str, str],
    ) -> list[str]:
        """Replaces what is missing or damaged of a stored version, where these are the very files. Returns which.

        `known` collects the checksums of the files that it has found whole, so that `faults` need not read them again.
        """
        at_hand = {checksum: path for path, checksum in files.values()}
        at_hand |= {hash_file(path): path for path in inputs.values()}
        texts = {hashlib.sha256(content).hexdigest(): content for content in notes.values()}
        mended = []
        for key, checksum in self._checksums_in(self.manifest(version), version).items():
            if checksum not in at_hand and checksum not in texts:
                continue
            if self._checksum(key) == checksum:
                known[key] = checksum
                continue
            if checksum in at_hand:
                self.store.upload(key, at_hand[checksum])
            else:
                self.store.write(key, texts[checksum])
            mended.append(self.store.uri(key))
        return mended

    def amend(self, version: int, change: Callable[[Manifest], object]) -> None:
        """Changes a manifest, which only forgetting may do. `change` works in place and may be called several times."""
        while True:
            tag, manifest = self._whole_manifest(version)[1], self.manifest(version)
            change(manifest)
            if self.store.swap_json(self.file_key(version, MANIFEST), _sealed(manifest), tag):
                return

    def pull(self, version: int, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Copies files into a folder, and checks each."""
        manifest = self.manifest(version)
        for name in filter(wanted, manifest["files"]):
            self._copy(self.file_key(version, name), manifest["files"][name], folder, name)
        atomic.write_json(folder / MANIFEST, manifest)

    def pull_inputs(self, version: int, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Copies the files that `reproduce` needs into a folder, and checks each."""
        inputs = self.manifest(version)["inputs"]
        for name in filter(wanted, inputs):
            self._copy(self.blob_key(inputs[name]), inputs[name], folder, name)

    def faults(self, version: int, known: dict[str, str], *, with_inputs: bool = True) -> Iterator[str]:
        """Yields what is wrong with a version's files. `known` collects checksums, so a shared file is read once."""
        try:
            manifest = self.manifest(version)
        except (Damaged, UserError) as error:
            yield str(error)
            return
        for name in sorted(set(self.store.keys(self._folder(version))) - {*manifest["files"]}):
            if name.startswith(_MODEL):  # There it can change what is loaded.
                yield f"{self.uri(version, name)} is not in the manifest. Move the file out of the model's folder."
        for key, checksum in self._checksums_in(manifest, version, with_inputs=with_inputs).items():
            known[key] = known.get(key) or self._checksum(key)
            if known[key] != checksum:
                yield self._damage(key, known[key])

    def remove(self, version: int) -> None:
        """Removes the files of a version that the index marks as deleted, and the blobs that no other version has.

        The manifest goes last, so that it can say what is left after a kill. Behind a link, nothing goes.
        """
        folder, manifest = self._folder(version), self._whole_manifest(version)[0]
        self.remove_blobs(self.unused_blobs() & {*(manifest["inputs"].values() if manifest else ())})
        self.store.remove(self._verdict_key(version))
        if self.is_linked(version):
            return self.store.remove(folder)
        for name in self._own_files(version):
            self.store.remove(f"{folder}/{name}")
        return self.store.remove(f"{folder}/{MANIFEST}")

    def is_linked(self, version: int) -> bool:
        """Says whether a user has moved the version's folder, and left a link."""
        return self.store.is_link(self._folder(version))

    def half_deleted(self) -> list[int]:
        """Returns the versions whose deletion was cut short."""
        left = {number for number, _ in index.files_of(self.store, self.name)} & set(self.index()["deleted"])
        return [each for each in sorted(left) if self._whole_manifest(each)[1] or self._own_files(each)]

    def unused_blobs(self) -> set[str]:
        """Returns the blobs that no version needs: none while a manifest is damaged, since it might need any."""
        stored = {key for key in self.stored_blobs() if re.fullmatch("[0-9a-f]{64}", key)}
        try:
            return stored - {each for other in self.expected() for each in self.manifest(other)["inputs"].values()}
        except (Damaged, UserError):
            return set()

    def remove_blobs(self, checksums: Iterable[str]) -> None:
        for checksum in checksums:
            self.store.remove(self.blob_key(checksum))

    def verdict(self, version: int) -> Verdict | None:
        """Returns the last run's verdict on this version. The first run's stands in for a damaged file."""
        stored, tag = self.store.read_json(self._verdict_key(version), VERDICT_VERSION, "verdict")
        if tag and not stored:
            stored = self._whole_manifest(version)[0]
        return stored and stored.get("verdict")

    def set_verdict(self, version: int, verdict: Verdict) -> None:
        key, wanted = self._verdict_key(version), {"format_version": VERDICT_VERSION, "verdict": verdict}
        if self.store.read_json(key, VERDICT_VERSION)[0] != wanted:
            self.store.write_json(key, wanted)

    def _folder(self, version: int) -> str:
        return f"{self.name}/versions/{version}"

    def _checksums_in(self, manifest: Manifest, version: int, *, with_inputs: bool = True) -> dict[str, str]:
        """The key of each file that a manifest lists, with its checksum."""
        files = {self.file_key(version, name): each for name, each in manifest["files"].items()}
        return files | {self.blob_key(each): each for each in manifest["inputs"].values() if with_inputs}

    def _damage(self, key: str, found: str | None) -> str:
        cause = "differs from its checksum" if found else "is missing"
        return f"{self.store.uri(key)} {cause}. Restore the file from a backup, or use another version."

    def _verdict_key(self, version: int) -> str:
        return f"{self.name}/verdicts/{version}.json"

    def _own_files(self, version: int) -> list[str]:
        """The version's files that are there, without any that a user has put beside them."""
        folder, manifest = self._folder(version), self._whole_manifest(version)[0]
        keys = self.store.keys(folder)
        names = (each for each in keys if not self.store.is_link(f"{folder}/{each.partition('/')[0]}"))
        if manifest:
            return [name for name in names if name in manifest["files"]]
        return [name for name in names if any(fnmatch(name, each) for each in _OWN_FILES)]

    def _whole_manifest(self, version: int) -> tuple[Manifest | None, str | None]:
        """The manifest and its tag. A damaged manifest has only a tag."""
        manifest, tag = self.store.read_json(self.file_key(version, MANIFEST), MANIFEST_VERSION, "files")
        if manifest is None:
            return None, tag
        if {"checksum", "inputs"} & manifest.keys() and manifest.get("checksum") != _sealed(manifest)["checksum"]:
            return None, tag
        return cast(Manifest, {"inputs": {}, **manifest}), tag

    def _add_blobs(self, inputs: dict[str, Path], checksums: dict[str, str], trusted: Container[str] = ()) -> None:
        for checksum, path in {checksums[name]: path for name, path in inputs.items()}.items():
            key = self.blob_key(checksum)
            if checksum not in trusted and self._checksum(key) != checksum:
                self.store.upload(key, path)

    def _checksum(self, key: str, sink: Callable[[bytes], object] = len) -> str:
        """The SHA-256 of a stored file, or "" if the file is missing."""
        digest = hashlib.sha256()
        try:
            for block in self.store.blocks(key):
                digest.update(block)
                sink(block)
        except (FileNotFoundError, NotADirectoryError):
            return ""
        return digest.hexdigest()

    def _copy(self, key: str, checksum: str, folder: Path, name: str) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise Damaged(
                f"The manifest names `{name}`, which is outside its version. Restore the manifest from a backup."
            )
        with atomic.replacing(folder / name) as aside, aside.open("wb") as file:
            if (found := self._checksum(key, file.write)) != checksum:
                raise Damaged(self._damage(key, found))


def every_version(store: Store) -> Iterator[tuple[Versions, int, Manifest]]:
    """Yields each version of each model in the store, with its manifest."""
    for versions in (Versions(store, name) for name in store.names()):
        for number in versions.numbers():
            with suppress(Damaged, UserError):  # An old version's damage is for `verify` to find.
                yield versions, number, versions.manifest(number)
