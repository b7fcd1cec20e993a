"""What every kind of store can do. Keys are relative paths."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lmloom.base import atomic

BLOCK_BYTES = 16 << 20


class Store(ABC):
    @abstractmethod
    def uri(self, key: str = "") -> str:
        """Returns the absolute path or URL of a key."""

    @abstractmethod
    def read(self, key: str) -> tuple[bytes, str] | None:
        """Returns a small file's content and a tag that changes with it, or None if there is no such file."""

    @abstractmethod
    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        """Writes only if the file still has this tag, or with None if there is no such file."""

    @abstractmethod
    def upload(self, key: str, path: Path) -> None:
        """Stores a local file, which appears whole or not at all."""

    @abstractmethod
    def blocks(self, key: str) -> Iterator[bytes]:
        """Yields a file's content, block by block. Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def keys(self, folder: str) -> list[str]:
        """Returns the files below a folder, relative to it."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names of the models, which are the folders at the top."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Removes a file, if it is there, and the folders that it leaves empty."""

    @abstractmethod
    def check(self, *, by_writing: bool = False) -> None:
        """Raises if a run could not store its model here. `by_writing` allows a trial file."""

    def path(self, key: str = "") -> Path | None:
        """Returns where a file or folder is on this machine, if it is here."""
        return None

    def is_link(self, key: str) -> bool:
        return False

    def staging(self, folder: str) -> AbstractContextManager[str]:
        """Yields where to write a folder that is to appear at once, in a store that can do that."""
        return nullcontext(folder)

    def write(self, key: str, content: bytes) -> None:
        """Replaces a small file, whatever it holds."""
        while not self.swap(key, content, (self.read(key) or (b"", None))[1]):
            pass

    def read_json(self, key: str, format_version: int, *fields: str) -> tuple[Any, str | None]:
        """Returns a file's content and its tag. The content is None if it is damaged, or lacks any of the fields."""
        if not (found := self.read(key)):
            return None, None
        try:
            value = json.loads(found[0])
        except ValueError:
            return None, found[1]
        if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
            return None, found[1]
        atomic.require_format(value["format_version"], format_version, self.uri(key))
        return value if value.keys() >= set(fields) else None, found[1]

    def write_json(self, key: str, value: Mapping[str, Any]) -> None:
        self.write(key, atomic.to_json(value).encode())

    def swap_json(self, key: str, value: Mapping[str, Any], tag: str | None) -> bool:
        return self.swap(key, atomic.to_json(value).encode(), tag)
