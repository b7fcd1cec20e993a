"""The data that a sweep's trials share. The stages run in this process, without Prefect and DVC's cache."""

import shutil

import pytest

import lmloom
from lmloom.base.workspace import Workspace
from lmloom.flows.sweep import running, trial
from lmloom.flows.sweep.plan import check_sweep
from lmloom.flows.sweep.trial import pins_of_data, scale_of
from lmloom.flows.workspace import check_run
from lmloom.params.load import load
from lmloom.tasks.stage import run_stage
from tests import samples
from tests.projects import Project

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]


@pytest.fixture
def project(project):
    """Is set up for DVC only as far as a sweep checks."""
    (project.root / ".dvc").mkdir()
    (project.root / "dvc.yaml").touch()
    return project.set({"sweep.over.seed": [1, 2]})


def test_trials_share_pins_only_if_they_share_records(project):
    def pins(changes):
        return pins_of_data(load(project.root / "params.yaml", changes)[0], project.root)

    assert (
        pins({"train.objective": "dpo"})
        == pins({"train.objective": "dpo", "seed": 1})
        != pins({"train.objective": "kto"})
    )


def test_losses_compare_only_under_the_same_dropout(project):
    def scale(changes):
        return scale_of(Workspace.home(project.set(changes).stages("snapshot").root))

    assert scale({}) == scale({"train.learning_rate": 0.1, "model.lora": {"r": 2}})
    assert len({scale({}), scale({"model.lora.dropout": 0.1}), scale({"model.dropout": 0.1})}) == 3


def test_a_sweep_whose_winner_cannot_have_its_records_leaves_the_next_to_start_afresh(project, monkeypatch):
    run = check_sweep(project.root)
    own, pins = Project(run.workspace.root), pins_of_data(run.params, run.workspace.artifacts)
    pinned = project.stages("snapshot").artifacts / "snapshot" / "ingest.json"
    monkeypatch.setattr(running._Sweep, "run_trials", lambda sweep: shutil.copy(pinned, pins))
    monkeypatch.setattr(running._Sweep, "choose", lambda sweep: sweep.state.trials[0])
    samples.write_jsonl(project.root / "data.jsonl", samples.texts(70)[::-1])
    with pytest.raises(lmloom.UserError, match="changed"), run.opened(), running.winner_of(run, print):
        own.stages("ingest")

    monkeypatch.setattr(running._Sweep, "run_trials", lambda sweep: None)
    with run.opened(), running.winner_of(run, print):
        assert own.stages("ingest").metrics("ingest")["read"] == 70


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sources.few": {"path": "few.jsonl", "evaluate_only": True}}, "the guard `few` needs 5 usable documents"),
        ({"publish": {"decide_by": "exact_match", "promote": "never"}}, "this metric needs answers"),
    ],
)
def test_a_sweep_that_could_not_be_judged_stops_before_it_trains(project, monkeypatch, changes, message):
    monkeypatch.setattr(trial._TrialStages, "run", lambda stages, name: run_stage(name, stages._workspace))
    samples.write_jsonl(project.root / "few.jsonl", samples.chats(3))
    run = check_sweep(project.set(changes).root)
    with pytest.raises(lmloom.UserError, match=message), run.opened(), running.winner_of(run, print):
        pass
    assert not list(project.root.glob("runs/*/artifacts/tokens"))


@pytest.mark.preloaded
def test_a_mistake_in_scoring_a_trial_is_reported_as_it_is_and_is_not_retried(project, monkeypatch):
    run = check_run(project.stages("train").root)
    with (project.root / "params.yaml").open("a") as file:
        file.write("sead: 1\n")
    monkeypatch.setattr(trial, "PrefectLog", lambda workspace: print)
    with pytest.raises(lmloom.UserError, match="Did you mean `seed`"):
        trial._TrialStages(run, None, None)._attempt(run.workspace.events("validate"), None)
