"""A function of the user's that params name as FILE.py:FUNCTION, and the files that it depends on."""

import ast
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from lmloom.base import forking
from lmloom.base.errors import UserError, did_you_mean, first_line
from lmloom.base.workspace import Workspace
from lmloom.data.secrets import masked
from lmloom.params.functions import function_in


class UserFunction:
    """`key` is the setting that names the function, for messages."""

    def __init__(self, key: str, reference: str, project: Path) -> None:
        """Compiles the file anew, since Python's cache misses an edit that keeps the file's size and second."""
        file, name = function_in(reference)
        self._path = _file_of(key, reference, project)
        module = ModuleType(f"lmloom_user_{self._path.stem}")
        module.__file__ = str(self._path)
        sys.modules[module.__name__] = module
        sys.dont_write_bytecode = True
        forking.exit_in_full()
        # Last, so that a `random.py` among the user's files shadows nothing.
        sys.path += [folder for folder in (str(self._path.parent), str(project)) if folder not in sys.path]
        try:
            exec(compile(self._path.read_bytes(), self._path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise UserError(f"{key}: {self.described(error)}. Correct that file.") from None
        functions = [each for each, value in vars(module).items() if callable(value) and not each.startswith("_")]
        if not callable(getattr(module, name, None)):
            raise UserError(f"{key}: {file} has no function `{name}`. {did_you_mean(name, functions)}")
        self.call = getattr(module, name)

    def described(self, error: BaseException) -> str:
        """Says where in the user's file an error arose, and what it is."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        cause = error.msg if isinstance(error, SyntaxError) else masked(first_line(error)[:2000])[:200].rstrip(".")
        return f"{self._path.name}{f':{line}' if line else ''}: {type(error).__name__}: {cause}"


def code_files(key: str, reference: str, project: Path) -> list[Path]:
    """Lists the function's file, and the user's own modules that it imports, directly or not."""
    path = _file_of(key, reference, project)
    found, pending = [], [path]
    while pending:
        if (file := pending.pop()) not in found:
            found.append(file)
            pending += _imported(key, file, [path.parent, project])
    return sorted(found)


def _imported(key: str, file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError) as error:
        place = f"{file.name}:{getattr(error, 'lineno', 1)}"
        raise UserError(f"{key}: {place}: {getattr(error, 'msg', error)}. Correct that file.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                parts = [part for part in f"{package}.{alias.name}".split(".") if part]
                for root in file.parents[level - 1 : level] if level else roots:
                    stems = [root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)]
                    candidates = [each for stem in stems for each in (stem / "__init__.py", stem.with_suffix(".py"))]
                    yield from filter(Path.is_file, candidates)


def _file_of(key: str, reference: str, project: Path) -> Path:
    if not (path := Workspace.at(project).resolve(function_in(reference).file)).is_file():
        raise UserError(f"{key}: there is no file {path}. Correct the path, which is relative to the project.")
    return path
