"""What a scheduled run adds to a plain one: where it starts from, and whether it is needed at all."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.settings import shaping
from lmloom.base.workspace import SPLITS, STAGES, Workspace
from lmloom.data.records import record_files
from lmloom.evaluation.ancestry import keys_of
from lmloom.flows.workspace import Plan
from lmloom.params.load import dump
from lmloom.params.overrides import apply
from lmloom.params.schema import Params
from lmloom.registry import open_store, pointer
from lmloom.registry.versions import Versions
from lmloom.trainer.data.shards import save_array

FORMAT_VERSION = 2
# These say how the first model came about. The one in production has its own weights and tokenizer.
_FIRST_MODEL_ONLY = {
    "model": ("scratch", "config", "weights"),
    "tokenize": ("tokenizer", "merges", "vocab_size"),
    "train": ("resume_from",),
}


def settings_hash(params: Params) -> str:
    """A change to a schedule, a webhook or a process count is no reason to train."""
    return hash_value([shaping(params), shaping(params.publish), params.registry, params.retrain.start_from])


class Retraining:
    """Its memory of the last finished attempt is in `.lmloom/retrain/`, since each run has a new workspace."""

    def __init__(self, plan: Plan, series: str, settings: str) -> None:
        self._plan, self._workspace, self._settings = plan, plan.workspace, settings
        self._file = plan.workspace.state / "retrain" / f"{series}.json"
        self._last: dict[str, Any] = {"setup": None, "data": None, "unpromoted": 0, "left_out": None}
        self._is_registry_empty = False
        self._production = {"version": 0, "moves": 0}
        if self._file.exists():
            self._last |= atomic.read_json(self._file, FORMAT_VERSION)  # Version 1 has no `left_out`.

    def consult_registry(self) -> None:
        """Before the snapshot, which pins the version in production once that is in the workspace's params."""
        params, raw = self._plan.params, dict(self._plan.raw_params)
        versions = Versions(open_store(params.registry, params.registry_s3, self._workspace), params.name)
        pointer.refresh(versions)  # Publish does so too, but may be skipped for weeks.
        self._is_registry_empty = not versions.numbers()
        if current := pointer.production(versions):
            self._production = {"version": current["version"], "moves": len(current.get("history", []))}
        if current and params.retrain.start_from == "production":
            given = [(part, key) for part, keys in _FIRST_MODEL_ONLY.items() for key in keys]
            apply(raw, {f"{part}.{key}": None for part, key in given if key in (raw.get(part) or {})})
            apply(raw, {"model.base": f"registry:{params.name}@{current['version']}"})
            atomic.write_text(self._workspace.params_file, dump(raw))

    def reason_to_skip(self, after: str) -> str | None:
        """The snapshot shows that nothing has changed, and only ingest how much."""
        least, records = self._plan.params.retrain.min_changes, self._file.with_suffix(".npy")
        if after not in ("snapshot", "ingest") or not least or self._is_registry_empty:
            return None
        if self._setup() != self._last["setup"] or self._is_verdict_stale():
            return None
        if self._data() == self._last["data"]:
            return "Data, params and code are as at the last attempt."
        if after == "snapshot" or not records.exists():
            return None
        counts = changes(np.load(records), _record_keys(self._workspace))
        found = f"Since the last attempt: {', '.join(f'{count:,} {kind}' for kind, count in counts.items())}."
        if sum(counts.values()) < least:
            return f"{found} retrain.min_changes is {least:,}."
        self._workspace.events("retrain").info(found)
        return None

    def remember(self, *, finished: bool, promoted: bool) -> int:
        """Returns how many attempts in a row have promoted nothing. One that failed is made again."""
        has_moved = self._last.get("moves", self._production["moves"]) != self._production["moves"]  # As by hand.
        self._last["unpromoted"] = 0 if promoted else 1 if has_moved else self._last["unpromoted"] + 1
        self._last["moves"] = self._production["moves"]
        if finished:
            with atomic.replacing(self._file.with_suffix(".npy")) as aside:
                save_array(aside, _record_keys(self._workspace))
            version = None if promoted else atomic.read_json(self._workspace.metrics("publish"))["version"]
            left_out = version and {"version": version, "production": self._production}
            self._last |= {"setup": self._setup(), "data": self._data(), "left_out": left_out}
        atomic.write_json(self._file, {**self._last, "format_version": FORMAT_VERSION})
        return self._last["unpromoted"]

    def _is_verdict_stale(self) -> bool:
        """Whether the last attempt was declined or held, and production has since moved to some other version."""
        if not (left_out := self._last["left_out"]) or self._plan.params.publish.promote == "never":
            return False
        return left_out["production"] != self._production and left_out["version"] != self._production["version"]

    def _setup(self) -> str:
        """All that shapes the result, but for the records and for what the series' own promotions change."""
        pinned = {stage: atomic.read_json(self._workspace.pinned(stage)) for stage in STAGES[1:]}
        params, files = self._plan.params, pinned["tokenize"]["files"]
        is_own = params.retrain.start_from == "production" or (params.model.base or "").partition("@")[0] == (
            f"registry:{params.name}"
        )
        start = None if is_own else [files, pinned["train"]["base"], pinned["train"]["architecture"]]
        filters = [source["filter_files"] for source in pinned["ingest"]["sources"].values()]
        config = params.train.deepspeed.config and _hash_if_there(
            self._workspace.resolve(params.train.deepspeed.config)
        )
        code = [each["code"] for each in pinned.values()]
        return hash_value([self._settings, code, start, files["template"], filters, config])

    def _data(self) -> str:
        return hash_file(self._workspace.pinned("ingest"))


def changes(before: np.ndarray, after: np.ndarray) -> dict[str, int]:
    """Each row is a record's content and id. One without an id cannot be edited: it is deleted, and another added."""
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


def _hash_if_there(path: Path) -> str | None:
    return hash_file(path) if path.is_file() else None
