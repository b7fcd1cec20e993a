"""Runs in fresh clones, which share only a Git repository and a bucket."""

import json
from unittest import mock

import pytest

import lmloom
from lmloom.base.workspace import STAGES, Workspace
from lmloom.catalog.production import JUDGE, ask_for_scores, attempts
from lmloom.operations import run_records
from lmloom.params.load import load
from lmloom.storage import cluster_store, leases
from lmloom.stored import run_state
from lmloom.stored.run_state import RunState
from tests import samples
from tests.forgetting.traces import CUSTOMER, tickets, traces
from tests.projects import Project
from tests.workers.team import Team

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


@pytest.fixture
def team(project, s3_server, prefect_server, monkeypatch):
    return Team(project, s3_server, monkeypatch)


def run_afresh(team, **options):
    """Returns the result, and the stages that had to run."""
    result = lmloom.run(team.clone().root, progress=False, **options)
    run = Project(result.workspace)
    assert "goes on without" not in run.warnings() and "clean-up failed" not in run.warnings()
    return result, [event["stage"] for event in run.events("started")]


def test_a_retraining_is_finished_remembered_forgotten_and_cleaned_from_other_machines(team, gpt2):
    team.put("notes", tickets())
    team.push({"sources.notes.fields.group": "customer", "model.max_length": 64, "evaluate.answers.max_records": 0})
    home = team.project.root
    store = cluster_store(load(home / "params.yaml")[0].cluster, home)

    # The bucket is left as by a machine that is lost after tokenize. tests/workers/test_prefect.py kills a real one.
    first, stages = run_afresh(team, retrain=True, until="tokenize")
    assert stages == list(STAGES[:3])
    (lost,) = run_records.read_all(store)
    lost.run.state = "running"
    store.write(f"runs/{lost.run.flow_run}.json", json.dumps(lost.as_stored()).encode())
    team.put("notes", tickets(50))
    result, stages = run_afresh(team, retrain=True)
    assert (result.workspace.name, stages) == (lost.workspace, list(STAGES[3:]))
    assert (result.metrics["ingest"]["read"], result.metrics["publish"]["version"]) == (90, 1)
    assert [each.run.state for each in run_records.read_all(store)] == ["finished", "crashed"]

    team.put("notes", tickets())
    # The lost machine comes back with its disk, and takes a new snapshot.
    run_state.write(returned := Workspace.at(first.workspace), lost.run)
    ask_for_scores(JUDGE, "a model", returned)
    result = lmloom.run(returned.project, retrain=True, progress=False)
    assert result.workspace != first.workspace and "have not changed since the last retraining" in result.skipped

    elsewhere = RunState("elsewhere", 1, None, "a series", "")
    with mock.patch.object(leases, "RENEW_SECONDS", 0.3), run_records.lease(store, elsewhere, "loom", print):
        assert run_afresh(team, retrain=True)[0].skipped == "Another retraining of this model is still running."
        for command in (lambda: lmloom.clean(home), lambda: lmloom.forget(group=CUSTOMER, project=home)):
            with pytest.raises(lmloom.UserError, match="A run is in progress on"):
                command()

    assert any("stage-cache" in name for name in traces(team.stored("work"), gpt2))
    lmloom.forget(group=CUSTOMER, project=home)
    assert not traces(team.stored("work") | team.stored("models"), gpt2)
    for machine in (team.clone().root, returned.project):  # The second has its own snapshot.
        with pytest.raises(lmloom.UserError, match="Records have been forgotten since the snapshot"):
            lmloom.run(machine, name=lost.workspace, resume=True, until="tokenize", progress=False)
    result, _ = run_afresh(team, until="ingest")
    assert result.metrics["ingest"]["filtered"] == 10
    assert attempts(JUDGE, "a model", Workspace.home(result.workspace)) == 1

    cached = team.stored("work/stage-cache")
    records = (result.workspace / "artifacts/records/train/notes-00000.parquet").read_bytes()
    lmloom.clean(home)
    assert records in team.stored("work/stage-cache").values()
    team.project.set({"retention.days": 0})
    assert "run" in {each.kind for each in lmloom.clean(home)}
    assert records not in (left := team.stored("work/stage-cache")).values() and left.keys() < cached.keys()
    assert not team.stored("work/leases")
    assert not any(team.files.secret.encode() in content for content in team.stored().values())


@pytest.mark.exhaustive
def test_a_replay_on_another_machine_trains_on_the_records_that_are_new(team):
    team.push({"retrain.replay": 0})
    first = Project(run_afresh(team, retrain=True)[0].workspace)
    team.put("notes", samples.texts(80))
    second = Project(run_afresh(team, retrain=True)[0].workspace)
    new = {each["hash"] for each in second.records("train")} - {each["hash"] for each in first.records("train")}
    replay = second.metrics("tokenize")["replay"]
    assert (replay["version"], replay["new_records"], replay["old_records"]) == (1, len(new), 0)
    assert new and second.metrics("publish")["version"] == 2
