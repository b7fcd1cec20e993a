import json

import pytest

import lmloom
from lmloom.base.locks import shared
from lmloom.base.workspace import Workspace
from lmloom.params.load import dump, load
from lmloom.stored import run_state, snapshot, sweep
from tests.projects import Project

pytestmark = pytest.mark.preloaded


def experiment(project, name, overrides):
    run = Project(project.root / "runs" / name)
    run.root.mkdir(parents=True)
    (run.root / "workspace.json").write_text(json.dumps({"format_version": 1, "project": "../.."}))
    (run.root / "params.yaml").write_text(dump(load(project.root / "params.yaml", overrides)[1]))
    return run


@pytest.mark.usefixtures("in_process")
def test_runs_are_ranked_by_validation_loss_with_the_params_that_differ(project):
    assert lmloom.runs(project.root) == []
    project.stages()
    longer = experiment(project, "longer", {"train.max_steps": 12}).stages("train")
    with pytest.raises(lmloom.UserError):
        experiment(project, "wild", {"train.learning_rate": 1e30}).stages()
    with shared(experiment(project, "busy", {}).stages("ingest").artifacts / ".active"):
        rows = lmloom.runs(project.root)
    assert [(row["run"], row["state"], row["version"]) for row in rows] == [
        ("longer", "done up to train", None),
        (".", "finished", 1),
        ("busy", "running ingest", None),
        ("wild", "failed in train", None),
    ]
    assert rows[0]["validation_loss"] == longer.metrics("train")["validation_loss"]
    assert rows[0]["params"] == {"train.max_steps": 12, "train.learning_rate": 0.003}
    Workspace.at(longer.root).events("sweep").info("2 trials to run, 1 at a time.")
    assert {row["run"]: row["state"] for row in lmloom.runs(project.root)}["longer"] == "stopped in trials"
    longer.stages("train", start="train")
    assert "train.max_steps=12 train.learning_rate=0.003" in project.call("lmloom", "runs").splitlines()[1]


@pytest.mark.parametrize(
    ("trial", "has_ended", "state"),
    [
        ("finished", True, "failed in ingest"),
        ("finished", False, "failed in trials"),
        ("failed", True, "failed in trials"),
    ],
)
def test_a_winner_that_fails_in_ingest_is_told_from_later_trials_that_fail(project, trial, has_ended, state):
    workspace = Workspace.at(experiment(project, "sweep", {}).root)
    workspace.events("ingest").error("failed", lmloom.UserError("data.jsonl has changed."))
    workspace.events("sweep").info("The sweep has the last word.")
    sweep.write(workspace, sweep.SweepState("", "bits_per_byte", [sweep.Trial(1, {}, trial)], has_ended=has_ended))
    run_state.write(workspace, run_state.RunState("", 1, None, None, "", "failed"))
    assert [row["state"] for row in lmloom.runs(project.root)] == [state]


@pytest.mark.usefixtures("in_process")
def test_blend_is_listed_only_for_a_run_that_applied_it(project):
    def listed():
        return {row["run"]: row["params"] for row in lmloom.runs(project.root)}

    project.stages("snapshot")
    other = Workspace.at(experiment(project, "other", {"retrain.blend": 0.5}).stages("snapshot").root)
    assert listed() == {".": {}, "other": {}}
    snapshot.write(other, "train", snapshot.read(other, "train") | {"blend": 0.5})  # As a replay pins it.
    assert listed() == {".": {}, "other": {"retrain.blend": 0.5}}


@pytest.mark.usefixtures("in_process")
def test_a_lora_run_beside_a_full_one_lists_its_adapters_settings(project):
    project.stages("snapshot")
    experiment(project, "adapted", {"model.lora": {"r": 4}}).stages("snapshot")
    listed = {row["run"]: row["params"] for row in lmloom.runs(project.root)}
    assert [listed[each]["model.lora.r"] for each in (".", "adapted")] == [None, 4]
    assert "model.lora" not in listed["adapted"]
