"""Files, folders and globs, on this machine or on S3. A local file is pinned by its hash, and an object by its ETag."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.git import git
from lmloom.base.hashing import files_among, matching
from lmloom.base.workspace import Workspace
from lmloom.data.containers import read_container
from lmloom.data.pins import changed, in_project, pin_file, unchanged
from lmloom.data.reading import CHUNK_BYTES, Chunk, Reading
from lmloom.data.sources.folders import data_among, splits_of, without_outputs
from lmloom.storage.s3 import SCHEME, Client, bucket_and_key, is_s3
from lmloom.stored.pins import FilePin


class _S3Files:
    """Lists and reads the objects of one source."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._key = reading, reading.key("path")
        self._client = Client(reading.settings.s3, reading.workspace.project, reading.warn, self._key, "s3")

    def pin(self, url: str) -> list[FilePin]:
        """Returns the object at the URL, or else those that its glob matches and those in a folder that it matches."""
        from fsspec.utils import glob_translate

        bucket, pattern = bucket_and_key(url.rstrip("/"))
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise UserError(f"{self._key}: expected s3://BUCKET/PATH, with no password or wildcard in BUCKET.")
        # A policy for `PATH/*` refuses both a look at `PATH` and a listing without the slash.
        head = self._client.call("head_object", url, 403, 404) if pattern and not url.endswith("/") else {}
        if "ETag" in head:
            return [{"path": url, "size": head["ContentLength"], "etag": head["ETag"]}]
        fixed = re.split(r"[*?\[]", pattern and f"{pattern}/")[0]
        matches = re.compile(glob_translate(pattern or "*")).match
        found, existing = dict[str, FilePin](), set[str]()
        for entry in self._client.listing(f"{SCHEME}{bucket}/{fixed}"):
            parts, name = entry["Key"].split("/"), f"{bucket}/{entry['Key']}"
            hidden = any(not part or part.startswith(".") for part in parts[fixed.count("/") :])
            along = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
            existing.update(f"{bucket}/{each}" for each in along)
            if not hidden and any(map(matches, along)):
                found[name] = {"path": SCHEME + name, "size": entry["Size"], "etag": entry["ETag"]}
        if not (names := without_outputs(sorted(found), f"{bucket}/{pattern}", existing.__contains__, self._reading)):
            policy = ", or allow s3:GetObject for this object" if head.get("Refusal") == 403 else ""
            raise UserError(f"{self._key}: no object matches `{url}`. Correct the path{policy}.")
        return [found[name] for name in names]

    def fetch(self, file: FilePin, length: int, offset: int) -> bytes:
        """Reads a part of the object. Every request insists on the pinned ETag."""
        wanted = f"bytes={offset}-{offset + length - 1}"
        found = self._client.call("get_object", file["path"], 404, 412, 416, Range=wanted, IfMatch=file["etag"])
        if found.get("ETag") != file["etag"]:  # Not every server honours If-Match.
            raise changed(file["path"])
        return found["Body"]


def pin(reading: Reading) -> dict[str, list[FilePin]]:
    path, objects = reading.settings.path, _S3Files(reading)
    if isinstance(path, dict):
        return {split: _data_files(patterns, objects, reading)[0] for split, patterns in path.items()}
    files, below = _data_files(path or [], objects, reading)
    held_out = splits_of(list(filter(None, below.values())))
    pinned: dict[str, list[FilePin]] = {"train": []}
    for file in files:
        pinned.setdefault(held_out.get(below[file["path"]], "train"), []).append(file)
    for split, own in list(pinned.items())[1:]:
        reading.info(f"{reading.key()}: the {split} split is {_some([file['path'] for file in own])}.")
    return pinned


def _data_files(patterns: str | list[str], objects: _S3Files, reading: Reading) -> tuple[list[FilePin], dict[str, str]]:
    """Pins each data file once. It also maps each path to the part of it that can name a split."""
    workspace, files, below = reading.workspace, dict[str, FilePin](), dict[str, str]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = objects.pin(pattern) if is_s3(pattern) else _find_local(pattern, reading)
        data = {file["path"]: file for file in data_among(found)}
        if skipped := _some(sorted({file["path"] for file in found} - data.keys())):
            reading.info(
                f"{reading.key()}: skipped files that do not look like data: {skipped}. To read such a file, name it "
                "in `path`."
            )
        for path, file in data.items():
            files[path] = file if is_s3(path) or reading.sample else pin_file(workspace.resolve(path), workspace)
            if below.get(path) != "":
                below[path] = _below(pattern, path, workspace)
    return list(files.values()), below


def _below(pattern: str, path: str, workspace: Workspace) -> str:
    """Returns the part of a file's path that the pattern leaves open: nothing, if the pattern names the file."""
    if not is_s3(pattern):
        if (literal := workspace.resolve(pattern)).exists():
            return "/".join(workspace.resolve(path).parts[len(literal.parts) :])
        pattern = in_project(literal, workspace)
    fixed = takewhile(lambda part: not re.search(r"[*?\[]", part), pattern.rstrip("/").split("/"))
    return "" if path == pattern else "/".join(path.split("/")[len(list(fixed)) :])


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:20]) + (f" and {len(paths) - 20:,} more" if len(paths) > 20 else "")


def read(reading: Reading, pinned: Any) -> dict[str, Iterable[Chunk]]:
    objects = _S3Files(reading)

    def chunks(files: list[FilePin]) -> Iterator[Chunk]:
        for file in files:
            path = file["path"]
            opened = nullcontext(partial(objects.fetch, file)) if is_s3(path) else _open_local(file, reading.workspace)
            buffer = 8 * CHUNK_BYTES if is_s3(path) else CHUNK_BYTES
            with opened as fetch:
                yield from read_container(io.BufferedReader(_Pinned(fetch, file["size"]), buffer), path, reading)

    return {split: chunks(files) for split, files in pinned.items()}


class _Pinned(io.RawIOBase):
    """The first `size` bytes of a file, which may have grown since. `fetch` takes a length and an offset."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._at)
        data = self._fetch(length, self._at) if length > 0 else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


@contextmanager
def _open_local(file: FilePin, workspace: Workspace) -> Iterator[Callable[[int, int], bytes]]:
    def stamp() -> tuple[int, ...] | None:
        status = path.stat() if path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    path = workspace.resolve(file["path"])
    before = stamp()
    with unchanged(file, workspace, may_grow=True).open("rb") as opened:
        yield lambda length, offset: os.pread(opened.fileno(), length, offset)
    if stamp() != before:  # It was written to while it was read.
        unchanged(file, workspace, may_grow=True)


def _find_local(pattern: str, reading: Reading) -> list[FilePin]:
    key, workspace = reading.key("path"), reading.workspace
    if "://" in pattern:
        raise UserError(
            f"{key}: lmloom reads only local files and s3:// URLs, and not `{pattern}`. Download the file first."
        )
    literal = workspace.resolve(pattern)
    if workspace.checkout.is_relative_to(literal.resolve()):
        raise UserError(f"{key}: `{pattern}` holds the whole project. Name the folder or the files of your data.")
    # The project's own folder is no pattern, whatever characters its name holds.
    relative = in_project(literal, workspace)
    wanted = glob.escape(relative) if literal.exists() else relative
    matches = matching(wanted, workspace.checkout)
    if not matches and relative.startswith("../"):  # An experiment's copy has nothing from outside the repository.
        matches = matching(wanted, workspace.project)
    files = files_among(matches)
    names = [in_project(path, workspace) for path in dict.fromkeys(files)]
    names = without_outputs(names, relative, lambda name: workspace.resolve(name).exists(), reading)
    files = [workspace.resolve(name) for name in names]
    if not files:
        beside = [each.name for each in literal.parent.iterdir()] if literal.parent.is_dir() else []
        fix = f"Correct the path, which is relative to {workspace.project}."
        hint = fix if literal.exists() else did_you_mean(literal.name, beside, otherwise=fix)
        if (workspace.project / ".gitignore").exists() and git(workspace.project, "check-ignore", "--", pattern):
            hint += " Git ignores this path, so a new clone lacks the data. Copy it here, or track it with `dvc add`."
        raise UserError(f"{key}: no file matches `{pattern}`. {hint}")
    for path in files:
        if not path.is_file():
            raise UserError(f"{key}: {path} is a broken link, a pipe or a device. Give a regular file.")
    return [pin_file(path, workspace, hashed=False) for path in files]
