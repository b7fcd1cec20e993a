"""A run keeps the rules that it started under."""

import shutil

import pytest

import lmloom
from lmloom.base import atomic
from lmloom.stored.checkpoints import UNRECORDED, Rules
from lmloom.tasks import train
from tests.trainer import families

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_version_that_went_on_from_an_older_checkpoint_is_reproduced(project):
    """The checkpoint is made to look as format version 1 did."""
    project.set({"model.max_length": None, "publish.promote": "always"})
    project.set({"train": {"learning_rate": 0.3, "validation.steps": 1, "checkpoint": {"steps": 1, "keep": "all"}}})
    with pytest.MonkeyPatch.context() as patch:  # Its first step rounds as the steps of that release did.
        patch.setattr(train, "Rules", lambda **given: Rules(**given | UNRECORDED))
        first, *later = project.stages("train").checkpoints().values()
    for folder in later:
        shutil.rmtree(folder)
    (first.parent / "finished").unlink()
    index, progress = (atomic.read_json(first / name) for name in ("checkpoint.json", "progress.json"))
    for figures in (*progress["steps"], *progress["validations"]):
        figures["accuracy"] = figures.pop("token_accuracy")
        figures.pop("parts", None)
    atomic.write_json(first / "progress.json", progress)
    del index["rules"]
    index["sizes"]["progress.json"] = (first / "progress.json").stat().st_size
    atomic.write_json(first / "checkpoint.json", index | {"format_version": 1})

    assert project.metrics("train")["exported_step"] < 6
    metrics = project.stages().metrics("train")
    assert (metrics["resumed_from_step"], metrics["exported_step"]) == (1, 6)
    assert all(row["accuracy"] == row["token_accuracy"] for row in (*project.steps(), *project.steps("validation")))
    assert lmloom.reproduce(1, project=project.root)["identical"]


def test_a_mixture_from_before_the_balancing_loss_is_resumed_and_reproduced_without_it(project, tmp_path):
    project.set({"model.base": str(families.save("gpt_oss", tmp_path / "base")), "publish.promote": "always"})
    project.set({"train": {"max_steps": 2, "validation.max_rows": 2, "checkpoint": {"steps": 1, "keep": "all"}}})
    balanced = project.stages("train").steps()
    shutil.rmtree(project.checkpoints()[1].parent)

    pinned = project.artifacts / "snapshot/train.json"
    pins = atomic.read_json(pinned)
    atomic.write_json(pinned, pins | {"rules": pins["rules"] | UNRECORDED})
    unbalanced, weights = project.stages("train", start="train").steps(), project.weights()
    assert balanced[0]["loss"] == pytest.approx(unbalanced[0]["loss"], rel=1e-5)
    assert balanced[0]["grad_norm"] != pytest.approx(unbalanced[0]["grad_norm"], rel=1e-3)

    first, last = project.checkpoints().values()
    shutil.rmtree(last)
    (first.parent / "finished").unlink()
    index = atomic.read_json(first / "checkpoint.json")
    rules = {name: value for name, value in index["rules"].items() if name not in UNRECORDED}
    atomic.write_json(first / "checkpoint.json", index | {"rules": rules})
    metrics = project.stages("train").metrics("train")
    assert (metrics["resumed_from_step"], project.weights()) == (1, weights)

    del metrics["rules"]
    atomic.write_json(project.artifacts / "metrics/train.json", metrics)
    project.stages(start="evaluate")
    assert lmloom.reproduce(1, project=project.root)["identical"]
