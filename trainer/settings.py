"""The trainer's settings. `lmloom.params` validates these same classes as the `model` and `train` sections."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from lmloom.base.settings import SettingError, setting, shaping

# GPT-2 shapes, as (layers, heads, width).
SCRATCH_SIZES = {"tiny": (2, 4, 128), "half": (6, 12, 768), "small": (12, 12, 768), "medium": (24, 16, 1024)}
_DTYPE_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(kw_only=True)
class LoraSettings:
    r: int = setting(8, "Rank of the adapter matrices.", ge=1)
    alpha: float = setting(16.0, "The adapter's output is scaled by `alpha / r`.", gt=0)
    dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    target_modules: list[str] | None = setting(
        None, "Names of the layers to adapt. Absent: every linear layer but the output layer.", min_length=1
    )
    modules_to_save: list[str] | None = setting(
        None, "Names of modules to train whole and keep in the adapter, such as `lm_head`.", min_length=1
    )
    export: Literal["both", "merged", "adapter"] = setting("both", "Export the merged model, the adapter or both.")
    fresh: bool = setting(False, "If the base was itself made with LoRA: start a new adapter, and not from its one.")


@dataclass(kw_only=True)
class ModelSettings:
    base: str | None = setting(
        None, "The model to start from: a folder, a checkpoint, a Hub id or `registry:NAME[@VERSION]`.", min_length=1
    )
    scratch: Literal["tiny", "half", "small", "medium"] | None = setting(
        None, "In place of `base`: a new GPT-2 of this size. `base: scratch:tiny` means the same."
    )
    config: str | None = setting(None, "In place of `base`: a new model from this `config.json`.", min_length=1)
    weights: str | None = setting(
        None, "A state dict (`.safetensors`, `.pt`, `.bin`) to put into that model before training.", min_length=1
    )
    max_length: int | Literal["auto"] = setting(
        "auto",
        "Tokens in a row. `auto` fits the longest conversation, or the longest text up to 2,048, "
        "within the model's limit. A rare long one gets a row of its own, and does not widen the rest.",
        ge=8,
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "The type of frozen weights and of a new model's export, and the default of `train.precision`. "
        "With `fp32`, a 16-bit base is always exported in fp32.",
    )
    dropout: float | None = setting(None, "Replaces every dropout rate. Absent: the model's own.", ge=0, lt=1)
    lora: LoraSettings | None = setting(
        None, "Train a LoRA adapter (empty or `{}` for defaults). Absent: every weight."
    )
    trust_remote_code: bool = setting(False, "Run the Python code that comes with the model.", operational=True)

    def __post_init__(self) -> None:
        self.dtype = _DTYPE_ALIASES.get(self.dtype, self.dtype)  # type: ignore[assignment]
        if self.base and self.base.startswith("scratch:") and not self.scratch:
            size = self.base.removeprefix("scratch:").strip()
            if size not in SCRATCH_SIZES:
                raise SettingError(f"`{size}` is no scratch size. Use one of: {', '.join(SCRATCH_SIZES)}.")
            self.base, self.scratch = None, size  # type: ignore[assignment]
        if [self.base, self.scratch, self.config].count(None) != 2:
            raise SettingError(
                "give exactly one of `base`, `scratch` and `config`, such as `base: distilbert/distilgpt2` or "
                "`base: scratch:tiny`."
            )
        if self.is_new and self.lora:
            raise SettingError("LoRA adapts a trained model. Remove `lora`, or give a `base`.")

    @property
    def is_new(self) -> bool:
        return not (self.base or self.weights)


@dataclass(kw_only=True)
class DeepSpeedSettings:
    stage: Literal[0, 1, 2, 3] = setting(2, "ZeRO stage. 0 shares nothing out, and runs as DDP.")
    offload_optimizer: bool = setting(False, "Keep the optimizer's state in CPU memory.")
    offload_params: bool = setting(False, "Keep the weights in CPU memory too. Needs stage 3.")
    config: str | None = setting(
        None, "Your own DeepSpeed JSON. Its values replace the defaults, so editing it can retrain.", min_length=1
    )

    def __post_init__(self) -> None:
        if self.offload_params and self.stage != 3 and not self.config:
            raise SettingError("only stage 3 can offload the weights. Set `stage: 3`.", "offload_params")


@dataclass(kw_only=True)
class CheckpointSettings:
    steps: int = setting(200, "Save after every this many steps.", ge=1)
    minutes: float = setting(30.0, "Also save when the last checkpoint is this old.", gt=0)
    epochs: int | None = setting(None, "Also save after every this many epochs.", ge=1)
    keep: int | Literal["all"] = setting(2, "How many of a run's newest checkpoints stay, beside its best.", ge=1)
    keep_runs: int | Literal["all"] = setting(2, "How many finished runs keep their checkpoints.", ge=0)


@dataclass(kw_only=True)
class ValidationSettings:
    steps: int | None = setting(
        None, "Validate at the start and after every this many steps. Absent: after each epoch.", ge=1
    )
    max_rows: int | None = setting(None, "Validate on a fixed sample of this many rows. Absent: on all.", ge=1)
    patience: int | None = setting(None, "Stop once this many validations in a row bring no improvement.", ge=1)
    min_delta: float = setting(0.0, "How far the loss must fall to count as an improvement.", ge=0)
    keep_best: bool | None = setting(
        None,
        "Export the step with the lowest validation loss, and not the last. Absent: with `patience`, or if the last "
        "is clearly worse.",
    )

    @property
    def keeps_best(self) -> bool:
        return bool(self.patience) if self.keep_best is None else self.keep_best


@dataclass(kw_only=True)
class SampleSettings:
    prompts: list[str] = setting(list, "Texts to continue, or questions if the model has a chat template.")
    steps: int | None = setting(
        None, "Sample after every this many steps. Absent: at each validation.", operational=True, ge=1
    )
    max_new_tokens: int = setting(40, "The longest sample.", ge=1)
    temperature: float = setting(0.7, "0 always takes the likeliest token.", ge=0)
    top_k: int = setting(0, "Draw from this many of the likeliest tokens. 0: from all.", ge=0)
    top_p: float = setting(1.0, "Draw from the likeliest tokens that hold this much probability.", gt=0, le=1)
    raw: bool = setting(False, "Continue the prompts as text, even if the model can chat.")

    def __post_init__(self) -> None:
        if not all(prompt.strip() for prompt in self.prompts):
            raise SettingError("a prompt cannot be empty. Remove it.", "prompts")


@dataclass(kw_only=True)
class WandbSettings:
    project: str | None = setting(None, "Absent: the model's name.", min_length=1)
    entity: str | None = setting(None, "The team. Absent: your default one.", min_length=1)
    name: str | None = setting(None, "The run's name. Absent: W&B makes one up.", min_length=1)
    group: str | None = setting(None, "The group of runs that it joins.", min_length=1)


@dataclass(kw_only=True)
class TrainSettings:
    epochs: float = setting(1.0, "Passes over the train split.", gt=0)
    max_steps: int | None = setting(None, "Train for exactly this many steps, whatever `epochs` says.", ge=1)
    global_batch_size: int = setting(8, "Rows in one optimizer step, over all devices.", ge=1)
    packing: bool = setting(True, "Fill each row with several documents. Off: one document to a row.")
    mixture: dict[str, float] | None = setting(
        None, "Each source's share of the tokens. Absent: each by its size.", min_length=1
    )
    learning_rate: float | None = setting(
        None, "Peak learning rate. Absent: 5e-5, or 2e-4 with LoRA, or 6e-4 from scratch.", gt=0
    )
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "Decay after the warm-up.")
    warmup_ratio: float = setting(0.03, "Share of the steps over which the learning rate rises.", ge=0, le=1)
    warmup_steps: int | None = setting(None, "The warm-up in steps, whatever `warmup_ratio` says.", ge=0)
    betas: list[float] = setting(lambda: [0.9, 0.999], "AdamW's two decay rates.")
    epsilon: float = setting(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0)
    no_decay: list[str] = setting(
        lambda: ["bias", "norm"], "Weights without decay: `bias`, `norm`, `embedding`, or a part of their name."
    )
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "Of the arithmetic. `auto` is bf16 on a GPU that has it, fp16 on an older GPU and fp32 on CPU."
    )
    validation: ValidationSettings = setting(ValidationSettings, "When to validate, and when to stop early.")
    resume_from: str | None = setting(None, "A checkpoint to go on from, with its optimizer and step.", min_length=1)
    strategy: Literal["auto", "single", "ddp", "fsdp", "deepspeed"] = setting(
        "auto", "`auto` is the simplest one under which the model fits in memory.", operational=True
    )
    processes_per_node: int | Literal["auto"] = setting(
        "auto", "`auto` is one for each visible GPU, or one on CPU.", operational=True, ge=1
    )
    nodes: int = setting(1, "Machines. Each further one runs `lmloom join`.", operational=True, ge=1)
    rendezvous: str | None = setting(
        None, "`HOST[:PORT]` at which the others reach this machine. Absent: its name, any port.", operational=True
    )
    micro_batch_size: int | Literal["auto"] = setting(
        "auto",
        "Rows that a process holds at once. `auto` is as many as are quicker and, by estimate, fit in memory.",
        operational=True,
        ge=1,
    )
    gradient_checkpointing: bool = setting(
        False, "Recompute activations in the backward pass: slower, in less memory.", operational=True
    )
    compile: bool | Literal["auto"] = setting(
        "auto", "Compile the model's blocks, under `single` and `ddp`. `auto` does so on a GPU.", operational=True
    )
    deepspeed: DeepSpeedSettings = setting(DeepSpeedSettings, "For `strategy: deepspeed`.", operational=True)
    checkpoint: CheckpointSettings = setting(CheckpointSettings, "When to save, and what stays.", operational=True)
    stall_minutes: float = setting(30.0, "End a run that makes no progress for this long.", operational=True, gt=0)
    samples: SampleSettings = setting(SampleSettings, "Text that the model writes. A change reruns only evaluate.")
    trackers: list[Literal["tensorboard", "wandb"]] = setting(
        list, "Also log the run to these. Each needs the extra of its name.", operational=True
    )
    wandb: WandbSettings = setting(WandbSettings, "For the `wandb` tracker.", operational=True)

    def __post_init__(self) -> None:
        if self.strategy == "auto" and self.deepspeed.config:
            self.strategy = "deepspeed"
        if self.strategy == "single" and (self.processes_per_node not in ("auto", 1) or self.nodes > 1):
            raise SettingError(
                "`strategy: single` runs one process. Use `ddp`, or remove `processes_per_node` and `nodes`."
            )
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise SettingError("expected two numbers from 0 to below 1, such as [0.9, 0.95].", "betas")
        if self.mixture and (min(self.mixture.values()) < 0 or not any(self.mixture.values())):
            raise SettingError("no share may be negative, and one must be above 0.", "mixture")
        if self.rendezvous is not None:
            address = re.fullmatch(r"\w[\w.-]*(?::(\d+))?", self.rendezvous)
            if not address or int(address[1] or 0) > 65535:
                raise SettingError("expected HOST or HOST:PORT, such as node1:29400.", "rendezvous")

    def shaping_weights(self) -> dict[str, Any]:
        """Returns the result-shaping settings without `samples`, which shape only the report."""
        return shaping(replace(self, samples=SampleSettings()))
