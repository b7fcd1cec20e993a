"""Objects on S3 or on a server like it, pinned by their ETags."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from lmloom.base.errors import LmloomError, TransientError, UserError, first_line
from lmloom.base.patience import Patience
from lmloom.base.secrets import read_secret
from lmloom.data.pins import Pin, changed
from lmloom.data.reading import Reading

_SCHEME = "s3://"
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in .env, or set `s3.profile` or `s3.anonymous`."


def is_s3(path: str) -> bool:
    return path.startswith(_SCHEME)


class Bucket:
    """One source's way to S3. It connects on first use."""

    def __init__(self, reading: Reading) -> None:
        self._key, self._settings = f"sources.{reading.name}.path", reading.settings.s3
        self._patience = Patience(self._settings.reconnect_seconds, reading.warn)

    @cached_property
    def _files(self) -> Any:
        from s3fs import S3FileSystem

        for variable in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            read_secret(variable)
        return S3FileSystem(
            anon=self._settings.anonymous,
            endpoint_url=self._settings.endpoint_url,
            config_kwargs={"retries": {"max_attempts": 1}},  # s3fs retries too, and the two would multiply.
            skip_instance_cache=True,
            use_listings_cache=False,  # It hides what others have written since.
            **({"profile": self._settings.profile} if self._settings.profile else {}),
        )

    def pin(self, pattern: str) -> list[Pin]:
        path = pattern.removeprefix(_SCHEME).rstrip("/")
        bucket = path.partition("/")[0]
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise UserError(f"{self._key}: expected s3://BUCKET/PATH, with no password or wildcard in BUCKET.")
        with self._explained(pattern):
            if "/" in path and not pattern.endswith("/") and (alone := self._object(path)):
                found = {path: alone}
            else:
                found = self._matching(path)
        if not found:
            raise UserError(f"{self._key}: no object matches `{pattern}`. Correct the path.")
        return [
            {"path": _SCHEME + name, "size": info["size"], "etag": info["ETag"]} for name, info in sorted(found.items())
        ]

    def _object(self, path: str) -> Any:
        try:
            info = self._files.info(path)
        except FileNotFoundError:
            return None
        return info if info["type"] == "file" else None

    def _matching(self, path: str) -> dict[str, Any]:
        """The objects that the glob matches or that lie below a folder that it does, but for hidden ones."""
        from fsspec.utils import glob_translate

        bucket, _, pattern = path.partition("/")
        fixed = re.split(r"[*?\[]", pattern)[0]
        matches = re.compile(glob_translate(pattern or "*")).match
        found = {}
        page: dict[str, Any] = {"IsTruncated": True}
        # Not `find`, which answers a missing bucket with an empty list.
        while page["IsTruncated"]:
            token = {"ContinuationToken": page["NextContinuationToken"]} if "NextContinuationToken" in page else {}
            page = self._files.call_s3("list_objects_v2", Bucket=bucket, Prefix=fixed, **token)
            for entry in page.get("Contents", ()):
                parts = entry["Key"].split("/")
                hidden = any(not part or part.startswith(".") for part in parts[fixed.count("/") :])
                if not hidden and any(matches("/".join(parts[:end])) for end in range(1, len(parts) + 1)):
                    found[f"{bucket}/{entry['Key']}"] = {"size": entry["Size"], "ETag": entry["ETag"]}
        return found

    @contextmanager
    def open(self, file: Pin) -> Iterator[Callable[[int, int], bytes]]:
        """Yields a function of a length and an offset. Every request insists on the pinned ETag."""
        from fsspec.asyn import sync

        bucket, _, key = file["path"].removeprefix(_SCHEME).partition("/")

        async def body(response: Any) -> bytes:
            async with response["Body"]:
                return await response["Body"].read()

        def fetch(length: int, offset: int) -> bytes:
            wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "IfMatch": file["etag"]}
            while True:
                try:
                    with self._explained(file["path"], pinned=True):
                        response = self._files.call_s3("get_object", Bucket=bucket, Key=key, **wanted)
                        if response["ETag"] != file["etag"]:  # Not every server honours If-Match.
                            raise changed(file["path"])
                        data = sync(self._files.loop, body, response)
                    self._patience.progress()
                    return data
                except TransientError as error:
                    self._patience.wait(error)

        yield fetch

    @contextmanager
    def _explained(self, path: str, *, pinned: bool = False) -> Iterator[None]:
        import aiohttp
        from botocore import exceptions

        lost = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        try:
            yield
        except LmloomError:
            raise
        except (exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError, OSError, ValueError) as error:
            # s3fs turns the server's answer into an OSError, and keeps the original as its cause.
            response = getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
            status, cause = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), first_line(error)
            if pinned and status in (404, 412, 416):
                raise changed(path) from None
            if status == 404:
                raise UserError(f"{self._key}: the bucket of `{path}` does not exist. Check its name.") from None
            if status in (401, 403) or isinstance(error, exceptions.NoCredentialsError):
                raise UserError(f"{self._key}: S3 refused `{path}`: {cause} {_CREDENTIALS}") from None
            dropped = not status and isinstance(error, (*lost, aiohttp.ClientError, OSError))
            if (dropped and not isinstance(error, exceptions.SSLError)) or status >= 500 or status in (408, 429):
                raise TransientError(
                    f"{self._key}: S3 cannot be read: {cause} Check the connection and `s3.endpoint_url`."
                ) from None
            raise UserError(f"{self._key}: `{path}`: {cause} Check the source's `s3` settings.") from None
