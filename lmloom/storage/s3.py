"""Connects to S3 or a server like it, and explains what goes wrong there. Sources and the registry share it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmloom.base.errors import LmloomError, TransientError, UserError, first_line
from lmloom.base.secrets import read_secret
from lmloom.params.sources import S3Settings

SCHEME = "s3://"


def is_s3(path: str) -> bool:
    return path.startswith(SCHEME)


def connect(settings: S3Settings) -> Any:
    from s3fs import S3FileSystem

    for variable in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        read_secret(variable)
    return S3FileSystem(
        anon=settings.anonymous,
        endpoint_url=settings.endpoint_url,
        config_kwargs={"retries": {"max_attempts": 1}},  # s3fs retries too, and the two would multiply.
        skip_instance_cache=True,
        use_listings_cache=False,  # It hides what others have written since.
        **({"profile": settings.profile} if settings.profile else {}),
    )


def listing(files: Any, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
    """Yields the objects under a prefix. s3fs's `find` would answer a missing bucket with an empty list."""
    page: dict[str, Any] = {"IsTruncated": True}
    while page["IsTruncated"]:
        token = {"ContinuationToken": page["NextContinuationToken"]} if "NextContinuationToken" in page else {}
        page = files.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **token)
        yield from page.get("Contents", ())


def body_of(files: Any, response: Any) -> bytes:
    from fsspec.asyn import sync

    async def read() -> bytes:
        async with response["Body"]:
            return await response["Body"].read()

    return sync(files.loop, read)


def answer_to(error: BaseException) -> tuple[int, str]:
    """Returns the HTTP status and S3's code. s3fs turns an answer into an OSError, with the original as its cause."""
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


@contextmanager
def reaching_s3(key: str, path: str, section: str) -> Iterator[None]:
    """Explains what fails in the block. The setting `key` names the path, and `section` says how to connect."""
    import aiohttp
    from botocore import exceptions

    lost = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, aiohttp.ClientError
    try:
        yield
    except LmloomError:
        raise
    except (exceptions.BotoCoreError, exceptions.ClientError, aiohttp.ClientError, OSError, ValueError) as error:
        status, cause = answer_to(error)[0], first_line(error)
        if status == 404:
            raise UserError(f"{key}: the bucket of `{path}` does not exist. Check its name.") from None
        if status in (401, 403) or isinstance(error, exceptions.NoCredentialsError):
            raise UserError(
                f"{key}: S3 refused `{path}`: {cause} Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in .env, "
                f"or set `{section}.profile` or `{section}.anonymous`."
            ) from None
        if not status and getattr(error, "filename", None):  # A file on this machine.
            raise
        dropped = not status and isinstance(error, (*lost, OSError))
        if (dropped and not isinstance(error, exceptions.SSLError)) or status >= 500 or status in (408, 429):
            raise TransientError(
                f"{key}: S3 cannot be reached: {cause} Check the connection and `{section}.endpoint_url`."
            ) from None
        raise UserError(f"{key}: `{path}`: {cause} Check the `{section}` settings.") from None
