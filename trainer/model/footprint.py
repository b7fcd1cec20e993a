"""The memory that tensors take: in a step that is simulated with fake tensors, and in real work."""

import copy
import gc
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import _ExtraFields_Allocation
from torch._subclasses import FakeTensorMode
from torch.profiler._utils import traverse_dfs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lmloom.stored.checkpoints import Rules
from lmloom.trainer.kernels import attention, fast_paths, layers, mixers
from lmloom.trainer.model import experts, lora
from lmloom.trainer.model.building import blocks, with_dropout
from lmloom.trainer.model.loading import skeleton
from lmloom.trainer.model.loss_model import LossModel
from lmloom.trainer.model.preparing import recompute
from lmloom.trainer.settings import ModelSettings

_SHORTEST_ROW = 128  # Shorter documents would share a mask, which takes values to make.


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def measured_peak(device: torch.device) -> Iterator[Peak]:
    """Once the block has ended, holds the most bytes that the tensors which were made in it took at one time."""
    peak = Peak()
    gc.collect()  # An older tensor that is freed during the block would be taken off the sum.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    profile: Any = torch.autograd.profiler.profile(profile_memory=True)
    profile._parse_kineto_results = lambda results: []  # Making a Python object of each operation would take seconds.
    with profile:
        yield peak
    events = traverse_dfs(profile.kineto_results.experimental_event_tree())
    changes = [each for each in events if isinstance(each.extra_fields, _ExtraFields_Allocation)]
    # A file that is mapped is reported too, with no total. The kernel can drop its pages, so it does not count.
    made = [each for each in changes if each.extra_fields.alloc_size > 0 and each.extra_fields.total_allocated]
    if made:
        first = min(made, key=lambda each: each.start_time_ns).extra_fields
        peak.bytes = max(each.extra_fields.total_allocated for each in made) - first.total_allocated + first.alloc_size


class FakeModel:
    """The model with fake tensors for weights. They have shapes and types, and take no memory."""

    def __init__(self, config: Any, settings: ModelSettings, rules: Rules, new_ids: list[int], length: int) -> None:
        self._settings, model = settings, skeleton(with_dropout(copy.deepcopy(config), settings.dropout))
        if settings.lora:
            with torch.device("meta"):
                lora.add(model, settings.lora, new_ids, text_only=rules.adapt_text_model)
        paths = fast_paths.expected(model, length, rules)
        if paths.flat:
            layers.install(mixers.forms(model))
            model.config._attn_implementation = attention.NAME
        self._model, self._fakes = LossModel(model, paths).train(), FakeTensorMode(allow_non_fake_inputs=True)
        self.step_bytes = cache(self._step_bytes)

    def place(self, dtype: torch.dtype, *, recomputes: bool, is_plain: bool) -> None:
        """Does what a strategy does. One without plain weights runs the model with all of them in `dtype`."""
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._dtype, self._is_plain, model = dtype, is_plain, self._model.model
        self._fake_weights(model, torch.float32 if self._settings.dtype == "fp32" else dtype)
        forms = layers.quicker_forms(model, plain_weights=is_plain, lean=self._model.paths.lean)
        if self._settings.quantize:  # Around a quantized layer, the adapter runs as PEFT wrote it.
            forms = {each: form for each, form in forms.items() if not lora.is_linear(each)}
        layers.install(forms)
        experts.tune(model)
        if recomputes:
            recompute(model)

    def _step_bytes(self, rows: int, length: int, *, has_gradients: bool) -> int:
        """The most that a forward and a backward pass add. That includes the gradients unless it `has_gradients`."""
        model, tally, width = self._model, _Tally(), max(length, _SHORTEST_ROW)
        documents = torch.zeros(math.ceil(rows * length / width), width, dtype=torch.long)
        batch = fast_paths.probe_batch(documents, 1 if model.paths.flat else len(documents))
        with self._fakes, _repeating(model.model, tally):
            tensors = {name: each for name, each in vars(batch).items() if torch.is_tensor(each)}
            fakes: dict[str, Any] = {name: self._fake(each, each.dtype) for name, each in tensors.items()}
            batch = replace(batch, **fakes)
            for weight in model.parameters():
                weight.grad = torch.empty_like(weight) if has_gradients and weight.requires_grad else None
            with tally:
                with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                    loss, _ = model(batch, in_place=self._is_plain and self._dtype != torch.float16)
                loss.backward()
        return tally.peak

    def _fake(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty(like.shape, dtype=dtype, device=self._device)

    def _fake_weights(self, model: nn.Module, frozen: torch.dtype) -> None:
        made: dict[Tensor, nn.Parameter] = {}
        with self._fakes:
            for module in model.modules():
                for name, old in module._parameters.items():
                    if old is not None:
                        dtype = torch.float32 if old.requires_grad or old.ndim < 2 else frozen
                        new = self._fake(old, dtype if self._is_plain else self._dtype)
                        module._parameters[name] = made.setdefault(old, nn.Parameter(new, old.requires_grad))
                for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                    module._buffers[name] = self._fake(buffer, buffer.dtype)


class _Tally(TorchDispatchMode):
    """Adds up the tensors that operations make, for as long as those tensors live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:  # Code that asks for a value gets a zero.
            return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        if func is torch.ops.aten._pin_memory.default:
            return args[0]
        if func is torch.ops.aten._grouped_mm.default:  # The experts' matmul, whose fake form knows only bf16.
            result = func(*(each.bfloat16() for each in args[:2]), *args[2:], **kwargs or {}).to(args[0].dtype)
        else:
            result = func(*args, **kwargs or {})
        if not (func.is_view or func._schema.is_mutable) or func is torch.ops.aten.lift_fresh.default:
            given = {id(each) for each in _storages(args)} if func is not torch.ops.aten.lift_fresh.default else ()
            for storage in _storages(result):
                if id(storage) not in given:
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in tree_leaves(values) if torch.is_tensor(each) and not each.is_sparse]


@contextmanager
def _repeating(model: Any, tally: _Tally) -> Iterator[None]:
    """Within the block, most layers only keep as much as an earlier layer of their kind did, which is far quicker.

    The first and the last layer always run, since the peak is in the backward pass of one of them.
    """
    starts: dict[int, int] = {}
    extras: dict[int, tuple[Any, ...] | None] = {}

    def note_start(number: int, *_: Any) -> None:
        starts.setdefault(number, tally.now)

    def note_output(number: int, block: nn.Module, _: Any, output: Any) -> None:
        extras[number] = None if torch.is_tensor(output) else output[1:]

    def imitate(twin: int, block: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        trained = (each for each in block.parameters() if each.requires_grad)
        output = _Keeping.apply(max(starts[twin + 1] - starts[twin], 0), hidden_states, *trained)
        return output if (more := extras[twin]) is None else (output, *more)

    twins: dict[Any, int] = {}
    found, types = blocks(model), getattr(model.config.get_text_config(), "layer_types", None) or [None]
    with ExitStack() as undo:
        for number, block in enumerate(found):
            undo.enter_context(block.register_forward_pre_hook(partial(note_start, number)))
            undo.enter_context(block.register_forward_hook(partial(note_output, number)))
            kind = types[number % len(types)], *((each.shape, each.requires_grad) for each in block.parameters())
            if 0 < number < len(found) - 1 and (twin := twins.setdefault(kind, number)) != number:
                undo.enter_context(layers.install({block: partial(imitate, twin, block)}))
        yield


class _Keeping(torch.autograd.Function):
    """Holds some bytes from the forward pass until the backward pass, and gives each input a gradient."""

    @staticmethod
    def forward(ctx: Any, size: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden.new_empty(size, dtype=torch.uint8), *weights)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, d_output, *map(torch.empty_like, ctx.saved_tensors[1:])
