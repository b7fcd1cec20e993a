"""For tests about what becomes of a model. They run every stage many times, so each run does as little as it can."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from lmloom.trainer.model.loading import save_pretrained
from tests import samples, shortcuts
from tests.projects import Project
from tests.trainer.ranks import in_this_process

DEFAULT_GATE = {"split": {"validation": 0, "test": 0.35}, "publish": None}


def save_one_layer_gpt2(folder):
    save_pretrained(samples.model("gpt2", num_hidden_layers=1), folder)
    samples.tokenizer().save_pretrained(folder)
    return folder


@contextmanager
def launching_in_process():
    """Does for a module's fixture what the fixture `in_process` does for a test."""
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.setattr("lmloom.trainer.launch.local.launch", in_this_process)
        shortcuts.spare_torch(patch)
        shortcuts.draw_no_charts(patch)
        yield


def promoted(project, steps):
    """Trains the project's next version, which must pass the default gate."""
    with launching_in_process():
        assert project.set({**DEFAULT_GATE, "train.max_steps": steps}).stages().metrics("publish")["promoted"]
    return project


def copied(project, folder):
    return Project(shutil.copytree(project.root, folder / "copy"))
