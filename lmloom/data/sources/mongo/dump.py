"""Streams one collection's result to a JSONL file, and goes on after a lost cursor.

The same documents give the same bytes, in whichever order the server holds them.
"""

import os
from collections.abc import Generator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from bson import json_util

from lmloom.base.errors import TransientError, UserError
from lmloom.base.reconnect import Reconnection
from lmloom.data.sources.mongo.connection import explained
from lmloom.data.sources.mongo.selection import from_extended_json, value_at
from lmloom.params.sources import MongoSettings

BATCH_DOCUMENTS = 2000
BATCH_CONVERSATIONS = 20_000  # Their keys go into one query, which may have 16 MB.


class Dump:
    """Dumps one collection. `is_plain` says that it is neither a view nor a time series, so its `_id`s are unique."""

    def __init__(
        self, key: str, mongo: MongoSettings, collection: Any, reconnection: Reconnection, *, is_plain: bool
    ) -> None:
        self._key, self._mongo, self._collection, self._reconnection = key, mongo, collection, reconnection
        self._by_id = is_plain and not mongo.pipeline and not mongo.group_by
        self._last: list[Any] = []  # The `_id` of the last document written, if there is one.
        self._written = self._most_read = 0

    def write(self, path: Path, match: dict[str, Any], limit: int | None) -> int:
        """Writes the documents that match, and returns the number of records."""
        with _created(path) as file:
            while True:
                try:
                    with explained(self._key, self._mongo):
                        self._attempt(file, match, limit)
                    break
                except TransientError as error:
                    self._reconnection.wait(error)
        if not (self._by_id or self._mongo.group_by):
            _sort_lines(path)
        return self._written

    def _attempt(self, file: IO[bytes], match: dict[str, Any], limit: int | None) -> None:
        mongo = self._mongo
        options = {"allow_disk_use": True, "batch_size": BATCH_DOCUMENTS, "limit": limit or 0}
        if self._by_id:
            # A plain `$gt` would stop where the type of `_id` changes. `$expr` compares as the sort does.
            after = [{"$expr": {"$gt": ["$_id", {"$literal": last}]}} for last in self._last]
            cursor = self._collection.find({"$and": [match, *after]}, sort=[("_id", 1)], **options)
        else:  # Nothing says where such a result was cut, so it is read again from its start.
            file.seek(0)
            file.truncate()
            self._written = 0
            if mongo.group_by:
                cursor = self._turns(match)
            else:
                cursor = self._aggregate(match, *([{"$limit": limit}] if limit else []))
        with closing(cursor):
            if mongo.group_by:
                self._write_conversations(file, cursor, limit)
            else:
                self._write_documents(file, cursor)

    def _aggregate(self, match: dict[str, Any], *after: dict[str, Any]) -> Any:
        pipeline = from_extended_json(f"{self._key}.pipeline", self._mongo.pipeline)
        stages = [*([{"$match": match}] if match else []), *pipeline, *after]
        return self._collection.aggregate(stages, allowDiskUse=True, batchSize=BATCH_DOCUMENTS)

    def _turns(self, match: dict[str, Any]) -> Generator[Any, None, None]:
        """Yields the turns in order, by conversation. A conversation with any turn in the window is read whole."""
        mongo, group_by = self._mongo, str(self._mongo.group_by)
        order = {"$sort": dict.fromkeys([group_by, mongo.order_by, "_id"], 1)}
        reads: list[tuple[dict[str, Any], ...]] = [(match, order)]
        if mongo.window:
            with self._aggregate(match, {"$group": {"_id": f"${group_by}"}}, {"$sort": {"_id": 1}}) as groups:
                keys = [group["_id"] for group in groups if group["_id"] is not None]
            query = from_extended_json(f"{self._key}.query", mongo.query)
            reads = [(match, {"$match": {group_by: None}}, order)]  # Turns of no conversation, to be rejected.
            for at in range(0, len(keys), BATCH_CONVERSATIONS):
                reads.append((query, {"$match": {group_by: {"$in": keys[at : at + BATCH_CONVERSATIONS]}}}, order))
        for stages in reads:
            with self._aggregate(*stages) as cursor:
                yield from cursor

    def _write_documents(self, file: IO[bytes], cursor: Any) -> None:
        for document in cursor:
            file.write(_json(document) + b"\n")
            self._last = [document.get("_id")]
            self._written += 1
            self._count(self._written)

    def _write_conversations(self, file: IO[bytes], cursor: Any, limit: int | None) -> None:
        """Streams each conversation as its first turn's fields, with its key as `_id` and its turns as `messages`."""
        group_by, order_by = str(self._mongo.group_by), self._mongo.order_by
        current, closing, ordered = None, b"", False
        for read, turn in enumerate(cursor, 1):
            group = value_at(turn, group_by)
            ordered = ordered or value_at(turn, order_by) is not None
            if self._written == limit and (group is None or group != current):
                break
            if group is None:
                file.write(closing + _json({"_id": turn.get("_id"), "$rejected": f"it has no `{group_by}`"}) + b"\n")
                current, closing = None, b""
                self._written += 1
            elif group != current:
                shared = {name: value for name, value in turn.items() if name not in ("_id", "messages")}
                if value_at(turn, order_by) is None:  # Such a turn sorts first.
                    shared["$rejected"] = f"one of its turns has no `{order_by}`, so their order is unknown"
                file.write(closing + _json({"_id": group, **shared})[:-1] + b',"messages":[' + _json(turn))
                current, closing = group, b"]}\n"
                self._written += 1
            else:
                file.write(b"," + _json(turn))
            self._count(read)
        file.write(closing)
        if self._written and not ordered:
            raise UserError(f"{self._key}.order_by: no document has a field `{order_by}`. Check the name.")

    def _count(self, read: int) -> None:
        """Reading the same start again is no progress, or a cursor that always dies would be tried for ever."""
        if read > self._most_read:
            self._most_read = read
            self._reconnection.progress()


def _created(path: Path) -> IO[bytes]:
    """Creates a file that only its owner can read. An older file stays whole for whoever has it open or linked."""
    path.unlink(missing_ok=True)
    path.touch(0o600)
    return path.open("wb")


def _json(document: Any) -> bytes:
    """Relaxed Extended JSON, as mongoexport writes it."""
    if "_id" in document:  # First, where a rejection looks for it.
        document = {"_id": None, **document}
    return orjson.dumps(document, _extended, orjson.OPT_PASSTHROUGH_DATETIME)


def _extended(value: Any) -> Any:
    return json_util.default(value, json_util.RELAXED_JSON_OPTIONS)


def _sort_lines(path: Path) -> None:
    """Sorts the lines by hash, since `$group` and `$unwind` leave nothing to sort by. It holds 24 bytes a line."""
    with path.open("rb") as file:
        keys = ((int.from_bytes(sha256(line).digest()[:7]), len(line)) for line in file)
        lines: Any = np.fromiter(keys, np.dtype((np.int64, 2)))
        starts = np.cumsum(lines[:, 1]) - lines[:, 1]
        with _created(path) as ordered:
            for at in np.argsort(lines[:, 0], kind="stable"):
                ordered.write(os.pread(file.fileno(), lines[at, 1], starts[at]))
