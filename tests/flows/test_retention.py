"""What `lmloom clean` removes and what it spares, on a real DVC cache."""

import itertools
import json
import os
import shutil
import time
from contextlib import suppress

import pytest

import lmloom
from lmloom.base import atomic
from lmloom.base.hashing import hash_value
from lmloom.base.locks import shared
from lmloom.base.workspace import Workspace
from lmloom.flows.dvc import cache as dvc_cache, commands as dvc
from lmloom.flows.workspace import check_run
from lmloom.operations import checkpoint_folders, cleanup
from lmloom.params.load import load
from lmloom.stored import run_state
from tests import samples
from tests.projects import Project
from tests.registry.test_registry import publish

pytestmark = pytest.mark.preloaded
DECLINED = {"promoted": False}


@pytest.fixture
def shelf(project, tmp_path, monkeypatch):
    """Stores stand-in versions in the project's registry. DVC's cache is left out."""
    monkeypatch.setattr(dvc, "unused", lambda *arguments: [])
    contents = map(str, itertools.count())
    return lambda *name, **more: publish(str(project.root / "registry"), tmp_path, next(contents), *name, **more)


def kept(project, name="loom"):
    lmloom.clean(project.root)
    assert lmloom.clean(project.root) == []
    return [row["version"] for row in lmloom.Registry(project.root).versions(name)]


def made_from(reference):
    return {"base": {"reference": reference}}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def aged(folder):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (0, time.time() - 31 * 86_400), follow_symlinks=False)


def workspace(project, name, params="{}"):
    root = project.root / "runs" / name
    for file, text in {"workspace.json": "", "params.yaml": params, "artifacts/model/model.safetensors": "w"}.items():
        write(root / file, text)
    return root


def checkpoint(project, name, base=None):
    step = project.root / ".lmloom" / "checkpoints" / name / "step-000000001"
    write(step / "state-0.pt", "w")
    index = {"format_version": 1, "origin": {"base": base}, "sizes": {"state-0.pt": 1}}
    write(step / "checkpoint.json", json.dumps(index))
    for file in ("run-id", "finished"):
        write(step.parent / file, "")
    return step


def test_experiments_push_out_neither_rollback_targets_nor_what_waits_for_a_person(project, shelf):
    for verdict in [None] * 4 + [DECLINED, {**DECLINED, "held": True}] + [DECLINED] * 12:
        shelf(verdict=verdict)
    assert kept(project) == [1, 2, 3, 4, 6, *range(9, 19)]
    assert kept(project.set({"retention.versions": 1})) == [2, 3, 4, 6, 18]
    registry = lmloom.Registry(project.root)
    assert [row["held"] for row in registry.versions()] == [False, False, False, True, False]
    assert (registry.rollback(), registry.rollback()) == (3, 2)


def test_a_version_stays_however_it_is_named(project, shelf):
    for _ in range(14):
        shelf(verdict=DECLINED)
    versions = project.root / "registry" / "loom" / "versions"
    (project.root / "current").symlink_to(versions / "3" / "model")
    (project.root / "links").mkdir()
    (project.root / "links" / "weights").symlink_to(versions / "4" / "model" / "weights")
    lmloom.Registry(project.root).pin(5)
    workspace(project, "a", "model: {base: current}\ntokenize: {tokenizer: 'registry:loom@6'}")
    workspace(project, "b", "model: {base: links")
    pinned = {"format_version": 1, **made_from("registry:loom@7")}
    write(workspace(project, "c") / "artifacts/snapshot/publish.json", json.dumps(pinned))
    write(project.root / "other.yaml", f"model: {{weights: {versions}/8/model/weights}}")
    step = checkpoint(project, "a", {"reference": "registry:loom@9"})
    aged(workspace(project, "gone", "model: {base: 'registry:loom@10'}"))
    project.set({"model.base": "./runs/../registry/loom/versions/2/model/", "train.resume_from": str(step)})
    assert kept(project.set({"retention.versions": 1})) == [*range(2, 10), 14]


def test_a_snapshot_that_cannot_be_read_costs_no_version(project, shelf):
    for _ in range(3):
        shelf(verdict=DECLINED)
    (workspace(project, "a") / "artifacts/snapshot/publish.json").mkdir(parents=True)  # Root can read any file.
    with pytest.raises(OSError, match=r"publish\.json"):
        lmloom.clean(project.set({"retention.versions": 1}).root)
    assert len(lmloom.Registry(project.root).versions()) == 3


def test_what_another_models_versions_were_made_from_stays(project, shelf):
    for more in ({}, {}, {"is_adapter": True, "adapter_base": "registry:loom@2"}, {}, {}, {}, {}, {}):
        shelf(verdict=DECLINED, **more)
    files = lmloom.Registry(project.root).show(6)["files"]
    by_content = hash_value({name.removeprefix("model/"): files[name] for name in files if name.startswith("model/")})
    shelf("other", **made_from("registry:loom@3"))
    shelf("other", tokenizer={"model": {"reference": "registry:loom@4"}})
    shelf("other", **made_from("../shared/registry/loom/versions/5/model"))
    shelf("other", base={"reference": "a-link-in-its-project", "sha256": by_content})
    assert kept(project.set({"retention.versions": 1})) == [2, 3, 4, 5, 6, 8]
    registry = lmloom.Registry(project.root)
    for number, message in {
        2: "base model that the adapter of loom@3",
        3: "was used to make other@1",
        4: "other@2",
    }.items():
        with pytest.raises(lmloom.UserError, match=message):
            registry.delete(number)
    with pytest.raises(lmloom.UserError, match="base model that the adapter"):
        registry.delete(2, force=True)
    project.set({"tokenize.tokenizer": "registry:loom@8"})
    with pytest.raises(lmloom.UserError, match=r"is named in params\.yaml"):
        registry.delete(8)
    assert (registry.delete(4, force=True), registry.delete(8, force=True)) == (4, 8)


@pytest.mark.parametrize("names", [["loom"], ["loom", "other"]])
@pytest.mark.slow
def test_a_chain_of_retrainings_stays_bounded(project, shelf, names):
    """Each night starts from the last night's model, which with two models is the other's."""
    start, counts = {}, []
    project.set({"retention.versions": 3})
    for night in range(10 * len(names)):
        name = names[night % len(names)]
        start = made_from(f"registry:{name}@{shelf(name, **start)}")
        lmloom.clean(project.set({"name": name}).root)
        counts.append(len(list(project.root.glob("registry/*/versions/*"))))
    assert counts[-1] == max(counts) <= 4 * len(names)
    assert len(list(project.root.glob("registry/*/blobs/*"))) == counts[-1] + len(names)
    assert kept(project.set({"name": "loom"}))[-3:] == [8, 9, 10]


def test_a_users_own_files_stay_and_lmlooms_go(project, shelf, tmp_path):
    for _ in range(3):
        shelf(verdict=DECLINED)
    versions, run, step = project.root / "registry/loom/versions", workspace(project, "old"), checkpoint(project, "a")
    shutil.move(versions / "2", tmp_path / "archive")
    (versions / "2").symlink_to(tmp_path / "archive")
    mine = [versions / "1/notes.md", versions / "1/model/model.gguf", step / "notes.md", step.parent / "notes.md"]
    mine += [run / each for each in ("notes.md", "artifacts/plot.png", "artifacts/model/model.gguf")]
    mine = set(map(write, mine))
    aged(run)
    aged(step.parent)
    assert kept(project.set({"retention.versions": 1})) == [2, 3]
    assert {path for top in (run, versions / "1", step.parent) for path in top.rglob("*") if path.is_file()} == mine
    lmloom.Registry(project.root).delete(2)
    assert (tmp_path / "archive" / "model" / "weights").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("in_process", "shelf")
def test_every_file_that_a_run_writes_is_known_as_lmlooms(project):
    run = project.root / "runs" / "old"
    write(run / "workspace.json", json.dumps({"format_version": 1, "project": "../.."}))
    shutil.copy(project.root / "params.yaml", run)
    Project(run).set({"model.lora.r": 2, "train.max_steps": 1}).stages()
    aged(project.root)
    lmloom.clean(project.root)
    assert [*project.root.glob("runs/**/*"), *project.root.glob(".lmloom/checkpoints/**/*")] == []


def test_checkpoints_and_workspaces_stay_while_something_names_them(project, shelf):
    steps = {name: checkpoint(project, name) for name in ("resumed", "of-a-run", "unnamed")}
    (project.root / "link").symlink_to(workspace(project, "linked") / "artifacts" / "model")
    workspace(project, "chained", f"train: {{resume_from: {steps['of-a-run']}}}")
    write(project.root / "runs/linked/params.yaml", "model: {base: runs/./chained/artifacts/model}")
    shelf(is_adapter=True, adapter_base=str(workspace(project, "under-an-adapter") / "artifacts" / "model"))
    workspace(project, "unnamed")
    aged(project.root)
    project.set({"train.resume_from": str(steps["resumed"].relative_to(project.root)), "model.base": "link"})
    assert [each.name for each in lmloom.clean(project.root)] == [".lmloom/checkpoints/unnamed", "runs/unnamed"]

    home = Workspace.home(project.root)
    checkpoint(project, "unnamed")
    checkpoint_folders.prune(home, 0)
    with checkpoint_folders.claimed(home, "resumed", home.events("train")) as (folder, _):
        assert folder.name == "resumed-1"
    assert [each.exists() for each in steps.values()] == [True, True, False]


@pytest.mark.slow
def test_the_next_cleaning_finishes_one_that_was_killed_at_any_point(project, shelf, monkeypatch, tmp_path):
    class Killed(BaseException):
        pass

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*") if path.is_file() and path.stat().st_size}

    def unlink(*arguments, **options):
        if next(calls) >= moment:
            raise Killed
        return really(*arguments, **options)

    for _ in range(2):
        shelf(verdict=DECLINED)
    write(workspace(project, "old") / "artifacts" / "events.jsonl")
    checkpoint(project, "a")
    for name in ("config.json", "model.safetensors"):
        write(project.root / ".lmloom" / "models" / "a" / name)
    aged(project.set({"retention.versions": 1}).root)
    whole, really = shutil.copytree(project.root, tmp_path / "whole"), os.unlink
    assert len(lmloom.clean(whole)) == 4
    for moment in itertools.count():
        root, calls = shutil.copytree(project.root, tmp_path / f"cut{moment}"), itertools.count()
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(os, "unlink", unlink)
            lmloom.clean(root)
            break
        lmloom.clean(root)
        assert {each for each in files(root) if each.name[0] != "."} <= files(whole), moment
    assert moment > 15


def test_objects_of_dvcs_cache_are_found_again_after_their_entry_has_gone(tmp_path, monkeypatch):
    weights = write(tmp_path / ".dvc/cache/files/md5/ab/cdef")
    aged(write(tmp_path / ".dvc/cache/runs/a/b/c", "{cmd: lmloom stage train, outs: [{md5: abcdef}]}"))

    def unused():
        cache = dvc_cache.CacheFolder(tmp_path)
        return cache.files_of(cache.made_before(time.time() - 60))

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(atomic, "remove", lambda path: 1 / 0 if path == weights else path.unlink())
        dvc_cache.remove(unused())
    assert unused() == [weights]


def test_each_series_keeps_its_newest_runs_and_the_last_that_finished(project, monkeypatch):
    monkeypatch.setattr(dvc, "unused", lambda *arguments: [])
    history = ["a:finished", "a:finished", "b:finished", "a:failed", "a:skipped", "a:failed", "a:failed", "a:skipped"]
    for number, (series, state) in enumerate(each.split(":") for each in history):
        workspace = Workspace(project.root / "runs" / str(number), project.root)
        run_state.write(workspace, run_state.RunState("", 1, None, series, "", state))
        (workspace.root / "workspace.json").touch()
    params = load(project.root / "params.yaml", {"retention.runs": 2})[0]
    assert [each.name for each in cleanup.apply(params, project.root, dvc.cache())] == ["runs/4", "runs/3", "runs/0"]


@pytest.mark.slow
def test_old_runs_go_with_their_cache_and_everything_else_stays(project):
    lmloom.init(project.set({"retention.runs": 1}).root)
    home, runs = Workspace.at(project.root), {}
    for number, name in enumerate(("old", "new")):
        samples.write_jsonl(project.root / "data.jsonl", samples.texts(60 + 20 * number))
        with (plan := check_run(project.root, name=name)).opened():
            run_state.write(plan.workspace, run_state.RunState(name, 1, None, "series", "", "finished"))
            assert all(dvc.reproduce(plan.workspace, stage) for stage in ("snapshot", "ingest"))
        runs[name] = project.workspace(name)
    # The user's own data has the very bytes of an output that is to go.
    mine = (runs["old"].artifacts / "metrics" / "ingest.json").read_bytes()
    (project.root / "mine.json").write_bytes(mine)
    project.call("dvc", "add", "mine.json")
    records = next(runs["old"].artifacts.glob("records/train/*")).read_bytes()
    for name in ("experiment", "forgotten"):
        (project.root / "runs" / name).mkdir()
        (project.root / "runs" / name / "workspace.json").touch()
    for name, owner in {"a": "old", "b": "new", "c": "", "d": "", "e": "old"}.items():
        (home.state / "checkpoints" / name).mkdir(parents=True)
        (home.state / "checkpoints" / name / "workspace").write_text(owner)
    (home.state / "checkpoints" / "e" / "needed").touch()
    for path in (project.root / "runs" / "forgotten", home.state / "checkpoints" / "d"):
        os.utime(path, (0, time.time() - 31 * 86_400))

    def cached():
        return {path.read_bytes() for path in project.root.glob(".dvc/cache/files/*/*/*")}

    with shared(home.in_use), pytest.raises(lmloom.UserError, match="A run is in progress"):
        lmloom.clean(project.root)
    listed = project.call("lmloom", "clean", "--dry-run")
    assert records in cached()
    assert all(each.name in listed for each in lmloom.clean(project.root))
    assert sorted(path.name for path in project.root.glob("runs/*")) == ["experiment", "new"]
    assert sorted(path.name for path in home.state.glob("checkpoints/*")) == ["b", "c", "e"]
    assert (records in cached(), mine in cached()) == (False, True)
    assert next(runs["new"].artifacts.glob("records/train/*")).read_bytes() in cached()
    assert len(list(project.root.glob(".dvc/cache/runs/*/*/*"))) == 1
    assert lmloom.clean(project.root) == []
