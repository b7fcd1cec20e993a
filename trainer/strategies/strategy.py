"""What the loop asks of a strategy, and the collectives that all strategies share."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from lmloom.base.errors import UserError
from lmloom.trainer.batches import Batch
from lmloom.trainer.loss import LossModel
from lmloom.trainer.settings import TrainSettings


def resolve_precision(precision: str) -> str:
    gpu = torch.cuda.is_available()
    has_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        return "bf16" if has_bf16 else "fp16" if gpu else "fp32"
    if (precision == "fp16" and not gpu) or (precision == "bf16" and gpu and not has_bf16):
        raise UserError(f"train.precision: this device cannot train in {precision}. Use `auto`.")
    return precision


class Strategy(ABC):
    name: str
    layout: str
    """A checkpoint loads only under the layout that saved it."""
    accelerator: Any
    model: Any
    optimizer: Any

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.precision = resolve_precision(settings.precision)
        self.mixed_precision = "no" if self.precision == "fp32" else self.precision

    @abstractmethod
    def wrap(self, model: LossModel) -> None:
        """Takes the model over, and makes its optimizer."""

    @abstractmethod
    def backward(self, batch: Batch, global_weight: float, last: bool) -> Tensor:
        """Adds the batch's part to the gradient of the step's mean loss. Returns its summed loss."""

    @abstractmethod
    def step(self) -> float:
        """Clips, updates the weights and clears the gradient. Returns its norm before clipping."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The trained weights, whole, in fp32 and on CPU. Every rank calls it, and rank 0 gets them."""

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    # Not Accelerate's figures: under DeepSpeed on CPU it takes every rank for the only one.
    @property
    def rank(self) -> int:
        return distributed.get_rank() if distributed.is_initialized() else 0

    @property
    def world_size(self) -> int:
        return distributed.get_world_size() if distributed.is_initialized() else 1

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def global_sum(self, *local_values: float | Tensor) -> list[float]:
        """Each value summed over the ranks."""
        totals = torch.stack([torch.as_tensor(each, dtype=torch.float64, device=self.device) for each in local_values])
        if self.world_size > 1:
            distributed.all_reduce(totals)
        return totals.tolist()

    def barrier(self) -> None:
        self.global_sum(0.0)
