"""Objects on S3 or on a server like it, pinned by their ETags."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from lmloom.base.errors import TransientError, UserError
from lmloom.base.reconnect import Reconnection
from lmloom.data.pins import changed
from lmloom.data.reading import Reading
from lmloom.data.sources.outputs import without_outputs
from lmloom.storage import s3
from lmloom.stored.pins import FilePin


class S3Files:
    """Lists and reads the objects of one source. It connects on first use."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._key, self._settings = reading, reading.key("path"), reading.settings.s3
        self._reconnection = Reconnection(self._settings.reconnect_seconds, reading.warn)

    @cached_property
    def _files(self) -> Any:
        return s3.connect(self._settings)

    def pin(self, pattern: str) -> list[FilePin]:
        path = pattern.removeprefix(s3.SCHEME).rstrip("/")
        bucket = path.partition("/")[0]
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise UserError(f"{self._key}: expected s3://BUCKET/PATH, with no password or wildcard in BUCKET.")
        with s3.reaching_s3(self._key, pattern, "s3"):
            with suppress(FileNotFoundError):
                if "/" in path and not pattern.endswith("/") and (info := self._files.info(path))["type"] == "file":
                    return [{"path": s3.SCHEME + path, "size": info["size"], "etag": info["ETag"]}]
            found = self._matching(path)
        if not found:
            raise UserError(f"{self._key}: no object matches `{pattern}`. Correct the path.")
        return found

    def _matching(self, path: str) -> list[FilePin]:
        """Returns the objects that the glob matches, and those in a folder that it matches, unless they are hidden."""
        from fsspec.utils import glob_translate

        bucket, _, pattern = path.partition("/")
        fixed = re.split(r"[*?\[]", pattern)[0]
        matches = re.compile(glob_translate(pattern or "*")).match
        found, existing = dict[str, FilePin](), set[str]()
        for entry in s3.listing(self._files, bucket, fixed):
            parts = entry["Key"].split("/")
            hidden = any(not part or part.startswith(".") for part in parts[fixed.count("/") :])
            along = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
            existing.update(f"{bucket}/{each}" for each in along)
            if not hidden and any(map(matches, along)):
                name = f"{bucket}/{entry['Key']}"
                found[name] = {"path": s3.SCHEME + name, "size": entry["Size"], "etag": entry["ETag"]}
        return [found[name] for name in without_outputs(sorted(found), path, existing.__contains__, self._reading)]

    def fetch(self, file: FilePin, length: int, offset: int) -> bytes:
        """Reads a part of the object. Every request insists on the pinned ETag."""
        while True:
            try:
                with s3.reaching_s3(self._key, file["path"], "s3"):
                    data = self._range(file, f"bytes={offset}-{offset + length - 1}")
                self._reconnection.progress()
                return data
            except TransientError as error:
                self._reconnection.wait(error)

    def _range(self, file: FilePin, wanted: str) -> bytes:
        bucket, _, key = file["path"].removeprefix(s3.SCHEME).partition("/")
        try:
            response = self._files.call_s3("get_object", Bucket=bucket, Key=key, Range=wanted, IfMatch=file["etag"])
        except Exception as error:
            if s3.answer_to(error)[0] in (404, 412, 416):
                raise changed(file["path"]) from None
            raise
        if response["ETag"] != file["etag"]:  # Not every server honours If-Match.
            raise changed(file["path"])
        return s3.body_of(self._files, response)
