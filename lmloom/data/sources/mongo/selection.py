"""What is asked of one collection: the query, the window and the pipeline, and the watermark's probe."""

import json
import re
from datetime import UTC, datetime, time, timedelta
from typing import Any

from bson import ObjectId, json_util
from bson.errors import BSONError

from lmloom.base.errors import UserError, first_line
from lmloom.params.sources import MongoSettings, WindowSettings

_JOIN = re.compile(r'"\$(lookup|graphLookup|unionWith)":')


def value_at(document: Any, path: str) -> Any:
    """Returns the value at a dotted path as the server does, so letter case counts."""
    for name in path.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def match_of(key: str, mongo: MongoSettings, collection: Any) -> dict[str, Any]:
    query = from_extended_json(f"{key}.query", mongo.query)
    if mongo.window is None:
        return query
    return {"$and": [query, _window(key, mongo.window, collection)]}


def from_extended_json(key: str, value: Any) -> Any:
    """Converts Extended JSON to BSON's types. A date that is a bare day, or has no time zone, is in UTC."""

    def convert(pairs: dict[str, Any]) -> Any:
        if list(pairs) == ["$date"] and isinstance(pairs["$date"], str):
            return datetime.fromisoformat(pairs["$date"])
        if "$regex" in pairs and not pairs.keys() <= {"$regex", "$options"}:  # Its neighbours would be lost.
            return pairs
        return json_util.object_hook(pairs)

    try:
        return json.loads(json.dumps(value), object_hook=convert)
    except (BSONError, ValueError, TypeError, LookupError) as error:
        raise UserError(
            f"{key} is not valid Extended JSON: {first_line(error)} A date is "
            '{$date: "2026-01-31T00:00:00Z"}, and an id is {$oid: "<24 hex digits>"}.'
        ) from None


def _window(key: str, window: WindowSettings, collection: Any) -> dict[str, Any]:
    """Builds the window's query. It starts at midnight, so that the runs of one day see the same documents."""
    start = datetime.combine(datetime.now(UTC).date() - timedelta(days=window.days), time(), UTC)
    example = value_at(collection.find_one({window.field: {"$ne": None}}, [window.field]), window.field)
    if not isinstance(example, datetime | ObjectId) and collection.find_one({}, ["_id"]):
        found = "no document has it" if example is None else f"it holds a value of type {type(example).__name__}"
        raise UserError(
            f"{key}.window.field: `{window.field}` must hold dates or ObjectIds, but in `{collection.name}` {found}. "
            "Name another field, or convert this one with `$toDate` in a view."
        )
    oldest_id = ObjectId.from_datetime(max(start, datetime(1970, 1, 1, tzinfo=UTC)))
    return {"$or": [{window.field: {"$gte": start}}, {window.field: {"$gte": oldest_id}}]}


def watermark_state(key: str, mongo: MongoSettings, collection: Any, match: dict[str, Any]) -> list[Any] | None:
    """Returns figures that change when the result does, or None if only reading the result can tell."""
    if not mongo.watermark:
        return None
    state = _probe(key, mongo.watermark, collection, match)
    if mongo.window and mongo.group_by:  # A conversation's start can lie before the window.
        state += _probe(key, mongo.watermark, collection, from_extended_json(f"{key}.query", mongo.query))
    return None if _JOIN.search(json.dumps(mongo.pipeline)) else state


def _probe(key: str, field: str, collection: Any, match: dict[str, Any]) -> list[Any]:
    """Returns the count, the highest watermark and how many documents share it. An index makes this quick."""
    count = collection.count_documents(match)
    highest = value_at(collection.find_one(match, [field], sort=[(field, -1)]), field)
    if count and highest is None:
        raise UserError(f"{key}.watermark: no document of `{collection.name}` has a field `{field}`. Check the name.")
    return [count, json_util.dumps(highest), collection.count_documents({"$and": [match, {field: {"$eq": highest}}]})]
