"""Keeps disk use bounded: `lmloom clean`, which every retraining also runs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.locks import required
from lmloom.base.processes import quiet_libraries
from lmloom.base.workspace import Workspace
from lmloom.flows import dvc, dvc_cache, ledger
from lmloom.params.load import load, load_environment
from lmloom.params.schema import Params
from lmloom.registry import deletion, open_store
from lmloom.registry.versions import Versions
from lmloom.s3 import is_s3
from lmloom.tasks import checkpoint_store

# Under `.lmloom/`: what can be made again, and what killed commands leave.
_CACHES = ("models/*", "scores/*", "dumps/*", "datasets/*", "reproduce-*")


@dataclass(frozen=True)
class Removal:
    kind: str
    name: str
    bytes: int | None
    """Unknown on S3."""
    remove: Callable[[], object] = field(repr=False, compare=False)


def clean(project: str | Path = ".", *, dry_run: bool = False) -> list[Removal]:
    """Removes what `retention` in params.yaml does not keep, and returns that. No run may be going on."""
    quiet_libraries()
    root = Workspace.at(Path(project)).project
    load_environment(root)
    return apply(load(root / "params.yaml")[0], root, dry_run=dry_run)


def apply(params: Params, root: Path, *, dry_run: bool = False) -> list[Removal]:
    """A run cleans by its own params, which may name another model, registry or retention than params.yaml does."""
    home = Workspace.home(root)
    refusal = f"A run is going on in {root}, and may need what would be removed. Clean when it has ended."
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(required(home.in_use, refusal))
            for lock in home.state.glob("locks/train-*"):
                lock.unlink()
        removals = []
        for removal in (each for found in (_files, _versions) for each in found(home, params)):
            if not dry_run:
                removal.remove()
            removals.append(removal)
    return removals


def summary(removals: list[Removal]) -> str:
    others = Counter(each.kind for each in removals if each.kind != "version")
    versions = [f"version {each.name}" for each in removals if each.kind == "version"]
    counts = ", ".join([*(f"{kind} x{count}" for kind, count in others.items()), *versions])
    return f"{sum(each.bytes or 0 for each in removals) / 1e6:,.1f} MB: {counts}"


def _files(home: Workspace, params: Params) -> Iterator[Removal]:
    days = params.retention.days
    stale = -math.inf if days == "forever" else time.time() - 86_400 * days
    old, needed_since = _old_workspaces(home, params, stale)
    # The cache goes first, since only a workspace's dvc.lock says which entries were its own.
    if paths := dvc.unused(home.project, old, stale):
        size = sum(_size(path, shared_too=True) for path in paths)
        yield Removal("cache", f"{len(paths):,} of DVC's files", size, partial(dvc_cache.remove, paths))
    for folder in checkpoint_store.abandoned(home, {each.root.name for each in old}, stale):
        yield _path("checkpoints", folder, home)
    for each in old:
        yield _path("workspace", each.root, home)
    for path in (path for pattern in _CACHES for path in sorted(home.state.glob(pattern))):
        if path.suffix != ".lock" and path.stat().st_mtime < max(stale, needed_since):
            yield _path("cache", path, home)


def _old_workspaces(home: Workspace, params: Params, stale: float) -> tuple[list[Workspace], float]:
    """With the start of the oldest retraining that stays, if an older one goes."""
    retrainings = [pair for pair in ledger.entries(home.project) if pair[1].series and pair[0] != home]
    count, staying = None if params.retention.runs == "all" else params.retention.runs, []
    for series in {entry.series for _, entry in retrainings}:
        own = [pair for pair in retrainings if pair[1].series == series]
        if own[0][1].started >= stale or own[0] is retrainings[0]:
            finished = [pair for pair in own if pair[1].state == "finished"]  # Failures must not push out the last.
            staying += [own[0], *finished[:1], *[pair for pair in own if pair[1].state != "skipped"][:count]]
    kept = [each for each, _ in staying]
    old = [each for each, _ in retrainings if each not in kept]
    has_turned_over = any(each in old and entry.state != "skipped" for each, entry in retrainings)
    needed_since = min(entry.started for _, entry in staying) if has_turned_over else -math.inf
    others = (each for each in Workspace.all_of(home.project)[1:] if each not in (*kept, *old))
    old += [each for each in others if _last_used(each) < stale]
    named = home.params_file.read_text(encoding="utf-8")
    return [each for each in old if f"runs/{each.root.name}/" not in named], needed_since


def _last_used(workspace: Workspace) -> float:
    return (workspace.events_file if workspace.events_file.exists() else workspace.root).stat().st_mtime


def _versions(home: Workspace, params: Params) -> Iterator[Removal]:
    if params.retention.versions == "all":
        return
    versions = Versions(open_store(params.registry, params.registry_s3, home), params.name)
    for number in deletion.expired(versions, params.retention.versions, [params.model.base, params.tokenize.tokenizer]):
        size = None if is_s3(params.registry) else _size(Path(versions.uri(number)))
        yield Removal("version", f"{params.name}@{number}", size, partial(deletion.delete, versions, number))


def _path(kind: str, path: Path, home: Workspace) -> Removal:
    return Removal(kind, str(path.relative_to(home.project)), _size(path), partial(atomic.remove, path))


def _size(path: Path, *, shared_too: bool = False) -> int:
    """A file that is linked to DVC's cache counts there."""
    found = (each.lstat() for each in (path, *path.rglob("*")) if each.is_file())
    return sum(each.st_size for each in found if shared_too or each.st_nlink == 1)
