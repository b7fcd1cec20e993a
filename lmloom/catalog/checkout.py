"""A run's place in Git: the commit and the changes that made it, and whether it may reach production."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmloom.base.branches import current_branch, off_main_branch
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.git import git, is_in_repository, names_from
from lmloom.base.workspace import Workspace, experiment_baseline
from lmloom.params.accelerate_yaml import deepspeed_file_in
from lmloom.params.load import as_a_file_means, parse_leniently, value_at
from lmloom.params.paths import named_paths
from lmloom.params.schema import Params
from lmloom.registry.versions import Damaged, Versions
from lmloom.stored import run_state
from lmloom.stored.checkout import Checkout, GitLineage
from lmloom.stored.snapshot import Settings

_NO_INPUTS = ("params.yaml", "dvc.lock", ".dvc/")
_MOST_FILES = 50
_NO_COMMIT = GitLineage(git_commit=None, git_changed=False)


@dataclass(frozen=True)
class TrackedFiles:
    """What a snapshot needs of DVC, which no stage may call."""

    provide: Callable[[Workspace, Sequence[str], Say], list[str]] = lambda workspace, paths, say: []
    """Brings in the files that these paths name. Returns those that differ from what their `.dvc` file says."""
    committed_pins: Callable[[Workspace], dict[str, Settings] | None] = lambda workspace: None
    """Returns the pins of evaluate and publish in the last commit's `dvc.lock`, if DVC's cache or remote has them."""

    def provide_all(self, workspace: Workspace, params: Params, say: Say) -> list[str]:
        """Provides the files that the params name, and then those that these files name."""
        edited = self.provide(workspace, named_paths(params), say)
        if further := _named_by_files(workspace, params):
            edited = list(dict.fromkeys([*edited, *self.provide(workspace, further, say)]))
        return edited


NO_DVC = TrackedFiles()


def describe(
    workspace: Workspace, params: Params, raw: Settings, versions: Versions, changed_data: Sequence[str] = ()
) -> Checkout:
    """Asks Git about the project as it is now. A deployment promotes from whatever is checked out."""
    folder, state = workspace.checkout, run_state.read(workspace)
    if not is_in_repository(folder):
        return Checkout(lineage=_NO_COMMIT, experiment=None, lacks_registry=False)
    before = as_a_file_means(committed(folder, "HEAD", "params.yaml"))
    named = named_paths(params) + _named_by_files(workspace, params)
    lineage = _lineage(folder, named, dict(differences(before, raw)), changed_data)
    if state and state.deployment:
        return Checkout(lineage=lineage, experiment=None, lacks_registry=False)
    if experiment_baseline():
        sets_it = value_at(raw, "publish.promote") not in (None, value_at(before, "publish.promote"))
        experiment = None if sets_it else "it was started by `dvc exp run`"
    else:
        experiment = off_main_branch(folder, params.publish.branch)
    return Checkout(lineage=lineage, experiment=experiment, lacks_registry=lacks_registry(folder, params, versions))


def lacks_registry(folder: Path, params: Params, versions: Versions) -> bool:
    """Says whether a committed `dvc.lock` shows a run that published before this registry got its first version.

    A fresh clone has the lock, but not the registry folder, which Git ignores.
    """
    commit: str | None = "HEAD"
    with suppress(Damaged, UserError):  # Publish reports a damaged registry.
        if versions.index()["history"]:
            return False
        if numbers := versions.numbers():
            commit = versions.manifest(numbers[0])["git_commit"]
    stages = value_at(committed(folder, commit, "dvc.lock"), "stages") if commit else None
    then = (value_at(stages, "snapshot.params") or {}).get("params.yaml") or {}
    is_same_place = all((then.get(key) or getattr(Params, key)) == getattr(params, key) for key in ("name", "registry"))
    return bool(value_at(stages, "publish")) and is_same_place


def _named_by_files(workspace: Workspace, params: Params) -> list[str]:
    return deepspeed_file_in(workspace.resolve(params.train.accelerate)) if params.train.accelerate else []


def _lineage(folder: Path, named: list[str], overrides: Settings, changed_data: Sequence[str]) -> GitLineage:
    if not (commit := git(folder, "rev-parse", "--verify", "--quiet", "HEAD")):
        return _NO_COMMIT
    changed = [*changed_data, *names_from(folder, "diff", "-z", "--name-only", "--relative", "HEAD")]
    for path in named:  # One at a time, since Git refuses a path outside the repository.
        patterns = (f":(glob){path}", f":(glob){path}/**", f":(glob){path}.dvc")
        changed += names_from(folder, "ls-files", "-z", "--others", "--exclude-standard", "--", *patterns)
        may_be_outside = Path(path).parts[:1] in [("..",), ("/",)]
        if may_be_outside and git(folder, "diff", "--name-only", "HEAD", "--", *patterns):
            changed.append(path)
    files = sorted({name for name in changed if not name.startswith(_NO_INPUTS)})
    return GitLineage(
        git_commit=commit,
        git_changed=bool(files or overrides),
        git_branch=current_branch(folder),
        overrides=overrides,
        changed_files=files[:_MOST_FILES],
    )


def differences(before: Settings, after: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The overrides that turn `before` into `after`. A mapping whose keys hold dots, as a query's may, stays whole."""
    for name in {**before, **after}:
        old, new = before.get(name), after.get(name)
        if old == new:
            continue
        inner = {**(old or {}), **new} if isinstance(old, dict | None) and isinstance(new, dict) and new else None
        if inner and all(isinstance(key, str) and "." not in key for key in inner) and (old or prefix.count(".") < 1):
            yield from differences(old or {}, new or {}, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", new


def committed(folder: Path, commit: str, name: str) -> Settings:
    """The content of a YAML file in a commit, or nothing if the commit has no such file."""
    return parse_leniently(git(folder, "show", f"{commit}:./{name}") or "")
