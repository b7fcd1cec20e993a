"""The lines that `init` adds to ignore files, to keep the user's data out of Git."""

import glob
import os
import re
from pathlib import Path

from lmloom.base.git import git
from lmloom.base.hashing import visible_files


def extend(path: Path, lines: list[str]) -> bool:
    """Appends the lines that the ignore file lacks."""
    old = path.read_bytes() if path.exists() else b""
    present = set(old.splitlines())
    missing = [line for line in map(os.fsencode, lines) if line not in present]
    if missing:
        with path.open("ab") as file:
            file.write(b"\n".join([b""] * (old[-1:] not in (b"", b"\n")) + missing) + b"\n")
    return bool(missing)


def ignore_data(project: Path, data: Path, own: list[str]) -> Path | None:
    """Returns the `.gitignore` that it changed. `data` is a file, a folder or a glob, and `own` the project's files.

    One pattern covers tomorrow's files too. Where it would also cover tracked files or the project's own, each
    untracked file gets a line instead.
    """
    top = Path(git(project, "rev-parse", "--show-toplevel") or project).resolve()
    matches = [data] if data.exists() else list(map(Path, _matches(project, data)))
    files = [path for match in matches for path in (visible_files(match) if match.is_dir() else [match])]
    inside = {path for path in files if path.is_relative_to(top)}
    kept = {top / name for name in (git(top, "ls-files", "-z") or "").split("\0")} | {project / name for name in own}
    if not data.is_relative_to(top) and not inside:
        return None
    home = Path(os.path.commonpath([project, data if data.is_relative_to(top) else top]))
    if inside & kept or not data.is_relative_to(top):
        lines = [_pattern(path.relative_to(home), literal=True) for path in sorted(inside - kept)]
    else:
        lines = [_pattern(data.relative_to(home), literal=data.exists())]
    return home / ".gitignore" if extend(home / ".gitignore", lines) else None


def _matches(project: Path, pattern: Path) -> list[str]:
    """The part that it shares with the project's path is no pattern, whatever characters it holds."""
    shared = Path(os.path.commonpath([project, pattern]))
    return glob.glob(f"{glob.escape(str(shared))}/{pattern.relative_to(shared)}", recursive=True)  # noqa: PTH207


def _pattern(path: Path, *, literal: bool) -> str:
    """The leading slash also keeps a first `#` or `!` from meaning something. No line can hold a line break."""
    escaped = re.sub(r"[\\ *?\[]" if literal else r"[\\ ]", r"\\\g<0>", path.as_posix())
    return "/" + re.sub(r"[\r\n]", "?", escaped)
