"""For tests about what becomes of a model. They run every stage many times, so each run does as little as it can."""

import shutil

from lmloom.trainer.model.loading import save_pretrained
from tests import samples
from tests.projects import Project
from tests.trainer.ranks import launching_in_process

DEFAULT_GATE = {"split": {"validation": 0, "test": 0.35}, "publish": None}


def save_one_layer_gpt2(folder):
    save_pretrained(samples.model("gpt2", num_hidden_layers=1), folder)
    samples.tokenizer().save_pretrained(folder)
    return folder


def promoted(project, steps):
    """Trains the project's next version, which must pass the default gate."""
    with launching_in_process():
        assert project.set({**DEFAULT_GATE, "train.max_steps": steps}).stages().metrics("publish")["promoted"]
    return project


def copied(project, folder):
    return Project(shutil.copytree(project.root, folder / "copy"))
