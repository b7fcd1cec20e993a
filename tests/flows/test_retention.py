"""What `lmloom clean` removes and what it spares, on a real DVC cache."""

import os
import time

import pytest

import lmloom
from lmloom.base.locks import shared
from lmloom.base.workspace import Workspace
from lmloom.flows import dvc, ledger, retention
from lmloom.flows.workspace import plan_run
from lmloom.params.load import load
from lmloom.registry import deletion
from tests import samples
from tests.registry.test_registry import opened, publish


def test_production_its_predecessor_and_pinned_or_named_versions_never_expire(tmp_path):
    location = str(tmp_path / "registry")
    for number in range(9):
        publish(location, tmp_path, str(number))
    registry = opened(location)
    registry.pin(1)
    registry.promote(3)
    registry.promote(5)
    assert deletion.expired(registry.find(1)[0], 2, ["registry:loom@6", "registry:other@2", None]) == [2, 4, 7]


def test_each_series_keeps_its_newest_runs_and_the_last_that_finished(project, monkeypatch):
    monkeypatch.setattr(dvc, "unused", lambda *arguments: [])
    history = ["a:finished", "a:finished", "b:finished", "a:failed", "a:skipped", "a:failed", "a:failed", "a:skipped"]
    for number, (series, state) in enumerate(each.split(":") for each in history):
        workspace = Workspace(project.root / "runs" / str(number), project.root)
        ledger.write(workspace, ledger.Entry("", 1, None, series, "", state))
        (workspace.root / "workspace.json").touch()
    params = load(project.root / "params.yaml", {"retention.runs": 2})[0]
    assert [each.name for each in retention.apply(params, project.root)] == ["runs/4", "runs/3", "runs/0"]


@pytest.mark.slow
def test_old_runs_go_with_their_cache_and_everything_else_stays(project):
    lmloom.init(project.set({"retention.runs": 1}).root)
    home, runs = Workspace.at(project.root), {}
    for number, name in enumerate(("old", "new")):
        samples.write_jsonl(project.root / "data.jsonl", samples.texts(60 + 20 * number))
        with (plan := plan_run(project.root, name=name)).opened():
            ledger.write(plan.workspace, ledger.Entry(name, 1, None, "series", "", "finished"))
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

    with shared(home.in_use), pytest.raises(lmloom.UserError, match="A run is going on"):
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
