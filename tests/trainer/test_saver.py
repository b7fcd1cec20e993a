"""A checkpoint that is too large to copy at once. Here a piece is a few kilobytes."""

import errno
import threading
import weakref
from pathlib import Path

import pytest
import torch

from lmloom.stored import checkpoints
from lmloom.trainer import loop
from lmloom.trainer.checkpoint import saver
from lmloom.trainer.launch import devices
from lmloom.trainer.optimizer import MOMENTS
from tests.trainer.ranks import on_ranks, variant

pytestmark = pytest.mark.slow
PIECE, PIECES_IN_MEMORY = 20_000, 2


@pytest.fixture
def run(project, monkeypatch):
    """A run after one step. Its tensors are treated as a GPU's, which must be copied to be written."""
    run = loop._Run(variant(project.set({"train.max_steps": 1}).stages("tokenize"), "run", {})[1])
    run.history.steps.append(run._step(1, next(run.loader.steps(1, 5))))
    monkeypatch.setattr(saver, "_IN_CPU_MEMORY", ())
    monkeypatch.setattr(saver, "_PIECE_BYTES", PIECE)
    monkeypatch.setattr(devices, "host_memory", lambda: PIECES_IN_MEMORY * PIECE / saver._HOST_SHARE)
    return run


def state_of(run):
    gather = run.strategy.gather
    return {part: {name: gather(part, name).clone() for name in run.strategy.weights} for part in ("weight", *MOMENTS)}


def assert_is_saved(run, expected):
    state = saver.read_state(checkpoints.latest(run.job.checkpoints, pytest.fail))
    torch.testing.assert_close({part: state[part] for part in expected}, expected, rtol=0, atol=0)
    assert set(state["updates"].values()) == {1}


@pytest.mark.parametrize("is_plain", [True, False])
def test_only_a_few_pieces_are_in_memory_at_a_time(run, monkeypatch, is_plain):
    expected, copies, held, copy = state_of(run), [], [], saver.tree_map_only

    def count_copies(kind, function, piece):
        made = copy(kind, function, piece)
        copies.append(weakref.ref(next(each for part in expected for each in made.get(part, {}).values())))
        held.append(sum(each() is not None for each in copies))
        return made

    monkeypatch.setattr(saver, "tree_map_only", count_copies)
    monkeypatch.setattr(run.strategy, "has_plain_weights", is_plain)
    run.saver.save(run.history)
    run.saver.wait()
    assert len(held) > 10
    assert max(held) <= PIECES_IN_MEMORY + 2, "with the one that is being copied, and the one that is being written"
    assert_is_saved(run, expected)


def test_training_goes_on_while_the_disk_is_slow_and_does_not_change_the_checkpoint(run, monkeypatch):
    expected, disk, save = state_of(run), threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: disk.wait(60) and save(*args))
    monkeypatch.setattr(devices, "host_memory", lambda: 1e9)
    run.saver.save(run.history)
    run._step(2, next(run.loader.steps(2, 5)))
    assert not list(run.job.checkpoints.glob("step-*"))
    disk.set()
    run.saver.wait()
    assert_is_saved(run, expected)


def test_the_file_that_rank_0_waits_for_appears_after_all_other_pieces(run, monkeypatch):
    """Or rank 0 would commit a checkpoint while a slower rank is still writing."""
    appeared, rename = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, to: appeared.append(to.name) or rename(path, to))
    run.saver.save(run.history)
    run.saver.wait()
    pieces = [name for name in appeared if name.startswith("state-")]
    assert len(pieces) > 10
    assert pieces[-1] == "state-0.pt"


@pytest.mark.parametrize("failing", ["writing", "copying"])
def test_a_piece_that_fails_leaves_no_checkpoint_and_nothing_waiting(run, monkeypatch, failing):
    owner, name = (torch, "save") if failing == "writing" else (saver, "tree_map_only")
    works, calls = getattr(owner, name), iter(range(1000))

    def fail_at_the_third(*args):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return works(*args)

    monkeypatch.setattr(owner, name, fail_at_the_third)
    run.saver.save(run.history)
    run.saver.release()
    with pytest.raises(OSError, match="No space left"):
        run.saver.wait(60)
    assert not [each for each in run.job.checkpoints.rglob("*") if each.is_file()]


def train_in_pieces(job, size):
    saver._PIECE_BYTES = size
    loop.train(job)


@pytest.mark.exhaustive
def test_two_ranks_write_the_same_state_in_pieces_as_in_one_file_each(project):
    project.set({"train.max_steps": 2, "train.strategy": "fsdp"}).stages("tokenize")
    jobs = {size: variant(project, str(size), {})[1] for size in (PIECE, 1 << 29)}
    on_ranks(2, [(train_in_pieces, job, size) for size, job in jobs.items()])
    pieces, whole = (checkpoints.latest(job.checkpoints, pytest.fail) for job in jobs.values())
    assert len(list(pieces.folder.glob("state-*"))) > 10 > len(list(whole.folder.glob("state-*")))
    torch.testing.assert_close(dict(saver.read_state(pieces)), dict(saver.read_state(whole)), rtol=0, atol=0)
