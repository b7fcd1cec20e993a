"""The ranks of a run, and the few things that they tell each other outside the model."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
_TIMEOUT = timedelta(days=1)  # The launcher ends a stalled run, and first takes each rank's stack.


def local_device() -> torch.device:
    """This rank's device, which also becomes torch's current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


class World:
    def __init__(self) -> None:
        self.rank, self.size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.is_main = self.rank == 0
        self.device = local_device()
        if self.size > 1:
            self.connect()

    def connect(self) -> None:
        """Joins the process group. FSDP and DeepSpeed need a group even for one process."""
        if not distributed.is_initialized():
            alone: dict[str, Any] = {"store": distributed.HashStore()} if self.size == 1 else {}
            backend = "nccl" if self.device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, rank=self.rank, world_size=self.size, timeout=_TIMEOUT, **alone)

    def sum(self, *local_values: float | Tensor) -> list[float]:
        """Each value summed over the ranks."""
        totals = torch.stack([torch.as_tensor(each, dtype=torch.float64, device=self.device) for each in local_values])
        if self.size > 1:
            distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, local_value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = [local_value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, local_value)
        return values

    def barrier(self) -> None:
        self.sum(0.0)

    def from_main(self, decide: Callable[[], T]) -> T:
        """Rank 0 calls `decide`, and every rank gets its answer."""
        return self.gather(decide() if self.is_main else None)[0]  # type: ignore[return-value]
