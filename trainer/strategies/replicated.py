"""One process, or DDP: every rank holds the whole model."""

import math
import os
from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from lmloom.trainer.batches import Batch
from lmloom.trainer.loss import LossModel
from lmloom.trainer.model import assign, trainable
from lmloom.trainer.optimizer import build_optimizer
from lmloom.trainer.settings import TrainSettings
from lmloom.trainer.strategies.strategy import Strategy


class Replicated(Strategy):
    layout = "single or ddp"

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
        if alone:
            os.environ.pop("LOCAL_RANK", None)  # Or Accelerate would wrap a lone process in DDP.
        self.name = "single" if alone else "ddp"
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision=self.mixed_precision,
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)],
        )

    def wrap(self, model: LossModel) -> None:
        self._plain = model.model
        if self.precision != "fp32":
            # Autocast would make this copy of each frozen matrix in every forward pass.
            for parameter in model.parameters():
                if not parameter.requires_grad and parameter.ndim >= 2:
                    parameter.data = parameter.to(torch.bfloat16 if self.precision == "bf16" else torch.float16)
        model.to(self.device)
        self.model, self.optimizer = self.accelerator.prepare(model, build_optimizer(model, self.settings))

    def backward(self, batch: Batch, global_weight: float, last: bool) -> Tensor:
        with nullcontext() if last else self.accelerator.no_sync(self.model):
            loss = self.model(**batch.inputs(self.device))
            # DDP averages over the ranks, and we want their sum.
            self.accelerator.backward(loss * (self.world_size / global_weight))
        return loss.detach()

    def step(self) -> float:
        norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm or math.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def save(self, folder: Path) -> None:
        if self.rank == 0:
            scaler = self.accelerator.scaler
            state = {
                "weights": trainable(self._plain),
                "optimizer": self.optimizer.state_dict(),
                "scaler": scaler.state_dict() if scaler else None,
            }
            with (folder / "state.pt").open("wb") as file:  # Given a path, torch hides why a write failed.
                torch.save(state, file)

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
        assign(self._plain, state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])

    def weights(self) -> dict[str, Tensor]:
        return {name: each.detach().cpu() for name, each in trainable(self._plain).items() if self.rank == 0}
