"""The places in which `lmloom serve` records conversations and feedback: a folder, or a MongoDB collection."""

import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from lmloom.base import atomic
from lmloom.base.errors import TransientError, writing
from lmloom.base.git import add_ignore_lines, ignore_all_in
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace, nearby
from lmloom.params.serving import CollectionSettings, RecordSettings
from lmloom.params.sources import MongoSettings, SourceSettings
from lmloom.stored.served import ID, Feedback, RecordedConversation

_KINDS = ("conversations", "feedback")


def new_id() -> str:
    """Nobody can guess an id, and its date leads to the conversation's file without an index."""
    return f"chatcmpl-{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(12)}"


def recording_of(settings: RecordSettings, workspace: Workspace) -> "Recording":
    return _Mongo(settings.mongo) if settings.mongo else _Folder(workspace, str(settings.path))


class Recording(AbstractContextManager["Recording"]):
    """Several threads and processes may use one place at once."""

    place: str
    source: SourceSettings
    """The source that reads this place."""

    def __exit__(self, *error: object) -> None:
        pass

    def create(self) -> None:
        """Makes the place, so that a source can name it before anything has been recorded."""
        raise NotImplementedError

    def add(self, conversation: RecordedConversation) -> None:
        raise NotImplementedError

    def rate(self, feedback: Feedback) -> bool:
        """Returns once the feedback and its conversation are on disk, or False if there is no such conversation."""
        raise NotImplementedError

    def remove(self, ids: Collection[str]) -> None:
        raise NotImplementedError

    def other_files(self, ids: Collection[str]) -> list[Path]:
        """Returns the files in this place that `remove` leaves as they are, such as a person's table of feedback."""
        return []

    def is_read_by(self, source: SourceSettings) -> bool:
        raise NotImplementedError


class _Folder(Recording):
    """Each day has two files. Feedback goes to its conversation's day, so that a day can be deleted whole."""

    def __init__(self, workspace: Workspace, path: str) -> None:
        self._workspace, self._folder = workspace, workspace.resolve(path)
        self.place, self.source = nearby(self._folder), SourceSettings(path=str(self._folder))

    def create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if not any(self._folder.iterdir()):
            ignore_all_in(self._folder)
        if not ((ignored := self._folder / ".gitignore").exists() and b"*" in ignored.read_bytes().splitlines()):
            add_ignore_lines(ignored, [f"/{kind}-*.jsonl" for kind in _KINDS])
        os.close(os.open(self._file("conversations", new_id()), os.O_WRONLY | os.O_CREAT, 0o600))

    def add(self, conversation: RecordedConversation) -> None:
        self._append(self._file("conversations", conversation["id"]), conversation)

    def rate(self, feedback: Feedback) -> bool:
        if not ID.fullmatch(identity := feedback["id"]):
            return False
        conversations, ratings = (self._file(kind, identity) for kind in _KINDS)
        if not _has(conversations, identity):
            return False
        self._append(ratings, feedback)
        for path in (conversations, ratings, self._folder):
            atomic.flush(path)
        return True

    def remove(self, ids: Collection[str]) -> None:
        """The feedback goes first, since only a conversation is found again after a kill."""
        wanted = {each.encode() for each in filter(ID.fullmatch, ids)}
        for path in filter(Path.exists, self._files_of(ids)):
            with locked(self._folder), path.open("rb") as file, atomic.replacing(path) as aside:
                aside.touch(0o600)
                with aside.open("wb") as rest:
                    rest.writelines(line for line in file if _id_in(line) not in wanted)

    def other_files(self, ids: Collection[str]) -> list[Path]:
        return sorted({*filter(Path.is_file, self._folder.rglob("*"))}.difference(self._files_of(ids)))

    def is_read_by(self, source: SourceSettings) -> bool:
        given = [*source.path.values()] if isinstance(source.path, dict) else [source.path]
        paths = (self._workspace.resolve(path) for each in given if each for path in _listed(each))
        return any(path.is_relative_to(self._folder) or self._folder.is_relative_to(path) for path in paths)

    def _files_of(self, ids: Collection[str]) -> list[Path]:
        own = [*filter(ID.fullmatch, ids)]
        return [path for kind in reversed(_KINDS) for path in {self._file(kind, each) for each in own}]

    def _file(self, kind: str, identity: str) -> Path:
        day = ID.sub(r"\1-\2-\3", identity)
        return self._folder / f"{kind}-{day}.jsonl"

    def _append(self, path: Path, record: RecordedConversation | Feedback) -> None:
        line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_OMIT_MICROSECONDS)
        if not self._folder.is_dir():
            self.create()
        with locked(self._folder), writing(path), open(path, "a+b", buffering=0, opener=_private) as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # After a power cut, or an edit by hand.
                line = b"\n" + line
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(size)
                raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _listed(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _has(path: Path, identity: str) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return identity.encode() in map(_id_in, file)


def _id_in(line: bytes) -> bytes:
    """The id is a line's first field. Parsing each line would be several times slower."""
    return line[:80].partition(b'"id":')[2].lstrip(b' "').partition(b'"')[0]


class _Mongo(Recording):
    """A conversation's document also holds its feedback, so a source's `query` and `window` never part the two."""

    def __init__(self, settings: CollectionSettings) -> None:
        from lmloom.data.sources.mongo.server import connect

        self._settings = mongo = MongoSettings(**vars(settings))
        self.place, self.source = f"{mongo.database}.{mongo.collection}", SourceSettings(mongo=mongo)
        self._client = connect("serve.record.mongo", mongo)
        self._collection = self._client[mongo.database][mongo.collection]

    def __exit__(self, *error: object) -> None:
        self._client.close()

    def create(self) -> None:
        with self._explained():
            self._collection.create_index("time")

    def add(self, conversation: RecordedConversation) -> None:
        with self._explained():
            self._collection.insert_one({"_id": conversation["id"], **conversation})

    def rate(self, feedback: Feedback) -> bool:
        fields: dict[str, Any] = {name: each for name, each in feedback.items() if name in ("good", "correction")}
        fields["rated"] = feedback["time"]
        with self._explained():
            changed = self._durable().update_one({"_id": feedback["id"]}, {"$set": fields})
        return bool(changed.matched_count)

    def remove(self, ids: Collection[str]) -> None:
        with self._explained():
            self._durable().delete_many({"_id": {"$in": list(ids)}})

    def is_read_by(self, source: SourceSettings) -> bool:
        mongo, own = source.mongo, self._settings
        return bool(mongo and mongo.database == own.database and own.collection in _listed(mongo.collection))

    def _durable(self) -> Any:
        """A single server of MongoDB 8.3 acknowledges a write to the `majority` before its journal has that write."""
        from pymongo import WriteConcern

        members = "majority" if self._client.is_mongos or self._client.primary else 1
        return self._collection.with_options(write_concern=WriteConcern(w=members, j=True, wtimeout=10_000))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """The driver's own message can quote a conversation."""
        from pymongo.errors import PyMongoError

        try:
            yield
        except PyMongoError as error:
            raise TransientError.quoting_nothing(
                f"serve.record.mongo: {self.place} cannot be written ({type(error).__name__}). Check that the server "
                f"in {self._settings.uri_env} is running, and that its user may write to the database."
            ) from None
