"""The quickest way to multiply by a transposed weight, outside autograd.

The choice depends on the CPU's kind and never on a timing, so that a machine always gives the same bytes.
"""

import platform

import torch
from torch import Tensor
from torch.nn import functional

_CPU = torch.cpu.get_capabilities()
_HAS_ONEDNN = platform.machine() == "x86_64" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# There MKL is a quarter slower than oneDNN for any shape. On older AMD cores it is slower only for a wide result.
ONEDNN_ALWAYS_WINS = _HAS_ONEDNN and "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)
_LEAST_ELEMENTS = 1 << 16  # Of the weight. Below this, oneDNN's set-up for each new shape costs more than it saves.


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`."""
    is_wide = len(weight) > weight.shape[1] and weight.is_contiguous()
    wins = is_wide or (ONEDNN_ALWAYS_WINS and (weight.is_contiguous() or weight.T.is_contiguous()))
    if _HAS_ONEDNN and wins and weight.numel() >= _LEAST_ELEMENTS and len(x) and x.is_cpu and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
    return functional.linear(x, weight)
