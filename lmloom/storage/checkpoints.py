"""A run's checkpoints in a store. The run's folder on a machine is then only a cache.

`checkpoints/RUN/run.json` lists the whole checkpoints, and their files lie in `checkpoints/RUN/STEP/ATTEMPT/`. So a
checkpoint appears with one compare-and-swap, and ranks that have been given up for dead can overwrite nothing.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.git import ignore_all_in
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.storage import project_store
from lmloom.storage.store import Store
from lmloom.storage.transfers import download, for_each
from lmloom.stored import checkpoints
from lmloom.stored.checkpoint_runs import FINISHED, FORMAT_VERSION, NEEDED, RUN_ID, RunIndex
from lmloom.stored.checkpoints import INDEX, Checkpoint, CheckpointIndex, Origin
from lmloom.trainer.launch import heartbeat

_TOP, _RUN_INDEX = "checkpoints", "run.json"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class BucketRun:
    """The trainer's `Remote`. Only the value that `opened` or `next_attempt` has returned last can write."""

    store: Store
    name: str
    holder: str = ""
    attempt: str = ""
    resumes_from: str | None = None

    @classmethod
    def all_in(cls, store: Store) -> list[Self]:
        """Also those of which only some files are left."""
        return [cls(store, name) for name in sorted({key.partition("/")[0] for key in store.keys(_TOP) if "/" in key})]

    @property
    def uri(self) -> str:
        return self.store.uri(self._key())

    def folder_in(self, workspace: Workspace) -> Path:
        return workspace.state / _TOP / self.name

    def index(self) -> RunIndex | None:
        """None if the run was never opened, or has been discarded."""
        index = self._read()[0]
        return index if index and index["state"] != "discarded" else None

    def mirror(self, folder: Path, index: RunIndex) -> None:
        """Marks the folder as this run's cache, so that cleaning and forgetting know it."""
        atomic.write_text(folder / RUN_ID, index["run_id"])
        for marker, applies in {FINISHED: index["state"] == "finished", NEEDED: index["is_needed"]}.items():
            if applies and not (folder / marker).exists():
                (folder / marker).touch()

    def opened(self, run_id: str, origin: Origin, workspace: str) -> Self:
        """Starts the run, or takes it over from whoever has it."""
        taken = replace(self, holder=_token(), attempt=_token())
        first = {"format_version": FORMAT_VERSION, "is_needed": False, "checkpoints": {}}
        own = {"run_id": run_id, "state": "unfinished", "workspace": workspace, "origin": origin, "saved": time.time()}
        own |= {"holder": taken.holder, "attempt": taken.attempt}
        self._change(lambda index: {**(index or first), **own})
        return taken

    def finish(self) -> None:
        """A run that has been taken over is left to its new holder."""
        done = {"state": "finished", "saved": time.time()}
        self._change(lambda index: {**index, **done} if index and index["holder"] == self.holder else None)

    def spare(self) -> None:
        self._change(lambda index: {**index, "is_needed": True} if index else None)

    def discard(self) -> None:
        """Removes the run. Its index is emptied first and goes last, so a half-removed run is never resumed."""
        gone = {"state": "discarded", "is_needed": False, "holder": "", "attempt": "", "checkpoints": {}}
        self._change(lambda index: {**index, **gone} if index else None)
        self._remove_files(lambda key: key != _RUN_INDEX)
        self.store.remove(self._key(_RUN_INDEX))

    def next_attempt(self, warn: Say) -> Self:
        """Also removes what killed ranks have left, and skips a checkpoint that has lost files."""
        new = replace(self, attempt=_token())
        stored = self._change(lambda index: {**self._held(index, "holder"), "attempt": new.attempt})["checkpoints"]
        places = {f"{name}/{attempt}" for name, attempt in stored.items()}
        self._remove_files(lambda key: key != _RUN_INDEX and "/".join(key.split("/")[:2]) not in places)
        keys = set(self.store.keys(self._key()))
        for name in sorted((each for each in stored if each.startswith("step-")), reverse=True):
            place = f"{name}/{stored[name]}"
            if (index := self._index_at(place)) and {f"{place}/{file}" for file in index["sizes"]} <= keys:
                return replace(new, resumes_from=name)
            warn(f"The checkpoint {self.uri}/{name} is incomplete, and is skipped.")
            new.remove([Path(name)])
        return replace(new, resumes_from=None)

    def restore(self, run: Path) -> None:
        if self.resumes_from:
            self.fetch(run / self.resumes_from)

    def folders(self, run: Path) -> list[Path]:
        return [run / name for name in sorted(self._stored())]

    def listed(self, run: Path) -> list[Checkpoint]:
        """The checkpoints that can be resumed, oldest first, without their files."""
        places = {name: f"{name}/{attempt}" for name, attempt in self._stored().items() if name.startswith("step-")}
        indexes = zip(places, for_each(self._index_at, places.values()), strict=True)
        return [Checkpoint(run / name, index) for name, index in sorted(indexes, key=lambda pair: pair[0]) if index]

    def fetch(self, folder: Path) -> Checkpoint:
        with locked(folder.parent / ".fetching"):  # A machine's ranks share the folder.
            if not Checkpoint.whole(folder):
                self._download(folder)
            if found := Checkpoint.whole(folder):
                return found
        raise UserError(
            f"The checkpoint {self.uri}/{folder.name} is damaged, or {folder} holds other files too. Move those files "
            "away, or delete the checkpoint from the bucket, and lmloom will use the previous checkpoint."
        )

    def send(self, folder: Path, rank: int, files: Iterable[Path]) -> None:
        paths = {path.name: path for path in files}
        self._upload(folder, paths)
        sizes = {name: path.stat().st_size for name, path in paths.items()}
        self.store.swap_json(self._receipt(folder, rank), sizes, None)

    def sizes(self, folder: Path, ranks: int) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for rank in range(ranks):
            while not (receipt := self.store.read(self._receipt(folder, rank))):
                time.sleep(_POLL_SECONDS)
            sizes |= json.loads(receipt[0])
            heartbeat.beat_aside()
        return sizes

    def commit(self, folder: Path, built: Path, sent: Iterable[str]) -> None:
        self._upload(folder, {name: built / name for name in checkpoints.sizes(built).keys() - set(sent)})
        self._upload(folder, {INDEX: built / INDEX})

        def add(index: RunIndex | None) -> dict[str, Any]:
            held = self._held(index, "attempt")
            return {**held, "checkpoints": held["checkpoints"] | {folder.name: self.attempt}, "saved": time.time()}

        self._change(add)

    def remove(self, folders: list[Path]) -> None:
        def drop(index: RunIndex | None) -> dict[str, Any]:
            held = self._held(index, "attempt")
            return {**held, "checkpoints": {name: by for name, by in held["checkpoints"].items() if name not in names}}

        if names := {folder.name for folder in folders}:
            self._change(drop)
            self._remove_files(lambda key: key.partition("/")[0] in names)

    def _download(self, folder: Path) -> None:
        place = f"{folder.name}/{self._stored().get(folder.name)}"
        index = self._index_at(place)
        if not index or any(name.startswith("/") or ".." in name.split("/") for name in index["sizes"]):
            return
        # Rank 0's machine has the index, and its own ranks' files. Any other files are from another attempt.
        is_same = (folder / INDEX).exists() and (folder / INDEX).read_text(errors="replace") == atomic.to_json(index)
        for path in () if is_same else (folder / INDEX, *folder.glob("state-*.pt")):
            path.unlink(missing_ok=True)
        present = checkpoints.sizes(folder) if is_same else {}
        lacking = [name for name, size in index["sizes"].items() if present.get(name) != size]
        _move(lambda name: download(self.store, self._key(place, name), folder / name), lacking)
        download(self.store, self._key(place, INDEX), folder / INDEX)

    def _upload(self, folder: Path, files: dict[str, Path]) -> None:
        _move(lambda name: self.store.upload(self._key(folder.name, self.attempt, name), files[name]), files)

    def _remove_files(self, goes: Callable[[str], bool]) -> None:
        for_each(self.store.remove, [self._key(key) for key in self.store.keys(self._key()) if goes(key)])

    def _held(self, index: RunIndex | None, by: str) -> RunIndex:
        if index and index.get(by) == getattr(self, by):
            return index
        raise UserError.quoting_nothing(
            f"cluster.storage: another run of the same model has taken over {self.uri}, or that folder was removed. "
            "This run has stopped. Let the other run finish, or run again."
        )

    def _change(self, changed: Callable[[RunIndex | None], dict[str, Any] | None]) -> RunIndex:
        """Swaps the index for what `changed` makes of it. None leaves it as it is."""
        while True:
            index, tag = self._read()
            if (new := changed(index)) is None or self.store.swap_json(self._key(_RUN_INDEX), new, tag):
                return cast(RunIndex, new)

    def _read(self) -> tuple[RunIndex | None, str | None]:
        return self.store.read_json(self._key(_RUN_INDEX), FORMAT_VERSION, *RunIndex.__annotations__)

    def _stored(self) -> dict[str, str]:
        return index["checkpoints"] if (index := self.index()) else {}

    def _index_at(self, place: str) -> CheckpointIndex | None:
        return self.store.read_json(self._key(place, INDEX), checkpoints.FORMAT_VERSION, "sizes")[0]

    def _receipt(self, folder: Path, rank: int) -> str:
        return self._key(folder.name, self.attempt, f"sent-{rank}.json")

    def _key(self, *parts: str) -> str:
        return "/".join([_TOP, self.name, *parts])


def run_folder_of(checkpoint: Path, workspace: Workspace) -> Path | None:
    """The folder of this checkpoint's run, if the path is one that runs write to."""
    run = checkpoint.resolve().parent
    return run if run.parent == (workspace.state / _TOP).resolve() else None


def run_of(checkpoint: Path, workspace: Workspace) -> BucketRun | None:
    """The run in the project's bucket that would have this checkpoint, if the path is one that runs write to."""
    run = run_folder_of(checkpoint, workspace)
    return BucketRun(store, run.name) if run and (store := project_store(workspace)) else None


def fetch_if_stored(checkpoint: Path, workspace: Workspace) -> None:
    """Fills the folder from the bucket, if it names a checkpoint that is there and not here."""
    is_lacking = checkpoint.name.startswith(("step-", "best-")) and not Checkpoint.whole(checkpoint)
    if not (is_lacking and (run := run_of(checkpoint, workspace))):
        return
    if (index := run.index()) and checkpoint.name in index["checkpoints"]:
        if not (checkpoint.parent / RUN_ID).exists():
            run.mirror(checkpoint.parent, index)
            ignore_all_in(workspace.state)
        run.fetch(checkpoint)


def _move(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    """In a rank, each file that arrives is a sign of life, so that a slow connection is not taken for a stall."""

    def move(name: str) -> None:
        transfer(name)
        heartbeat.beat_aside()

    for_each(move, names)


def _token() -> str:
    return uuid.uuid4().hex[:12]
