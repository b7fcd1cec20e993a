"""Keeps disk use bounded: `lmloom clean`, which every retraining also runs."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

from lmloom.base import atomic
from lmloom.base.locks import required
from lmloom.base.plurals import plural
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import versions_named
from lmloom.cluster import files as cluster_files
from lmloom.data.copies import run_copies_in
from lmloom.operations import bucket_checkpoints, checkpoint_folders, deletion, own_files, python_inputs, run_records
from lmloom.operations.references import References
from lmloom.params.schema import Params
from lmloom.registry.versions import Versions
from lmloom.storage import cluster_store
from lmloom.storage.store import Store
from lmloom.storage.transfers import for_each
from lmloom.stored import run_state

# Under `.lmloom/`: what can be made again, and what killed commands leave.
_CACHES = ("models/*", "scores/*", "dumps/*", "datasets/*", "engines/*", "reproduce-*", f"{atomic.DISCARDED}*")
_BUSY = "may need what would be removed. Run `lmloom clean` again when the run has ended."
Run = TypeVar("Run")


@dataclass(frozen=True)
class Removal:
    """One item that the clean-up removes, such as a workspace or a version."""

    kind: str
    name: str
    bytes: int | None
    """The size, which is None for an item on S3."""
    remove: Callable[[], object] = field(repr=False, compare=False)


class DvcCache(NamedTuple):
    """What cleaning needs of DVC, which only `flows/dvc/` may call."""

    unused: Callable[[Path, Sequence[Workspace], float], list[Path]]
    remove: Callable[[Sequence[Path]], None]
    outputs_in: Callable[[Workspace], set[Path]]
    unused_in_bucket: Callable[[Store, set[str]], list[str]]


def apply(
    params: Params, root: Path, dvc: DvcCache, *, dry_run: bool = False, flow_run: str | None = None
) -> list[Removal]:
    """Removes what these params do not keep. A run passes its own, which may differ from params.yaml, and its id."""
    home, store = Workspace.home(root), cluster_store(params.cluster, root)
    with ExitStack() as stack:
        if not dry_run:
            stack.enter_context(required(home.in_use, f"A run is in progress in {root}, and {_BUSY}"))
            if store:
                run_records.require_idle(store, _BUSY, besides=flow_run)
            for lock in home.state.glob("locks/train-*"):
                lock.unlink()
        versions = Versions.of(params, home)
        ancestors = deletion.Ancestors(versions.store)
        days = params.retention.days
        stale = -math.inf if days == "forever" else time.time() - 86_400 * days
        old, needed_since = _old_workspaces(home, params, stale)
        references, old = _still_needed(home, params, old, ancestors)
        removals = []
        for removal in chain(
            _files(home, old, stale, needed_since, references, dvc),
            _in_bucket(store, home, params, stale, references, dvc) if store else (),
            _versions(versions, params, references, ancestors, dry_run=dry_run),
        ):
            if not dry_run:
                removal.remove()
            removals.append(removal)
    return removals


def summary(removals: list[Removal]) -> str:
    """Sums the removals up in one line."""
    others = Counter(each.kind for each in removals if each.kind != "version")
    versions = [f"version {each.name}" for each in removals if each.kind == "version"]
    counts = ", ".join([*(f"{kind} x{count}" for kind, count in others.items()), *versions])
    return f"{sum(each.bytes or 0 for each in removals) / 1e6:,.1f} MB: {counts}"


def _files(
    home: Workspace, old: list[Workspace], stale: float, needed_since: float, references: References, dvc: DvcCache
) -> Iterator[Removal]:
    # The cache goes first, since only a workspace's dvc.lock says which entries were its own.
    own = {each: own_files.written_in(each, dvc.outputs_in(each)) for each in old}
    if paths := dvc.unused(home.project, old, stale):
        size = sum(_size(path, shared_too=True) for path in paths)
        yield Removal("cache", f"{len(paths):,} of DVC's files", size, partial(dvc.remove, paths))
    for folder in checkpoint_folders.abandoned(home, {each.root.name for each in old}, stale, references):
        yield _path("checkpoints", folder, home, checkpoint_folders.discard)
    for each, files in own.items():
        size = sum(map(_size, files))
        yield Removal("workspace", f"runs/{each.root.name}", size, partial(own_files.remove_workspace, each, files))
    for path in (path for pattern in _CACHES for path in sorted(home.state.glob(pattern))):
        is_old = path.name.startswith(atomic.DISCARDED) or path.lstat().st_mtime < max(stale, needed_since)
        if path.suffix != ".lock" and is_old and not references.to_path(path):
            yield _path("cache", path, home, atomic.discard)
    for each in Workspace.all_of(home.project):
        will_go_on = (entry := run_state.read(each)) and entry.state in ("running", "crashed")
        if run_copies_in(each).exists() and not will_go_on and each not in old:
            yield _path("copy of a source", run_copies_in(each), home, atomic.remove)
    for path in python_inputs.unused(home.project, references):
        yield _path("input from Python", path, home, atomic.remove)


def _in_bucket(
    store: Store, home: Workspace, params: Params, stale: float, references: References, dvc: DvcCache
) -> Iterator[Removal]:
    """All machines' runs are kept by the rules for workspaces. A stage's result stays while a kept run has it."""
    records = run_records.read_all(store)
    kept = [each for each, _ in _kept([(each, each.run) for each in records if each.run.series], params, stale)]
    kept += [each for each in records if not each.run.series and each.saved >= stale]
    if keys := dvc.unused_in_bucket(store, {output for each in kept for output in each.outputs}):
        name = f"{len(keys):,} of DVC's files in {store.uri()}"
        yield Removal("cache", name, None, lambda: [store.remove(key) for key in keys])
    old = [each for each in records if each not in kept]
    owners = {each.workspace for each in old if each.workspace} - {each.workspace for each in kept}
    for run in bucket_checkpoints.abandoned(store, home, owners, stale, references):
        yield Removal("checkpoints", run.uri, None, partial(bucket_checkpoints.discard, run))
    has_turned_over = kept and any(each.run.series and each.run.state != "skipped" for each in old)
    needed_since = min(each.run.started for each in kept) if has_turned_over else stale
    if unused := cluster_files.unused(store, max(stale, needed_since)):
        name = f"{len(unused):,} of the cluster's files in {store.uri()}"
        yield Removal("cache", name, None, partial(for_each, store.remove, unused))
    if old:
        name = f"{plural(len(old), 'old run')} in {store.uri()}"
        yield Removal("run", name, None, partial(run_records.remove, store, old))


def _still_needed(
    home: Workspace, params: Params, old: list[Workspace], ancestors: deletion.Ancestors
) -> tuple[References, list[Workspace]]:
    """What params, the workspaces that stay and the registry refer to, and the old workspaces that are not among it."""
    references = References.of(home.project, with_workspaces=False)
    references.add(asdict(params), "the run's params")
    for (name, number), manifest in ancestors.manifests.items():
        paths = [pin["reference"] for pin in deletion.pins_in(manifest)]
        references.add([each for each in paths if not versions_named(each)], f"{name}@{number}")
    staying = [each for each in Workspace.all_of(home.project) if each not in old]
    while staying:
        for each in staying:
            references.add_params(each.params_file)
            references.add_snapshot(each)
        staying = [each for each in old if references.to_path(each.root)]
        old = [each for each in old if each not in staying]
    return references, old


def _old_workspaces(home: Workspace, params: Params, stale: float) -> tuple[list[Workspace], float]:
    """The workspaces that may go and, if a retraining is among them, the start of the oldest that stays."""
    retrainings = [pair for pair in run_state.entries(home.project) if pair[1].series and pair[0] != home]
    staying = _kept(retrainings, params, stale)
    kept = [each for each, _ in staying]
    old = [each for each, _ in retrainings if each not in kept]
    has_turned_over = any(each in old and entry.state != "skipped" for each, entry in retrainings)
    needed_since = min(entry.started for _, entry in staying) if has_turned_over else -math.inf
    others = [each for each in Workspace.all_of(home.project)[1:] if each not in old]
    old += [each for each in others if each not in kept and _last_used(each) < stale]
    old += [each for each in others if each not in old and own_files.is_half_removed(each)]
    return old, needed_since


def _kept(
    retrainings: list[tuple[Run, run_state.RunState]], params: Params, stale: float
) -> list[tuple[Run, run_state.RunState]]:
    """Those that stay, of these retrainings, which come newest first."""
    count, staying = None if params.retention.runs == "all" else params.retention.runs, []
    for series in {entry.series for _, entry in retrainings}:
        own = [pair for pair in retrainings if pair[1].series == series]
        if own[0][1].started >= stale or own[0] is retrainings[0]:
            finished = [pair for pair in own if pair[1].state == "finished"]  # Failures must not push out the last.
            staying += [own[0], *finished[:1], *[pair for pair in own if pair[1].state != "skipped"][:count]]
    return staying


def _last_used(workspace: Workspace) -> float:
    return (workspace.events_file if workspace.events_file.exists() else workspace.root).stat().st_mtime


def _versions(
    versions: Versions, params: Params, references: References, ancestors: deletion.Ancestors, *, dry_run: bool
) -> Iterator[Removal]:
    going, keep = versions.half_deleted(), params.retention.versions
    if keep != "all":
        named = [key for key in ancestors.manifests if references.to_version(Versions(versions.store, key[0]), key[1])]
        expired, only_bases = deletion.expired(versions, keep, named, ancestors)
        going += expired
        if not dry_run and only_bases != versions.index()["only_bases"]:  # For the other models' cleaning.
            versions.change_index(lambda index: index.update({"only_bases": only_bases}))
    for number in going:
        size = _size(folder) if (folder := versions.path(number)) else None
        yield Removal("version", f"{params.name}@{number}", size, partial(deletion.delete, versions, number))
    # A publisher stores its records before its manifest, so one of the last few may not have finished.
    index = versions.index()
    is_publishing = set(sorted(index["numbers"].values())[-3:]) - {*versions.numbers(), *index["deleted"]}
    if not is_publishing and (blobs := versions.unused_blobs()):
        name = f"{plural(len(blobs), 'stored file')} that no version uses"
        yield Removal("records", name, None, partial(versions.remove_blobs, blobs))


def _path(kind: str, path: Path, home: Workspace, remove: Callable[[Path], None]) -> Removal:
    return Removal(kind, str(path.relative_to(home.project)), _size(path), partial(remove, path))


def _size(path: Path, *, shared_too: bool = False) -> int:
    """A file that is linked to DVC's cache counts there."""
    found = (each.lstat() for each in (path, *path.rglob("*")) if each.is_file())
    return sum(each.st_size for each in found if shared_too or each.st_nlink == 1)
