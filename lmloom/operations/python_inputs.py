"""The files that hold the params and data of `lmloom.run(params=, data=)`, under `.lmloom/`.

The data is raw, so only its owner can read it, and a file stays only while params name it or a program holds it.
"""

import fcntl
import os
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from lmloom.base import atomic
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.locks import is_held
from lmloom.base.workspace import Workspace
from lmloom.operations.references import References

_DATA, _PARAMS, _PARAMS_FILE = "data", "params", "python.yaml"
_HASH = "[0-9a-f]" * 16
_DRAFTS = "." + "[0-9a-f]" * 32
# Each thread locks the last file of each kind that it wrote, since its run has no workspace yet to name that file.
_holds = threading.local()


def keep_data(project: Path, lines: Iterable[str]) -> Path:
    with _draft(project, _DATA, lines) as draft:
        path = _hold(project, _DATA, draft, draft.with_name(f"{hash_file(draft)[:16]}.jsonl"))
    sweep(project)
    return path


def keep_params(project: Path, text: str) -> Path:
    with _draft(project, _PARAMS, [text]) as draft:
        path = _hold(project, _PARAMS, draft, draft.parent / hash_value(text)[:16] / _PARAMS_FILE)
    sweep(project)
    return path


def release() -> None:
    """This thread's run has ended."""
    while vars(_holds):
        vars(_holds).popitem()[1].close()


def sweep(project: Path) -> None:
    """Removes the files that nothing refers to."""
    if any((Workspace.home(project).state / kind).is_dir() for kind in (_DATA, _PARAMS)):
        for path in unused(project, References.of(project, Workspace.all_of(project))):
            remove(path)


def unused(project: Path, references: References, leaving: Collection[Workspace] = ()) -> Iterator[Path]:
    """The caller may remove each before it asks for the next. No program can take a hold meanwhile."""
    state = Workspace.home(project).state
    if not state.is_dir():
        return
    with _alone(project):
        # Holds are tried before params are read, since a program lets go only once its workspace names the file.
        patterns = (
            f"{_DATA}/{_HASH}.jsonl",
            f"{_PARAMS}/{_HASH}/{_PARAMS_FILE}",
            f"{_DATA}/{_DRAFTS}",
            f"{_PARAMS}/{_DRAFTS}",
        )
        free = [path for pattern in patterns for path in sorted(state.glob(pattern)) if not is_held(path)]
        staying = [each.params_file for each in Workspace.all_of(project)[1:] if each not in leaving]
        for path in staying:
            references.add_params(path)
        in_use = {path.read_bytes() for path in staying if path.is_file()}
        for path in free:
            if not references.to_path(path) and not (path.name == _PARAMS_FILE and path.read_bytes() in in_use):
                yield path


def remove(path: Path) -> None:
    atomic.remove(path)
    if path.name == _PARAMS_FILE:
        with suppress(OSError):
            path.parent.rmdir()


@contextmanager
def _draft(project: Path, kind: str, lines: Iterable[str]) -> Iterator[Path]:
    folder = Workspace.home(project).state / kind
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    draft = folder / f".{uuid.uuid4().hex}"
    with _alone(project):
        draft.touch(0o600)
        lock = _locked(draft)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        lock.close()


def _hold(project: Path, kind: str, draft: Path, path: Path) -> Path:
    with _alone(project):
        path.parent.mkdir(exist_ok=True)
        if not path.exists() or hash_file(path) != hash_file(draft):  # Another program may hold the file that is there.
            draft.replace(path)
        path.chmod(0o600)
        before, vars(_holds)[kind] = vars(_holds).get(kind), _locked(path)
    if before:
        before.close()
    return path


def _locked(path: Path) -> TextIO:
    file = path.open(encoding="utf-8")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


@contextmanager
def _alone(project: Path) -> Iterator[None]:
    """It locks the folder itself, so that a refused call leaves no file behind."""
    descriptor = os.open(Workspace.home(project).state, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
