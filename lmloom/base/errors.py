"""Failures that lmloom explains. A message gives the place, the cause and the fix."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, Self

from lmloom.base.secrets import redact


class LmloomError(Exception):
    """The base class of lmloom's errors. Its message gives the place, the cause and the fix.

    The class itself stands for a failure that neither a retry nor a known change will mend. If the message may quote a
    record, `public` is a wording that does not, for Prefect and for notifications.
    """

    exit_status = 1
    local: "LmloomError | None" = None
    """On an error that holds only the public wording: the whole error."""

    def __init__(self, message: str, *, public: str | None = None) -> None:
        super().__init__(redact(message))
        self.public = public and redact(public)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `local`, since Prefect may store a pickled error in a bucket."""
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "local"}

    @classmethod
    def quoting_nothing(cls, message: str) -> Self:
        """Makes an error whose message quotes no record, and so is its own public wording."""
        return cls(message, public=message)

    def reworded(self, change: Callable[[str], str]) -> Self:
        """Returns an error of the same class, with the change made to its message and to its public wording."""
        return type(self)(change(str(self)), public=self.public and change(self.public))


class UserError(LmloomError):
    """An error that you can fix by changing something, such as a setting or a file."""

    exit_status = 2


class NoRecords(UserError):
    """Nothing is left to train on."""


class UnusableTokenizer(UserError):
    """A tokenizer, or its chat template, cannot encode records."""


class OutOfMemory(UserError):
    """The launcher tries again with smaller micro-batches before the user hears of it."""


class TransientError(LmloomError):
    """A fault that can pass, such as a lost connection or a killed process. Only these are retried."""


class NodeLost(TransientError):
    """A machine has left the cluster. Training goes on without it before the user hears of it."""


class Interrupted(LmloomError):
    """Someone asked the run to stop."""


_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some disk space and run again."),
    errno.EFBIG: "Raise the system's limit on file size, and run again.",
    errno.EIO: "Check the disk or the network mount, and run again.",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check the owner and the permissions of this path."),
    errno.EROFS: "Use a folder that can be written to.",
    errno.ENOTDIR: "A folder is needed here, but a file is in the way. Move the file, or use another path.",
    errno.EEXIST: "A folder is needed here, but a file is in the way. Move the file, or use another path.",
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors, tokenizers and `shutil.copytree` keep an errno only in their messages.
_ERRNO_IN_TEXT = re.compile(r"(?:\(os error|\[Errno) (\d+)")


def failed_write(error: BaseException | None) -> OSError | None:
    """Finds the lack of room behind an error of any kind. torch raises its own while it handles the real one."""
    while isinstance(error, Exception) and not isinstance(error, LmloomError):
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return OSError(error.errno, os.strerror(error.errno), error.filename2 or error.filename)
        if (found := _ERRNO_IN_TEXT.search(str(error))) and int(found[1]) in _NO_ROOM:
            return OSError(int(found[1]), os.strerror(int(found[1])), None)
        error = error.__context__
    return None


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Makes a write that fails in the block name this file or folder, unless it names its own. Few libraries do."""
    try:
        yield
    except Exception as error:
        if not (cause := failed_write(error)):
            raise
        raise OSError(cause.errno, cause.strerror, cause.filename or str(path)) from error


def explain(error: BaseException, log: object = None) -> LmloomError:
    """Turns any exception into an `LmloomError`. `log` is where the caller has put the traceback."""
    if isinstance(error, LmloomError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Interrupted.")
    error = failed_write(error) or error
    if isinstance(error, OSError) and error.errno in _FIXES:
        place = f"{error.filename}: " if error.filename else ""
        message = f"{place}{os.strerror(error.errno)}. {_FIXES[error.errno]}"
        return UserError.quoting_nothing(message)
    where = f" The traceback is in {log}." if log else ""
    message = f"{type(error).__name__}: {first_line(error)}{where}"
    if isinstance(error, ConnectionError | TimeoutError):
        return TransientError(message)
    return LmloomError(message, public=f"An unexpected {type(error).__name__}.{where}")


def is_transient(http_status: int) -> bool:
    """Says whether the same request may succeed later: after a server's fault, a timeout or a rate limit."""
    return http_status >= 500 or http_status in (408, 429)


def first_line(error: BaseException) -> str:
    """Returns the start of a library's message, ending as a sentence does."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:400].rstrip(".: ") + "."


def did_you_mean(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Returns a sentence that names the nearest known word. If none is near, it is `otherwise`, or lists them all."""
    by_lower = {name.lower(): name for name in known}
    endings = [name for name in by_lower if name.endswith(f"_{word.lower()}")]  # `batch_size` has two.
    if near := endings[:3] or get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {' or '.join(f'`{by_lower[name]}`' for name in near)}?"
    if otherwise is not None:
        return otherwise
    return f"Known: {', '.join(by_lower.values())}." if by_lower else "There are none."
