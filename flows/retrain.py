"""What a scheduled run adds to a plain one: it is skipped if too little has changed since the last attempt."""

import io
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.settings import shaping
from lmloom.base.workspace import SPLITS, STAGES, Workspace
from lmloom.catalog.versions import VersionName
from lmloom.data.records import record_files
from lmloom.evaluation.ancestry import keys_of
from lmloom.params.schema import Params
from lmloom.registry import pointer
from lmloom.registry.versions import Versions
from lmloom.storage import cluster_store
from lmloom.storage.folder_store import FolderStore
from lmloom.stored import checkout, snapshot
from lmloom.tasks.replay import nothing_new, nothing_usable

FORMAT_VERSION = 2


def settings_hash(params: Params) -> str:
    """Hashes the settings whose change is a reason to train. A schedule, a webhook or a process count is none."""
    replay = [] if params.retrain.replay is None else [params.retrain.replay, params.retrain.blend]
    return hash_value([shaping(params), shaping(params.publish), params.registry, params.retrain.start_from, *replay])


class Retraining:
    """Its memory of the last finished attempt is in a store, since each run has a new workspace."""

    def __init__(self, workspace: Workspace, params: Params, series: str, settings: str) -> None:
        self._workspace, self._params, self._settings = workspace, params, settings
        self._memory = cluster_store(params.cluster, workspace.project) or FolderStore(workspace.state)
        self._key = f"retrain/{series}"
        self._is_registry_empty = False
        self._production = {"version": 0, "moves": 0}
        self._last: dict[str, Any] = {"setup": None, "data": None, "unpromoted": 0, "left_out": None}
        stored, _ = self._memory.read_json(f"{self._key}.json", FORMAT_VERSION)
        self._last |= stored or {}  # Version 1 has no `left_out`.

    def consult_registry(self) -> None:
        """Notes which version is in production, and whether the registry has any."""
        versions = Versions.of(self._params, self._workspace)
        pointer.refresh(versions)  # Publish does so too, but may be skipped for weeks.
        self._is_registry_empty = not versions.numbers()
        if current := pointer.production(versions):
            self._production = {"version": current["version"], "moves": len(current["history"])}

    def reason_to_skip(self, after: str) -> str | None:
        """Says why the run need not go on. The snapshot shows whether anything has changed, and ingest how much."""
        if after == "ingest" and (reason := nothing_new(self._workspace, Versions.of(self._params, self._workspace))):
            return reason
        if after == "tokenize":
            return nothing_usable(self._workspace)
        least = self._params.retrain.min_changes
        if after not in ("snapshot", "ingest") or not least or self._is_registry_empty:
            return None
        if self._setup() != self._last["setup"] or self._is_verdict_stale():
            return None
        if self._data() == self._last["data"]:
            return "The data, the params and the code have not changed since the last retraining."
        if after == "snapshot" or not (records := self._memory.read(f"{self._key}.npy")):
            return None
        counts = _changes(np.load(io.BytesIO(records[0])), _record_keys(self._workspace))
        found = (
            f"Records since the last retraining: {', '.join(f'{count:,} {kind}' for kind, count in counts.items())}."
        )
        if sum(counts.values()) < least:
            return f"{found} retrain.min_changes is {least:,}."
        self._workspace.events("retrain").info(found)
        return None

    def remember(self, *, finished: bool, promoted: bool) -> int:
        """Records this attempt, and returns how many in a row have promoted nothing. A failed one is made again."""
        has_moved = self._last.get("moves", self._production["moves"]) != self._production["moves"]  # As by hand.
        self._last["unpromoted"] = 0 if promoted else 1 if has_moved else self._last["unpromoted"] + 1
        self._last["moves"] = self._production["moves"]
        if finished:
            np.save(keys := io.BytesIO(), _record_keys(self._workspace))
            self._memory.write(f"{self._key}.npy", keys.getvalue())
            version = None if promoted else atomic.read_json(self._workspace.metrics("publish"))["version"]
            left_out = version and {"version": version, "production": self._production}
            self._last |= {"setup": self._setup(), "data": self._data(), "left_out": left_out}
        self._last["format_version"] = FORMAT_VERSION
        self._memory.write_json(f"{self._key}.json", self._last)
        return self._last["unpromoted"]

    def _is_verdict_stale(self) -> bool:
        """Whether the last attempt was declined or held, and production has since moved to some other version."""
        if not (left_out := self._last["left_out"]) or self._params.publish.promote == "never":
            return False
        return left_out["production"] != self._production and left_out["version"] != self._production["version"]

    def _setup(self) -> str:
        """All that shapes the result, but for the records and for what the series' own promotions change."""
        pinned = {stage: snapshot.read(self._workspace, stage) for stage in STAGES[1:]}
        params, files = self._params, pinned["tokenize"]["files"]
        base = VersionName.in_model(params.model.base)
        is_own = params.retrain.start_from == "production" or (base and base.name == params.name)
        start = None if is_own else [files, pinned["train"]["base"], pinned["train"]["architecture"]]
        filters = [source["filter_files"] for source in pinned["ingest"]["sources"].values()]
        filters += pinned["evaluate"]["answers"]["files"]
        named = params.train.deepspeed.config
        config = hash_file(path) if named and (path := self._workspace.resolve(named)).is_file() else None
        if params.train.accelerate:  # What that file decides, also through a DeepSpeed JSON that it names.
            config = hash_value([config, pinned["train"]["train"], pinned["train"]["scheduler"]])
        code = [each["code"] for each in pinned.values()]
        forgotten = pinned["ingest"].get("forgotten", [])
        place = checkout.read(self._workspace)
        trial = ["experiment"] if place and place["experiment"] else []  # So the same run is made again after a merge.
        return hash_value([self._settings, code, start, files["template"], filters, config, *forgotten, *trial])

    def _data(self) -> str:
        return hash_file(self._workspace.pinned("ingest"))


def _changes(before: np.ndarray, after: np.ndarray) -> dict[str, int]:
    """Each row is a record's content and id. An edit to a record without an id is a deletion and an addition."""
    old, now = (np.ascontiguousarray(each).view("V16").ravel() for each in (before, after))
    gone, new = (each.view("<u8")[1::2] for each in (np.setdiff1d(old, now), np.setdiff1d(now, old)))
    edited = len(np.intersect1d(gone, new))
    return {"added": len(new) - edited, "edited": edited, "deleted": len(gone) - edited}


def _record_keys(workspace: Workspace) -> np.ndarray:
    keys = [np.empty((0, 2), "<u8")]
    for number, split in enumerate(SPLITS):
        for path in record_files(workspace.artifacts / "records" / split):
            contents, ids = keys_of(pq.read_table(path, columns=["id", "hash", "source"]))
            keys.append(np.stack([contents ^ np.uint64(number), ids], axis=1))  # A move to another split is an edit.
    return np.concatenate(keys)
