"""A store under a prefix on S3. The server must honour If-Match and If-None-Match."""

import uuid
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from lmloom.base.errors import TransientError, UserError
from lmloom.base.reconnect import Reconnection
from lmloom.params import environment
from lmloom.params.sources import S3Settings
from lmloom.storage import s3
from lmloom.storage.store import BLOCK_BYTES, Store

T = TypeVar("T")


class S3Store(Store):
    """Each request sees the project's `.env`, which may hold the keys."""

    def __init__(self, url: str, settings: S3Settings, project: Path, warn: Callable[[str], None]) -> None:
        self._url, self._settings, self._project = url.rstrip("/"), settings, project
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
        return self._reconnecting(put) or (self.read(key) or (None,))[0] == content

    def upload(self, key: str, path: Path) -> None:
        self._reconnecting(lambda: self._files.put_file(str(path), f"{self._bucket}/{self._prefix}{key}"))

    def blocks(self, key: str) -> Iterator[bytes]:
        at, size = 0, 1
        while at < size:
            if not (found := self._get(key, Range=f"bytes={at}-{at + BLOCK_BYTES - 1}")):
                raise FileNotFoundError(self.uri(key))
            at, size = at + BLOCK_BYTES, int(found[1].get("ContentRange", "0").rpartition("/")[2])
            yield found[0]

    def keys(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        entries = self._reconnecting(lambda: list(s3.listing(self._files, self._bucket, prefix)))
        return [entry["Key"].removeprefix(prefix) for entry in entries if not entry["Key"].endswith("/")]

    def names(self) -> list[str]:
        options = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/"}
        page = self._reconnecting(lambda: self._files.call_s3("list_objects_v2", **options))
        return [each["Prefix"].removeprefix(self._prefix).rstrip("/") for each in page.get("CommonPrefixes", ())]

    def remove(self, key: str) -> None:
        self._reconnecting(partial(self._call, "delete_object", key))

    def check(self, *, by_writing: bool = False) -> None:
        self.names()
        if by_writing:
            key = f".check-{uuid.uuid4().hex}"
            answers = [self.swap(key, b"1", None), self.swap(key, b"2", None), self.swap(key, b"3", '"stale"')]
            self.remove(key)
            if answers != [True, False, False]:
                raise UserError(
                    "registry: this server ignores If-Match or If-None-Match, so publishers could overwrite each "
                    "other. Upgrade it, or use a folder."
                )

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

        return self._reconnecting(get)

    def _reconnecting(self, request: Callable[[], T]) -> T:
        while True:
            try:
                with environment.of(self._project), s3.reaching_s3("registry", self._url, "registry_s3"):
                    answer = request()
                self._reconnection.progress()
                return answer
            except TransientError as error:
                self._reconnection.wait(error)
