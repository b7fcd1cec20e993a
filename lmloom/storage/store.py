"""Where a registry's bytes are: a folder, or a prefix on S3. Keys are relative paths."""

import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.locks import locked
from lmloom.base.reconnect import Reconnection
from lmloom.params.sources import S3Settings
from lmloom.storage import s3

T = TypeVar("T")
MANIFEST = "manifest.json"
_BLOCK_BYTES = 16 << 20
# By name, since a model's folder may be one that the user has files in too.
_IGNORED = """# Written by lmloom: a registry holds weights and private records.
/.gitignore
/.lock
/.staging*
/.*.json.*
/blobs/
/index.json
/index.copy.json
/production.json
/verdicts/
/versions/
"""


class Damaged(LmloomError):
    """A stored file is missing, or is not what its checksum says."""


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
        """A file, if it is there. The folders that it leaves empty go with it."""

    def is_link(self, key: str) -> bool:
        return False

    def staging(self, folder: str) -> AbstractContextManager[str]:
        """Yields where to write a folder that is to appear at once, in a store that can do that."""
        return nullcontext(folder)


class Folder(Store):
    """It writes nothing at its root but a folder for each model."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def uri(self, key: str = "") -> str:
        return str(self.root.resolve() / key)

    def read(self, key: str) -> tuple[bytes, str] | None:
        try:
            content = (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            _require_reachable(self._home(key))
            return None
        return content, hashlib.sha256(content).hexdigest()

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        with locked(self._home(key) / ".lock"):
            if (self.read(key) or (b"", None))[1] != tag:
                return False
            _ignore_in_git(self._home(key))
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
        top = self.root / folder
        files = (Path(place, name) for place, _, names in os.walk(top, followlinks=True) for name in names)
        return [path.relative_to(top).as_posix() for path in files if path.name[0] != "." and path.is_file()]

    def names(self) -> list[str]:
        _require_reachable(self.root)
        found = (
            path for each in ("versions", "index.copy.json", "production.json") for path in self.root.glob(f"*/{each}")
        )
        return sorted({path.parent.name for path in found})

    def remove(self, key: str) -> None:
        path = self.root / key
        path.unlink(missing_ok=True)
        with suppress(OSError):  # Until one holds more.
            for folder in path.parents[: max(key.count("/") - 2, 0)]:  # `versions/` and its like stay.
                with suppress(FileNotFoundError):
                    folder.rmdir()

    def is_link(self, key: str) -> bool:
        return (self.root / key).is_symlink()

    @contextmanager
    def staging(self, folder: str) -> Iterator[str]:
        stage, target = self._home(folder) / ".staging", self.root / folder
        with locked(self._home(folder) / ".staging.lock"):
            atomic.remove(stage)  # What a killed publisher left.
            _require_reachable(target)
            if target.exists():  # It has lost its manifest, or another publisher of the same version was first.
                yield folder
                return
            try:
                yield stage.relative_to(self.root).as_posix()
                target.parent.mkdir(parents=True, exist_ok=True)
                stage.rename(target)
            finally:
                atomic.remove(stage)

    def _home(self, key: str) -> Path:
        return self.root / key.partition("/")[0]


def _require_reachable(path: Path) -> None:
    """Behind a link to a disk that is not mounted, a registry would look empty."""
    for each in (path, *path.parents):
        if each.is_symlink() and not each.exists():
            raise UserError(
                f"registry: {each} is a link to {each.readlink()}, which is missing. Mount or restore that folder, or "
                "point the link to where it is now."
            )


def _ignore_in_git(folder: Path) -> None:
    with (folder / ".gitignore").open("a+b") as file:
        file.seek(0)
        if _IGNORED.encode() not in (rules := file.read()):
            file.write(b"\n" * bool(rules) + _IGNORED.encode())


class Bucket(Store):
    """The server must honour If-Match and If-None-Match."""

    def __init__(self, url: str, settings: S3Settings, warn: Callable[[str], None]) -> None:
        self._url, self._settings = url.rstrip("/"), settings
        self._bucket, _, prefix = self._url.removeprefix(s3.SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._reconnection = Reconnection(settings.reconnect_seconds, warn)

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
        self._patiently(partial(self._call, "delete_object", key))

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
                self._reconnection.progress()
                return answer
            except TransientError as error:
                self._reconnection.wait(error)


def read_json(store: Store, key: str, format_version: int, *fields: str) -> tuple[dict[str, Any] | None, str | None]:
    """A file's content and its tag. A damaged file, or one that lacks any of the fields, has only a tag."""
    if not (found := store.read(key)):
        return None, None
    try:
        value = json.loads(found[0])
    except ValueError:
        return None, found[1]
    if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
        return None, found[1]
    atomic.from_json(found[0], store.uri(key), format_version)  # It refuses the file of a later release.
    return value if value.keys() >= set(fields) else None, found[1]


def write_json(store: Store, key: str, value: dict[str, Any], tag: str | None) -> bool:
    """Only if the file still has this tag."""
    return store.swap(key, atomic.to_json(value).encode(), tag)
