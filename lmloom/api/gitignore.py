"""The lines that `init` adds to ignore files, to keep the user's data out of Git."""

import glob
import os
import re
from pathlib import Path

from lmloom.base.git import add_ignore_lines, git
from lmloom.base.hashing import visible_files


def ignore_data(project: Path, data: Path, own: list[str]) -> Path | None:
    """Has Git ignore a file, a folder or a glob, and returns the `.gitignore` if it has changed.

    One pattern covers tomorrow's files too. Where it would also cover tracked files or the project's `own`, each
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
    return home / ".gitignore" if add_ignore_lines(home / ".gitignore", lines) else None


def _matches(project: Path, pattern: Path) -> list[str]:
    """The part that it shares with the project's path is no pattern, whatever characters it holds."""
    shared = Path(os.path.commonpath([project, pattern]))
    return glob.glob(f"{glob.escape(str(shared))}/{pattern.relative_to(shared)}", recursive=True)  # noqa: PTH207


def _pattern(path: Path, *, literal: bool) -> str:
    """The leading slash also keeps a first `#` or `!` from meaning something. No line can hold a line break."""
    escaped = re.sub(r"[\\ *?\[]" if literal else r"[\\ ]", r"\\\g<0>", path.as_posix())
    return "/" + re.sub(r"[\r\n]", "?", escaped)
