"""Which step is exported when the validation loss turns upward."""

import random

import pytest

from lmloom import UserError
from tests import samples
from tests.trainer.ranks import retrained
from tests.trainer.test_loop import stopped_after

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def overfitting(project):
    """Learning the words helps on the validation texts, and learning their order then hurts."""
    words = samples.sentences(0, 30).split()
    shuffled = [{"text": " ".join(random.Random(n).sample(words, 8))} for n in range(10)]
    samples.write_jsonl(project.root / "shuffled.jsonl", shuffled)
    project.set({"sources.notes": {"path": {"train": "data.jsonl", "validation": "shuffled.jsonl"}}})
    train = {"max_steps": 18, "learning_rate": 0.01, "schedule": "constant", "warmup_steps": 0, "global_batch_size": 30}
    return project.set({"train": train})


def test_the_best_step_is_exported_where_the_last_is_clearly_worse(overfitting, monkeypatch):
    project = overfitting
    metrics, curve = project.stages("train").metrics("train"), project.steps("validation")
    best, weights = min(curve, key=lambda row: row["loss"]), project.weights()
    assert curve[-1]["loss"] > best["loss"] + 0.1
    assert (metrics["exported_step"], metrics["validation_loss"]) == (best["step"], best["loss"])
    (kept,) = project.root.glob(".lmloom/checkpoints/*/best-*")
    whole = project.checkpoints()[metrics["steps"]]
    assert (kept / "state-0.pt").stat().st_size < 0.4 * (whole / "state-0.pt").stat().st_size

    assert retrained(stopped_after(project, int(best["step"]) + 3, monkeypatch)).weights() == weights
    with pytest.raises(UserError, match="holds weights, but no optimizer"):
        project.set({"train.resume_from": str(kept)}).stages("snapshot")

    project.set({"train.resume_from": None, "train.validation.keep_best": False})
    assert retrained(project).metrics("train")["exported_step"] == metrics["steps"]
    project.set({"train.max_steps": int(best["step"])})
    assert retrained(project).weights() == weights, "as a run that ends at that step"
    assert not kept.parent.exists(), "an old run's best weights go with its checkpoints"


def test_a_run_that_goes_on_from_a_checkpoint_exports_the_best_of_its_own_steps(overfitting):
    project = overfitting.set({"train.checkpoint": {"epochs": 1, "keep": "all"}}).stages("train")
    curve, best = project.steps("validation"), project.metrics("train")["exported_step"]
    first = next(row["step"] for row in curve if row["step"] > best)
    retrained(project, {"train.resume_from": str(project.checkpoints()[first]), "train.checkpoint": None})
    own = [row for row in project.steps("validation") if row["step"] >= first]
    assert project.metrics("train")["exported_step"] == min(own, key=lambda row: row["loss"])["step"]
    assert "is gone" not in project.warnings()


def test_a_model_that_only_gets_worse_is_still_not_exported_untrained(project):
    project.set({"train": {"learning_rate": 1, "validation.steps": 2}}).stages("train")
    start, *later = project.steps("validation")
    assert all(row["loss"] > start["loss"] for row in later)
    assert project.metrics("train")["exported_step"] > 0


def test_a_run_that_keeps_improving_ends_with_its_last_checkpoint_alone(project):
    project.set({"train.validation.steps": 2}).stages("train")
    assert project.metrics("train")["exported_step"] == 6
    assert [path.name for path in project.root.glob(".lmloom/checkpoints/*/*-0*")] == ["step-000000006"]


def test_noise_is_seldom_taken_for_a_rise_and_a_small_steady_rise_is_found():
    from lmloom.trainer.checkpoint.selection import is_clearly_worse

    draw, verdicts = random.Random(0), {0.0: [], 0.05: []}
    for rise, found in verdicts.items():
        for _ in range(500):
            before = [draw.gauss(3, 0.5) for _ in range(20)]
            after = [each + draw.gauss(rise, 0.05) for each in before]
            found.append(is_clearly_worse(*({"loss": sum(each) / 20, "parts": each} for each in (after, before))))
    assert sum(verdicts[0.0]) < 0.05 * 500 < 0.95 * 500 < sum(verdicts[0.05])
    assert not is_clearly_worse({"loss": 3.005, "parts": [3.005] * 20}, {"loss": 3.0, "parts": [3.0] * 20})
