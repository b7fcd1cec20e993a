"""File locks. The kernel frees them when their holder dies, so none is ever stale."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lmloom.base.errors import UserError


@contextmanager
def locked(path: Path, if_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the lock for the block. If it is taken, calls `if_busy` and then waits."""
    with _opened(path) as file:
        with _turn(path):
            is_ours = _takes(file)
        if not is_ours:
            if_busy()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def tried(path: Path) -> Iterator[bool]:
    """Never waits for a holder. Yields whether the block holds the lock."""
    with _opened(path) as file:
        with _turn(path):
            is_ours = _takes(file)
        yield is_ours


@contextmanager
def required(path: Path, refusal: str) -> Iterator[None]:
    """Holds the lock for the block. If it is taken, raises the refusal."""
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
    """Says whether anyone holds the lock, alone or shared. Neither a taker nor another asker notices the question."""
    try:
        with _turn(path), path.open() as file:
            is_free = _takes(file)
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not free it if another thread has just forked.
            return not is_free
    except FileNotFoundError:
        return False


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """`flock` can ask only by taking the lock for a moment. So tries take turns, under a lock on the file's folder."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _opened(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a")


def _takes(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
