"""DeepSpeed ZeRO: the ranks share out the optimizer's state (1), the gradients (2) and the weights (3)."""

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from torch import Tensor, nn
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from lmloom.base.errors import UserError, first_line
from lmloom.trainer.data.batches import Batch
from lmloom.trainer.job import Job
from lmloom.trainer.kernels.mixers import mixers_of
from lmloom.trainer.launch.world import World
from lmloom.trainer.model.building import blocks
from lmloom.trainer.model.loss_model import LossModel
from lmloom.trainer.optimizer import MOMENTS, build_optimizer
from lmloom.trainer.strategies.strategy import State, Strategy

_BUCKET_ELEMENTS = 50_000_000  # DeepSpeed's default is ten times this: a 2 GB buffer, whatever the model.


class Zero(Strategy):
    def __init__(self, job: Job, world: World) -> None:
        super().__init__(job, world)
        self.name = f"deepspeed stage {job.train.deepspeed.stage}"
        self.is_sharded = job.train.deepspeed.stage == 3
        if self.precision == "fp16" and not get_accelerator().is_fp16_supported():
            raise UserError(
                "train.precision: DeepSpeed cannot train in fp16 on this device. Use bf16 or fp32, and set "
                "`fp16.enabled` to `auto` if your DeepSpeed file has that key."
            )
        # On CPU it would compile this operator, which only inference uses, for a minute. A kill in that
        # minute leaves a lock behind on which every later start waits.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        os.environ.setdefault("LOCAL_RANK", "0")
        world.connect()
        deepspeed.init_distributed(torch.distributed.get_backend())

    def run(self, batch: Batch | None = None, **sampling: Any) -> Any:
        return self.model(batch, **sampling)

    @contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        self.model.set_gradient_accumulation_boundary(is_last)
        yield
        if not is_last:
            self.model.step()  # Off the boundary this updates nothing, but the engine counts on the call.

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss, scale_wrt_gas=False)

    def step(self) -> float:
        self.model.step()
        norm = self.model.get_global_grad_norm()
        # It gives -1 for a norm that is not finite, and keeps the old one when fp16 overflows.
        return float(norm) if self.model.was_step_applied() and norm is not None and norm >= 0 else math.inf

    def gather(self, part: str, name: str) -> Tensor:
        weight = self._plain.get_parameter(name)
        if part == "weight":
            return fragments.safe_get_full_fp32_param(weight)
        return fragments.safe_get_full_optimizer_state(weight, part)

    def counters(self) -> State:
        updates = max((int(each["step"]) for each in self._adamw.state.values() if each), default=0)
        scaler = {"scale": float(self.optimizer.loss_scale), "good_steps": 0} if self.precision == "fp16" else {}
        return {"updates": dict.fromkeys(self.weights, updates), "scaler": scaler}

    def _wrap(self, model: LossModel, undecayed: set[str]) -> None:
        config, exact = self._config(model), {name: each.data for name, each in self.weights.items()}
        for unit in (*blocks(model.model), model):
            for weight in unit.parameters():
                if not hasattr(weight, "ds_id") and (self.is_sharded or unit is model):
                    weight.data = weight.data.to(self.world.device, self.dtype, copy=True)
            if self.is_sharded:
                deepspeed.zero.Init(module=unit, config_dict_or_path=config, dtype=self.dtype)
        for mixer in mixers_of(model.model) if self.is_sharded and model.paths.flat else ():
            fragments.set_z3_leaf_module(mixer, True)  # Ranks call its parts unequally often, so it is gathered whole.
            mixer.register_forward_pre_hook(_with_watched_input, with_kwargs=True)
        if model.paths.balanced:
            # transformers adds its hooks on the routers at their first use, which only rank 0 has had. Added after
            # DeepSpeed's hooks, they would make the other ranks gather each router once more than rank 0 does.
            maybe_install_capturing_hooks(model.model.get_decoder())
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.world.device)
        self._adamw = build_optimizer(self.weights, undecayed, self.settings)
        self.model, self.optimizer, _, _ = deepspeed.initialize(model=model, optimizer=self._adamw, config=config)
        # AdamW would make its state at the first step. A resume needs it now, and below stage 3 DeepSpeed links
        # each weight to its part of that state when only the first group has one.
        groups = "fp32_partitioned_groups_flat" if self.is_sharded else "single_partition_of_fp32_groups"
        for flat in getattr(self.optimizer, groups):
            moments = {part: torch.zeros_like(flat) for part in MOMENTS}
            self._adamw.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}
        if not self.is_sharded:
            self.optimizer._lazy_init_hp_params_optimizer_state()
            self.optimizer.check_grad_overflow = True  # Or in fp32 it applies a gradient that is not finite.
        if self.precision != "fp32":  # It made its fp32 copies from the rounded weights.
            for name, weight in self.weights.items():
                self._set(weight, "weight", exact[name])

    def _restore(self, saved: State) -> None:
        if saved["scaler"] and self.precision == "fp16" and self.optimizer.dynamic_loss_scale:
            self.optimizer.loss_scaler.cur_scale = saved["scaler"]["scale"]
        for state in self._adamw.state.values():
            state["step"].fill_(max(saved["updates"].values()))
        for name, weight in self.weights.items():
            for part in MOMENTS if saved["updates"][name] else ():
                self._set(weight, part, saved[part][name])

    def _set(self, weight: nn.Parameter, part: str, whole: Tensor) -> None:
        scope, value = "full", whole
        if self.is_sharded:  # Its own slicing fails where the ranks do not divide a weight evenly.
            size = math.ceil(whole.numel() / self.world.size)
            own = whole.flatten()[self.world.rank * size :][:size]
            scope, value = "local", nn.functional.pad(own, (0, size - len(own)))
        if part == "weight":
            getattr(fragments, f"safe_set_{scope}_fp32_param")(weight, value)
        else:
            getattr(fragments, f"safe_set_{scope}_optimizer_state")(weight, value, part)

    def _config(self, model: LossModel) -> dict[str, Any]:
        settings, config = self.settings.deepspeed, copy.deepcopy(self.job.deepspeed)
        zero = config.setdefault("zero_optimization", {})
        zero["stage"] = settings.stage
        zero.setdefault("reduce_bucket_size", min(_BUCKET_ELEMENTS, sum(map(torch.numel, self.weights.values()))))
        if settings.offload_optimizer:
            zero.setdefault("offload_optimizer", {})["device"] = "cpu"
        if settings.offload_params:
            zero.setdefault("offload_param", {})["device"] = "cpu"
        # What `auto` stands for in transformers' Trainer.
        width = getattr(model.config.get_text_config(), "hidden_size", 1024)
        sizes = {
            "reduce_bucket_size": width * width,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
        }
        zero.update({key: size for key, size in sizes.items() if zero.get(key) == "auto"})
        for precision in ("fp16", "bf16"):
            config.setdefault(precision, {})["enabled"] = self.precision == precision
        config = _without_auto(config) | {
            # Left out, this would be 1.0.
            "gradient_clipping": self.settings.max_grad_norm,
            # The loop sizes batches and marks each step's end itself. Any accumulation above 1 makes
            # DeepSpeed add up the gradients of micro-batches in place of replacing them.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            # PyTorch's fused AdamW runs on CPU too, and needs no compiling.
            "zero_force_ds_cpu_optimizer": False,
        }
        try:
            DeepSpeedConfig(copy.deepcopy(config))
        except Exception as error:  # pydantic's, and plain assertions.
            cause = first_line(ValueError(" ".join(str(error).partition(" [type=")[0].split())))
            raise UserError(f"train.deepspeed.config: DeepSpeed refuses the file: {cause} Correct the file.") from error
        return config


def _with_watched_input(_: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """DeepSpeed frees a leaf's weights once its positional inputs have their gradients, or at once if it has none."""
    hidden = inputs[0] if inputs else options.pop("hidden_states")
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *inputs[1:]), options


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed's own default then applies."""
    return {
        key: _without_auto(each) if isinstance(each, dict) else each for key, each in section.items() if each != "auto"
    }
