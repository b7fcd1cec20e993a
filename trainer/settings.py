"""The trainer's settings. `lmloom.params` validates these same classes as the `model` and `train` sections."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lmloom.base.events import Events
from lmloom.base.settings import setting

# GPT-2 shapes, as (layers, heads, width).
SCRATCH_SIZES = {"tiny": (2, 4, 128), "half": (6, 12, 768), "small": (12, 12, 768), "medium": (24, 16, 1024)}


@dataclass(kw_only=True)
class LoraSettings:
    r: int = setting(8, "Rank of the adapter matrices.", ge=1)
    alpha: float = setting(16.0, "The adapter's output is scaled by `alpha / r`.", gt=0)
    dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    target_modules: list[str] | None = setting(
        None, "Names of the layers to adapt. Absent: every linear layer but the output layer.", min_length=1
    )


@dataclass(kw_only=True)
class ModelSettings:
    base: str | None = setting(
        None, "The model to start from: a folder, a Hub id or `registry:NAME[@VERSION]`.", min_length=1
    )
    scratch: Literal["tiny", "half", "small", "medium"] | None = setting(
        None, "In place of `base`: a new GPT-2 of this size. `base: scratch:tiny` means the same."
    )
    max_length: int | Literal["auto"] = setting(
        "auto",
        "Tokens in a row. `auto` fits the longest conversation, or the longest text up to 2,048, "
        "within the model's limit.",
        ge=8,
    )
    dropout: float | None = setting(None, "Replaces every dropout rate. Absent: the model's own.", ge=0, lt=1)
    lora: LoraSettings | None = setting(None, "Train a LoRA adapter (`{}` for defaults). Absent: every weight.")

    def __post_init__(self) -> None:
        if self.base and self.base.startswith("scratch:") and not self.scratch:
            size = self.base.removeprefix("scratch:").strip()
            if size not in SCRATCH_SIZES:
                raise ValueError(f"`{size}` is no scratch size. Use one of: {', '.join(SCRATCH_SIZES)}")
            self.base, self.scratch = None, size  # type: ignore[assignment]
        if (self.base is None) == (self.scratch is None):
            raise ValueError("give exactly one of `base` and `scratch`, such as `base: distilbert/distilgpt2`")
        if self.scratch and self.lora:
            raise ValueError("LoRA adapts a trained model. Remove `lora`, or give `base` in place of `scratch`")


@dataclass(kw_only=True)
class DeepSpeedSettings:
    stage: Literal[1, 2, 3] = setting(2, "ZeRO stage.")
    offload_optimizer: bool = setting(False, "Keep the optimizer's state in CPU memory.")


@dataclass(kw_only=True)
class CheckpointSettings:
    steps: int = setting(200, "Save after every this many steps.", ge=1)
    minutes: float = setting(30.0, "Also save when the last checkpoint is this old.", gt=0)
    keep: int = setting(2, "How many checkpoints of an unfinished run to keep.", ge=1)


@dataclass(kw_only=True)
class TrainSettings:
    epochs: float = setting(1.0, "Passes over the train split.", gt=0)
    max_steps: int | None = setting(None, "Train for exactly this many steps, whatever `epochs` says.", ge=1)
    global_batch_size: int = setting(8, "Packed rows in one optimizer step, over all devices.", ge=1)
    learning_rate: float | None = setting(
        None, "Peak learning rate. Absent: 5e-5, or 2e-4 with LoRA, or 6e-4 from scratch.", gt=0
    )
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "Decay after the warm-up.")
    warmup_ratio: float = setting(0.03, "Share of the steps over which the learning rate rises.", ge=0, le=1)
    weight_decay: float = setting(0.0, "AdamW's weight decay. Biases and norms have none.", ge=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "`auto` is bf16 on a GPU that has it, fp16 on an older GPU and fp32 on CPU."
    )
    strategy: Literal["auto", "single", "ddp", "deepspeed"] = setting(
        "auto", "`auto` is `single` for one process and `ddp` for more.", operational=True
    )
    processes_per_node: int | Literal["auto"] = setting(
        "auto", "`auto` is one for each visible GPU, or one on CPU.", operational=True, ge=1
    )
    micro_batch_size: int | Literal["auto"] = setting(
        "auto",
        "Rows that a process holds at once. `auto` is about 2,048 tokens on CPU and 8,192 on a GPU.",
        operational=True,
        ge=1,
    )
    gradient_checkpointing: bool = setting(
        False, "Recompute activations in the backward pass: slower, in less memory.", operational=True
    )
    deepspeed: DeepSpeedSettings = setting(DeepSpeedSettings, "For `strategy: deepspeed`.", operational=True)
    checkpoint: CheckpointSettings = setting(CheckpointSettings, "When to save.", operational=True)
    trackers: list[Literal["tensorboard", "wandb"]] = setting(
        list, "Also log each step to these. Each needs the extra of its name.", operational=True
    )

    def __post_init__(self) -> None:
        if self.strategy == "single" and self.processes_per_node not in ("auto", 1):
            raise ValueError("`strategy: single` runs one process. Use `ddp`, or remove `processes_per_node`")


@dataclass(kw_only=True)
class Job:
    """Everything that a rank needs to know."""

    name: str
    seed: int
    model: ModelSettings
    train: TrainSettings
    base_folder: Path | None
    base_revision: str | None
    tokens: Path
    output: Path
    """Receives `model/`, `adapter/` and `metrics/`."""
    checkpoints: Path
    events: Events

    @property
    def stop_file(self) -> Path:
        """The launcher makes this file to ask for a checkpoint and a stop."""
        return self.checkpoints / "stop"
