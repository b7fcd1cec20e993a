"""What `lmloom serve` records is a source that needs no settings."""

import gzip
import json
import os
import stat
from contextlib import contextmanager
from datetime import UTC, datetime

import pymongo
import pytest

import lmloom
from lmloom.base.processes import free_port
from lmloom.base.workspace import SPLITS, Workspace
from lmloom.catalog.prompting import system_prompt_in
from lmloom.data.recordings import new_id, recording_of
from lmloom.params.load import load
from tests import samples
from tests.projects import wait_until
from tests.servers import running_mongod

CALL = {"id": "c1", "type": "function", "function": {"name": "weigh", "arguments": '{"wool": 2}'}}
TOOLS = [{"type": "function", "function": {"name": "weigh", "parameters": {"$defs": {}, "$ref": "#/$defs/a"}}}]


class Log:
    def __init__(self, recording):
        self.recording = recording

    def say(self, *turns, good=None, correction=None, **more):
        *messages, reply = samples.chat(*turns)
        head = {"id": new_id(), "lmloom_conversation": 1, "model": "loom@1", "time": datetime.now(UTC)}
        self.recording.add({**head, "messages": messages, "reply": reply, "finish_reason": "stop", **more})
        if good is not None or correction:
            assert self.rate(head["id"], good, correction)
        return head["id"]

    def rate(self, identity, good=None, correction=None):
        turn = {"role": "assistant", "content": correction} if isinstance(correction, str) else correction
        feedback = {"id": identity, "lmloom_feedback": 1, "time": datetime.now(UTC), "good": bool(good)}
        return self.recording.rate(feedback | ({"correction": turn} if turn else {}))


@contextmanager
def recording_in(project, place):
    project.set({"serve.record": place, "sources.served": place})
    settings = load(project.root / "params.yaml")[0].serve.record
    with recording_of(settings, Workspace.at(project.root)) as recording:
        recording.create()
        yield Log(recording)


@pytest.fixture(params=["folder", pytest.param("mongo", marks=pytest.mark.slow)])
def log(request, project, monkeypatch):
    place = {"path": "served"}
    if request.param == "mongo":
        monkeypatch.setenv("MONGO_URI", request.getfixturevalue("mongo_uri"))
        place = {"mongo": {"database": "served", "collection": new_id()}}
    with recording_in(project, place) as opened:
        yield opened


@pytest.fixture
def files(project):
    with recording_in(project, {"path": "served"}) as opened:
        yield opened


def served(project):
    """Each record's turns, by its id."""
    records = project.stages("ingest").all_records()
    return {each["id"]: json.loads(each["messages"]) for each in records if each["source"] == "served"}


def answers(project):
    return {name: turns[-1]["content"] for name, turns in served(project).items()}


def test_good_and_corrected_answers_are_trained_and_the_last_feedback_counts(project, log):
    assert answers(project) == {}
    wanted = {log.say("Wool?", "Red.", good=True): "Red.", log.say("Silk?", "Red.", correction="Blue."): "Blue."}
    unrated = log.say("Flax?", "Grey.")
    log.say("Hemp?", "Pink.", good=False)
    log.say("Jute?", "It is a", good=True, finish_reason="length")
    log.say("Felt?", "", good=True)
    wanted[log.say("Lace?", "", correction="White.")] = "White."
    for at, (later, answer) in enumerate([((True,), "Mine."), ((False,), "Yours."), ((None, "Ours."), "Ours.")]):
        wanted[identity := log.say(f"Whose is {at}?", "Mine.", correction="Yours.")] = answer
        assert log.rate(identity, *later)
    assert not log.rate(new_id(), True)
    assert not log.rate("../../params.yaml", True)

    assert answers(project) == wanted
    counts = project.metrics("ingest")["sources"]["served"]
    assert (counts["read"], counts["filtered"], counts["rejected"]) == (10, 4, 0)
    assert answers(project.set({"sources.served.keep_unrated": True})) == wanted | {unrated: "Grey."}


def test_only_the_rated_turn_is_trained_with_its_tools_and_the_system_prompt_that_it_had(project, log):
    correction = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    identity = log.say("Hi.", "Hello.", "Weigh it.", "No.", correction=correction, tools=TOOLS, default_system="Weave.")
    call = CALL | {"function": {"name": "weigh", "arguments": {"wool": 2}}}
    assert served(project)[identity] == [
        {"role": "system", "content": "Weave."},
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Hello.", "weight": 0},
        {"role": "user", "content": "Weigh it."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    assert [json.loads(each["tools"]) for each in project.all_records() if each["tools"]] == [TOOLS]
    assert served(project.set({"sources.served.system": "Dye."}))[identity][0]["content"] == "Dye."


def test_no_client_takes_the_system_prompt_from_the_next_version(project, files):
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(40))
    for n in range(5):
        files.say(f"Wool of {n}?", "Red.", good=True)
        files.say(f"Silk of {n}?", "Red.", good=True, default_system="An earlier wording.")
    project.set({"sources.notes.system": "Weave."}).stages("ingest")
    assert "served" in {each["source"] for each in project.records("train")}
    assert system_prompt_in(Workspace.at(project.root)) == "Weave."


def test_a_conversation_keeps_its_split_through_feedback_later_turns_and_repeated_questions(project, files):
    def splits():
        project.stages("ingest")
        records = ((split, each) for split in SPLITS for each in project.records(split) if each["source"] == "served")
        return {(json.loads(each["messages"])[0]["content"], split) for split, each in records}

    questions = [f"What of {n}?" for n in range(40)]
    ids = [files.say(each, "Wool.", good=True) for each in questions]
    before = splits()
    assert (len(before), {split for _, split in before}) == (40, set(SPLITS))
    for question, identity in zip(questions, ids, strict=True):
        files.rate(identity, correction="Silk.")
        files.say(question, "Wool.", correction="Silk.")
        files.say(question, "Wool.", "Sure?", "Yes.", correction="No.")
    assert splits() == before


def test_a_table_of_feedback_joins_by_id_and_feedback_on_nothing_is_accounted_for(project, files):
    liked, corrected, gone = (files.say(f"What of {n}?", "Wool.") for n in range(3))
    files.rate(gone, correction="Lost.")
    (path,) = project.root.glob("served/conversations-*.jsonl")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if gone not in line))
    rows = ["id,good,correction", f"{liked},yes,", f"{corrected},,Silk.", f"{liked[:-1]},yes,"]
    rows += [f"{new_id()},,Of a day that was deleted." for _ in range(20)]
    (project.root / "served" / "a-review.csv").write_text("\n".join(rows))
    assert answers(project) == {liked: "Wool.", corrected: "Silk."}
    (rejected,) = project.rejected()
    assert rejected["location"] == "served/a-review.csv:4"
    assert "no recorded conversation with its `id`" in rejected["reason"]
    assert "no longer in the source" in project.messages("info")


def test_a_table_of_feedback_needs_no_column_that_the_conversations_have(project, files):
    identity = files.say("Wool?", "Red.", user="ann")
    (project.root / "served" / "review.csv").write_text(f"id,good,correction\n{identity},,Blue.\n")
    assert answers(project.set({"sources.served.fields.group": "user"})) == {identity: "Blue."}


def test_the_files_are_private_and_a_torn_line_costs_no_other(project, files):
    first = files.say("Wool?", "Red.", good=True)
    paths = sorted(project.root.glob("served/*.jsonl"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (paths[0].parent, *paths)] == [0o700, 0o600, 0o600]
    assert "*" in (project.root / "served" / ".gitignore").read_text().splitlines()
    with paths[1].open("a") as file:
        file.write('{"id":"chatcmpl-2')
    second = files.say("Silk?", "Red.", correction="Blue.")
    assert answers(project) == {first: "Red.", second: "Blue."}
    assert len(project.rejected()) == 1


def test_feedback_is_acknowledged_only_once_it_and_its_conversation_are_flushed(project, files, monkeypatch):
    identity, flushed = files.say("Wool?", "Red."), set()
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(((status := os.fstat(file)).st_ino, status.st_size)))
    assert files.rate(identity, True)
    paths = [project.root / "served", *project.root.glob("served/*.jsonl")]
    assert len(paths) == 3
    assert flushed == {(each.stat().st_ino, each.stat().st_size) for each in paths}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [[], ["--replSet", "loom"]], ids=["single", "replica set"])
def test_a_killed_mongodb_loses_no_feedback_that_was_acknowledged(project, tmp_path, monkeypatch, options):
    (folder := tmp_path / "db").mkdir()
    port, place = free_port(), {"mongo": {"database": "shop", "collection": "served"}}
    # A client that is closed waits this long for the killed server.
    monkeypatch.setenv("MONGO_URI", f"mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=2000")
    for kills in range(2 if options else 6):
        with running_mongod(folder, port, *options) as mongod:
            with pymongo.MongoClient("127.0.0.1", port, directConnection=True) as client:
                if options and not kills:
                    client.admin.command("replSetInitiate")
                wait_until(lambda: client.admin.command("hello")["isWritablePrimary"])
                assert client.shop.served.count_documents({"good": True}) == kills
            with recording_in(project, place) as log:
                log.say("Wool?", "Red.", good=True)
                mongod.kill()


def test_a_later_format_is_not_misread(project, files):
    files.say("Wool?", "Red.", good=True)
    files.say("Silk?", "Red.", good=True, lmloom_conversation=2)
    assert len(answers(project)) == 1
    assert "Upgrade lmloom" in project.rejected()[0]["reason"]


@pytest.mark.slow
def test_forgetting_takes_a_users_conversations_out_of_the_recording_rated_or_not(project, log):
    def recorded():
        return set(answers(project.set({"sources.served.keep_unrated": True})).values())

    ids = [log.say("Ann's wool?", "Red.", correction="Ann's is blue.", user="ann"), log.say("Ann?", "Yes.", user="ann")]
    others = [log.say("Silk?", "Fine.", good=True, user="bo"), log.say("Flax?", "Grey.")]
    assert len(recorded()) == 4
    plan = lmloom.forget(group="ann", project=project.root)
    assert plan.records == {"served": 2}
    assert "recorded conversations" in [each.kind for each in plan.copies]
    assert [log.rate(each, True) for each in ids + others] == [False, False, True, True]
    assert not any(b"Ann" in path.read_bytes() for path in project.root.glob("served/*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in project.root.glob("served/*.jsonl")} <= {0o600}
    assert "`served`" not in plan.notes[0]
    log.say("Back again?", "Yes.", good=True, user="ann")
    lmloom.forget(others[0], project=project.root)
    assert (log.rate(others[0], True), recorded()) == (False, {"Grey."})


@pytest.mark.slow
def test_forgetting_names_the_other_files_that_hold_a_conversations_id(project, files):
    anns, bos = (files.say(f"Wool for {user}?", "Red.", good=True, user=user) for user in ("ann", "bo"))
    folder, table = project.root / "served", f"id,good,correction\n{anns},,Blue.\n"
    (folder / "review.csv").write_text(table)
    (folder / "older.csv.gz").write_bytes(gzip.compress(table.encode() * 9))
    samples.write_jsonl(folder / "by-hand.jsonl", [{"id": anns, "good": False}])
    (folder / "other.csv").write_text(table.replace(anns, bos))
    plan = lmloom.forget(group="ann", project=project.set({"sources.served.fields.group": "user"}).root)
    named = {path.name for path in folder.iterdir() if any(path.name in note for note in plan.notes)}
    assert named == {"review.csv", "older.csv.gz", "by-hand.jsonl"}
    assert (files.rate(anns, True), answers(project)) == (False, {bos: "Blue."})
