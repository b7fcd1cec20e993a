"""The arithmetic of a step: its FLOPs, its memory, and so the micro-batch that `auto` stands for."""

import math
import time
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lmloom.trainer.kernels.loss import CHUNK_ELEMENTS
from lmloom.trainer.launch import devices
from lmloom.trainer.model import lora
from lmloom.trainer.model.building import blocks
from lmloom.trainer.model.loading import skeleton
from lmloom.trainer.settings import ModelSettings, TrainSettings
from lmloom.trainer.strategies.strategy import resolve_precision

# More tokens at once are no quicker. On CPU, full training needs more, to pay for each addition to the gradients.
_ENOUGH_TOKENS = {("cpu", "full"): 2048, ("cpu", "lora"): 512, ("cuda", "full"): 65536, ("cuda", "lora"): 65536}
# From benchmarks/training.py on CPU. The GPU's figures are guesses.
_SHARE_OF_PEAK = {("cpu", "full"): 0.75, ("cpu", "lora"): 0.6, ("cuda", "full"): 0.35, ("cuda", "lora"): 0.25}
_RUNTIME_BYTES = {"cpu": 550e6, "cuda": 1500e6}  # The libraries, or a GPU's context and workspaces.
_USABLE_SHARE = 0.8


class Shape:
    """The sizes of a model that decide what a token costs."""

    def __init__(self, config: Any, settings: ModelSettings) -> None:
        model, text = skeleton(config), config.get_text_config()
        kinds = nn.Linear, Conv1D
        matrices = [each.weight for block in blocks(model) for each in block.modules() if isinstance(each, kinds)]
        # Experts are stacked in one weight, and a token goes through a few of them.
        stacks = [each for block in blocks(model) for each in block.parameters() if each.ndim == 3]
        matrices += [each[0] for each in stacks for _ in range(getattr(text, "num_experts_per_tok", None) or 1)]
        vocab_size, self.width = model.get_input_embeddings().weight.shape
        self.layers = max(len(blocks(model)), 1)
        self.parameters = model.num_parameters()
        self.trained = lora.size(model, settings.lora) if settings.lora else self.parameters
        self.head = vocab_size * self.width
        self.body = sum(each.numel() for each in matrices)  # Weights in the blocks' matmuls.
        # What those matmuls read and write for a token. That is close to what the backward pass keeps.
        self.features = sum(sum(each.shape) for each in matrices)
        queries = getattr(text, "num_attention_heads", 0) * (getattr(text, "head_dim", None) or 0)
        self.attention = self.layers * (queries or self.width)  # The width of the queries, added up over the layers.

    def forward_flops(self, target_share: float, context: float) -> float:
        """Counts the FLOPs for an input token that attends to `context` tokens. Only targets need the head."""
        return 2 * self.body + 2 * self.head * target_share + 4 * self.attention * context

    def training_flops(self, target_share: float, context: float) -> float:
        """Adds the backward pass: a matmul for each input's gradient, and one for each trained weight's."""
        if self.trained == self.parameters:
            return 3 * self.forward_flops(target_share, context)
        return 2 * self.forward_flops(target_share, context) + 4 * self.attention * context + 6 * self.trained


class Costs:
    def __init__(
        self, config: Any, model: ModelSettings, train: TrainSettings, ranks: int, max_length: int, row_length: int
    ) -> None:
        """`row_length` is that of all rows but a rare long one. Memory is counted for the longest."""
        self.shape, self.model, self.train = Shape(config, model), model, train
        self.ranks, self.max_length, self.row_length = ranks, max_length, row_length
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.precision = resolve_precision(train.precision)
        self._kind = self.device, "lora" if model.lora else "full"
        self._element_bytes = 4 if self.precision == "fp32" else 2

    @property
    def micro_batch_size(self) -> int:
        """The rows that a rank holds at once, at most its share of a step. `auto` cuts that share into even parts."""
        share, size = math.ceil(self.train.global_batch_size / self.ranks), self.train.micro_batch_size
        if size != "auto":
            return min(size, share)
        enough = _ENOUGH_TOKENS[self._kind]
        room = (_USABLE_SHARE * devices.memory() - self._fixed_bytes()) / self._token_bytes()
        rows = min(enough // self.row_length, int(room) // self.max_length)
        return math.ceil(share / math.ceil(share / max(1, rows)))

    def peak_bytes(self) -> float:
        """Estimates the most memory that one process takes."""
        return self._fixed_bytes() + self.micro_batch_size * self.max_length * self._token_bytes()

    def tokens_per_second(self, peak: float, target_share: float = 1.0) -> float:
        """Estimates the speed of all ranks, if a device's matmuls run at `peak` FLOP/s. Ranks on CPU share a device."""
        flops = self.shape.training_flops(target_share, self.row_length / 2)
        if self.train.gradient_checkpointing:
            flops += self.shape.forward_flops(0, self.row_length / 2)
        return _SHARE_OF_PEAK[self._kind] * peak * (self.ranks if self.device == "cuda" else 1) / flops

    def _fixed_bytes(self) -> float:
        shape, train, size = self.shape, self.train, self._element_bytes
        frozen = (shape.parameters - shape.trained) * (4 if self.model.dtype == "fp32" else size)
        weights, gradients, moments = frozen + 4 * shape.trained, 4 * shape.trained, 8 * shape.trained
        stage = {"fsdp": 3, "deepspeed": train.deepspeed.stage}.get(train.strategy, 0)
        if train.strategy == "deepspeed" and train.deepspeed.offload_optimizer and self.device == "cuda":
            moments = 0
        parts = (moments, gradients, weights)  # In the order in which ZeRO's stages share them out.
        state = sum(each / self.ranks if number < stage else each for number, each in enumerate(parts))
        casts = 0 if size == 4 else size * shape.trained
        logits = CHUNK_ELEMENTS[self.device] * (4 if size == 4 else 8 + size)
        return _RUNTIME_BYTES[self.device] + state + casts + logits

    def _token_bytes(self) -> float:
        shape = self.shape
        kept = shape.features
        if self.train.gradient_checkpointing:  # Each block's input, and the inside of one.
            kept = shape.layers * shape.width + shape.features // shape.layers
        return (kept + shape.features / shape.layers) * self._element_bytes  # With one block's gradients.


def matmul_speed(device: str, dtype: torch.dtype, seconds: float) -> float:
    """Measures the FLOP/s of a large square matmul."""
    size = 1024 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    float((left @ right)[0, 0])  # Reading a value waits for a GPU.
    started, count = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < seconds:
        float((left @ right)[0, 0])
        count += 1
    return count * 2 * size**3 / passed
