"""The files that hold the params and data of `lmloom.run(params=, data=)`, under `.lmloom/`.

The data is raw, so only its owner can read it, and a file stays only while params name it or such a call is going on.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.locks import shared, tried
from lmloom.base.workspace import Workspace
from lmloom.data.copies import private_folder
from lmloom.operations.references import References

_DATA, _PARAMS = "data", "params"
_HASH = "[0-9a-f]" * 16
_FILES = (f"{_DATA}/{_HASH}.jsonl", f"{_DATA}/.*", f"{_PARAMS}/{_HASH}")


class PythonInputs(ExitStack):
    """The files of one call. Until the call ends it holds a lock, since no workspace may name them yet."""

    def __init__(self, project: Path) -> None:
        super().__init__()
        self.project, self._state = project, Workspace.home(project).state
        self.callback(self._sweep)

    def keep_data(self, lines: Iterable[str]) -> Path:
        """Writes the lines to a file that is named by its content."""
        self._lock()
        with tempfile.NamedTemporaryFile(dir=self._state / _DATA, prefix=".", delete=False) as file:
            file.writelines(map(str.encode, lines))
        draft = Path(file.name)
        return draft.replace(draft.with_name(f"{hash_file(draft)[:16]}.jsonl"))

    def keep_params(self, text: str) -> Path:
        """Writes the text to a file that is named by its content."""
        self._lock()
        atomic.write_text(path := self._state / _PARAMS / hash_value(text)[:16] / "python.yaml", text)
        path.chmod(0o600)
        return path

    def _lock(self) -> None:
        """Locks the data's folder itself, so that a refused call leaves no file behind."""
        private_folder(self._state / _PARAMS)
        self.enter_context(shared(private_folder(self._state / _DATA)))

    def _sweep(self) -> None:
        for path in unused(self.project):
            atomic.remove(path)


def data_file(home: Workspace, path: object) -> Path | None:
    """Returns the file that a source's `path` names, if it is data from Python."""
    found = home.resolve(path) if isinstance(path, str) else None
    return found if found and found.parent == home.state / _DATA and found.is_file() else None


def unused(project: Path, references: References | None = None) -> Iterator[Path]:
    """Yields the files that nothing refers to, unless a call holds the lock. No call can take it meanwhile."""
    state = Workspace.home(project).state
    if not (state / _DATA).is_dir():
        return
    with tried(state / _DATA) as is_alone:
        if is_alone:
            # Collected only now, since a call lets go once its workspace names its files.
            references = references or References.of(project)
            yield from (path for each in _FILES for path in sorted(state.glob(each)) if not references.to_path(path))
