"""Says whether a Git checkout is on the branch whose runs may reach production."""

from fnmatch import fnmatchcase
from pathlib import Path

from lmloom.base.git import git, is_in_repository

_USUAL_NAMES = ("main", "master")


def off_main_branch(folder: Path, wanted: str | None) -> str | None:
    """Says why the folder is not on the `wanted` branch, which by default is the main one. Without Git it is."""
    if wanted == "*" or not is_in_repository(folder):
        return None
    if not git(folder, "rev-parse", "--git-dir"):
        return "Git cannot read this repository, so the branch is unknown (`git status` says why)"
    branches, current = _branches(folder), current_branch(folder)
    if not branches and not wanted:
        return None if current else "this repository has no branch (name its main branch in publish.branch)"
    if not (wanted := wanted or _main_among(branches, folder)):
        return "this repository has no branch called main or master (name its main branch in publish.branch)"
    if current:
        return None if fnmatchcase(current, wanted) else f"the branch is `{current}`, not `{wanted}`"
    # Many CI services check out a branch's last commit, and not the branch.
    is_at_tip = any(fnmatchcase(name, wanted) for name in _branches(folder, "--points-at", "HEAD"))
    return None if is_at_tip else f"the checked-out commit is not the last commit of `{wanted}`"


def current_branch(folder: Path) -> str | None:
    return (git(folder, "symbolic-ref", "--quiet", "HEAD") or "").removeprefix("refs/heads/") or None


def _branches(folder: Path, *options: str) -> set[str]:
    """The names of the local branches and of the remotes' branches."""
    local = git(folder, "for-each-ref", *options, "--format=%(refname:lstrip=2)", "refs/heads")
    remote = git(folder, "for-each-ref", *options, "--format=%(refname:lstrip=3)", "refs/remotes")
    return {*(local or "").split(), *(remote or "").split()} - {"HEAD"}


def _main_among(branches: set[str], folder: Path) -> str | None:
    """A clone of a colleague's folder takes their current branch for the default, so the usual names come first."""
    default = git(folder, "symbolic-ref", "--quiet", "refs/remotes/origin/HEAD") or ""
    default = default.removeprefix("refs/remotes/origin/")
    if usual := [name for name in _USUAL_NAMES if name in branches]:
        return default if default in usual else usual[0]
    # CI often fetches a single branch. So a lone branch is the main one only where there is no remote.
    lone = branches if len(branches) == 1 and not git(folder, "remote") else ()
    others = (default, git(folder, "config", "init.defaultBranch"), *lone)
    return next((name for name in others if name in branches), None)
