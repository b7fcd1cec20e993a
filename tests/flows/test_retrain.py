"""When a retraining is needed, and where it starts. The stages run in this process."""

import json

import pytest

import lmloom
from lmloom.base.workspace import STAGES, Workspace
from lmloom.flows.retrain import Retraining, settings_hash
from lmloom.params.load import load
from lmloom.stored import run_state
from lmloom.stored.stages import STAGE_VERSIONS
from tests import samples
from tests.projects import Project


def rows(numbers, edited=()):
    return [{"_id": n, "text": samples.texts(1, start=n)[0]["text"] + " Again." * (n in edited)} for n in numbers]


def attempt(project, until="ingest"):
    """Returns why it was skipped, if it was."""
    run = Project(project.root / "runs" / "night")
    run.root.mkdir(parents=True, exist_ok=True)
    (run.root / "workspace.json").write_text('{"format_version": 1, "project": "../.."}')
    (run.root / "params.yaml").write_text((project.root / "params.yaml").read_text())
    params = load(project.root / "params.yaml")[0]
    run_state.write(Workspace.at(run.root), run_state.RunState("flow run", 1, None, "series", ""))
    retraining = Retraining(Workspace.at(run.root), params, "series", settings_hash(params))
    if until == "publish":
        retraining.consult_registry()
    for stage in STAGES[: STAGES.index(until) + 1]:
        run.stages(stage, start=stage)
        if reason := retraining.reason_to_skip(stage):
            return reason
    retraining.remember(finished=True, promoted=until != "publish" or run.metrics("publish")["promoted"])
    return None


def test_changes_add_up_until_they_reach_the_threshold(project):
    data = samples.write_jsonl(project.set({"retrain.min_changes": 6}).root / "data.jsonl", rows(range(60)))
    assert attempt(project) is None
    assert "not changed since the last retraining" in attempt(project)
    samples.write_jsonl(data, rows(range(60))[::-1])
    assert "0 added, 0 edited, 0 deleted" in attempt(project)
    samples.write_jsonl(data, rows(range(1, 62), edited=[5, 6]))
    assert "2 added, 2 edited, 1 deleted. retrain.min_changes is 6" in attempt(project)
    samples.write_jsonl(data, rows(range(1, 63), edited=[5, 6]))
    assert attempt(project) is None
    assert attempt(project)
    assert attempt(project.set({"retrain.min_changes": 0})) is None


@pytest.mark.slow
def test_only_what_shapes_the_result_is_a_reason_to_train(project, monkeypatch):
    (project.root / "keep.py").write_text("def keep(record): return True")
    assert attempt(project.set({"sources.notes.filters": [{"python": "keep.py:keep"}], "ingest.workers": 1})) is None
    assert attempt(project.set({"retrain.cron": "0 4 * * *", "train.processes_per_node": 2, "notify.events": []}))
    for change in ({"train.learning_rate": 0.1}, {"publish.margin": -0.01}):
        assert attempt(project.set(change)) is None
    (project.root / "keep.py").write_text("def keep(record): return 1 == 1")
    assert attempt(project) is None
    monkeypatch.setitem(STAGE_VERSIONS, "train", 1000)
    assert attempt(project) is None


@pytest.mark.usefixtures("in_process")
def test_it_goes_on_from_production_and_its_own_promotion_starts_nothing(project):
    project.set({"model.base": None, "model.scratch": "tiny", "tokenize": {"tokenizer": "train", "vocab_size": 300}})
    project.set({"retrain.start_from": "production", "publish.promote": "always", "train.max_steps": 2})
    registry = lmloom.Registry(project.root)
    for version in (1, 2):
        samples.write_jsonl(project.root / "data.jsonl", rows(range(60 + version)))
        assert attempt(project, "publish") is None
        assert attempt(project, "publish")
    first, second = registry.show(1), registry.show()
    assert (first["base"], second["base"]["reference"]) == (None, "registry:loom@1")
    assert first["files"]["model/tokenizer.json"] == second["files"]["model/tokenizer.json"]
    assert (project.root / "runs/night/params.yaml").read_text() == (project.root / "params.yaml").read_text()
    assert not project.workspace("night").warnings()
    assert lmloom.reproduce(2, project=project.root)["identical"]
    registry.rollback()
    assert attempt(project, "publish")
    (project.root / "registry").rename(project.root / "lost")
    assert attempt(project, "publish") is None


@pytest.mark.usefixtures("in_process")
def test_a_model_that_stayed_out_is_judged_again_once_production_has_moved(project):
    for steps in (1, 2):
        project.set({"publish.promote": "always", "train.max_steps": steps}).stages()
    registry = lmloom.Registry(project.root)
    project.set({"publish.promote": "gate", "train.learning_rate": 1e-9})
    assert attempt(project, "publish") is None
    assert registry.show()["version"] == 2
    assert attempt(project, "publish")
    registry.rollback()
    assert attempt(project, "publish") is None
    assert attempt(project, "publish")
    registry.promote(3)
    assert attempt(project, "publish")


def test_the_last_attempt_of_the_first_format_still_counts(project):
    assert attempt(project) is None
    file = project.root / ".lmloom" / "retrain" / "series.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({"format_version": 1} | {key: stored[key] for key in ("setup", "data", "unpromoted")}))
    assert "not changed since the last retraining" in attempt(project)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"cron": "3am"}, "minute, hour"), ({"timezone": "Europe/Berln"}, "Did you mean `Europe/Berlin`")],
)
def test_a_bad_schedule_is_named(project, settings, message):
    with pytest.raises(lmloom.UserError, match=message):
        project.set({"retrain": settings})
