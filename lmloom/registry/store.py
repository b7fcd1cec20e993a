"""Where a registry's bytes are: a folder, or a prefix on S3. Keys are relative paths."""

import copy
import hashlib
import random
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from lmloom import s3
from lmloom.base import atomic
from lmloom.base.errors import TransientError
from lmloom.base.locks import locked
from lmloom.base.patience import Patience
from lmloom.params.sources import S3Settings

T = TypeVar("T")
_BLOCK_BYTES = 16 << 20


class Store(ABC):
    @abstractmethod
    def uri(self, key: str = "") -> str: ...

    @abstractmethod
    def read(self, key: str) -> tuple[bytes, str] | None:
        """A small file's content and its tag, if there is one."""

    @abstractmethod
    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        """Writes only if the file still has this tag, or with None if there is no such file."""

    @abstractmethod
    def upload(self, key: str, path: Path) -> None:
        """The file appears whole or not at all."""

    @abstractmethod
    def blocks(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def keys(self, folder: str) -> list[str]:
        """Of every file below it, and relative to it."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of the folders at the top."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """A file or a folder, if it is there."""

    def staging(self, folder: str) -> AbstractContextManager[str]:
        """Yields where to write a folder that is to appear at once, in a store that can do that."""
        return nullcontext(folder)


class Folder(Store):
    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, key: str = "") -> str:
        return str(self.root.resolve() / key)

    def read(self, key: str) -> tuple[bytes, str] | None:
        try:
            content = (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return content, hashlib.sha256(content).hexdigest()

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        with locked(self.root / ".lock"):
            if (self.read(key) or (b"", None))[1] != tag:
                return False
            with atomic.replacing(self.root / key) as aside:
                aside.write_bytes(content)
        return True

    def upload(self, key: str, path: Path) -> None:
        with atomic.replacing(self.root / key) as aside:
            shutil.copyfile(path, aside)

    def blocks(self, key: str) -> Iterator[bytes]:
        with (self.root / key).open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                yield block

    def keys(self, folder: str) -> list[str]:
        files = (path for path in (self.root / folder).rglob("[!.]*") if path.is_file())
        return [path.relative_to(self.root / folder).as_posix() for path in files]

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("*/versions"))

    def remove(self, key: str) -> None:
        atomic.remove(self.root / key)

    @contextmanager
    def staging(self, folder: str) -> Iterator[str]:
        stage, target = self.root / ".staging", self.root / folder
        with locked(self.root / ".staging.lock"):
            atomic.remove(stage)  # What a killed publisher left.
            try:
                yield stage.name
                if not target.exists():  # Or another publisher of the same version was first.
                    target.parent.mkdir(parents=True, exist_ok=True)
                    stage.rename(target)
            finally:
                atomic.remove(stage)


class Bucket(Store):
    """The server must honour If-Match and If-None-Match."""

    def __init__(self, url: str, settings: S3Settings, warn: Callable[[str], None]) -> None:
        self._url, self._settings = url.rstrip("/"), settings
        self._bucket, _, prefix = self._url.removeprefix(s3.SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._patience = Patience(settings.reconnect_seconds, warn)

    def uri(self, key: str = "") -> str:
        return f"{self._url}/{key}".rstrip("/")

    def read(self, key: str) -> tuple[bytes, str] | None:
        found = self._get(key)
        return found and (found[0], found[1]["ETag"])

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        def put() -> bool:
            try:
                self._call("put_object", key, Body=content, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
            except OSError as error:
                if s3.answer_to(error)[0] not in (409, 412):
                    raise
                return False
            return True

        # A write whose answer was lost is sent again, and then conflicts with itself.
        return self._patiently(put) or (self.read(key) or (None,))[0] == content

    def upload(self, key: str, path: Path) -> None:
        self._patiently(lambda: self._files.put_file(str(path), f"{self._bucket}/{self._prefix}{key}"))

    def blocks(self, key: str) -> Iterator[bytes]:
        at, size = 0, 1
        while at < size:
            if not (found := self._get(key, Range=f"bytes={at}-{at + _BLOCK_BYTES - 1}")):
                raise FileNotFoundError(self.uri(key))
            at, size = at + _BLOCK_BYTES, int(found[1].get("ContentRange", "0").rpartition("/")[2])
            yield found[0]

    def keys(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        entries = self._patiently(lambda: list(s3.listing(self._files, self._bucket, prefix)))
        return [entry["Key"].removeprefix(prefix) for entry in entries if not entry["Key"].endswith("/")]

    def names(self) -> list[str]:
        options = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/"}
        page = self._patiently(lambda: self._files.call_s3("list_objects_v2", **options))
        return [each["Prefix"].removeprefix(self._prefix).rstrip("/") for each in page.get("CommonPrefixes", ())]

    def remove(self, key: str) -> None:
        for each in [f"{key}/{name}" for name in self.keys(key)] or [key]:
            self._patiently(partial(self._call, "delete_object", each))

    @cached_property
    def _files(self) -> Any:
        return s3.connect(self._settings)

    def _call(self, method: str, key: str, **options: Any) -> Any:
        return self._files.call_s3(method, Bucket=self._bucket, Key=self._prefix + key, **options)

    def _get(self, key: str, **options: str) -> tuple[bytes, dict[str, Any]] | None:
        def get() -> tuple[bytes, dict[str, Any]] | None:
            try:
                response = self._call("get_object", key, **options)
            except OSError as error:
                status, code = s3.answer_to(error)
                if code == "NoSuchKey" or status == 416:  # An empty file has no range.
                    return (b"", {}) if status == 416 else None
                raise
            return s3.body_of(self._files, response), response

        return self._patiently(get)

    def _patiently(self, request: Callable[[], T]) -> T:
        while True:
            try:
                with s3.reaching_s3("registry", self._url, "registry_s3"):
                    answer = request()
                self._patience.progress()
                return answer
            except TransientError as error:
                self._patience.wait(error)


def update(store: Store, key: str, format_version: int, change: Callable[[dict[str, Any] | None], Any]) -> Any:
    """Changes a JSON file by compare-and-swap, and returns its content. `change` may be called several times."""
    while True:
        found = store.read(key)
        before = found and atomic.from_json(found[0], store.uri(key), format_version)
        after = change(copy.deepcopy(before))
        if after == before or store.swap(key, atomic.to_json(after).encode(), found and found[1]):
            return after
        time.sleep(random.uniform(0, 0.05))


def read_json(store: Store, key: str, format_version: int) -> dict[str, Any] | None:
    found = store.read(key)
    return found and atomic.from_json(found[0], store.uri(key), format_version)
