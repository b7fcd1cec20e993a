"""Runs many calls on the same ranks, since starting those takes far longer than training a tiny model."""

import copy
import os
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from lmloom.base import atomic
from lmloom.base.errors import LmloomError
from lmloom.base.events import Events
from lmloom.base.remote_code import trusting
from lmloom.base.workspace import Workspace
from lmloom.params.load import load
from lmloom.tasks.inputs import Setup, for_train
from lmloom.tasks.train import job_of
from lmloom.trainer.launch.ranks import run_on_ranks
from tests import shortcuts
from tests.projects import CHECKOUT, Project


def variant(project, name, settings):
    """A project whose params have these changes, with the tokens of `project`, and the job of its train stage."""
    other = Project(project.root.with_name(f"{project.root.name}-{name}"))
    (other.artifacts).mkdir(parents=True)
    for path in project.root.glob("*.*"):
        if not path.name.startswith("."):
            (other.root / path.relative_to(project.root)).symlink_to(path)
    (other.root / "params.yaml").unlink()
    (other.root / "params.yaml").write_text((project.root / "params.yaml").read_text())
    workspace = Workspace.at(other.set(settings).stages("snapshot").root)
    (other.artifacts / "tokens").symlink_to(project.artifacts / "tokens")
    job, key = job_of(for_train(Setup.of(workspace, *load(workspace.params_file), workspace.events("train"))))
    (folder := workspace.state / "checkpoints" / key).mkdir(parents=True)
    return other, replace(job, run_id=name, checkpoints=folder)


def retrained(project, settings=None):
    """Runs the train stage on the tokens that the project has, after changes that would leave those as they are."""
    return project.set(settings or {}).stages("snapshot").stages("train", start="train")


@contextmanager
def launching_in_process():
    """Does for a module's fixture what the fixture `in_process` does for a test."""
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.setattr("lmloom.trainer.launch.local.launch", in_this_process)
        shortcuts.spare_torch(patch)
        shortcuts.draw_no_charts(patch)
        yield


def in_this_process(workload, events):
    """A launcher with one rank. Like a real rank, it gets a copy of the work."""
    with trusting(workload.trusts_remote_code):
        return copy.deepcopy(workload.work)(events)


def train_and_record(job):
    """Trains on this rank, and leaves the figures where the train stage would."""
    from lmloom.trainer.loop import train

    if metrics := train(job):
        atomic.write_json(job.output / "metrics" / "train.json", metrics)


def launched(work, processes):
    """Returns rank 0's result and events. The ranks can import the tests."""
    heard = []
    with tempfile.NamedTemporaryFile() as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
        try:
            return run_on_ranks(work, processes, Events("test", heard.append), Path(log.name)), heard
        except LmloomError as error:
            error.add_note(Path(log.name).read_text()[-8000:])
            raise


def on_ranks(processes, calls):
    """Each call is a function and its arguments. Returns what each gave on rank 0."""
    return launched(partial(_call_each, calls), processes)[0]


def _call_each(calls, events):
    results = []
    for function, *arguments in calls:
        print(function.__name__, getattr(arguments[0], "output", ""), file=sys.stderr, flush=True)
        results.append(function(*arguments))
    return results
