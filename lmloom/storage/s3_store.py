"""A store under a prefix on S3. The server must honour If-Match and If-None-Match."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.params.sources import S3Settings
from lmloom.storage.s3 import Client, bucket_and_key
from lmloom.storage.store import BLOCK_BYTES, Store


class S3Store(Store):
    """In errors, `key` is the setting that names the URL, and `section` is where `settings` stand in params."""

    def __init__(
        self,
        url: str,
        settings: S3Settings,
        project: Path,
        warn: Say,
        key: str = "registry",
        section: str = "registry_s3",
    ) -> None:
        self._url, self._key, self._client = url.rstrip("/"), key, Client(settings, project, warn, key, section)

    def uri(self, key: str = "") -> str:
        return f"{self._url}/{key}".rstrip("/")

    def read(self, key: str) -> tuple[bytes, str] | None:
        found = self._get(key)
        return (found["Body"], found["ETag"]) if found else None

    def swap(self, key: str, content: bytes, tag: str | None) -> bool:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        answer = self._client.call("put_object", self.uri(key), "NoSuchKey", 409, 412, Body=content, **condition)
        # A write whose answer was lost is sent again, and then conflicts with itself.
        return "Refusal" not in answer or (self.read(key) or (None,))[0] == content

    def upload(self, key: str, path: Path) -> None:
        self._client.upload(path, self.uri(key))

    def blocks(self, key: str) -> Iterator[bytes]:
        at, size = 0, 1
        while at < size:  # An empty file has no range, which is status 416.
            if not (found := self._get(key, 416, Range=f"bytes={at}-{at + BLOCK_BYTES - 1}")):
                raise FileNotFoundError(self.uri(key))
            at, size = at + BLOCK_BYTES, int(found.get("ContentRange", "0").rpartition("/")[2])
            yield found.get("Body", b"")

    def keys(self, folder: str) -> list[str]:
        prefix = bucket_and_key(url := f"{self.uri(folder)}/")[1]
        return [each["Key"].removeprefix(prefix) for each in self._client.listing(url) if not each["Key"].endswith("/")]

    def names(self) -> list[str]:
        page = self._client.call("list_objects_v2", f"{self._url}/", Delimiter="/")
        return [each["Prefix"].split("/")[-2] for each in page.get("CommonPrefixes", ())]

    def remove(self, key: str) -> None:
        self._client.call("delete_object", self.uri(key))

    def check(self, *, by_writing: bool = False) -> None:
        self.names()
        if by_writing:
            key = f".check-{uuid.uuid4().hex}"
            answers = [self.swap(key, b"1", None), self.swap(key, b"2", None), self.swap(key, b"3", '"stale"')]
            self.remove(key)
            if answers != [True, False, False]:
                raise UserError(
                    f"{self._key}: this server ignores If-Match or If-None-Match, so two runs could overwrite each "
                    "other's changes. Upgrade the server, or use a folder."
                )

    def _get(self, key: str, *expected: int, **options: str) -> dict[str, Any] | None:
        """Returns None for a missing file. Amazon may deny one instead, to a user who can list only a prefix."""
        url = self.uri(key)
        found = self._client.call("get_object", url, "NoSuchKey", "AccessDenied", *expected, **options)
        if found.get("Refusal") == "AccessDenied":
            if bucket_and_key(url)[1] not in (each["Key"] for each in self._client.listing(url)):
                return None
            found = self._client.call("get_object", url, "NoSuchKey", *expected, **options)
        return None if found.get("Refusal") == "NoSuchKey" else found
