"""The versions of one model, under `<registry>/<name>/`.

`index.json` hands out the numbers. A version exists once its `manifest.json` does, which is written last.
What several versions share, such as their records, is under `blobs/` by its SHA-256.
"""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_file, hash_value
from lmloom.registry import index
from lmloom.storage.store import MANIFEST, Damaged, Store, read_json, write_json

FORMAT_VERSION = 1
_MODEL = ("model/", "adapter/")
MODEL_FILES = (
    *("model*.safetensors*", "adapter_model.safetensors", "base.json", "*config.json", "README.md"),
    *("tokenizer.*", "*tokens*.json", "vocab.*", "merges.txt", "chat_template.jinja"),
)
"""What lmloom writes into `model/` and `adapter/`, for where no manifest says so."""
_OWN_FILES = ("README.md", "report.html", "trained.npy", *(part + each for part in _MODEL for each in MODEL_FILES))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def identity_of(checksums: dict[str, str]) -> str:
    """The model's own files make a version, and not what is said about it."""
    return hash_value({name: each for name, each in checksums.items() if name.startswith(_MODEL)})


class Versions:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    def uri(self, version: int, part: str = "") -> str:
        return self.store.uri(f"{self._folder(version)}/{part}".rstrip("/"))

    def index(self) -> dict[str, Any]:
        return index.read(self.store, self.name)

    def change_index(self, change: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """`change` works in place."""
        return index.change(self.store, self.name, change)

    def numbers(self) -> list[int]:
        stored = (number for number, name in self._files() if name == MANIFEST)
        return sorted(set(stored) - set(self.index()["deleted"]))

    def expected(self) -> list[int]:
        """With those that were once stored, and have gone without being deleted."""
        known = self.index()
        judged = (key.removesuffix(".json") for key in self.store.keys(f"{self.name}/verdicts"))
        traces = {*known["pinned"], *(entry["version"] for entry in known["history"])}
        traces |= {int(each) for each in judged if each.isdecimal()}
        return sorted(traces - set(known["deleted"]) | set(self.numbers()))

    def has(self, version: int) -> bool:
        """Whether it is stored, with a manifest that is whole."""
        return self._whole_manifest(version)[0] is not None

    def manifest(self, version: int) -> dict[str, Any]:
        manifest, tag = self._whole_manifest(version)
        if manifest:
            return manifest
        if tag is None and version not in self.expected():
            raise UserError(f"`{self.name}` has no version {version}. `lmloom models list` shows those that it has.")
        cause = "differs from its own checksum" if tag else "is missing"
        raise Damaged(f"{self.uri(version, MANIFEST)} {cause}. Restore it from a backup, or use another version.")

    def reserve(self, identity: str) -> int:
        """The same files get the same number, also after a crash. No number is ever given to other files."""

        def claim(known: dict[str, Any]) -> None:
            if known["numbers"].get(identity) in (None, *known["deleted"]):
                stored = (number for number, _ in self._files())  # An index from a backup knows fewer.
                known["numbers"][identity] = (
                    max([*known["numbers"].values(), *known["deleted"], *stored], default=0) + 1
                )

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
            head = {"format_version": FORMAT_VERSION, "name": self.name, "version": version, "created": now()}
            manifest = {**head, "identity": identity_of(checksums), "files": checksums, "inputs": shared, **lineage}
            write_json(self.store, f"{folder}/{MANIFEST}", {**manifest, "checksum": hash_value(manifest)}, tag)
        self._add_blobs(inputs, shared, set(self.store.keys(f"{self.name}/blobs")))  # A deletion may have freed one.

    def repair(
        self,
        version: int,
        files: dict[str, tuple[Path, str]],
        inputs: dict[str, Path],
        notes: dict[str, bytes] | None = None,
    ) -> list[str]:
        """Replaces what is missing or damaged of a stored version, where these are the very files. Returns which."""
        manifest, folder = self.manifest(version), self._folder(version)
        at_hand = {checksum: path for path, checksum in files.values()} | {
            hash_file(each): each for each in inputs.values()
        }
        texts = {hashlib.sha256(content).hexdigest(): content for content in (notes or {}).values()}
        expected = {f"{folder}/{name}": each for name, each in manifest["files"].items()}
        expected |= {f"{self.name}/blobs/{each}": each for each in manifest["inputs"].values()}
        mended = []
        for key, checksum in expected.items():
            if (checksum in at_hand or checksum in texts) and self._checksum(key) != checksum:
                if checksum in at_hand:
                    self.store.upload(key, at_hand[checksum])
                else:
                    self.store.swap(key, texts[checksum], (self.store.read(key) or (b"", None))[1])
                mended.append(self.store.uri(key))
        return mended

    def pull(self, version: int, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Copies files into a folder, and checks each."""
        manifest = self.manifest(version)
        for name in filter(wanted, manifest["files"]):
            self._copy(f"{self._folder(version)}/{name}", manifest["files"][name], folder, name)
        atomic.write_json(folder / MANIFEST, manifest)

    def pull_inputs(self, version: int, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        inputs = self.manifest(version)["inputs"]
        for name in filter(wanted, inputs):
            self._copy(f"{self.name}/blobs/{inputs[name]}", inputs[name], folder, name)

    def faults(self, version: int, known: dict[str, str], *, with_inputs: bool = True) -> Iterator[str]:
        """What is wrong with a version. `known` collects checksums, so that a shared file is read once."""
        try:
            manifest = self.manifest(version)
        except (Damaged, UserError) as error:
            yield str(error)
            return
        folder = self._folder(version)
        expected = {f"{folder}/{name}": each for name, each in manifest["files"].items()}
        for name in sorted(set(self.store.keys(folder)) - {*manifest["files"]}):
            if name.startswith(_MODEL):  # There it can change what is loaded.
                yield f"{self.uri(version, name)} is not in the manifest. Move it out of the model's folder."
        if with_inputs:
            expected |= {f"{self.name}/blobs/{each}": each for each in manifest["inputs"].values()}
        for key, checksum in expected.items():
            known[key] = known.get(key) or self._checksum(key)
            if known[key] != checksum:
                cause = "differs from its checksum" if known[key] else "is missing"
                yield f"{self.store.uri(key)} {cause}. Restore it from a backup, or use another version."
        name, _, base = (manifest.get("adapter_base") or "").partition("@")
        if name.startswith("registry:") and "model/adapter_config.json" in manifest["files"]:  # It cannot do without.
            faults = Versions(self.store, name.removeprefix("registry:")).faults(int(base), known, with_inputs=False)
            yield from (f"In the base of its adapter: {fault}" for fault in faults)

    def require_whole(self, version: int) -> None:
        """All that production needs of it."""
        if fault := next(self.faults(version, {}, with_inputs=False), None):
            raise Damaged(f"Version {version} of `{self.name}` cannot go into production. {fault}")

    def remove(self, version: int) -> None:
        """Of a version that the index marks as deleted: its files, and the blobs that no other has.

        The manifest goes last, so that it can say what is left after a kill. Behind a link, nothing goes.
        """
        folder, manifest = self._folder(version), self._whole_manifest(version)[0]
        self.remove_blobs(self.unused_blobs() & {*(manifest or {}).get("inputs", {}).values()})
        self.store.remove(self._verdict_key(version))
        if self.is_linked(version):
            return self.store.remove(folder)
        for name in self._own_files(version):
            self.store.remove(f"{folder}/{name}")
        return self.store.remove(f"{folder}/{MANIFEST}")

    def is_linked(self, version: int) -> bool:
        """Whether a user has moved its folder, and left a link."""
        return self.store.is_link(self._folder(version))

    def half_deleted(self) -> list[int]:
        """Those whose deletion was cut short."""
        left = {number for number, _ in self._files()} & set(self.index()["deleted"])
        return [each for each in sorted(left) if self._whole_manifest(each)[1] or self._own_files(each)]

    def unused_blobs(self) -> set[str]:
        """None while a manifest is damaged, since whatever is in doubt stays."""
        stored = {key for key in self.store.keys(f"{self.name}/blobs") if re.fullmatch("[0-9a-f]{64}", key)}
        try:
            return stored - {each for other in self.expected() for each in self.manifest(other)["inputs"].values()}
        except (Damaged, UserError):
            return set()

    def remove_blobs(self, checksums: Iterable[str]) -> None:
        for checksum in checksums:
            self.store.remove(f"{self.name}/blobs/{checksum}")

    def verdict(self, version: int) -> dict[str, Any] | None:
        """What the last run that published this version decided. The first run's stands in for a damaged file."""
        stored, tag = read_json(self.store, self._verdict_key(version), FORMAT_VERSION, "verdict")
        if tag and not stored:
            stored = self._whole_manifest(version)[0]
        return stored and stored.get("verdict")

    def set_verdict(self, version: int, verdict: dict[str, Any]) -> None:
        key, wanted = self._verdict_key(version), {"format_version": FORMAT_VERSION, "verdict": verdict}
        while True:
            stored, tag = read_json(self.store, key, FORMAT_VERSION)
            if stored == wanted or write_json(self.store, key, wanted, tag):
                return

    def _folder(self, version: int) -> str:
        return f"{self.name}/versions/{version}"

    def _verdict_key(self, version: int) -> str:
        return f"{self.name}/verdicts/{version}.json"

    def _files(self) -> Iterator[tuple[int, str]]:
        for number, _, name in (key.partition("/") for key in self.store.keys(f"{self.name}/versions")):
            if number.isdecimal():
                yield int(number), name

    def _own_files(self, version: int) -> list[str]:
        """Those that are there, without any that a user has put beside them."""
        folder, manifest = self._folder(version), self._whole_manifest(version)[0]
        names = (
            each for each in self.store.keys(folder) if not self.store.is_link(f"{folder}/{each.partition('/')[0]}")
        )
        if manifest:
            return [name for name in names if name in manifest["files"]]
        return [name for name in names if any(fnmatch(name, each) for each in _OWN_FILES)]

    def _whole_manifest(self, version: int) -> tuple[dict[str, Any] | None, str | None]:
        """With its tag, which a damaged one has too."""
        manifest, tag = read_json(self.store, f"{self._folder(version)}/{MANIFEST}", FORMAT_VERSION, "files")
        if manifest is None:
            return None, tag
        rest = {name: value for name, value in manifest.items() if name != "checksum"}
        if {"checksum", "inputs"} & manifest.keys() and manifest.get("checksum") != hash_value(rest):
            return None, tag
        return {"inputs": {}, **manifest}, tag

    def _add_blobs(self, inputs: dict[str, Path], checksums: dict[str, str], trusted: Container[str] = ()) -> None:
        for checksum, path in {checksums[name]: path for name, path in inputs.items()}.items():
            key = f"{self.name}/blobs/{checksum}"
            if checksum not in trusted and self._checksum(key) != checksum:
                self.store.upload(key, path)

    def _checksum(self, key: str, sink: Callable[[bytes], object] = len) -> str:
        """Empty if the file is missing."""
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
