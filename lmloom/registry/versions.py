"""The versions of one model: `<registry>/<name>/versions/N/`, with `model/`, `adapter/` and `manifest.json`."""

import shutil
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.hashing import hash_files, hash_value
from lmloom.base.locks import locked

FORMAT_VERSION = 1


class Versions:
    def __init__(self, registry: Path, name: str) -> None:
        self.name = name
        self.root = registry / name

    def locked(self) -> AbstractContextManager[None]:
        """Hold this to add a version or move the pointer."""
        return locked(self.root / ".lock")

    def folder(self, version: int) -> Path:
        return self.root / "versions" / str(version)

    def numbers(self) -> list[int]:
        folders = (path.parent.name for path in self.root.glob("versions/*/manifest.json"))
        return sorted(int(name) for name in folders if name.isdecimal())

    def manifest(self, version: int) -> dict[str, Any]:
        return atomic.read_json(self.folder(version) / "manifest.json", FORMAT_VERSION)

    def add(self, parts: dict[str, Path], lineage: dict[str, Any]) -> int:
        """Stores these folders as the next version. The same files are the same version, and are stored once."""
        files = {
            f"{part}/{name}": digest for part, folder in parts.items() for name, digest in hash_files(folder).items()
        }
        identity, numbers = hash_value(files), self.numbers()
        for version in reversed(numbers):
            if self.manifest(version)["identity"] == identity:
                return version
        version = max(numbers, default=0) + 1
        while self.folder(version).exists():  # Someone removed a manifest. What is left is not ours to replace.
            version += 1
        with atomic.building(self.folder(version)) as folder:
            for file in files:
                part, _, name = file.partition("/")
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(parts[part] / name, folder / file)
            manifest = {
                "format_version": FORMAT_VERSION,
                "name": self.name,
                "version": version,
                "identity": identity,
                "created": datetime.now(UTC).isoformat(timespec="seconds"),
                "files": files,
            }
            atomic.write_json(folder / "manifest.json", manifest | lineage)
        return version
