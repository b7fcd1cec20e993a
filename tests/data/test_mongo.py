import json
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pymongo
import pytest
from bson import ObjectId
from dns import resolver
from pymongo.collection import Collection
from pymongo.database import Database

import lmloom
from lmloom.base.errors import TransientError, UserError
from lmloom.base.processes import free_port
from lmloom.data.sources.mongo import dump, server
from tests import samples
from tests.servers import running_mongod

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
        client.drop_database("app")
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


def pinned(project):
    return (project.stages("snapshot").artifacts / "snapshot" / "ingest.json").read_text()


def using(project, fields=None, **mongo):
    return project.set({"sources.support": {"mongo": {"database": "app", **mongo}, "fields": fields}})


def splits(project):
    return {record["id"]: split for split in ("train", "validation", "test") for record in project.records(split)}


def test_a_query_is_trained_and_published_and_its_password_is_stored_nowhere(project, collection, in_process):
    project.set({"evaluate.answers.max_new_tokens": 2}).stages()
    assert set(splits(project)) == {str(n) if n % 2 else f"{n:024x}" for n in range(30, 120) if n % 3}
    assert project.metrics("publish")["promoted"]
    assert not [path for path in project.root.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_the_snapshot_changes_with_the_collection_and_only_then(project, collection):
    seen = [pinned(project)]
    collection.update_one({"_id": 3}, {"$set": {"outside": "the query"}})
    assert pinned(project) == seen[0]
    collection.insert_one({"rating": 5, "at": datetime(2026, 7, 1)})
    seen.append(pinned(project))
    collection.update_one({"_id": 31}, {"$set": {"rating": 5}})
    seen.append(pinned(project))
    collection.delete_one({"_id": 31})
    assert len({*seen, pinned(project)}) == 4


def test_edited_documents_keep_their_split_and_ingest_reads_only_the_snapshot(project, collection):
    before = splits(project.stages("ingest"))
    collection.update_many({}, {"$set": {"thread.turns.1.content": "Edited."}})
    collection.update_one({"_id": 31}, {"$unset": {"thread": ""}})
    project.stages("snapshot")
    collection.delete_many({})
    del before["31"]
    assert splits(project.stages("ingest", start="ingest")) == before
    assert [row["location"] for row in project.rejected()] == ["_id 31"]


@pytest.mark.parametrize(
    ("uri", "change", "kind", "message"),
    [
        ("{uri}", {"collection": "chat"}, UserError, "Did you mean `chats`"),
        ("{uri}", {"query": {"rating": {"$more": 1}}}, UserError, "unknown operator"),
        ("{uri}", {"query": {"_id": {"$oid": "short"}}}, UserError, "Extended JSON"),
        ("{uri}", {"pipeline": [{"$projekt": {}}]}, UserError, "Check `pipeline`"),
        ("{uri}", {"window": {"field": "rating", "days": 1}}, UserError, "must hold dates"),
        ("{uri}", {"watermark": "updated"}, UserError, "has a field `updated`"),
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


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (resolver.LifetimeTimeout(timeout=20.0, errors=[]), TransientError, "DNS does not answer"),
        (resolver.NoNameservers(), TransientError, "DNS does not answer"),
        (resolver.NXDOMAIN(), UserError, "no SRV record for the host in MONGO_URI"),
    ],
)
def test_a_look_up_that_times_out_is_worth_a_retry_and_an_unknown_host_is_not(
    project, monkeypatch, fault, kind, message
):
    monkeypatch.setattr(resolver, "resolve", Mock(side_effect=fault))
    monkeypatch.setenv("MONGO_URI", "mongodb+srv://loom:s3cret@cluster.example.invalid/?connect=false")
    project.set({"sources": {"support": {"mongo": {"database": "app", "collection": "chats"}}}})
    with pytest.raises(kind, match=message) as failure:
        project.stages("snapshot")
    assert "s3cret" not in str(failure.value)


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("bad auth : Authentication failed.", "Check the user, password"),
        ("user is not allowed to do action [listCollections] on [app.]", "the user may read `database`"),
        ("$where is not allowed in this atlas tier", "Check `query`"),
    ],
)
def test_each_refusal_that_shares_atlas_code_gets_its_fix(project, collection, monkeypatch, words, fix):
    refusal = pymongo.errors.OperationFailure(words, 8000, {"errmsg": words, "codeName": "AtlasError"})
    monkeypatch.setattr(Database, "list_collections", Mock(side_effect=refusal))
    with pytest.raises(UserError, match=fix):
        project.stages("snapshot")


def test_a_server_that_refuses_disk_use_on_find_gives_the_same_dump(project, collection, monkeypatch):
    def as_documentdb(self, *arguments, **options):
        if "allow_disk_use" in options:
            raise pymongo.errors.OperationFailure("Field 'allowDiskUse' is currently not supported", 303)
        return find(self, *arguments, **options)

    find, usual = Collection.find, pinned(project)
    monkeypatch.setattr(Collection, "find", as_documentdb)
    assert pinned(project) == usual
    assert project.stages("ingest", start="ingest").metrics("ingest")["read"] == 60


def test_several_collections_and_a_view(project, collection):
    database = collection.database
    database.notes.insert_many([{"_id": 1, "text": "Wool"}, {"_id": 2, "text": 7}, {"_id": 3, "text": "x" * 2000}])
    database.create_collection("answers", viewOn="chats", pipeline=[{"$project": {"messages": "$thread.turns"}}])
    using(project, collection=["notes", "answers"]).set({"ingest.max_record_mb": 0.001}).stages("ingest")
    assert len(project.all_records()) == 121
    assert [row["location"] for row in project.rejected()] == ["notes _id 2", "notes _id 3"]


def test_a_pipeline_gives_the_same_bytes_whatever_order_the_server_answers_in(project, collection):
    pipeline = [
        {"$match": {"_id": {"$ne": {"$oid": f"{30:024x}"}}, "at": {"$gte": {"$date": "2026-01-01"}}}},
        {"$sample": {"size": 1000}},
        {"$unwind": "$thread.turns"},
        {"$project": {"_id": 0, "text": "$thread.turns.content"}},
    ]
    using(project, collection="chats", query={"rating": 3}, pipeline=pipeline)
    assert pinned(project) == pinned(project)
    assert project.stages("ingest").metrics("ingest")["read"] == 2 * 29


@pytest.mark.parametrize("stage", [{"$out": "copy"}, {"$facet": {"inner": [{"$merge": "copy"}]}}])
def test_a_pipeline_that_writes_is_refused(project, collection, stage):
    with pytest.raises(UserError, match="writes to the database"):
        using(project, collection="chats", pipeline=[stage]).stages("snapshot")
    assert collection.database.list_collection_names() == ["chats"]


def test_one_message_documents_become_conversations(project, collection):
    turns = [
        {"chat": {"id": n}, "at": at, "by": ("client", "agent")[at % 2], "body": f"{n}.{at}"}
        for at in (3, 0, 2, 1)
        for n in (1, "one", ObjectId(b"1" * 12))
    ]
    unordered = [{"chat": {"id": 2}, "at": at, "by": "agent", "body": "?"} for at in (1, None)]
    project.set({"ingest.max_rejected": 0.5})
    collection.database.turns.insert_many([*turns, *unordered, {"_id": "lost", "by": "agent", "body": "?"}])
    fields = {"role": "by", "content": "body", "roles": {"client": "user", "agent": "assistant"}}
    using(project, fields, collection="turns", group_by="chat.id", order_by="at").stages("ingest")
    assert {record["id"]: json.loads(record["messages"]) for record in project.all_records()} == {
        n: samples.chat(*(f"{n}.{at}" for at in range(4))) for n in ("1", "one", "31" * 12)
    }
    assert {row["location"]: row["reason"] for row in project.rejected()} == {
        "_id lost": "it has no `chat.id`",
        "_id 2": "one of its turns has no `at`, so the order of the turns is unknown",
    }
    with pytest.raises(UserError, match="turns has no `At`"):
        using(project, fields, collection="turns", query={"at": 0}, group_by="chat.id", order_by="At").stages("ingest")


@pytest.mark.parametrize("field", ["at", "_id"])
def test_a_window_holds_the_last_days(project, collection, field):
    moments = {days: datetime.now(UTC) - timedelta(days=days) for days in (0, 89, 92, 400)}
    rows = [{"_id": ObjectId.from_datetime(at), "at": at, "text": str(days)} for days, at in moments.items()]
    collection.database.notes.insert_many(rows)
    using(project, collection="notes", window={"field": field, "days": 90}).set({"split": {"test": 0, "validation": 0}})
    assert {record["text"] for record in project.stages("ingest").all_records()} == {"0", "89"}


def test_a_window_takes_conversations_whole(project, collection, monkeypatch):
    monkeypatch.setattr(server, "BATCH_CONVERSATIONS", 2)
    ages = {"old": (40, 39, 38, 37), "a": (40, 39, 2, 1), "b": (4, 3, 2, 1), "c": (40, 39, 38, 1)}
    turns = [
        {"chat": name, "at": datetime.now(UTC) - timedelta(days=age), **turn}
        for name, days in ages.items()
        for age, turn in zip(days, samples.chat(*(f"{name}{n}" for n in range(4))), strict=True)
    ]
    collection.database.turns.insert_many([*turns, {"at": datetime(2001, 1, 1), "content": "Of no chat"}])
    using(project, collection="turns", group_by="chat", order_by="at", window={"field": "at", "days": 7})
    assert {record["id"]: json.loads(record["messages"]) for record in project.stages("ingest").all_records()} == {
        name: samples.chat(*(f"{name}{n}" for n in range(4))) for name in "abc"
    }
    assert not project.rejected()


@pytest.mark.parametrize("name", ["turns", "view"])
@pytest.mark.parametrize("window", [None, {"field": "at", "days": 7}])
def test_a_collation_mixes_no_conversations_and_still_serves_the_query(project, collection, monkeypatch, name, window):
    monkeypatch.setattr(server, "BATCH_CONVERSATIONS", 2)
    collation = {"locale": "en", "strength": 1, "numericOrdering": True}
    ages = {"a1": 4, "A1": 8, "á1": 4, "a01": 40, "b": 4}
    collection.database.create_collection("view", viewOn="turns", collation=collation)
    collection.database.create_collection("turns", collation=collation).insert_many(
        {"chat": chat, "n": n, "at": datetime.now(UTC) - timedelta(days=age - n), "state": "Sent", **turn}
        for chat, age in ages.items()
        for n, turn in enumerate(samples.chat(*(f"{chat} {age} {n}" for n in range(4))))
    )
    using(project, collection=name, query={"state": "sent"}, group_by="chat", order_by="n", window=window)
    project.set({"split": {"test": 0, "validation": 0}, "sources.support.deduplicate": False}).stages("ingest")
    assert sorted((record["id"], json.loads(record["messages"])) for record in project.all_records()) == [
        (chat, samples.chat(*(f"{chat} {age} {n}" for n in range(4))))
        for chat, age in sorted(ages.items())
        if age < 40 or not window
    ]


def test_any_message_can_rule_its_conversation_out(project, collection):
    turns = [{"chat": name, **turn} for name in "ab" for turn in samples.chat(name, "Yes")]
    turns[-1]["private"] = True
    collection.database.turns.insert_many(turns)
    using(project, collection="turns", group_by="chat").set({"split": {"test": 0, "validation": 0}})
    project.set({"sources.support.filters": [{"field": "private", "not_equals": True}]})
    assert list(splits(project.stages("ingest"))) == ["a"]


@pytest.mark.parametrize("watermark", [None, "at"])
def test_a_dump_is_its_owners_alone_and_stays_only_while_it_is_needed(project, collection, watermark):
    def copies():
        return [path for path in project.root.rglob("*") if path.is_file() and b"Unused." in path.read_bytes()]

    collection.update_many({}, {"$set": {"note": "Unused."}})
    using(project, {"messages": "thread.turns"}, collection="chats", watermark=watermark).stages("snapshot")
    assert {path.stat().st_mode & 0o777 for path in copies()} == {0o600}
    records = project.stages("ingest", start="ingest").all_records()
    assert [path.relative_to(project.root).parts[0] for path in copies()] == ([".lmloom"] if watermark else [])
    assert project.stages("ingest", start="ingest").all_records() == records
    collection.delete_one({})
    with pytest.raises(UserError, match="has changed since the snapshot"):
        project.stages("ingest", start="ingest")


def test_a_watermark_does_not_hide_a_change_in_a_joined_collection(project, collection):
    using(project, collection="chats", watermark="at", pipeline=[{"$unionWith": "archive"}])
    before = pinned(project)
    collection.database.archive.insert_one({"text": "Wool"})
    assert pinned(project) != before


def test_a_watermark_spares_the_read_and_misses_only_an_edit_that_leaves_it_alone(project, collection):
    using(project, {"messages": "thread.turns"}, collection="chats", watermark="at")
    seen = [pinned(project)]
    collection.update_one({"_id": 1}, {"$set": {"thread.turns.1.content": "Unseen."}})
    assert pinned(project) == seen[0]
    assert "Unseen." not in str(project.stages("ingest").all_records())
    collection.update_one({"_id": 3}, {"$set": {"at": datetime(2026, 6, 1)}})
    seen.append(pinned(project))
    collection.update_one({"_id": 5}, {"$set": {"at": datetime(2026, 7, 1)}})
    seen.append(pinned(project))
    collection.delete_one({"_id": 7})
    assert len({*seen, pinned(project)}) == 4
    assert "Unseen." in str(project.stages("ingest").all_records())


def interrupting(monkeypatch, after, interrupt):
    """Calls `interrupt` once, when that many documents have been written."""
    written, as_json = [], dump._json

    def counted(document):
        written.append(document)
        if len(written) == after:
            interrupt()
        return as_json(document)

    monkeypatch.setattr(server, "BATCH_DOCUMENTS", 10)
    monkeypatch.setattr(dump, "_json", counted)
    return written


@pytest.mark.parametrize(
    ("change", "reads"), [({}, 120), ({"pipeline": [{"$unset": "at"}]}, 150), ({"group_by": "_id"}, 300)]
)
def test_a_lost_cursor_loses_and_repeats_no_document_of_any_id_type(project, collection, monkeypatch, change, reads):
    def kill_cursors():
        idle = collection.database.client.admin.aggregate([{"$currentOp": {"idleCursors": True}}])
        cursors = [each["cursor"]["cursorId"] for each in idle if each["type"] == "idleCursor"]
        assert collection.database.command("killCursors", "chats", cursors=cursors)["cursorsKilled"]

    unbroken = pinned(using(project, collection="chats", **change))
    written = interrupting(monkeypatch, 45 if "group_by" in change else 25, kill_cursors)  # Among the numbers.
    assert pinned(project) == unbroken
    assert len(written) == reads
    assert "Trying again" in project.warnings()


def test_a_server_that_restarts_in_mid_read_is_waited_for(project, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MONGO_URI", f"mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=300")
    project.set({"sources": {"support": {"mongo": {"database": "app", "collection": "notes"}}}})
    with ExitStack() as servers:
        first = servers.enter_context(running_mongod(tmp_path, port))
        restart = threading.Timer(1, lambda: servers.enter_context(running_mongod(tmp_path, port)))
        with pymongo.MongoClient("127.0.0.1", port, journal=True) as client:
            client.app.notes.insert_many(
                {"_id": n if n % 2 else str(n), **row} for n, row in enumerate(samples.texts(90))
            )
        interrupting(monkeypatch, 25, lambda: (first.kill(), first.wait(), restart.start()))
        try:
            project.stages("ingest")
        finally:
            restart.join()
    assert sorted(int(record["id"]) for record in project.all_records()) == list(range(90))
    assert "Trying again" in project.warnings()


def test_a_document_that_is_too_large_to_parse_is_forgotten_by_its_id(project, collection):
    collection.database.notes.insert_many(samples.texts(20))
    collection.database.by_id.insert_one({"_id": 7, "text": "wool " * 300_000})
    using(project, collection=["by_id", "notes"]).set({"ingest.max_record_mb": 1}).stages("ingest")
    assert [row["location"] for row in project.rejected()] == ["by_id _id 7"]
    assert lmloom.forget("7", project=project.root).records == {"support": 1}
    assert (project.stages("ingest").metrics("ingest")["filtered"], project.rejected()) == (1, [])
