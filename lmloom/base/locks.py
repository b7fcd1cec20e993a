"""File locks. The kernel frees them when their holder dies, so none is ever stale."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lmloom.base.errors import UserError


@contextmanager
def locked(path: Path, if_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the lock for the block. If it is taken, calls `if_busy` and then waits."""
    with _opened(path) as file:
        if not _takes(file):
            if_busy()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def tried(path: Path) -> Iterator[bool]:
    """Never waits. Yields whether the block holds the lock."""
    with _opened(path) as file:
        yield _takes(file)


@contextmanager
def required(path: Path, refusal: str) -> Iterator[None]:
    with tried(path) as is_ours:
        if not is_ours:
            raise UserError(refusal)
        yield


@contextmanager
def shared(path: Path) -> Iterator[None]:
    """Shows `is_held` that something is going on, and keeps no other such holder out."""
    with _opened(path) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_held(path: Path) -> bool:
    try:
        with path.open() as file:
            return not _takes(file)
    except FileNotFoundError:
        return False


def _opened(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a")


def _takes(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
