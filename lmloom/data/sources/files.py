"""Files, folders and globs, on this machine or on S3."""

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.hashing import visible_files
from lmloom.base.workspace import Workspace
from lmloom.data.containers import read_container
from lmloom.data.pins import Pin, pin_file, unchanged
from lmloom.data.reading import CHUNK_BYTES, Chunk, Reading
from lmloom.data.sources.s3 import Bucket
from lmloom.s3 import is_s3

# What stands beside data in a folder without being data.
_COMPANION = re.compile(r"_SUCCESS|Thumbs\.db|desktop\.ini|dataset_infos?\.json|~\$.*|.*(~|\.(bak|env|key|pem))")


def pin(reading: Reading) -> dict[str, list[Pin]]:
    path, bucket = reading.settings.path, Bucket(reading)
    given: Any = path if isinstance(path, dict) else {"train": path}
    pinned = {}
    for split, patterns in given.items():
        files: dict[str, Pin] = {}
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            found = bucket.pin(pattern) if is_s3(pattern) else _pin_local(pattern, reading)
            files |= {file["path"]: file for file in _without_companions(found)}
        pinned[split] = list(files.values())
        suffixes = Counter(Path(name).suffix.lower() or "without a suffix" for name in files)
        if len(suffixes) > 1 and len(files) > (1 if isinstance(patterns, str) else len(patterns)):
            kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(8))
            reading.warn(f"sources.{reading.name} reads files of several kinds: {kinds}. A glob can narrow that.")
    return pinned


def read(reading: Reading, pinned: Any) -> dict[str, Iterable[Chunk]]:
    bucket = Bucket(reading)

    def chunks(files: list[Pin]) -> Iterator[Chunk]:
        for file in files:
            opened = bucket.open(file) if is_s3(file["path"]) else _open_local(file, reading.workspace)
            with opened as fetch:
                buffer = 8 * CHUNK_BYTES if is_s3(file["path"]) else io.DEFAULT_BUFFER_SIZE
                yield from read_container(
                    io.BufferedReader(_Pinned(fetch, file["size"]), buffer), file["path"], reading
                )

    return {split: chunks(files) for split, files in pinned.items()}


def _without_companions(files: list[Pin]) -> list[Pin]:
    """A folder of Markdown keeps its README, and a path that names one such file gets it."""
    data = [file for file in files if not _COMPANION.fullmatch(Path(file["path"]).name)] or files
    others = [file for file in data if Path(file["path"]).name != "README.md"]
    return data if not others or any(file["path"].endswith(".md") for file in others) else others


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
def _open_local(file: Pin, workspace: Workspace) -> Iterator[Callable[[int, int], bytes]]:
    def stamp() -> tuple[int, ...] | None:
        status = path.stat() if path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    path = workspace.project / file["path"]
    before = stamp()
    with unchanged(file, workspace, may_grow=True).open("rb") as opened:
        yield lambda length, offset: os.pread(opened.fileno(), length, offset)
    if stamp() != before:  # It was written to while it was read.
        unchanged(file, workspace, may_grow=True)


def _own_output(match: str, pattern: str) -> bool:
    """A pattern such as `**/*.jsonl` means the user's files, and not what earlier runs wrote."""
    folder = Path(match).parts[0]
    return folder in ("artifacts", "runs", "registry", "dvc_plots") and folder != Path(pattern).parts[0]


def _pin_local(pattern: str, reading: Reading) -> list[Pin]:
    key, workspace = f"sources.{reading.name}.path", reading.workspace
    if "://" in pattern:
        raise UserError(f"{key}: only local files and s3:// are read, and not `{pattern}`. Download it first.")
    literal = workspace.resolve(pattern)
    if workspace.project.is_relative_to(literal.resolve()):
        raise UserError(f"{key}: `{pattern}` holds the whole project. Name the folder or the files of your data.")
    matches = [literal]
    if not literal.exists():
        # The project's own folder is no pattern, whatever characters its name holds.
        relative = literal.relative_to(workspace.project) if literal.is_relative_to(workspace.project) else literal
        found = glob.glob(str(relative), root_dir=workspace.project, recursive=True)  # noqa: PTH207
        matches = [workspace.project / each for each in sorted(found) if not _own_output(each, pattern)]
    files = [path for match in matches for path in (visible_files(match) if match.is_dir() else [match])]
    if not files:
        beside = [each.name for each in literal.parent.iterdir()] if literal.parent.is_dir() else []
        near = did_you_mean(literal.name, beside) if not literal.exists() else ""
        hint = near if near.startswith("Did") else f"Correct the path, which is relative to {workspace.project}."
        raise UserError(f"{key}: no file matches `{pattern}`. {hint}")
    for path in files:
        if not path.is_file():
            raise UserError(f"{key}: {path} is a broken link, a pipe or a device. Give a regular file.")
    return [pin_file(path, workspace, hashed=not reading.sample) for path in dict.fromkeys(files)]
