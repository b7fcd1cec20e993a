"""A run keeps the rules that it started under."""

import shutil

import pytest

import lmloom
from lmloom.base import atomic

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_version_that_went_on_from_an_older_checkpoint_is_reproduced(project):
    """The checkpoint is made to look as format version 1 did."""
    project.set({"model.max_length": None, "publish.promote": "always"})
    project.set({"train": {"learning_rate": 0.3, "validation.steps": 1, "checkpoint": {"steps": 1, "keep": "all"}}})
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
