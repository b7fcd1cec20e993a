"""MongoDB collections. The snapshot dumps each one's result once, and ingest reads those dumps."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypedDict

from lmloom.base import atomic
from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.hashing import hash_file, hash_value
from lmloom.base.locks import locked
from lmloom.base.reconnect import Reconnection
from lmloom.base.settings import shaping
from lmloom.data.containers.jsons import JsonLines, json_lines
from lmloom.data.copies import kept_copy, run_copies
from lmloom.data.fields import key_text
from lmloom.data.pins import changed
from lmloom.data.reading import Chunk, Item, Reading
from lmloom.data.records import BadRecord
from lmloom.data.sources.mongo.dump import write_dump
from lmloom.data.sources.mongo.server import Selection, connect, explained

_KEPT_VERSION = 1
_ID = '{"_id":'


class DumpPin(TypedDict):
    records: int
    sha256: str


def pin(reading: Reading) -> dict[str, DumpPin]:
    mongo, key = reading.settings.mongo, reading.key("mongo")
    assert mongo is not None
    pinned, reconnection = {}, Reconnection(mongo.reconnect_seconds, reading.warn)
    with connect(key, mongo) as client, explained(key, mongo):
        database = client[mongo.database]
        known = {each["name"]: each for each in database.list_collections(authorizedCollections=True, nameOnly=True)}
        names = [mongo.collection] if isinstance(mongo.collection, str) else sorted(set(mongo.collection))
        for name in names:
            if name not in known:
                hint = (
                    did_you_mean(name, known) if known else "The database has no collections at all. Check `database`."
                )
                raise UserError(f"{key}: `{mongo.database}` has no collection `{name}`. {hint}")
        for name in names:
            is_plain = known[name]["type"] == "collection"
            pinned[name] = _pin_collection(Selection(key, mongo, database[name], is_plain), reconnection, reading)
    return pinned


def _pin_collection(selection: Selection, reconnection: Reconnection, reading: Reading) -> DumpPin:
    def dumped(path: Path) -> DumpPin:
        return {"records": write_dump(path, selection, reconnection, reading.sample), "sha256": hash_file(path)}

    mongo, collection = selection.mongo, selection.collection
    path = _dump_path(reading, collection.name)
    # Probed before reading, so that a write made meanwhile shows at the next snapshot.
    state = selection.watermark_state()
    if state is None or reading.sample:
        return dumped(path)

    # Kept in the project's state, since each scheduled run has a new workspace.
    servers = sorted(collection.database.client.topology_description.server_descriptions())
    kept = kept_copy(reading.workspace, "dumps", hash_value([shaping(mongo), collection.name, servers])[:16])
    with locked(kept.with_suffix(".lock")):
        note = atomic.read_json(kept / "state.json", _KEPT_VERSION) if (kept / "dump.jsonl").exists() else {}
        if note.get("state") != state or hash_file(kept / "dump.jsonl") != note["pin"]["sha256"]:
            with atomic.building(kept) as folder:
                note = {"format_version": _KEPT_VERSION, "state": state, "pin": dumped(folder / "dump.jsonl")}
                atomic.write_json(folder / "state.json", note)
        (kept / "dump.jsonl").chmod(0o600)
        path.unlink(missing_ok=True)
        try:
            os.link(kept / "dump.jsonl", path)
        except OSError:
            shutil.copy(kept / "dump.jsonl", path)
    return note["pin"]


def read(reading: Reading, pinned: dict[str, DumpPin]) -> dict[str, Iterable[Chunk]]:
    def chunks() -> Iterator[Chunk]:
        if not all(_dump_path(reading, name).is_file() for name in pinned):  # An earlier ingest has removed them.
            pin(reading)
        for name, dumped in pinned.items():
            path = _dump_path(reading, name)
            if hash_file(path) != dumped["sha256"]:
                raise changed(f"{reading.key('mongo')}: the result of `{name}`")
            with path.open(encoding="utf-8") as file:
                place = f"{name} " if len(pinned) > 1 else ""
                yield from json_lines(file, place, reading.max_record_bytes, _Documents)

    return {"train": chunks()}


class _Documents(JsonLines):
    def items(self) -> Iterator[Item]:
        for number, value in super().items():
            if isinstance(value, dict) and "$rejected" in value:
                value = BadRecord(value["$rejected"])
            yield number, value

    def locate(self, number: int) -> str:
        identity = self.id_at(number)
        return f"{self.place}result {number}" if identity is None else f"{self.place}_id {identity}"

    def id_at(self, number: int) -> str | None:
        """Reads the `_id` at the line's start, since the whole line may be too long to parse."""
        start = self._lines[number - self.first][:2000]
        if start.startswith(_ID):
            with suppress(ValueError, BadRecord):
                return key_text(json.JSONDecoder().raw_decode(start, len(_ID))[0])
        return None

    @cached_property
    def _lines(self) -> list[str]:
        return self.content.split("\n")


def _dump_path(reading: Reading, collection: str) -> Path:
    return run_copies(reading.workspace) / f"{reading.name}-{hash_value(collection)[:12]}.jsonl"
