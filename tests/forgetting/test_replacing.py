"""What becomes of a version in production that has learnt from forgotten records."""

import shutil

import pyarrow.parquet as pq
import pytest

import lmloom
from tests import samples
from tests.flows.test_retrain import attempt, rows
from tests.projects import Project
from tests.trainer.ranks import launching_in_process

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def retrained(tmp_path_factory, gpt2):
    """A project in which a retraining has put version 1 into production."""
    project = Project.create(tmp_path_factory.mktemp("retrained"), gpt2)
    samples.write_jsonl(project.root / "data.jsonl", rows(range(120)))
    project.set({"split.test": 0.35, "retrain.min_changes": 50, "train.learning_rate": 0.001})
    with launching_in_process():
        assert attempt(project, "publish") is None
    assert project.workspace("night").metrics("publish")["promoted"]
    return project


@pytest.fixture
def night(project, retrained):
    """Makes `project` a copy of that one, and returns the retraining's workspace."""
    shutil.copytree(retrained.root, project.root, dirs_exist_ok=True)
    return project.workspace("night")


def test_the_next_retraining_is_not_skipped_and_need_only_be_no_worse(project, night):
    assert attempt(project.set({"retrain.start_from": "production", "publish.promote": "never"})) is None
    trained, tested = (night.records(split)[0]["id"] for split in ("train", "test"))
    assert "not changed since the last retraining" in attempt(project)
    result = lmloom.forget([trained, tested], project=project.root)
    assert "Version 1 is in production, and stays there until it is replaced" in " ".join(result.notes)

    assert attempt(project.set({"train.learning_rate": 0.0009}), "publish") is None
    assert "would have promoted it: version 1 has learnt from forgotten" in night.metrics("publish")["reason"]
    assert lmloom.Registry(project.root).show()["version"] == 1

    assert attempt(project.set({"publish.promote": "gate"}), "publish") is None
    verdict, shown = night.metrics("publish"), lmloom.Registry(project.root).show()
    assert (verdict["version"], verdict["promoted"], shown["base"]["reference"].startswith("/")) == (2, True, True)
    assert -0.02 < verdict["gate"]["interval"][0] < verdict["gate"]["saving"] < 0
    assert "within publish.max_regression of version 1" in verdict["reason"]
    assert verdict["gate"]["earlier_records"]["notes"]["documents"] == night.metrics("ingest")["test"]

    project.set({"retrain.start_from": "base", "train.learning_rate": 0.00085})
    assert attempt(project, "publish") is None
    assert night.metrics("publish")["reason"].startswith("it does not beat version 2")


def test_forgetting_alone_ends_the_skipping(project, night):
    assert attempt(project, "publish")
    lmloom.forget(night.records("test")[0]["id"], project=project.root)
    assert attempt(project) is None
    assert attempt(project)


def test_a_version_is_known_to_have_learnt_from_a_group_whose_records_are_all_gone(project):
    every = [each | {"customer": f"firm {each['_id'] % 20}"} for each in rows(range(60))]
    data = samples.write_jsonl(project.root / "data.jsonl", every)
    project.set(
        {"sources.notes.fields.group": "customer", "split.test": 0.4, "retrain.replay": 1, "train.max_steps": 1}
    )
    project.set({"publish": {"promote": "always", "keep_inputs": False}}).stages()
    trained, tested = (every[int(project.records(split)[0]["id"])]["customer"] for split in ("train", "test"))
    samples.write_jsonl(data, [each for each in every if each["customer"] not in (trained, tested)])
    shutil.rmtree(project.artifacts)

    assert not lmloom.forget(group=tested, force=True, project=project.root).versions
    assert list(lmloom.forget(group=trained, project=project.root).versions) == ["loom@1"]
    assert attempt(project) is None
    assert "so this run starts from model.base" in project.workspace("night").messages("info")


def test_a_worse_model_a_descendant_and_a_rollback_all_ask_a_person(project, night):
    lmloom.forget(night.records("train")[0]["id"], project=project.root)
    for change, reason in (
        ({"train.learning_rate": 1e-6}, "is still in production, since the new version is not shown to be as good"),
        ({"train.learning_rate": 0.001, "model.base": "registry:loom@1"}, "descends from a model that was trained on"),
    ):
        verdict = project.set(change).stages().metrics("publish")
        assert (verdict["promoted"], verdict["held"]) == (False, True)
        assert reason in project.events("held")[-1]["message"]

    registry = lmloom.Registry(project.root)
    assert (registry.promote(2), registry.rollback()) == (2, 1)
    verdict = project.set({"model.base": registry.show(1)["base"]["reference"]}).stages().metrics("publish")
    assert (verdict["held"], verdict["gate"]["outcome"]) == (True, "passed")
    assert verdict["reason"].startswith("there has been a rollback")


def test_another_clones_run_neither_publishes_the_records_nor_guards_by_them(project, night, tmp_path):
    """The other clone's command was cut short once it had written the list."""
    tested = night.records("test")[0]["id"]
    project.set({"train.max_steps": 8}).stages("evaluate")
    clone = shutil.copytree(project.root, tmp_path / "clone")
    lmloom.forget(tested, project=clone)
    shutil.copy(clone / "registry/loom/forgotten.json", project.root / "registry/loom")
    with pytest.raises(lmloom.UserError, match="forgotten since the snapshot"):
        project.stages(start="publish")
    before = pq.read_table(project.artifacts / "scores" / "production_earlier.parquet")["id"].to_pylist()
    after = pq.read_table(project.stages().artifacts / "scores" / "production_earlier.parquet")["id"].to_pylist()
    assert set(before) - set(after) == {tested}
