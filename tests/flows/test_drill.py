"""The fault drill: one retraining, while everything around it fails. `scripts/drill` runs it."""

import threading
from contextlib import ExitStack, closing
from itertools import groupby

import pymongo
import pytest

import lmloom
from lmloom.base.processes import free_port
from tests import samples
from tests.flows.service import connect, up
from tests.projects import Project, wait_until
from tests.servers import S3Server, running_mongod

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
PASSWORD = "s3cret-shuttle"
SETTINGS = {
    "sources.notes": {"mongo": {"database": "app", "collection": "notes", "reconnect_seconds": 1}},
    "split": {"validation": 0.01, "test": 0.02},
    "model.dropout": 0.1,
    "train": {"max_steps": 300, "processes_per_node": 2, "checkpoint": {"steps": 20}},
    "stages": {stage: {"retries": 6} for stage in ("snapshot", "publish")},
}


def insert_until(done, collection):
    for number in range(5000, 10**9):
        collection.insert_many(samples.texts(1, start=number))
        if done.wait(0.2):
            return


def test_the_weights_are_those_of_an_undisturbed_run(project, gpt2, tmp_path, webhook, monkeypatch):
    for name in ("mongo", "s3"):
        (tmp_path / name).mkdir()
    port, s3 = free_port(), S3Server(tmp_path / "s3")
    mongod = tmp_path / "mongo", port, "--auth", "--setParameter", "enableTestCommands=1"
    uri = f"mongodb://loom:{PASSWORD}@127.0.0.1:{port}/?serverSelectionTimeoutMS=2000"
    with ExitStack() as stack:
        s3.start()
        stack.callback(s3.kill)
        s3.client().mkdir("loom")
        mongo = stack.enter_context(running_mongod(*mongod))
        with pymongo.MongoClient("127.0.0.1", port) as client:
            client.admin.command("createUser", "loom", pwd=PASSWORD, roles=["root"])
        client = stack.enter_context(closing(pymongo.MongoClient(uri, journal=True)))
        client.app.notes.insert_many(samples.texts(2500))
        with monkeypatch.context() as patch:
            patch.setenv("MONGO_URI", uri)
            calm = Project.create(tmp_path / "calm", gpt2).set(SETTINGS).stages("train")

        project.set({**SETTINGS, "registry": "s3://loom/models", "registry_s3.reconnect_seconds": 1})
        keys = {"AWS_ACCESS_KEY_ID": s3.KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET, "AWS_ENDPOINT_URL": s3.url}
        connect(project, webhook, MONGO_URI=uri, **keys)
        project.call("dvc", "remote", "add", "--default", "store", "s3://loom/cache")
        for name, value in {"access_key_id": s3.KEY, "secret_access_key": s3.SECRET, "endpointurl": s3.url}.items():
            project.call("dvc", "remote", "modify", "--local", "store", name, value)
        service = stack.enter_context(up(project))

        def wait_for(kind, stage, more=1):
            def count():
                return sum(event["stage"] == stage for event in run.events(kind))

            seen = count()
            wait_until(lambda: count() >= seen + more, 600)

        # MongoDB dies between two batches, and the webhook refuses the first message twice.
        webhook.failures = [500, 429]
        hang = {"failCommands": ["getMore"], "blockConnection": True, "blockTimeMS": 600_000}
        client.admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=hang)
        run = service.workspace(service.start())
        client.admin.command("waitForFailPoint", "failCommand", timesEntered=1, maxTimeMS=240_000)
        mongo.kill()
        wait_for("retrying", "snapshot")
        stack.enter_context(running_mongod(*mongod))

        # A rank is killed while documents arrive.
        wait_for("finished", "snapshot")
        done = threading.Event()
        (inserting := threading.Thread(target=insert_until, args=(done, client.app.notes))).start()
        stack.callback(inserting.join)
        stack.callback(done.set)
        wait_for("checkpoint", "train")
        service.family("lmloom.trainer.launch.worker")[-1].kill()
        wait_for("retrying", "train")

        # The worker is killed with all that it has started.
        wait_for("checkpoint", "train")
        service.kill_worker()

        # S3 is down during publish, and the webhook fails again.
        wait_for("started", "publish")
        s3.kill()
        webhook.failures = [429, 500]
        wait_for("retrying", "publish")
        s3.start()
        wait_until(lambda: len(service.ended()) == 2, 600)
        assert [each.state.name for each in service.ended()] == ["Crashed", "Completed"]
        assert client.app.notes.count_documents({}) > 2500

        for name, value in keys.items():
            monkeypatch.setenv(name, value)
        registry = lmloom.Registry(tmp_path, "s3://loom/models")
        assert (registry.pull("production", tmp_path / "pulled") / "model.safetensors").read_bytes() == calm.weights()
        assert registry.verify() == {"loom@1": []}
        assert run.steps() == calm.steps()
        stored = [s3.client().cat_file(path) for path in s3.client().find("loom")]

    told = [
        f"{title} {message['message'].partition(':')[0]}" if title.startswith("stage") else title
        for title, message in zip(webhook.titles(), webhook.messages, strict=True)
    ]
    assert [notice for notice, _ in groupby(told)] == [
        *("started", "stage retried snapshot", "stage retried train", "crashed"),
        *("started", "stage retried publish", "promoted", "finished"),
    ]
    assert webhook.heartbeats == 1
    assert "without `dvc p" not in run.warnings()

    # Prefect's database and logs are in the project too.
    files = [path for path in project.root.rglob("*") if path.is_file() and not path.is_symlink()]
    assert any(path.name == "prefect.db" for path in files)
    secrets = [each.encode() for each in (PASSWORD, webhook.TOKEN, s3.SECRET)]
    holders = {
        path.relative_to(project.root).as_posix() for path in files if any(map(path.read_bytes().count, secrets))
    }
    assert holders == {".env", ".dvc/config.local"}
    assert not any(map(b"".join([*stored, repr(webhook.messages).encode(), service.output().encode()]).count, secrets))
