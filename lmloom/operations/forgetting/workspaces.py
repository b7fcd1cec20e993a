"""The copies in a workspace: its records, what the later stages made of them, and its logs.

The records are changed last, since they show what the rest was made from. No file of the user's is touched.
"""

import json
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from lmloom.base import atomic
from lmloom.base.events import Event, EventReader
from lmloom.base.workspace import STAGES, Workspace, nearby
from lmloom.data.copies import run_copies_in
from lmloom.data.record_keys import forgotten_ids, forgotten_in, names_any, read_keys, remove_from
from lmloom.operations import own_files
from lmloom.operations.forgetting import Copy
from lmloom.params.load import read_leniently, value_at
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.stages import has_finished

_NEVER_QUOTE = ("started", "progress", "finished", "cached", "skipped", "promoted", "declined", "held")
_LEFT_BY_KILLS = (".*.partial", ".report.html.*", ".events.jsonl.*", "records/.*", "records/*/.*")


class StoredRun:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self._artifacts = workspace, workspace.artifacts
        self._own = own_files.by_stage(workspace)
        found = {path: read_keys(path) for path in self._own["ingest"] if path.suffix == ".parquet"}
        self.keys: dict[Path, pa.Table] = {path: keys for path, keys in found.items() if keys is not None}
        self._unreadable = sorted(found.keys() - self.keys.keys())
        self._events = EventReader(workspace.events_file, from_start=True).read()

    def splits_with(self, forgotten: Forgotten) -> set[str]:
        return {path.parent.name for path, keys in self.keys.items() if len(forgotten_in(keys, forgotten))}

    @cached_property
    def current(self) -> list[str]:
        """The stages whose outputs were made from the records that are here now. A run may have stopped half-way."""
        if self._unreadable or not self.keys or not has_finished(self.workspace, "ingest"):
            return []
        last = {(each.get("stage"), each.get("kind")): at for at, each in enumerate(self._events)}
        locked = {str(each.get("cmd")).split()[-1]: each for each in own_files.locked_stages(self.workspace)}
        made = {out["path"]: out.get("md5") for each in STAGES[1:] for out in locked.get(each, {}).get("outs", ())}
        found = ["ingest"]
        for stage in STAGES[2:]:
            ended = max(last.get((stage, kind), -1) for kind in ("finished", "cached"))
            inputs = (each for each in locked.get(stage, {}).get("deps", ()) if each["path"] in made)
            is_stale = any(made[each["path"]] != each.get("md5") for each in inputs)
            if is_stale or ended < last.get((found[-1], "started"), -1):
                break
            found.append(stage)
        return found

    def copies(self, forgotten: Forgotten) -> Iterator[Copy]:
        if not (self._events or any(self._own.values())):  # Any `artifacts/` here is the user's.
            return
        splits = self.splits_with(forgotten)
        rejections = [path for path in self._own["ingest"] if path.name == "rejected.jsonl" and path.stat().st_size]
        runs = sum((each.get("stage"), each.get("kind")) == ("snapshot", "started") for each in self._events)
        if splits or rejections or runs != 1 or not self.current:
            yield from self._logs()
        for path in (run_copies_in(self.workspace), *self._matching(_LEFT_BY_KILLS)):
            if path.exists():
                kind = "dump" if path.name == "dumps" else "left by a killed process"
                yield Copy(kind, nearby(path), partial(atomic.remove, path))

        scores = (read_keys(path) for path in self._own["evaluate"] if path.suffix == ".parquet")
        is_scored = bool(splits) or any(keys is None or len(forgotten_in(keys, forgotten)) for keys in scores)
        is_tokenized = bool(splits - {"test"})
        for kind, stage, name, holds_them in (
            ("report", "publish", "report.html", is_scored),
            ("scores and answers", "evaluate", "scores", is_scored),
            ("model", "train", "model", is_tokenized),
            ("tokens", "tokenize", "tokens", is_tokenized),
        ):
            files = [path for path in self._own[stage] if stage != "publish" or path.name == name]
            if files and (holds_them or stage not in self.current):
                yield Copy(kind, nearby(self._artifacts / name), partial(self._remove, files))
        if splits or rejections or self._unreadable:
            kind = "records" if splits or self._unreadable else "rejections"
            yield Copy(kind, nearby(self._artifacts / "records"), partial(self._rewrite_records, forgotten))

    def _logs(self) -> Iterator[Copy]:
        """A log quotes records in pieces, so nothing tells whose they are."""
        has_prompts = value_at(read_leniently(self.workspace.params_file), "train.samples.prompts")
        if has_prompts or self._matching((own_files.SAMPLES,)):  # Trackers get no text but the samples.
            for folder in self._matching(("tensorboard", "wandb")):
                yield Copy("tracker's samples", nearby(folder), partial(atomic.remove, folder))
        if logs := self._matching(own_files.LOGS):
            yield Copy("logs", nearby(self._artifacts / "logs"), partial(self._remove, logs))
        if list(map(_unquoted, self._events)) != self._events:
            yield Copy("messages", nearby(self.workspace.events_file), self._rewrite_events)

    def _matching(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self._artifacts.glob(pattern)})

    def _remove(self, files: list[Path]) -> None:
        own_files.vouch_for_all(self.workspace)
        for path in files:
            path.unlink(missing_ok=True)
        folders = {each for path in files for each in path.parents if self._artifacts in each.parents}
        atomic.remove_empty(*sorted(folders, reverse=True))

    def _rewrite_records(self, forgotten: Forgotten) -> None:
        self._remove(self._unreadable)
        for path in self._own["ingest"]:
            is_due = path.name == "rejected.jsonl" or (path.suffix == ".jsonl" and self.splits_with(forgotten))
            if is_due and path.stat().st_size:
                atomic.write_text(path, "")
        ids = forgotten_ids(self.keys.values(), forgotten)
        for path in sorted(self.keys, key=lambda path: path.parent.name == "train"):  # Near copies name train's ids.
            if len(forgotten_in(self.keys[path], forgotten)) or names_any(self.keys[path], ids):
                remove_from(path, forgotten, ids)

    def _rewrite_events(self) -> None:
        """The file keeps its time, which tells cleaning when the workspace was last used."""
        path = self.workspace.events_file
        before = path.stat()
        atomic.write_text(path, "".join(json.dumps(_unquoted(each)) + "\n" for each in self._events))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _unquoted(event: Event) -> Event:
    return event if event.get("kind") in _NEVER_QUOTE else event | {"message": event.get("public", "")}
