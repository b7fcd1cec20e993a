"""DeepSpeed ZeRO: the ranks share out the optimizer's state (1), the gradients (2) and the weights (3)."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from lmloom.trainer.batches import Batch
from lmloom.trainer.loss import LossModel
from lmloom.trainer.model import trainable
from lmloom.trainer.optimizer import build_optimizer
from lmloom.trainer.settings import TrainSettings
from lmloom.trainer.strategies.strategy import Strategy

_BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default is ten times this: a 2 GB buffer, whatever the model.
_TAG = "deepspeed"


class Zero(Strategy):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        plugin = DeepSpeedPlugin(hf_ds_config=_config(settings), zero3_init_flag=False)
        self.accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision=self.mixed_precision)
        # Or at stage 3 transformers would load each model as shards, and the start-up probes and
        # the export need a whole one.
        unset_hf_deepspeed_config()
        self.name = f"deepspeed stage {settings.deepspeed.stage}"
        offload = ", offload_optimizer" if settings.deepspeed.offload_optimizer else ""
        self.layout = f"{self.name}{offload}, processes_per_node {self.world_size}"

    def wrap(self, model: LossModel) -> None:
        self._plain = model.model
        self.model, self.optimizer = self.accelerator.prepare(model, build_optimizer(model, self.settings))

    def backward(self, batch: Batch, global_weight: float, last: bool) -> Tensor:
        # We call the engine ourselves: Accelerate's `backward` would also clip and step.
        self.model.set_gradient_accumulation_boundary(last)
        loss = self.model(**batch.inputs(self.device))
        self.model.backward(loss * (self.world_size / global_weight), scale_wrt_gas=False)
        if not last:
            self.model.step()  # Off the boundary this updates nothing, but the engine counts on the call.
        return loss.detach()

    def step(self) -> float:
        self.model.step()
        norm = self.model.get_global_grad_norm()
        return float("inf") if norm is None else float(norm)  # None: the first fp16 step overflowed.

    def save(self, folder: Path) -> None:
        self.model.save_checkpoint(str(folder), _TAG, save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        self.model.load_checkpoint(str(folder), _TAG, load_module_strict=False)

    def weights(self) -> dict[str, Tensor]:
        gathered = {}
        for name, parameter in trainable(self._plain).items():
            whole = safe_get_full_fp32_param(parameter)
            if self.rank == 0:
                gathered[name] = whole.detach().cpu()
        return gathered


def _config(settings: TrainSettings) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": settings.deepspeed.stage, "reduce_bucket_size": _BUCKET_ELEMENTS}
    if settings.deepspeed.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        # Left out, this would be 1.0.
        "gradient_clipping": settings.max_grad_norm,
        # The loop sizes batches and marks each step's end itself. Any accumulation above 1 makes
        # DeepSpeed add up the gradients of micro-batches in place of replacing them.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        # PyTorch's fused AdamW runs on CPU too, and needs no compiling.
        "zero_force_ds_cpu_optimizer": False,
    }
