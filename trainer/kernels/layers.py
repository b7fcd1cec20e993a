"""Quicker forms of common layers. Each keeps its weights and their names, and the export is made without them.

The compiler gets plain operations in place of our own backward passes. It fuses those itself, and torch 2.11 compiles
a `Function` that works in place to a wrong gradient.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lmloom.trainer.kernels import adapters, cpu

Forward = Callable[..., Tensor]
Forms = dict[nn.Module, Forward]


def quicker_forms(model: Any, *, plain_weights: bool, lean: bool) -> Forms:
    """A `forward` for each module that has a quicker one.

    Without `plain_weights`, a weight is there only while its own module runs, and its gradient must be dense.
    `lean` is `Rules.lean_kernels`.
    """
    forms = {module: form for module in model.modules() if (form := _form_of(module, plain_weights, lean))}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if plain_weights and type(embedding) is nn.Embedding and embedding.weight is getattr(head, "weight", None):
        forms[embedding] = MethodType(_sparse_lookup, embedding)
    return forms


def answering_forms(model: Any) -> Forms:
    """A `forward` for each plain linear layer that is in fp32 on the CPU."""
    layers = (each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each))
    ours = (each for each in layers if each.weight.is_cpu and each.weight.dtype == torch.float32)
    return {each: MethodType(cpu.answering_linear, each) for each in ours}


def install(forms: Forms) -> ExitStack:
    """Gives the modules these forms: for good, or under `with` for the block."""
    undo = ExitStack()
    for module, form in forms.items():
        module.forward = form
        undo.callback(delattr, module, "forward")
    return undo


def _form_of(module: Any, plain_weights: bool, lean: bool) -> Forward | None:
    """Each form is a method. With a `partial` for each module, torch would compile each block anew."""
    if type(module) is NewGELUActivation:  # It spells out in seven operations what PyTorch does in one.
        return MethodType(_gelu, module)
    if type(module) is nn.Dropout:
        return MethodType(cpu.dropout, module)
    if plain_weights and type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        return MethodType(_rms_norm, module)
    if plain_weights and adapters.is_plain(module):
        return MethodType(adapters.lean_linear if lean else adapters.linear, module)
    if plain_weights and lean and adapters.is_gated(module):
        return MethodType(adapters.gated, module)
    if plain_weights and cpu.ONEDNN_ALWAYS_WINS and type(module) in (nn.Linear, Conv1D):
        return MethodType(_lean_dense if lean else _dense, module)
    return None


def _gelu(_: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _sparse_lookup(embedding: nn.Embedding, ids: Tensor) -> Tensor:
    """Autograd adds these few rows to the output layer's gradient, and makes no second matrix for them."""
    return functional.embedding(ids, embedding.weight, embedding.padding_idx, sparse=ids.is_cpu)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == norm.weight.dtype == torch.float32 and not is_compiling():
        return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)
    if not x.is_cpu and norm.weight.ndim == 1 and (x.dtype == norm.weight.dtype or not norm.weight.requires_grad):
        # One kernel, in the input's type. A frozen weight in fp32 would widen the output, for each matmul to narrow.
        with torch.autocast(x.device.type, enabled=False):
            return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)
    return type(norm).forward(norm, x)


class _RmsNorm(torch.autograd.Function):
    """Half of the passes that autograd makes. On CPU, `rms_norm` is not fused."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1] + epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        scaled = d_output * factor
        product = scaled * x
        d_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (product @ weight)[..., None] * factor.square() / x.shape[-1]
        return scaled.mul_(weight).addcmul_(x, along, value=-1), d_weight, None


def _lean_dense(layer: Any, x: Tensor) -> Tensor:
    return _dense(layer, x, cpu.quickest)


def _dense(layer: Any, x: Tensor, multiply: cpu.Multiply = torch.matmul) -> Tensor:
    is_ours = x.is_cpu and x.dtype == layer.weight.dtype == torch.float32
    if not is_ours or torch.is_autocast_enabled("cpu") or is_compiling():
        return type(layer).forward(layer, x)
    output = _Dense.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias, isinstance(layer, Conv1D), multiply)
    return output.view(*x.shape[:-1], output.shape[-1])


class _Dense(torch.autograd.Function):
    """A linear layer on our choice of matmul. Conv1D stores its weight `transposed`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, multiply: cpu.Multiply
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transposed, ctx.multiply = transposed, multiply
        output = cpu.linear(x, weight.T if transposed else weight)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        d_x = cpu.linear(d_output, weight if ctx.transposed else weight.T) if for_x else None
        d_weight = ctx.multiply(*((x.T, d_output) if ctx.transposed else (d_output.T, x))) if for_weight else None
        return d_x, d_weight, d_output.sum(0) if for_bias else None, None, None
