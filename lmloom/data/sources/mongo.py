"""A MongoDB collection. The snapshot dumps the query's result once, and ingest reads that dump."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pymongo
from bson import json_util
from bson.errors import BSONError
from pymongo import errors

from lmloom.base.errors import TransientError, UserError, did_you_mean, first_line
from lmloom.base.hashing import hash_file
from lmloom.base.secrets import read_secret
from lmloom.base.workspace import Workspace
from lmloom.data.formats import key_text
from lmloom.data.records import Item
from lmloom.params.schema import MongoSettings, SourceSettings

# Server codes of faults that pass: a lost cursor, a shutdown, an election, a killed operation.
_PASSING_CODES = {6, 7, 43, 89, 91, 175, 189, 237, 262, 9001, 10107, 11600, 11601, 11602, 13435, 13436}
_ACCESS_CODES = {13, 18}


def pin(name: str, settings: SourceSettings, workspace: Workspace) -> dict[str, Any]:
    assert settings.mongo is not None
    key, dump, count = f"sources.{name}.mongo", _dump_path(name, workspace), 0
    dump.parent.mkdir(parents=True, exist_ok=True)
    query = _query(key, settings.mongo)
    with _collection(key, settings.mongo) as collection, dump.open("w", encoding="utf-8") as file:
        # Sorted, so that the same documents give the same bytes.
        for document in collection.find(query, sort=[("_id", 1)], allow_disk_use=True):
            file.write(json_util.dumps(document, json_options=json_util.RELAXED_JSON_OPTIONS) + "\n")
            count += 1
    return {"documents": count, "sha256": hash_file(dump)}


def read(name: str, settings: SourceSettings, pinned: Any, workspace: Workspace) -> dict[str, Iterable[Item]]:
    dump = _dump_path(name, workspace)
    if not dump.is_file() or hash_file(dump) != pinned["sha256"]:
        raise UserError(f"{dump} is not the dump that the snapshot made. Run again without --resume, for a new one.")

    def items() -> Iterator[Item]:
        with dump.open(encoding="utf-8") as file:
            for document in map(json.loads, file):
                yield Item(f"_id {key_text(document.get('_id'))}", document)

    return {"train": items()}


def _dump_path(name: str, workspace: Workspace) -> Path:
    return workspace.artifacts / "snapshot" / "dumps" / f"{name}.jsonl"


def _query(key: str, mongo: MongoSettings) -> Any:
    try:
        return json_util.loads(json.dumps(mongo.query))
    except (BSONError, ValueError, TypeError, LookupError) as error:
        raise UserError(
            f"{key}.query is not valid Extended JSON: {first_line(error)} A date is "
            '{$date: "2026-01-31T00:00:00Z"}, and an id is {$oid: "<24 hex digits>"}.'
        ) from None


@contextmanager
def _collection(key: str, mongo: MongoSettings) -> Iterator[Any]:
    uri = read_secret(mongo.uri_env)
    if not uri:
        raise UserError(
            f"{key}.uri_env: {mongo.uri_env} is not set. Export it, or add {mongo.uri_env}=mongodb://... to .env."
        )
    # The driver's message about a malformed string can quote the password, so it is not passed on.
    malformed = UserError(
        f"{key}.uri_env: {mongo.uri_env} is not a usable connection string. It starts with mongodb:// or "
        "mongodb+srv://, and any `@`, `:`, `/` or `%` in its password is percent-encoded."
    )
    if not uri.startswith(("mongodb://", "mongodb+srv://")):
        raise malformed
    defaults: dict[str, Any] = {"serverSelectionTimeoutMS": 10_000, "socketTimeoutMS": 600_000}
    options = {option: value for option, value in defaults.items() if option.lower() not in uri.lower()}
    try:
        client: Any = pymongo.MongoClient(
            uri, datetime_conversion="DATETIME_AUTO", unicode_decode_error_handler="replace", **options
        )
    except (errors.ConfigurationError, ValueError):
        raise malformed from None
    try:
        with client:
            database = client[mongo.database]
            known = database.list_collection_names(authorizedCollections=True, nameOnly=True)
            if mongo.collection not in known:
                hint = did_you_mean(mongo.collection, known) if known else "It has none at all: check `database`."
                raise UserError(f"{key}: `{mongo.database}` has no collection `{mongo.collection}`. {hint}")
            yield database[mongo.collection]
    except errors.PyMongoError as error:
        code = getattr(error, "code", None)
        cause = first_line(Exception(str(error).partition(", full error")[0].partition(" (configured timeouts")[0]))
        if isinstance(error, errors.ConnectionFailure) or code in _PASSING_CODES:
            raise TransientError(
                f"{key}: MongoDB cannot be read: {cause} Check that it runs at {mongo.uri_env}."
            ) from None
        fix = (
            f"Check the user, password and authSource in {mongo.uri_env}."
            if code in _ACCESS_CODES
            else "Check `query` and `database`."
        )
        raise UserError(f"{key}: MongoDB refused: {cause} {fix}") from None
