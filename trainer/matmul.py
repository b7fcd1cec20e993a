"""The quickest way to multiply by a transposed weight, outside autograd."""

import platform

import torch
from torch import Tensor
from torch.nn import functional

_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LEAST_ELEMENTS = 1 << 16  # Of the weight. Below this, oneDNN's set-up for each new shape costs more than it saves.


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. For a wide result on AMD cores, MKL takes up to 1.7 times as long as oneDNN."""
    is_wide = len(weight) > weight.shape[1] and weight.numel() >= _LEAST_ELEMENTS and weight.is_contiguous()
    if _HAS_ONEDNN and is_wide and len(x) and x.is_cpu and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return functional.linear(x, weight)
