"""What `auto` chooses for real models on real GPUs' memory, and what follows when memory still runs out."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from lmloom.base.errors import OutOfMemory, UserError
from lmloom.trainer.kernels.loss import CHUNK_ELEMENTS
from lmloom.trainer.launch import devices, fitting
from lmloom.trainer.model.costs import Costs
from lmloom.trainer.model.planning import Room, plan, shortfall
from lmloom.trainer.settings import LoraSettings, ModelSettings, TrainSettings

FULL = ModelSettings(base="any")
LORA = replace(FULL, lora=LoraSettings())
QLORA = replace(LORA, quantize="4bit")
T4, H100 = 15.6e9, 84e9
LLAMA_8B = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}


@pytest.fixture
def offload(monkeypatch):
    """A machine with GPUs. The fixture is a function that says whether DeepSpeed is installed."""
    monkeypatch.setattr(devices, "gpus", lambda: {"a": "0"})
    monkeypatch.setitem(CHUNK_ELEMENTS, "cpu", CHUNK_ELEMENTS["cuda"])
    return lambda installed: monkeypatch.setattr(fitting, "find_spec", lambda name: installed or None)


def eight_billion(model, ranks=1, length=2048, **train):
    settings = TrainSettings(precision="bf16", **train)
    return Costs(AutoConfig.for_model("llama", **LLAMA_8B), model, settings, ranks, length, length)


@pytest.fixture(scope="module")
def gpt2_small():
    """Its `changed` copies share their simulated steps."""
    config = AutoConfig.for_model("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    return Costs(config, FULL, TrainSettings(), 1, 512, 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "model", "train", "rows", "recomputes"),
    [
        (64e9, FULL, {}, 4, False),
        (64e9, FULL, {"global_batch_size": 5}, 3, False),  # Three and two, and not four and one.
        (64e9, LORA, {}, 1, False),
        (4.6e9, FULL, {}, 3, False),
        (4.6e9, FULL, {"micro_batch_size": 4}, 4, True),
        (3.55e9, FULL, {}, 4, True),  # With checkpointing, several rows fit again.
        (1e9, FULL, {"micro_batch_size": 99, "gradient_checkpointing": False}, 8, False),
    ],
)
def test_on_a_cpu_the_micro_batch_is_as_large_as_helps_and_fits(gpt2_small, memory, model, train, rows, recomputes):
    chosen = plan(gpt2_small.changed(model=model, train=TrainSettings(**train)), Room(memory, memory)).costs.train
    assert (chosen.micro_batch_size, chosen.gradient_checkpointing) == (rows, recomputes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "memory", "strategy", "recomputes"),
    [
        pytest.param(LORA, 8, H100, "ddp", False, marks=pytest.mark.exhaustive),
        (FULL, 8, H100, "fsdp", False),
        pytest.param(FULL, 1, H100, "deepspeed", False, marks=pytest.mark.exhaustive),
        pytest.param(QLORA, 2, T4, "ddp", True, marks=pytest.mark.exhaustive),
    ],
)
def test_auto_takes_the_quickest_way_that_fits(offload, model, ranks, memory, strategy, recomputes):
    offload(True)
    costs, fits = plan(eight_billion(model, ranks), Room(memory, 256e9))
    assert (fits, costs.train.strategy, costs.train.gradient_checkpointing) == (True, strategy, recomputes)
    assert costs.peak_bytes() < memory


def test_offloaded_weights_count_against_the_cpus_memory_and_not_the_gpus(offload):
    def state(**offloaded):
        zero = replace(TrainSettings().deepspeed, stage=3, **offloaded)
        costs = eight_billion(FULL, strategy="deepspeed", deepspeed=zero)
        return costs.state_bytes() / 1e9, costs.offloaded_bytes() / 1e9

    weights, rest = 2 * 8.03, 18 * 8.03
    whole = state()[0]
    assert state(offload_params=True) == pytest.approx((whole - weights, weights), rel=1e-3)
    assert state(offload_params=True, offload_optimizer=True) == pytest.approx((3.2, weights + rest), abs=0.1)


@pytest.mark.exhaustive
def test_what_does_not_fit_comes_with_the_changes_that_are_enough(offload):
    offload(True)
    asked, colab = eight_billion(FULL), Room(T4, 13e9)
    found = plan(asked, colab)
    assert (found.fits, found.costs.train.strategy) == (False, "single"), "the CPU has no room for offload"
    advice = shortfall(asked, found, colab).partition("To make it fit, ")[2]
    assert advice == "add `model.lora: {}` and set model.quantize to 4bit."


@pytest.mark.slow
def test_the_advice_offers_lora_and_counts_the_gpus_that_are_enough(offload):
    offload(False)
    asked, one = eight_billion(FULL, length=256, global_batch_size=1), Room(H100, 128e9)
    assert shortfall(asked, plan(asked, one), one).endswith("To make it fit, add `model.lora: {}`, or use 4 such GPUs.")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("length", "train", "advice"),
    [
        (2048, {"gradient_checkpointing": False}, "set train.gradient_checkpointing to `auto`."),
        (16_384, {}, "lower model.max_length to 8192."),
    ],
)
def test_the_advice_names_a_setting_that_is_in_the_way_or_a_length_that_fits(offload, length, train, advice):
    asked, colab = eight_billion(QLORA, length=length, **train), Room(T4, 13e9)
    assert shortfall(asked, plan(asked, colab), colab).endswith(f"To make it fit, {advice}")


def attempts(asked, model, ranks, first, *, loads=True):
    """The settings of each attempt if all of them run out of memory, and the last error."""
    tried = [first]
    while True:
        strategy, size, recomputes = tried[-1]
        heard = {fitting.CHOSEN: {"way": [strategy, recomputes], "size": size, "can_recompute": True}}
        try:
            heard |= {fitting.LOADED: {}} if loads else {}
            train = fitting.after_running_out(TrainSettings(**asked), model, ranks, heard, OutOfMemory("Full."))
        except UserError as error:
            return tried[1:], str(error)
        tried.append((train.strategy, train.micro_batch_size, train.gradient_checkpointing))


def test_past_one_row_auto_goes_on_to_checkpointing_then_sharding_then_offload(offload):
    offload(True)
    tried, error = attempts({}, FULL, 2, ("ddp", 4, False))
    assert tried == [("ddp", 2, False), ("ddp", 1, False), ("ddp", 1, True), ("fsdp", 1, True), ("deepspeed", 1, True)]
    assert error.endswith("To make it fit, add `model.lora: {}`, or lower model.max_length, or use more GPUs.")


def test_a_quantized_model_is_never_sharded(offload):
    offload(True)
    tried, error = attempts({}, QLORA, 2, ("ddp", 1, False))
    assert tried == [("ddp", 1, True)]
    assert error.endswith("To make it fit, lower model.max_length, or use a larger GPU.")


def test_a_model_that_does_not_load_goes_straight_to_another_strategy(offload):
    offload(False)
    tried, error = attempts({}, LORA, 2, ("ddp", 4, False), loads=False)
    assert tried == [("fsdp", 1, True)]
    assert "set model.quantize to 4bit, or install the `deepspeed` extra" in error


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"micro_batch_size": 2}, [("ddp", 2, True), ("fsdp", 2, True)]),
        ({"gradient_checkpointing": False}, [("ddp", 1, False), ("fsdp", 1, False)]),
        ({"strategy": "ddp"}, [("ddp", 1, False), ("ddp", 1, True)]),
    ],
)
def test_a_value_that_the_user_has_set_is_kept_and_named(asked, expected):
    tried, error = attempts(asked, FULL, 2, ("ddp", 2, False))
    assert tried == expected
    assert f"To make it fit, set train.{next(iter(asked))} to `auto`" in error


def test_running_out_during_the_export_does_not_train_again():
    with pytest.raises(UserError, match="during the export"):
        fitting.after_running_out(TrainSettings(), FULL, 1, {fitting.TRAINED: {}}, OutOfMemory("Full."))
