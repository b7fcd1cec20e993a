"""Talks to S3 or a server like it, and explains what goes wrong there. Sources and the registry share it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lmloom.base.errors import LmloomError, TransientError, UserError, first_line, is_transient
from lmloom.base.events import Say
from lmloom.base.reconnect import Reconnection
from lmloom.base.secrets import read_secret
from lmloom.params import environment
from lmloom.params.sources import S3Settings

SCHEME = "s3://"
_WRITES = ("PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload")
_CHECKSUMS = "AWS_REQUEST_CHECKSUM_CALCULATION"
# The codes with which servers refuse boto's checksum. A wrong key has failed a read before any write.
_REFUSED_CHECKSUM = re.compile(
    "Invalid(Argument|Request)|BadDigest|MissingContentLength|XAmzContent.*Mismatch|SignatureDoesNotMatch|Unauthorized"
)


def is_s3(path: str) -> bool:
    return path.startswith(SCHEME)


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix(SCHEME).partition("/")
    return bucket, key


class Client:
    """Connects on first use, with the keys in the project's `.env`, and waits for a server that is lost.

    In errors, `key` is the setting that names the URLs, and `section` is where `settings` stand in params.
    """

    def __init__(self, settings: S3Settings, project: Path, warn: Say, key: str, section: str) -> None:
        self._settings, self._project, self._key, self._section = settings, project, key, section
        self._reconnection = Reconnection(settings.reconnect_seconds, warn)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process connects anew, with that process's keys, and prints its warnings."""
        return type(self), (self._settings, self._project, print, self._key, self._section)

    def call(self, method: str, url: str, *expected: int | str, **options: Any) -> dict[str, Any]:
        """Returns S3's answer with its `Body` read. An `expected` HTTP status or error code comes back as `Refusal`."""
        from fsspec.asyn import sync

        bucket, name = bucket_and_key(url)
        options |= {"Bucket": bucket, "Prefix" if method == "list_objects_v2" else "Key": name}

        def send() -> dict[str, Any]:
            try:
                answer = self._files.call_s3(method, **options)
            except OSError as error:
                if refusals := set(expected).intersection(_answer_to(error)):
                    return {"Refusal": refusals.pop()}
                raise
            return answer | ({"Body": sync(self._files.loop, answer["Body"].read)} if "Body" in answer else {})

        return self._retried(url, send)

    def listing(self, url: str) -> Iterator[dict[str, Any]]:
        """Yields the objects whose URLs start so. s3fs's `find` would answer a missing bucket with an empty list."""
        page: dict[str, Any] = {"IsTruncated": True}
        while page["IsTruncated"]:
            token = {"ContinuationToken": page["NextContinuationToken"]} if "NextContinuationToken" in page else {}
            yield from (page := self.call("list_objects_v2", url, **token)).get("Contents", ())

    def upload(self, path: Path, url: str) -> None:
        self._retried(url, lambda: self._files.put_file(str(path), url))

    def _retried(self, url: str, send: Callable[[], Any]) -> Any:
        while True:
            try:
                with environment.of(self._project), _explained(self._key, url, self._section):
                    answer = send()
                self._reconnection.progress()
                return answer
            except TransientError as error:
                self._reconnection.wait(error)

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
            **({"profile": self._settings.profile} if self._settings.profile else {}),
        )


def _answer_to(error: BaseException) -> tuple[int, str]:
    """Returns the HTTP status and S3's code. s3fs turns an answer into an OSError, with the original as its cause."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


def _known_fix(error: BaseException) -> str | None:
    """Explains the refusals whose status alone would point to the keys or to the connection."""
    status, code = _answer_to(error)
    is_write = getattr(error.__cause__, "operation_name", None) in _WRITES
    has_checksum = is_write and os.environ.get(_CHECKSUMS, "").lower() != "when_required"
    no_checksums = f"put {_CHECKSUMS}=when_required in .env."
    if code == "InvalidObjectState":
        return "The object is archived, as in Glacier. Restore it with `aws s3api restore-object`, and run again."
    if code == "RequestTimeTooSkewed":
        return "This machine's clock is wrong. Set the correct time."
    if has_checksum and _REFUSED_CHECKSUM.fullmatch(code):
        return f"The server may not accept CRC32 checksums. If so, {no_checksums}"
    if status != 501:
        return None
    if not is_write:
        return "The server does not implement this part of S3. Upgrade the server, or use a folder."
    fix = "A registry needs conditional writes (If-Match and If-None-Match). Upgrade the server, or use a folder."
    if has_checksum:
        fix += " If the server does have conditional writes, it may not accept CRC32 checksums."
        fix += f" In that case, {no_checksums}"
    return fix


@contextmanager
def _explained(key: str, path: str, section: str) -> Iterator[None]:
    import aiohttp
    from botocore import exceptions

    lost = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, aiohttp.ClientError
    try:
        yield
    except LmloomError:
        raise
    except (exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError, OSError, ValueError) as error:
        status, cause = _answer_to(error)[0], first_line(error)
        if status == 404:
            raise UserError(f"{key}: the bucket of `{path}` does not exist. Check the bucket's name.") from None
        if fix := _known_fix(error):
            raise UserError(f"{key}: S3 refused `{path}`: {cause} {fix}") from None
        if status in (401, 403) or isinstance(error, exceptions.NoCredentialsError):
            raise UserError(
                f"{key}: S3 refused `{path}`: {cause} Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in .env, and "
                f"the policy of that key. You can also set `{section}.profile` or `{section}.anonymous`."
            ) from None
        if not status and getattr(error, "filename", None):  # A file on this machine.
            raise
        dropped = not status and isinstance(error, (*lost, OSError))
        if (dropped and not isinstance(error, exceptions.SSLError)) or is_transient(status):
            raise TransientError(
                f"{key}: S3 cannot be reached: {cause} Check the connection and `{section}.endpoint_url`."
            ) from None
        raise UserError(f"{key}: `{path}`: {cause} Check the `{section}` settings.") from None
