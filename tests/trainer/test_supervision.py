"""Crashes, signals, stalls, full disks and several machines, with real processes."""

import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from lmloom import UserError
from lmloom.base.errors import LmloomError, OutOfMemory, TransientError
from lmloom.stored.checkpoints import Checkpoint
from tests import samples
from tests.preloading import COLD
from tests.projects import BIN, Project, is_gone, wait_until
from tests.trainer.ranks import in_this_process, retrained

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
TWO = {"train.processes_per_node": 2}
LAYOUTS = {
    "single": {},
    "ddp": TWO,
    "ddp-x3": {"train.processes_per_node": 3},
    "fsdp": {**TWO, "train.strategy": "fsdp"},
    "zero2": {**TWO, "train.strategy": "deepspeed"},
    "zero3-lora": {**TWO, "train.strategy": "deepspeed", "train.deepspeed.stage": 3, "model.lora": {}},
    "8bit": {"model.lora": {"dropout": 0.1}, "model.quantize": "8bit"},
    "ddp-4bit": {**TWO, "model.lora": {"dropout": 0.1}, "model.quantize": "4bit"},
}


def figures(project):
    return [row[name] for row in project.steps() for name in ("loss", "grad_norm")]


def has_ended(processes):
    return wait_until(lambda: is_gone(processes), 30)


def ranks_among(processes):
    ranks = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            ranks += [each] if each.cmdline()[-3:-1] == ["-m", "lmloom.trainer.launch.worker"] else []
    return ranks


def working_in(folder):
    """A preloaded stage and its rank are no children of the test."""
    return [each for each in psutil.process_iter(["cwd"]) if Path(each.info["cwd"] or "/").is_relative_to(folder)]


def wait_for_checkpoints(project, stage, count):
    seen = len(project.events("checkpoint"))
    wait_until(lambda: len(project.events("checkpoint")) >= seen + count or stage.poll() is not None)
    assert stage.poll() is None, stage.communicate()[0]


@pytest.fixture
def faulty(project, gpt2, tmp_path):
    base = samples.save_faulty_model(gpt2, tmp_path / "faulty")
    return project.set({"model.base": str(base), "model.trust_remote_code": True, "train.checkpoint.steps": 2})


@pytest.mark.parametrize(
    ("layout", "kills", "max_steps", "fault"),
    [("single", 1, 15, "slow disk"), *(pytest.param(layout, 10, 460, "", marks=exhaustive) for layout in LAYOUTS)],
)
def test_kills_at_random_moments_change_no_byte(project, request, layout, kills, max_steps, fault):
    if fault:
        request.getfixturevalue("faulty")
    if layout == "single":
        request.getfixturevalue("in_process")  # For the runs that are not killed.
    project.set({"model.dropout": 0.1, "train.max_steps": max_steps, "train.checkpoint.steps": 3})
    project.set(LAYOUTS[layout]).stages("train")
    weights, steps, chance, half_written = project.weights(), project.steps(), random.Random(0), 0

    def writing():
        return list(project.root.glob(".lmloom/checkpoints/*/.step-*.partial"))

    def freeze_while_writing(victim, stage):
        while stage.poll() is None:
            if writing():
                victim.send_signal(signal.SIGSTOP)
                time.sleep(0.05)
                if writing():
                    return
                victim.send_signal(signal.SIGCONT)
            time.sleep(0.0005)

    for kill in range(kills):
        with project.start("lmloom", "stage", "train", FAULT=fault) as stage:
            if kill == 4:
                time.sleep(chance.uniform(2, 8))  # While it is still starting.
            else:
                wait_for_checkpoints(project, stage, 1)
            family = psutil.Process(stage.pid).children(recursive=True)
            victim = (
                chance.choice(ranks_among(family) or [stage]) if kill % 2 == 0 else [stage, family[0]][kill % 4 // 2]
            )
            if kill % 3 == 0:
                freeze_while_writing(victim, stage)
            else:
                time.sleep(chance.uniform(0, 0.2))
            victim.kill()
            output = stage.communicate()[0]
        assert has_ended(family)
        half_written += bool(writing())
        if victim is not stage:
            assert (stage.returncode, project.events("failed")[-1]["error"]) == (1, "TransientError"), output
    assert half_written

    last_whole = max(project.checkpoints())
    project.stages("train", start="train")
    assert project.metrics("train")["resumed_from_step"] == last_whole >= 3 * max(kills - 1, 1)
    assert project.steps() == steps
    assert project.weights() == weights


@pytest.mark.parametrize("strategy", [pytest.param(each, marks=exhaustive) for each in ("ddp", "fsdp", "deepspeed")])
def test_a_stopped_run_goes_on_with_another_number_of_processes(project, strategy):
    expected = figures(project.set({"train.max_steps": 60, "train.learning_rate": 1e-3}).stages("train"))
    project.set({"train.strategy": strategy, "train.checkpoint.steps": 5})
    for processes in (2, 1):
        with project.set({"train.processes_per_node": processes}).start("lmloom", "stage", "train") as stage:
            wait_for_checkpoints(project, stage, 1)
            stage.terminate()
            assert "Run again to resume" in stage.communicate()[0]
    project.set(TWO).stages("train", start="train")
    assert project.metrics("train")["resumed_from_step"] >= 10
    assert figures(project) == pytest.approx(expected, rel=1e-4)


@pytest.mark.preloaded
def test_a_signal_saves_and_stops_and_a_half_written_checkpoint_is_passed_over(faulty, in_process):
    project = faulty.set({"model.dropout": 0.1, "train.max_steps": 12, "train.checkpoint.steps": 100}).stages(
        "tokenize"
    )
    for number, everyone, environment in ((signal.SIGINT, False, {}), (signal.SIGTERM, True, COLD)):
        steps_shown = len(project.events("progress"))
        with project.start("lmloom", "stage", "train", FAULT="wait", **environment) as stage:
            wait_until(lambda seen=steps_shown: len(project.events("progress")) > seen or stage.poll() is not None)
            family, descendants = working_in(project.root), psutil.Process(stage.pid).children(recursive=True)
            for process in [stage, *descendants] if everyone else [stage]:  # A scheduler signals them all.
                process.send_signal(number)
            output = stage.communicate()[0]
        assert (stage.returncode, project.events("failed")[-1]["error"]) == (1, "Interrupted")
        assert f"Saved step {max(project.checkpoints())}. Run again to resume" in output
        assert has_ended([*family, *descendants])
    older, newest = sorted(project.checkpoints())
    assert f"Resumed from step {older}." in project.messages("info")
    os.truncate(project.checkpoints()[newest] / "state-0.pt", 100)

    project.stages("train", start="train")
    assert project.metrics("train")["resumed_from_step"] == older
    assert "is incomplete" in project.warnings()
    weights, steps = project.weights(), project.steps()
    assert project.stages("train", start="train").metrics("train")["resumed_from_step"] == 0
    assert (project.steps(), project.weights()) == (steps, weights)


@exhaustive
def test_two_machines_give_the_result_of_one(project, request):
    project.set({"train.max_steps": 20, "train.nodes": 2, "train.rendezvous": "127.0.0.1"})
    with project.start("lmloom", "join") as other:
        try:
            project.stages("train")
            assert other.wait(60) == 0, other.stdout.read()
        finally:
            other.kill()
    assert (project.metrics("train")["strategy"], project.metrics("train")["processes"]) == ("ddp", 2)
    joined = figures(project)
    request.getfixturevalue("in_process")
    assert joined == pytest.approx(figures(project.set({"train.nodes": 1}).stages("train")), rel=1e-4)


@exhaustive
def test_a_machine_stays_through_a_retry_and_the_bytes_are_those_of_one_machine(project):
    project.set({"train.max_steps": 60, "train.checkpoint.steps": 5, "train.strategy": "fsdp", "model.dropout": 0.1})
    weights = project.set(TWO).stages("train").weights()
    project.set({"train.processes_per_node": 1, "train.nodes": 2, "train.rendezvous": "127.0.0.1"})
    with project.start("lmloom", "join") as other:
        try:
            with project.start("lmloom", "stage", "train") as stage:
                wait_for_checkpoints(project, stage, 1)
                stage.kill()
            project.stages("train", start="train")
            assert other.wait(60) == 0, other.stdout.read()
        finally:
            other.kill()
    assert project.metrics("train")["resumed_from_step"] >= 5
    assert project.weights() == weights


@exhaustive
def test_a_joined_machine_ends_with_the_runs_own_error(faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "loss")
    faulty.set({"train.nodes": 2, "train.rendezvous": "127.0.0.1"})
    with faulty.start("lmloom", "join") as other:
        try:
            with pytest.raises(UserError, match="not finite at step 4"):
                faulty.stages("train")
            assert other.wait(60) == 2
            assert "not finite at step 4" in other.stdout.read()
        finally:
            other.kill()


def test_a_machine_that_no_run_wants_says_so(project):
    assert "or raise --wait" in project.call("lmloom", "join", "--wait", "0.001", status=2)


@exhaustive
def test_a_stalled_run_is_ended_with_each_ranks_stack(faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "stall")
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(TransientError, match=r"stalled.*ranks\.log"):
        faulty.set({**TWO, "train.stall_minutes": 0.1}).stages("train")
    _, first, second = (faulty.artifacts / "logs" / "ranks.log").read_text().split("Stack of rank ")
    assert "backward" in first
    assert "wait_for_ever" in second
    assert set(psutil.Process().children(recursive=True)) <= before
    assert list(faulty.checkpoints()) == [2]


@pytest.mark.preloaded
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_result(faulty, monkeypatch, request):
    monkeypatch.setenv("FAULT", "memory")
    faulty.set({"train.global_batch_size": 3}).stages("train")
    assert "ran out of memory. Trying again with strategy single, micro-batches of 1" in faulty.warnings()
    assert (faulty.metrics("train")["micro_batch_size"], faulty.metrics("train")["resumed_from_step"]) == (1, 2)
    halved = figures(faulty)
    monkeypatch.delenv("FAULT")
    request.getfixturevalue("in_process")
    assert halved == pytest.approx(figures(faulty.stages("train")), rel=1e-4)


@exhaustive
def test_out_of_memory_at_one_row_goes_on_to_sharding_and_keeps_the_result(faulty, monkeypatch, request):
    monkeypatch.setenv("FAULT", "unsharded")
    faulty.set({**TWO, "train.global_batch_size": 2, "train.gradient_checkpointing": True}).stages("train")
    assert "Trying again with strategy fsdp, micro-batches of 1 and gradient checkpointing" in faulty.warnings()
    assert (faulty.metrics("train")["strategy"], faulty.metrics("train")["resumed_from_step"]) == ("fsdp", 2)
    sharded = figures(faulty)
    monkeypatch.delenv("FAULT")
    request.getfixturevalue("in_process")
    assert sharded == pytest.approx(figures(faulty.set({"train.processes_per_node": 1}).stages("train")), rel=1e-4)


@pytest.mark.parametrize(
    ("ranks_per_machine", "expected"),
    [(1, [(5, False), (2, False), (1, False), (1, True)]), (10_000, [(1, True)])],
)
def test_the_micro_batch_that_the_ranks_chose_only_falls(project, monkeypatch, ranks_per_machine, expected):
    """A rank has less memory than its launcher sees, so `auto` may stand for fewer rows there."""
    tried = []

    def run_out_of_memory(self, step, data):
        tried.append((self.micro_batch_size, self.job.train.gradient_checkpointing))
        raise OutOfMemory("train: rank 0 ran out of memory.")

    def launcher(workload, events):
        with monkeypatch.context() as on_rank:
            on_rank.setenv("LOCAL_WORLD_SIZE", str(ranks_per_machine))
            return in_this_process(workload, events)

    monkeypatch.setattr("lmloom.trainer.launch.local.launch", launcher)
    monkeypatch.setattr("lmloom.trainer.loop._Run._step", run_out_of_memory)
    with pytest.raises(UserError, match=r"micro-batches of 1 and gradient checkpointing\. To make it fit, add `model"):
        project.stages("train")
    assert tried == expected


def test_a_model_that_does_not_fit_is_not_loaded_again(project, monkeypatch, in_process):
    prepare = Mock(side_effect=OutOfMemory("train: rank 0 ran out of memory."))
    monkeypatch.setattr("lmloom.trainer.loop.prepare", prepare)
    with pytest.raises(UserError, match=r"while loading the model under strategy single\. To make it fit, add"):
        project.stages("train")
    assert prepare.call_count == 1


@pytest.mark.preloaded
def test_the_user_sees_the_failing_ranks_own_error(faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "error")
    with pytest.raises(LmloomError, match="rank 1: ValueError: the loom has jammed") as raised:
        faulty.set(TWO).stages("train")
    assert type(raised.value) is LmloomError
    assert "go_wrong" in (faulty.artifacts / "logs" / "ranks.log").read_text()


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("layout", ["single", *(pytest.param(each, marks=exhaustive) for each in list(LAYOUTS)[3:])])
def test_what_is_not_finite_stops_the_run_and_is_not_saved(faulty, monkeypatch, request, fault, layout):
    monkeypatch.setenv("FAULT", fault)
    if layout == "single":
        request.getfixturevalue("in_process")
    with pytest.raises(UserError, match=f"the {fault} is not finite at step 4"):
        faulty.set({**LAYOUTS[layout], "train.checkpoint.steps": 1}).stages("train")
    assert not (faulty.artifacts / "model").exists()
    assert list(faulty.checkpoints()) == [2, 3]
    monkeypatch.delenv("FAULT")
    assert retrained(faulty, {"train.learning_rate": 1e-3}).metrics("train")["resumed_from_step"] == 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(project):
    (project.set({"train.checkpoint": {"steps": 1, "keep": "all"}}).stages("tokenize").root / ".lmloom").mkdir(
        exist_ok=True
    )
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=1500k small .lmloom"
    if not shutil.which("unshare") or subprocess.run([*small_disk, mount], cwd=project.root).returncode:
        pytest.skip("this system lets no user mount a small disk")
    script = f'{mount}; "$0" stage train; status=$?; cp -r .lmloom kept; exit $status'
    output = Project(project.root).call(shutil.which("unshare"), *small_disk[1:], script, BIN / "lmloom", status=2)
    assert "step-000000003: No space left on device. Free some disk space" in output
    kept = sorted(project.root.glob("kept/checkpoints/*/step-*"))
    assert [Checkpoint.whole(each).step for each in kept] == [1, 2]
