"""Graphs are counted with a backend that runs them as they are. tests/trainer/test_strategies.py runs Inductor."""

import copy
import logging
from dataclasses import replace

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from lmloom.trainer.kernels import fast_paths, gpu_paths, guarded, loss
from lmloom.trainer.model import lora
from lmloom.trainer.model.preparing import recompute
from lmloom.trainer.settings import LoraSettings
from tests import samples
from tests.trainer import families
from tests.trainer.test_fast_paths import batch_of, documents

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


class Backend:
    def __init__(self):
        self.graphs, self.calls, self.fault = [], 0, None

    def __call__(self, graph, _):
        if self.fault == "raises":
            raise RuntimeError("No compiler was found.")
        self.graphs.append(graph)

        def run(*inputs):
            self.calls += 1
            outputs = graph(*inputs)
            return [each * 2 if torch.is_tensor(each) else each for each in outputs] if self.fault else outputs

        return run

    def count(self, operation):
        return sum(operation in graph.code for graph in self.graphs)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(guarded, "BACKEND", Backend())
    # With pytest's handler on it, torch would format a record of all that it traces.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda _: None)
    yield guarded.BACKEND
    torch.compiler.reset()


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def compiled(model, log, *, recomputes=False):
    """The model on its fast paths, uncompiled and compiled."""
    plain, wrapped = (fast_paths.tune(copy.deepcopy(model), 40, print).train() for _ in range(2))
    plain.paths = replace(plain.paths, trimmed=False)  # As when compiled, so that dropout draws alike.
    if recomputes:
        recompute(wrapped.model)
    gpu_paths.try_compiling(wrapped, CPU, torch.float32, 40, log.append)
    return plain, wrapped


def step(model, *lengths):
    model.zero_grad()
    torch.manual_seed(0)
    total, _ = model(batch_of(documents(*lengths))[0], in_place=True)
    total.backward()
    return total, [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    ("family", "activation", "adapted", "recomputes"),
    [
        ("qwen3", "silu", True, True),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("qwen3", "silu", False, False),
                ("gpt2", "gelu", True, False),
                ("qwen3_moe", "topk", False, True),
            ]
        ),
    ],
)
def test_twelve_layers_compile_once_and_steps_under_ddp_compile_nothing(
    family, activation, adapted, recomputes, backend
):
    model, log = (samples if family == "gpt2" else families).model(family, num_hidden_layers=12), []
    if adapted:
        lora.add(model, LoraSettings(), [])
        for weight in (each for name, each in model.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
    plain, wrapped = compiled(model, log, recomputes=recomputes)
    assert wrapped.paths.compiled and not log
    assert backend.count(activation) == 1
    graphs, spread = len(backend.graphs), DistributedDataParallel(wrapped, find_unused_parameters=True)
    for lengths in ([40, 39, 38, 37, 12], [32]):
        backend.calls = 0
        torch.testing.assert_close(step(spread, *lengths), step(plain, *lengths), rtol=1e-4, atol=1e-4)
        assert backend.calls >= 12 * 2 * (1 + recomputes)  # A block is a graph before the attention, and one after.
    with torch.no_grad():
        wrapped.eval()(batch_of(documents(20, 9))[0])
        wrapped(input_ids=torch.tensor([[5, 6]]), max_new_tokens=2)
    assert len(backend.graphs) == graphs


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raises", "No compiler"), pytest.param("doubles", "another result", marks=pytest.mark.exhaustive)],
)
def test_a_compiler_that_fails_or_is_wrong_is_reported_and_not_used(fault, cause, backend):
    backend.fault, log = fault, []
    plain, wrapped = compiled(samples.model("llama", num_hidden_layers=1), log)
    assert not wrapped.paths.compiled and log == [wrapped.paths.left_out["compiled"]] and cause in log[0]
    backend.calls = 0
    torch.testing.assert_close(step(wrapped, 20, 9), step(plain, 20, 9))
    assert not backend.calls


def test_a_guarded_function_that_fails_to_compile_says_so_once_and_runs_as_it_is(backend):
    backend.fault, log, function = "raises", [], guarded.Guarded(lambda x: x + 1, dynamic=True)
    function.guard(log.append)
    assert [function(function.function, torch.ones(size)).sum() for size in (2, 3)] == [4, 6]
    assert log == ["No compiler was found."]


@pytest.mark.exhaustive
def test_a_later_compilation_that_fails_is_reported_once_and_the_run_goes_on(backend):
    log = []
    plain, wrapped = compiled(samples.model("llama"), log, recomputes=True)
    torch.compiler.reset()
    backend.fault = "raises"
    torch.testing.assert_close(step(wrapped, 20, 9), step(plain, 20, 9))
    assert not wrapped.paths.compiled and ["not compiled from here on" in line for line in log] == [True]


@pytest.mark.parametrize("curve", [loss.STRAIGHT, loss.Curve(0.3), loss.Curve(2.0, 1.5)])
def test_both_forms_of_the_loss_have_autograds_gradient_with_a_bias_and_padding(curve):
    torch.manual_seed(0)
    rows, bias, ids = torch.randn(9, 16, requires_grad=True), torch.randn(13), torch.randint(13, (9, 1))
    logits = (rows[:, :13] + bias) * curve.scale
    logits = torch.tanh(logits / curve.cap) * curve.cap if curve.cap else logits
    ids[0] = logits[0].argmax()
    losses = torch.nn.functional.cross_entropy(logits, ids[:, 0], reduction="none")
    expected = losses, logits.argmax(1) == ids[:, 0], *torch.autograd.grad(losses.sum(), rows)
    for form in (loss.to_gradient, loss.fused_to_gradient):
        written = rows.detach().clone()
        torch.testing.assert_close((*form(written, 13, bias, ids, curve), written), expected)
