"""A hash of the code that a stage runs, so that an upgrade reruns the stages that it changed and no others."""

import re
from functools import cache
from pathlib import Path

import lmloom
from lmloom.base.hashing import hash_file, hash_value

_PACKAGE = Path(lmloom.__file__).parent
_DOTTED_NAME = re.compile(r"\blmloom((?:\.\w+)+)(?: import (\([^)]*\)|.*))?")
# These reach a result only through the settings that the snapshot pins, or not at all.
_NOT_SHAPING = ("params", "tasks.stage", "base.errors", "base.events", "base.processes", "base.secrets", "base.locks")


def code_hash(stage: str) -> str:
    return hash_value({module: hash_file(path) for module, path in modules_of(stage).items()})


def modules_of(stage: str) -> dict[str, Path]:
    """Every module that the stage names, directly or through others. It reads them, and imports none."""
    found: dict[str, Path] = {}
    pending = [f"tasks.{stage}"]
    while pending:
        module = pending.pop()
        stem = _PACKAGE.joinpath(*module.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if module not in found and path.is_file() and not module.startswith(_NOT_SHAPING):
            found[module] = path
            pending += _named_in(path)
    return found


@cache
def _named_in(path: Path) -> list[str]:
    """Imports, and module names in strings, which is how tables load a module on demand."""
    names = []
    for dotted, imported in _DOTTED_NAME.findall(path.read_text(encoding="utf-8")):
        names += [dotted[1:], *(f"{dotted[1:]}.{name}" for name in re.findall(r"\w+", imported))]
    return names
