from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lmloom.stored.checkpoints import Rules
from lmloom.trainer.kernels import layers
from lmloom.trainer.launch import devices
from lmloom.trainer.model import lora
from lmloom.trainer.model.costs import Shape
from lmloom.trainer.model.footprint import FakeModel
from lmloom.trainer.settings import LoraSettings, ModelSettings
from tests import samples


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("adapter", [None, LoraSettings()])
def test_the_flops_are_what_pytorch_counts_in_the_models_own_step(family, adapter):
    model = samples.model(family)
    shape = Shape(model.config, ModelSettings(base="any", lora=adapter))
    model.set_attn_implementation("eager")  # Which attends to the whole row.
    if adapter:
        lora.add(model, adapter, [])
        model.enable_input_require_grads()  # The count spares no layer its input's gradient.
    assert shape.trained == sum(each.numel() for each in model.parameters() if each.requires_grad)
    ids = torch.arange(40)[None]
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    assert 40 * shape.training_flops(1, 40) == counter.get_total_flops()


def test_a_lack_of_memory_is_told_from_an_error_that_only_speaks_of_it():
    def on_gpu(code):
        error = torch.AcceleratorError("CUDA error: out of memory")
        error.error_code = code
        return error

    with pytest.raises(RuntimeError) as on_cpu:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert all(map(devices.is_out_of_memory, [on_cpu.value, torch.OutOfMemoryError(), MemoryError(), on_gpu(2)]))
    assert not any(map(devices.is_out_of_memory, [on_gpu(700), RuntimeError("no file `out of memory.txt`")]))


def test_a_token_costs_as_many_experts_as_it_goes_through_under_either_name():
    config = samples.model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16).config
    usual = Shape(config, ModelSettings(base="any")).body
    config.num_experts_per_tok, config.moe_k = 0, 2
    assert Shape(config, ModelSettings(base="any")).body == usual


def test_the_memory_estimate_takes_the_kernels_that_an_older_run_goes_on_with(monkeypatch):
    monkeypatch.setattr(layers, "quicker_forms", forms := Mock(return_value={}))
    fake = FakeModel(samples.model("llama").config, ModelSettings(base="any"), Rules(lean_kernels=False), [], 64)
    fake.place(torch.float32, recomputes=False, is_plain=True)
    assert forms.call_args.kwargs["lean"] is False
