import json
from datetime import datetime

import pymongo
import pytest
from bson import ObjectId

from lmloom.base.errors import TransientError, UserError
from tests import samples
from tests.servers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mongo")]


@pytest.fixture
def collection(mongo_uri, project, monkeypatch):
    monkeypatch.setenv("MONGO_URI", mongo_uri)
    query = {"rating": {"$gte": 4}, "at": {"$gte": {"$date": "2026-01-01T00:00:00Z"}}}
    source = {
        "mongo": {"database": "app", "collection": "chats", "query": query},
        "fields": {"messages": "thread.turns"},
    }
    project.set({"sources": {"support": source}, "model.max_length": 64})
    with pymongo.MongoClient(mongo_uri) as client:
        client.app.chats.drop()
        client.app.chats.insert_many(
            {
                "_id": n if n % 2 else ObjectId(f"{n:024x}"),
                "rating": 3 + n % 3,
                "at": datetime(2025 if n < 30 else 2026, 6, 1),
                "thread": {"turns": row["messages"]},
            }
            for n, row in enumerate(samples.chats(120))
        )
        yield client.app.chats


def splits(project):
    return {record["id"]: split for split in ("train", "validation", "test") for record in project.records(split)}


def test_a_query_is_trained_and_published_and_its_password_is_stored_nowhere(project, collection):
    project.stages()
    assert set(splits(project)) == {str(n) if n % 2 else f"{n:024x}" for n in range(30, 120) if n % 3}
    assert project.metrics("publish")["promoted"]
    assert not [path for path in project.root.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_the_snapshot_changes_with_the_collection_and_only_then(project, collection):
    def pinned():
        return (project.stages("snapshot").artifacts / "snapshot" / "ingest.json").read_text()

    seen = [pinned()]
    collection.update_one({"_id": 3}, {"$set": {"outside": "the query"}})
    assert pinned() == seen[0]
    collection.insert_one({"rating": 5, "at": datetime(2026, 7, 1)})
    seen.append(pinned())
    collection.update_one({"_id": 31}, {"$set": {"rating": 5}})
    seen.append(pinned())
    collection.delete_one({"_id": 31})
    assert len({*seen, pinned()}) == 4


def test_edited_documents_keep_their_split_and_ingest_reads_only_the_snapshot(project, collection):
    before = splits(project.stages("ingest"))
    collection.update_many({}, {"$set": {"thread.turns.1.content": "Edited."}})
    collection.update_one({"_id": 31}, {"$unset": {"thread": ""}})
    project.stages("snapshot")
    collection.delete_many({})
    del before["31"]
    assert splits(project.stages("ingest", start="ingest")) == before
    assert json.loads((project.artifacts / "records" / "rejected.jsonl").read_text())["location"] == "_id 31"


@pytest.mark.parametrize(
    ("uri", "change", "kind", "message"),
    [
        ("{uri}", {"collection": "chat"}, UserError, "Did you mean `chats`"),
        ("{uri}", {"query": {"rating": {"$more": 1}}}, UserError, "unknown operator"),
        ("{uri}", {"query": {"_id": {"$oid": "short"}}}, UserError, "Extended JSON"),
        ("", {}, UserError, "MONGO_URI is not set"),
        ("mongodb://loom:s3cret-wrong@127.0.0.1:{port}", {}, UserError, "Check the user, password"),
        ("mongodb://loom:s3cret@x@127.0.0.1:{port}", {}, UserError, "percent-encoded"),
        (
            "mongodb://loom:s3cret@127.0.0.1:{closed}/?serverSelectionTimeoutMS=100",
            {},
            TransientError,
            "cannot be read",
        ),
    ],
)
def test_only_a_lost_connection_is_worth_a_retry(
    project, collection, mongo_uri, monkeypatch, uri, change, kind, message
):
    monkeypatch.setenv(
        "MONGO_URI", uri.format(uri=mongo_uri, port=collection.database.client.address[1], closed=free_port())
    )
    project.set({f"sources.support.mongo.{key}": value for key, value in change.items()})
    with pytest.raises(kind, match=message) as failure:
        project.stages("snapshot")
    assert "s3cret" not in str(failure.value)
