"""Checkpoints and travelling files in `cluster.storage`, without Ray."""

import pickle
import shutil
import threading
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import lmloom
from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.events import Events
from lmloom.base.workspace import Workspace
from lmloom.cli.forget import forget as forget_command
from lmloom.cluster import files, parcels
from lmloom.cluster.cache import Cache
from lmloom.flows import handover
from lmloom.operations import bucket_checkpoints, run_records
from lmloom.params.load import dump, load
from lmloom.storage import project_store
from lmloom.storage.checkpoints import BucketRun
from lmloom.storage.s3_store import S3Store
from lmloom.stored import run_state
from lmloom.stored.run_state import RunState
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.launch.workload import Workload
from lmloom.trainer.logging.run_log import RunLog
from tests.cluster.hosts import keys_for
from tests.projects import Project, wait_until

_BUCKETS = count()
EVERY_OTHER_STEP = {"train.checkpoint": {"steps": 2, "keep": 1}, "train.validation.keep_best": False}


@pytest.fixture
def store(project, s3_server, monkeypatch):
    for name, value in keys_for(s3_server).items():
        monkeypatch.setenv(name, value)
    s3_server.client().mkdir(bucket := f"work-{next(_BUCKETS)}")
    project.set({"cluster.storage": f"s3://{bucket}/loom", **EVERY_OTHER_STEP})
    return project_store(Workspace.home(project.root))


def elsewhere(project, name, settings=None):
    """The same project on an empty disk."""
    without = shutil.ignore_patterns(".lmloom", "artifacts", "registry", "runs")
    return Project(shutil.copytree(project.root, project.root.with_name(name), ignore=without)).set(settings)


def crashed(project, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(LmloomError, match="ZeroDivisionError"):
        patch.setattr(RunLog, "step", lambda self, history, total: 1 / (step - history.step))
        project.stages("train")
    return project


def steps_in(store):
    return sorted({key.split("/")[1] for key in store.keys("checkpoints") if key.count("/") > 1})


def test_a_run_and_its_checkpoints_outlive_their_disk(project, store, in_process):
    alone = elsewhere(project, "alone", {"cluster": None}).stages("train")
    crashed(project, 5)
    assert steps_in(store) == ["step-000000004"]

    second = elsewhere(project, "second").stages("train")
    assert second.metrics("train")["resumed_from_step"] == 4
    assert (second.weights(), second.steps()) == (alone.weights(), alone.steps())
    assert steps_in(store) == ["step-000000006"]

    third = elsewhere(project, "third", {"train.max_steps": 8, "train.checkpoint.keep_runs": 0})
    (listed,) = lmloom.checkpoints(third.root)
    assert (listed.step, listed.is_finished, listed.folder.exists()) == (6, True, False)
    third.set({"train.resume_from": str(listed.folder.relative_to(third.root))}).stages("train")
    assert third.metrics("train")["resumed_from_step"] == 6
    assert third.steps()[:6] == alone.steps()
    assert steps_in(store) == ["step-000000006"]  # Its own run has gone, and the run that it started from is needed.

    # The first disk still has step 4, but the run has finished since. So training starts anew, beside the needed run.
    assert project.stages("train", "train").metrics("train")["resumed_from_step"] == 0
    assert [run.name.partition("-")[2] for run in BucketRun.all_in(store)] == ["", "1"]


def test_a_run_that_began_without_the_bucket_moves_there_with_its_best_step(project, store, in_process):
    storage = store.uri()
    rising = {"train.learning_rate": 1.0, "train.validation": {"steps": 1, "keep_best": True}}
    alone = elsewhere(project.set(rising), "alone", {"cluster": None}).stages("train")
    assert alone.metrics("train")["exported_step"] < 4
    crashed(project.set({"cluster": None}), 5)
    assert steps_in(store) == []
    crashed(project.set({"cluster.storage": storage}), 5)
    second = elsewhere(project, "second").stages("train")
    assert second.metrics("train")["resumed_from_step"] == 4
    assert second.weights() == alone.weights()


def test_training_goes_on_during_an_upload_and_a_failed_upload_shows_nowhere(project, store, in_process, monkeypatch):
    upload, steps = S3Store.upload, []
    monkeypatch.setattr(RunLog, "step", lambda self, history, total: steps.append(history.step))

    def slow_then_failing(self, key, path):
        if "step-000000002" in key:
            wait_until(lambda: 4 in steps, 60)
        if "step-000000004" in key and key.endswith("progress.json"):
            raise TransientError("The bucket is down.")
        upload(self, key, path)

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="The bucket is down"):
        patch.setattr(S3Store, "upload", slow_then_failing)
        project.stages("train")
    assert steps_in(store) == ["step-000000002", "step-000000004"]
    assert [each.step for each in lmloom.checkpoints(project.root)] == [2]

    (run,) = BucketRun.all_in(store)
    assert [folder.name for folder in run.folders(project.root)] == ["step-000000002"]
    store.remove(next(f"checkpoints/{key}" for key in store.keys("checkpoints") if "002/" in key and "state-" in key))
    second = elsewhere(project, "second").stages("train")
    assert f"{run.uri}/step-000000002 is incomplete" in second.warnings()
    assert (second.metrics("train")["resumed_from_step"], steps_in(store)) == (0, ["step-000000006"])


def test_each_file_of_a_checkpoint_that_moves_is_a_sign_of_life(store, tmp_path, monkeypatch):
    run, folder = BucketRun(store, "key").opened("id", {}, ""), tmp_path / "step-000000001"
    folder.mkdir()
    (state := folder / "state-0.pt").write_text("weights")
    (folder / "checkpoint.json").write_text('{"format_version": 1, "origin": {}, "sizes": {"state-0.pt": 7}}')
    monitor, now = heartbeat.Monitor(tmp_path, None), [0]
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with (tmp_path / "0.heartbeat").open("wb") as file:
        monkeypatch.setattr(heartbeat, "_files", [file.fileno()])
        heartbeat.beat(heartbeat.WRITING)
        for move in (
            lambda: run.send(folder, 0, [state]),
            lambda: run.commit(folder, folder, [state.name]),
            lambda: run.fetch(tmp_path / "other" / folder.name),
        ):
            assert monitor.phases() == {heartbeat.WRITING}
            now[0] += 3600
            assert monitor.is_stalled()
            move()
            assert not monitor.is_stalled()


def test_a_second_run_waits_for_a_living_one_and_ranks_given_up_for_dead_cannot_write(store, tmp_path, monkeypatch):
    monkeypatch.setattr("lmloom.storage.leases.RENEW_SECONDS", 0.2)
    heard, ids = [], []
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1" / "checkpoint.json").write_text("{}")

    def claim(name):
        events = Events("train", lambda event: heard.append(event["message"]))
        return bucket_checkpoints.claimed(Workspace.home(tmp_path / name), "key", events, store, {})

    def second():
        with claim("second") as (_, run_id, _):
            ids.append(run_id)

    with pytest.raises(KeyboardInterrupt), claim("first") as (_, run_id, run):
        dead = run.next_attempt(pytest.fail)
        run.next_attempt(pytest.fail)
        with pytest.raises(UserError, match="has taken over"):
            dead.commit(tmp_path / "step-1", tmp_path / "step-1", ())
        assert run.folders(tmp_path) == []
        (waiting := threading.Thread(target=second)).start()
        wait_until(lambda: heard)
        assert "Another run is training the same model" in heard[0] and not ids
        raise KeyboardInterrupt
    waiting.join()
    assert ids == [run_id]
    with pytest.raises(UserError, match="has taken over"):
        run.next_attempt(pytest.fail)


@pytest.mark.parametrize(("flow_run", "state"), [("first", "finished"), ("second", "finished"), ("second", "crashed")])
def test_a_machine_that_comes_back_learns_what_became_of_its_retraining(project, store, flow_run, state):
    params = load(project.root / "params.yaml")[0]
    own, other = (Workspace(root / "runs/night", root) for root in (project.root, elsewhere(project, "other").root))
    dead = RunState("first", 1, None, "series", "", "crashed", started=1)
    later = RunState(flow_run, 1 + (flow_run == "first"), None, "series", "", state, crashes=2, started=2)
    for workspace, entry in ((own, dead), (other, later)):
        assert not handover.is_overtaken(params, project.root, dead)
        workspace.mark()
        run_state.write(workspace, entry)
        run_records.save(store, workspace)

    handover.report_death(own, dead)
    assert handover.is_overtaken(params, project.root, dead)
    with handover.taking_part(params, Workspace.home(project.root), RunState("third", 1, None, "series", ""), print):
        assert run_state.read(own) == (later if state == "crashed" else dead)


def test_a_file_travels_once_and_a_node_keeps_only_what_the_bucket_has(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    for name in ("model/config.json", "model/notes/private.txt", "tokens/train/a.npy", "tokens/.hidden"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    reads, output = (tmp_path / "model", tmp_path / "tokens"), tmp_path / "out"
    work = [tmp_path / "tokens" / "train", output / "logs", tmp_path / "other"]
    workload = Workload(work=work, processes=1, folder=output, log=output / "log", reads=reads, output=output)

    def launch():
        parcel, cache = parcels.packed(workload, store, {}), Cache(store)
        with cache.launching():
            fetched = cache.fill(parcel.inputs)
            assert pickle.loads(parcel.workload).work == [
                Path("inputs/1/tokens/train"),
                Path("artifacts/logs"),
                work[2],
            ]
            return fetched, {name: (cache.folder / name).read_text() for name in parcel.inputs}

    def cached():
        return sorted(path.read_text() for path in (tmp_path / "node").rglob("[!.]*") if path.is_file())

    sent = {"inputs/0/model/config.json": "model/config.json", "inputs/1/tokens/train/a.npy": "tokens/train/a.npy"}
    assert launch() == (35, sent)
    between = time.time()
    (tmp_path / "tokens/train/a.npy").write_text("new")
    uploaded, upload = [], S3Store.upload
    monkeypatch.setattr(S3Store, "upload", lambda *given: uploaded.append(given[2].name) or upload(*given))
    assert (launch()[0], launch()[0], uploaded) == (3, 0, ["a.npy"])

    for key in files.unused(store, between):
        store.remove(key)
    Cache(store).sweep()
    assert cached() == ["model/config.json", "new"]

    shutil.rmtree(tmp_path / "node")
    store.write(f"files/content/{min(files.stored(store))}", b"damaged")
    with pytest.raises(TransientError, match="was damaged"):
        launch()
    assert launch()[1] == sent | {"inputs/1/tokens/train/a.npy": "new"}


def test_a_link_among_a_nodes_outputs_does_not_break_its_cache(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    with (cache := Cache(store)).launching():
        (cache.folder / "run.log").write_text("a log")
        (cache.folder / "debug.log").symlink_to("run.log")
        cache.keep(cache.folder, listing := files.send(store, files.files_in(cache.folder)))
    (kept,) = tmp_path.glob("node/lmloom/*/files/*")
    assert kept.read_text() == "a log"

    kept.unlink()
    kept.symlink_to("run.log")
    with (cache := Cache(store)).launching():
        cache.sweep()
        assert cache.fill(listing) == len("a log")


def test_cleaning_and_forgetting_refuse_while_another_disk_trains_without_a_flow(project, store, tmp_path, monkeypatch):
    monkeypatch.setattr("lmloom.storage.leases.RENEW_SECONDS", 0.2)
    with bucket_checkpoints.claimed(Workspace.home(tmp_path / "other"), "key", Events("train", print), store, {}):
        for command in (lambda: lmloom.clean(project.root), lambda: lmloom.forget("1", project=project.root)):
            with pytest.raises(UserError, match="A run is in progress on"):
                command()
    run_records.require_idle(store, "")
    assert store.keys("checkpoints") == ["key/run.json"]


def test_a_trials_results_stay_in_the_bucket_for_the_days_of_retention(project, store):
    (trial := Workspace(project.root / "runs/sweep-trial-1", project.root)).mark()
    stage = {"outs": [{"path": "artifacts/metrics/train.json", "md5": "ab12"}]}
    (trial.root / "dvc.lock").write_text(dump({"stages": {"train": stage}}))
    store.write("stage-cache/files/md5/ab/12", b"{}")
    store.write("stage-cache/runs/cd/cd34/ef56", dump(stage).encode())
    handover.report(load(project.root / "params.yaml")[0], trial, with_snapshot=True)  # As after each push.

    other = elsewhere(project, "other")
    assert lmloom.clean(other.root) == []
    assert len(store.keys("stage-cache")) == 2
    lmloom.clean(other.set({"retention.days": 0}).root)
    assert store.keys("stage-cache") == store.keys("runs") == []


@pytest.mark.parametrize("command", ["clean", "forget"])
def test_cleaning_and_forgetting_reach_the_bucket_from_another_disk(project, store, in_process, command):
    record = crashed(project, 3).records("train")[0]["id"]
    files.send(store, files.files_in(project.artifacts / "tokens"))
    store.write("checkpoints/half-removed/step-000000001/attempt/state-0.pt", b"weights")
    other = elsewhere(project, "other")
    if command == "clean":
        removed = [each.name for each in lmloom.clean(other.root)]
        assert removed == [store.uri("checkpoints/half-removed")]
        assert steps_in(store) == ["step-000000002"] and files.stored(store)
        lmloom.clean(other.set({"retention.days": 0}).root)
    else:
        lmloom.forget(record, project=other.root, dry_run=True)
        assert len(steps_in(store)) == 2
        lmloom.forget(record, project=other.root)
    assert store.keys("checkpoints") == store.keys("files") == []


def test_forgetting_says_that_the_copies_stay_on_nodes_that_it_has_not_reached(project, store, monkeypatch, capsys):
    def refuse():
        raise UserError("Ray is not installed.")

    monkeypatch.setattr("lmloom.operations.forgetting.cluster.require_ray", refuse)
    monkeypatch.chdir(project.set({"cluster.ray": "auto"}).root)
    result = lmloom.forget("1", force=True)
    assert result.is_done and "files on the nodes" not in {each.kind for each in result.copies}
    assert "NOT removed. Ray is not installed." in result.notes[-1]
    forget_command(["1"], force=True, yes=True)
    assert result.notes[-1] in capsys.readouterr().out
