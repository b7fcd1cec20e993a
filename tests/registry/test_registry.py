"""The registry on a folder and on a real S3 server."""

import json
import multiprocessing
import os
import signal
import sys
import uuid
from functools import partial
from pathlib import Path

import pytest

import lmloom
from lmloom import UserError
from lmloom.base.hashing import hash_file, hash_files
from lmloom.catalog.versions import require_loadable
from lmloom.registry import pointer
from lmloom.registry.versions import Damaged, Versions, identity_of
from tests.projects import Project
from tests.variants import variants

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3"), pytest.mark.preloaded]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["s3fs", "lmloom.api.registry", __name__])
S3_IF_EXHAUSTIVE = pytest.mark.parametrize("location", ["folder", *variants("s3")], indirect=True)
FIGURES = {"metrics": {"evaluate": {"perplexity": 2.0, "bits_per_byte": 1.0}}}


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path, monkeypatch):
    if request.param == "folder":
        (tmp_path / "registry").mkdir()
        return str(tmp_path / "registry")
    server, name = request.getfixturevalue("s3_server"), f"loom-{uuid.uuid4().hex[:8]}"
    server.client().mkdir(name)
    for variable, value in {
        "ACCESS_KEY_ID": server.KEY,
        "SECRET_ACCESS_KEY": server.SECRET,
        "ENDPOINT_URL": server.url,
    }.items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    return f"s3://{name}/team/models"


def on_s3_once(name, first, *others):
    """Parametrizes a test. In CI every case runs on a folder, and the first case also on S3."""
    cases = [("s3", first), *variants(*(("s3", each) for each in others))]
    cases += [("folder", each) for each in (first, *others)]
    return pytest.mark.parametrize(("location", name), cases, indirect=["location"])


def opened(location):
    return lmloom.Registry(Path(__file__).parent, location)


def stand_ins(folder, content, *, is_adapter=False):
    """A few small files for a model, and two for its records."""
    folder = Path(folder) / uuid.uuid4().hex
    folder.mkdir()
    for file, text in {
        "weights": content,
        "config": "{}",
        "records": "shared",
        "own": f"{content}'s",
        "empty": "",
    }.items():
        (folder / file).write_text(text)
    files = {f"model/{each}": (folder / each, hash_file(folder / each)) for each in ("weights", "config", "empty")}
    if is_adapter:
        files["model/adapter_config.json"] = files["model/config"]
    return files, {each: folder / each for each in ("records", "own")}


def publish(location, folder, content, name="loom", store=None, *, verdict=None, is_adapter=False, **lineage):
    """What the publish stage does to the registry."""
    versions = Versions(store or opened(location).store, name)
    files, inputs = stand_ins(folder, content, is_adapter=is_adapter)
    verdict = {"reason": "because", "promoted": True, **(verdict or {})}
    number = versions.reserve(identity_of({key: checksum for key, (_, checksum) in files.items()}))
    if number not in versions.numbers():
        versions.add(
            number,
            files,
            {"report.html": uuid.uuid4().hex.encode()},
            inputs,
            {**FIGURES, **lineage, "verdict": verdict},
        )
    versions.set_verdict(number, verdict)
    move = partial(pointer.publish, versions, number, "because", check=require_loadable)
    while verdict["promoted"] and not move(pointer.production(versions)):
        pass
    return number


def in_a_process(environment, function, *arguments):
    os.environ.update(environment)
    function(*arguments)


def started(function, *arguments):
    process = PROCESSES.Process(target=in_a_process, args=(dict(os.environ), function, *arguments))
    process.start()
    return process


def publish_until_killed(location, folder, name, moment):
    """It dies before its nth write: a request to S3, or a file's opening or renaming in the registry."""
    store, left = opened(location).store, [moment]

    def tick():
        left[0] -= 1
        if left[0] < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, arguments):
        if (
            event in ("open", "os.rename")
            and str(arguments[0]).startswith(location)
            and arguments[1] not in ("r", None)
        ):
            tick()

    if location.startswith("s3://"):
        call = (files := store._client._files)._call_s3

        async def counted(method, *arguments, **options):
            if method.startswith("put"):
                tick()
            return await call(method, *arguments, **options)

        files._call_s3, files.call_s3 = (
            counted,
            lambda *args, **more: sync(files.loop, counted, *args, **more),
        )
    else:
        sys.addaudithook(audit)
    from fsspec.asyn import sync

    publish(location, folder, "second", name, store)


@S3_IF_EXHAUSTIVE
def test_a_kill_at_any_point_leaves_no_half_version_and_a_retry_makes_no_second(location, tmp_path):
    registry, outcomes = opened(location), set()
    for moment in range(100):
        name = f"loom{moment}"
        publish(location, tmp_path, "first", name, registry.store)
        (process := started(publish_until_killed, location, tmp_path, name, moment)).join()
        numbers = [row["version"] for row in registry.versions(name)]
        outcomes.add((*numbers, registry.show(name)["version"]))
        assert not [fault for number in numbers for fault in registry.verify(f"{name}@{number}")[f"{name}@{number}"]]
        if "://" not in location:
            assert sorted(int(path.name) for path in Path(location, name, "versions").iterdir()) == numbers
        assert publish(location, tmp_path, "second", name, registry.store) == 2
        assert registry.verify(name) == {f"{name}@2": []}
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert moment >= 8
    assert outcomes == {(1, 1), (1, 2, 1), (1, 2, 2)}


def publish_many(location, folder, contents, barrier):
    store = opened(location).store
    store.names()
    barrier.wait()
    for content in contents:
        publish(location, folder, content, store=store)


def test_publishers_at_once_lose_nothing(location, tmp_path):
    barrier, contents = PROCESSES.Barrier(3), [["same", *(f"{each}{n}" for n in range(4))] for each in "abc"]
    for process in [started(publish_many, location, tmp_path, each, barrier) for each in contents]:
        process.join()
        assert process.exitcode == 0
    registry = opened(location)
    assert registry.verify() == {f"loom@{number}": [] for number in range(1, 14)}
    stored = {(registry.pull(number, tmp_path / str(number)) / "weights").read_text() for number in range(1, 14)}
    assert stored == {content for each in contents for content in each}
    assert {entry["version"] for entry in registry.show()["history"]} == set(range(1, 14))


def test_the_pointer_moves_only_from_where_it_was_seen(location, tmp_path):
    publish(location, tmp_path, "first")
    versions = opened(location).find(1)[0]
    seen = pointer.production(versions)
    publish(location, tmp_path, "second")
    publish(location, tmp_path, "third")
    assert not pointer.publish(versions, 2, "stale", seen, require_loadable)
    assert pointer.production(versions)["model_uri"] == f"{location}/loom/versions/3/model"


@on_s3_once("file", "versions/1/model/weights", "versions/1/report.html", "versions/1/manifest.json", "blob")
def test_one_flipped_byte_is_caught(location, tmp_path, file):
    publish(location, tmp_path, "first")
    publish(location, tmp_path, "second")
    registry = opened(location)
    key = f"loom/blobs/{registry.show(1)['inputs']['own']}" if file == "blob" else f"loom/{file}"
    content, tag = registry.store.read(key)
    at = content.index(b"2.0") if file.endswith("json") else 2
    assert registry.store.swap(key, content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], tag)
    faults = registry.verify()
    assert (key in faults["loom@1"][0], faults["loom@2"]) == (True, [])
    if file != "blob":
        for action in (lambda: registry.pull(1, tmp_path / "out"), registry.rollback, lambda: registry.promote(1)):
            with pytest.raises(Damaged, match="checksum"):
                action()
        assert not (tmp_path / "out").exists()
    assert [row["production"] for row in registry.versions()] == [False, True]


def test_deleting_spares_what_is_needed_and_frees_the_rest(location, tmp_path):
    registry = opened(location)
    for content in ("first", "second", "third"):
        publish(location, tmp_path, content)
    registry.pin(2)
    for number, message in {2: "is pinned", 3: "is in production", 4: "no version 4"}.items():
        with pytest.raises(UserError, match=message):
            registry.delete(number)
    registry.pin(2, False)
    assert (registry.delete(2), registry.delete(2), registry.rollback(), registry.delete("latest")) == (2, 2, 1, 3)
    assert sorted(registry.store.keys("loom/blobs")) == sorted(registry.show(1)["inputs"].values())
    assert {key.partition("/")[0] for key in registry.store.keys("loom/versions")} == {"1"}
    assert publish(location, tmp_path, "second") == 4
    assert registry.verify() == {"loom@1": [], "loom@4": []}


@pytest.mark.usefixtures("in_process")
@S3_IF_EXHAUSTIVE
def test_a_run_publishes_and_every_command_works(location, project, tmp_path):
    def models(*arguments, status=0, folder=project):
        return folder.call("lmloom", "models", *arguments, status=status)

    project.set({"registry": location, "train.max_steps": 3, "publish.promote": "always"})
    assert not [finding for finding in lmloom.check(project.root) if finding.error]
    project.stages().set({"model.base": "registry:loom"}).stages()
    assert [(row["version"], row["production"]) for row in json.loads(models("list", "--json"))] == [
        (1, False),
        (2, True),
    ]
    assert "Version 1 is in production again. Runs now promote nothing" in models("rollback", "--reason", "it rambles")
    assert "rollback to 1: it rambles" in models("show", "2")
    elsewhere = Project(tmp_path)
    models("pull", "latest", "copy", "--registry", location, folder=elsewhere)
    assert hash_files(tmp_path / "copy" / "model") == hash_files(project.artifacts / "model")
    assert lmloom.load("loom@2", project=tmp_path, registry=location)[1].eos_token == "<|endoftext|>"
    assert lmloom.reproduce(2, project=project.root)["identical"]
    if "://" not in location:
        assert "is pinned" in models("pin", "1")
        assert "is in production" in models("promote", "2")
        assert "production" in models("list").splitlines()[2]
        assert "is pinned" in models("delete", "1", status=2)
        Path(location, "loom/versions/2/model/config.json").unlink()
        assert "config.json is missing" in models("verify", status=1)
