"""Dropout for the CPU, where PyTorch draws one random number at a time and takes a quarter of a GPT-2 step."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


def draw(shape: torch.Size, rate: float) -> tuple[Tensor, float]:
    """Which elements are kept, and the factor that restores their mean. The rate is rounded to 16 bits.

    The seed comes from torch's generator, so `manual_seed` and gradient checkpointing work as they always do.
    """
    dropped, count = min(round(rate * _LEVELS), _LEVELS - 1), shape.numel()
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-count // 4)).view(np.uint16)
    return torch.from_numpy(bits[:count] >= dropped).view(shape), _LEVELS / (_LEVELS - dropped)


def dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    if not (module.training and x.is_cpu and 0 < module.p < 1):
        return nn.Dropout.forward(module, x)
    kept, factor = draw(x.shape, module.p)
    return torch.where(kept, x, 0).mul_(factor)
