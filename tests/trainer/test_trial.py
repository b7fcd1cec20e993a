"""The trial of a step on the device corrects a wrong estimate, and changes nothing in the run."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from lmloom.base.errors import OutOfMemory
from lmloom.base.events import Events
from lmloom.trainer import loop
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.kernels import gpu_paths
from lmloom.trainer.launch import devices, fitting
from lmloom.trainer.launch.world import World
from lmloom.trainer.model import trial
from lmloom.trainer.model.costs import Costs
from lmloom.trainer.model.loss_model import LossModel
from lmloom.trainer.model.planning import Room
from lmloom.trainer.model.preparing import prepare
from tests.trainer.ranks import on_ranks
from tests.trainer.test_footprint import job, with_model  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("footprint")]
_STEP_BYTES = {}


@pytest.fixture
def auto(job, tmp_path):  # noqa: F811
    """Steps of four rows, on a model with dropout."""
    return with_model(job, tmp_path, "gpt2", lora=False, layers=4, vocab_size=400, micro_batch_size="auto")


def with_train(asked, **changes):
    return replace(asked, train=replace(asked.train, **changes))


def simulated_step(costs, simulate=Costs._step_bytes):
    """A simulation takes longer than the training. All tests here have one model, so they share the results."""
    key = costs.micro_batch_size, costs._recomputes, costs._holds_gradients, costs._is_plain
    if key not in _STEP_BYTES:
        _STEP_BYTES[key] = simulate(costs)
    return _STEP_BYTES[key]


def need(asked, rows, *, recomputes=False):
    """test_footprint.py holds this figure against the real peak."""
    train = replace(asked.train, micro_batch_size=rows, gradient_checkpointing=recomputes)
    with patch.object(Costs, "_step_bytes", simulated_step):
        return Costs.of(asked.start, train, Tokens.open(asked.tokens), World().size).tensor_bytes()


def misjudging(room, factor=0.01):
    """The tensors have `room`, and the estimate of a step is wrong by `factor`. No estimate is trusted."""
    undo = ExitStack()
    undo.enter_context(patch.object(Room, "for_tensors", lambda *_: room))
    undo.enter_context(patch.object(Costs, "_step_bytes", lambda costs: factor * simulated_step(costs)))
    undo.enter_context(patch.dict(trial._SURE_SHARE, cpu=0))
    return undo


def trained(asked):
    """What the run chose, its steps and weights, and what it said."""
    heard = []
    run = loop._Run(replace(asked, events=Events("train", heard.append)))
    run.saver.save = lambda *_, **__: None
    run.train()
    weights = {name: run.strategy.gather("weight", name).tolist() for name in run.strategy.weights}
    return (run.micro_batch_size, run.job.train.gradient_checkpointing), (run.history.steps, weights), heard


def as_if_set(asked, chosen):
    return trained(with_train(asked, micro_batch_size=chosen[0], gradient_checkpointing=chosen[1]))[1]


def test_an_estimate_that_is_too_low_gives_way_to_the_measured_peak(auto):
    with misjudging(1.1 * need(auto, 2)):
        chosen, result, heard = trained(auto)
    assert chosen == (2, False)
    assert result == as_if_set(auto, chosen)
    (said,) = (each["message"] for each in heard if "A process has" in each["message"])
    assert "Using strategy single, micro-batches of 2 and no gradient checkpointing. A trial" in said
    assert [each["size"] for each in heard if each["kind"] == fitting.CHOSEN][-1] == 2, "a restart goes on from this"


def test_if_one_row_does_not_fit_the_trial_turns_checkpointing_on(auto):
    with misjudging((need(auto, 1) + need(auto, 1, recomputes=True)) / 2):
        chosen, result, _ = trained(auto)
    assert chosen == (1, True)
    assert result == as_if_set(auto, chosen)


def settled(asked):
    fit, heard = trial.Fit(asked, Tokens.open(asked.tokens), World()), []
    fit.job = replace(fit.job, events=Events("train", heard.append))
    estimated, strategy = fit.job.train.micro_batch_size, prepare(fit.job, World(), None)[0]
    random = torch.get_rng_state()
    final, rows = fit.settle(strategy)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(each.grad is None for each in strategy.weights.values())
    warnings = [each["message"] for each in heard if each["kind"] == "warning"]
    return estimated, (rows, final.train.gradient_checkpointing), warnings


def test_an_estimate_that_is_too_high_costs_no_speed(auto):
    with misjudging(1.5 * need(auto, 4), 4):
        assert settled(auto) == (1, (4, False), [])


def test_running_out_of_memory_in_the_trial_needs_no_restart(auto, monkeypatch):
    def hold_two_rows(model, batch, **options):
        total = forward(model, batch, **options)
        if batch.input_ids.numel() > 256:
            raise torch.OutOfMemoryError
        return total

    forward = LossModel.forward
    monkeypatch.setattr(LossModel, "forward", hold_two_rows)
    monkeypatch.setitem(trial._SURE_SHARE, "cpu", 0)
    assert settled(auto) == (4, (2, False), [])


def test_running_out_of_memory_in_the_proof_of_compiling_is_not_blamed_on_loading(auto):
    heard = []
    with patch.object(gpu_paths, "tune", side_effect=torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        loop._Run(replace(auto, events=Events("train", heard.append)))
    assert fitting.LOADED in [each["kind"] for each in heard]


def test_a_size_that_the_user_has_set_is_kept_with_a_warning(auto):
    with misjudging(need(auto, 1, recomputes=True)):
        _, chosen, (warning,) = settled(with_train(auto, micro_batch_size=4))
    assert chosen == (4, True)
    assert warning.startswith("Training may not fit in memory. In a trial")


def test_a_run_with_ample_room_makes_no_trial_and_simulates_no_step(auto, monkeypatch):
    monkeypatch.setattr(trial, "measured_peak", None)
    monkeypatch.setattr(Costs, "_step_bytes", None)
    assert settled(auto) == (4, (4, False), [])


def test_on_a_gpu_the_step_gets_what_is_free_less_a_margin_and_the_moments_to_come(auto, monkeypatch):
    tokens, world = Tokens.open(auto.tokens), World()
    fit = trial.Fit(auto, tokens, world)
    strategy, costs = prepare(fit.job, world, None)[0], Costs.of(auto.start, fit.job.train, tokens, 1)
    fit._room, world.device = Room(100e6, 0), torch.device("cuda")
    monkeypatch.setattr(devices, "free_memory", lambda device: 70e6)
    moments = 2 * sum(each.nbytes for each in strategy.weights.values())
    assert fit._room_for_step(costs, strategy) == pytest.approx(70e6 - 10e6 - moments)


def with_one_rank_short_of_memory(asked):
    """Only rank 1 has no room for two rows, and rank 0 makes the estimate."""
    with misjudging(1e12), ExitStack() as undo:
        if World().rank:
            measured = trial.Fit._measured

            def short(fit, costs, strategy):
                room, peak = measured(fit, costs, strategy)
                return (0.9 * peak if costs.micro_batch_size > 1 else room), peak

            undo.enter_context(patch.object(trial.Fit, "_measured", short))
        chosen, result, _ = trained(asked)
    return World().gather(chosen), result == as_if_set(asked, chosen)


def with_no_room_under_ddp(asked):
    with misjudging(need(asked, 1, recomputes=True) * 0.9), pytest.raises(OutOfMemory) as error:
        loop._Run(replace(asked, events=Events("train", (heard := []).append)))
    told = {each["kind"]: each for each in heard}  # Only rank 0 tells anything.
    return told and fitting.after_running_out(asked.train, asked.start.model, 2, told, error.value).strategy


@pytest.mark.exhaustive
def test_under_every_strategy_the_ranks_agree_and_the_weights_are_those_without_a_trial(auto):
    zeros = [{"strategy": "deepspeed", "deepspeed": replace(auto.train.deepspeed, stage=each)} for each in (1, 2, 3)]
    ways = [{"strategy": "ddp"}, {"strategy": "fsdp"}, *zeros]
    calls = [(with_one_rank_short_of_memory, with_train(auto, **each)) for each in ways]
    *results, following = on_ranks(2, [*calls, (with_no_room_under_ddp, auto)])
    assert results == [([(1, False)] * 2, True)] * len(ways)
    assert following == "fsdp"
