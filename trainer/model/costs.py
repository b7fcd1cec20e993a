"""The arithmetic of a step: its FLOPs and its memory."""

import copy
import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lmloom.stored.checkpoints import Rules
from lmloom.trainer.data.packing import layout_of
from lmloom.trainer.data.preferences import most_answers
from lmloom.trainer.data.savings import Saving, Savings
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Start
from lmloom.trainer.kernels import balancing, fast_paths
from lmloom.trainer.launch import devices
from lmloom.trainer.model import lora, quantizing
from lmloom.trainer.model.building import blocks, config_of
from lmloom.trainer.model.footprint import FakeModel
from lmloom.trainer.model.loading import DTYPES, skeleton
from lmloom.trainer.settings import ModelSettings, TrainSettings
from lmloom.trainer.strategies.strategy import resolve_precision

# More tokens at once are no quicker. On CPU, full training needs more, to pay for each addition to the gradients.
_ENOUGH_TOKENS = {("cpu", "full"): 2048, ("cpu", "lora"): 512, ("cuda", "full"): 65536, ("cuda", "lora"): 65536}
# From benchmarks/training.py on CPU. The GPU's figures are guesses.
_SHARE_OF_PEAK = {("cpu", "full"): 0.75, ("cpu", "lora"): 0.6, ("cuda", "full"): 0.35, ("cuda", "lora"): 0.25}
_SCORING_PASSES = {"dpo": 1, "kto": 3}  # In the first epoch: the reference model's, and two for KTO's drift.
RUNTIME_BYTES = {"cpu": 550e6, "cuda": 1000e6}  # The libraries, or a GPU's context and workspaces.
_ROUGH_MARGIN = 3  # No family's step has taken this many times the rough figure.
_MOST_REPEATED = 0.05  # Of the computed tokens. Micro-batches grow until they repeat less of the shared prefixes.
_NEGLIGIBLE_BYTES = 50e6
_LOGIT_BYTES = 21  # For each token and entry of the vocabulary, if the loss needs the full logits.
_ZERO_LIVE_WEIGHTS, _ZERO_BUCKETS = 10**9, 10**8  # How many weights and gradients DeepSpeed may hold whole.


class Shape:
    """The sizes of a model that decide what a token costs."""

    def __init__(self, config: Any, settings: ModelSettings) -> None:
        model, text = skeleton(config), config.get_text_config()
        kinds = nn.Linear, Conv1D
        matrices = [each.weight for block in blocks(model) for each in block.modules() if isinstance(each, kinds)]
        # Experts are stacked in one weight, and a token goes through a few of them.
        stacks = [each for block in blocks(model) for each in block.parameters() if each.ndim == 3]
        matrices += [each[0] for each in stacks for _ in range(balancing.experts_per_token(config) or 1)]
        self.vocab_size, self.width = model.get_input_embeddings().weight.shape
        self.layers = max(len(blocks(model)), 1)
        self.can_share = fast_paths.expected(model, 0).shared
        self.parameters = model.num_parameters()
        self.trained = lora.size(model, settings.lora) if settings.lora else self.parameters
        self.head = self.vocab_size * self.width
        self.body = sum(each.numel() for each in matrices)  # Weights in the blocks' matmuls.
        # What those matmuls read and write for a token. That is close to what the backward pass keeps.
        self.features = sum(sum(each.shape) for each in matrices)
        queries = getattr(text, "num_attention_heads", 0) * (getattr(text, "head_dim", None) or 0)
        self.attention = self.layers * (queries or self.width)  # The width of the queries, added up over the layers.
        self.heads, self.can_recompute = getattr(text, "num_attention_heads", 0), model.supports_gradient_checkpointing
        sizes = [sum(each.numel() for each in block.parameters()) for block in blocks(model)]
        self.block, self.outside_blocks = max(sizes, default=0), self.parameters - sum(sizes)
        packed = quantizing.stored_bytes(model, settings.quantize) if settings.quantize else {}
        counts = [model.get_parameter(name).numel() for name in packed]
        self.quantized, self.largest_quantized = sum(counts), max(counts, default=0)
        self.quantized_bytes = sum(packed.values())

    def forward_flops(self, target_share: float, context: float) -> float:
        """Counts the FLOPs for an input token that attends to `context` tokens. Only targets need the head."""
        return 2 * self.body + 2 * self.head * target_share + 4 * self.attention * context

    def training_flops(self, target_share: float, context: float) -> float:
        """Adds the backward pass: a matmul for each input's gradient, and one for each trained weight's."""
        if self.trained == self.parameters:
            return 3 * self.forward_flops(target_share, context)
        return 2 * self.forward_flops(target_share, context) + 4 * self.attention * context + 6 * self.trained


class Costs:
    """What one process needs. `auto` counts as the quickest choice, and `planning` finds the choice that fits."""

    def __init__(
        self, config: Any, model: ModelSettings, train: TrainSettings, ranks: int, max_length: int, row_length: int
    ) -> None:
        """`row_length` is that of all rows but a rare long one. Memory is counted for the longest."""
        self.shape, self.model, self.train = Shape(config, model), model, train
        self.ranks, self.max_length, self.row_length = ranks, max_length, row_length
        self.device = "cuda" if devices.gpus() else "cpu"
        self.precision = resolve_precision(train.precision)
        self._config, self._rules, self._new_ids = config, Rules(), list[int]()
        self._element_bytes = DTYPES[self.precision].itemsize
        self._fake_models: dict[tuple[Any, ...], FakeModel] = {}
        self._savings: Savings | None = None
        self._answers = 1  # A row of preference pairs is two documents.

    @classmethod
    def of(cls, start: Start, train: TrainSettings, tokens: Tokens, ranks: int) -> "Costs":
        """The costs of a run on these tokens. It reads the model's config, and no weights."""
        width, _ = layout_of(tokens, narrow=start.rules.narrow_rows)
        costs = cls(config_of(start, tokens), start.model, train, ranks, tokens.max_length, width)
        costs._rules, costs._answers = start.rules, most_answers(tokens.split("train"))
        costs._new_ids = [0] if tokens.origins() or tokens.vocab_size > costs.shape.vocab_size else []
        if start.rules.share_prefixes and costs.shape.can_share:
            costs._savings = Savings(tokens, train, narrow=start.rules.narrow_rows)
        return costs

    def changed(self, **changes: Any) -> "Costs":
        """The costs with another `model`, `train`, `ranks` or `max_length`."""
        other = copy.copy(self)
        vars(other).update(changes)
        other.row_length = min(other.row_length, other.max_length)
        if "model" in changes:
            other.shape = Shape(self._config, other.model)
        return other

    def with_rows(self, rows: int) -> "Costs":
        return self.changed(train=replace(self.train, micro_batch_size=rows))

    @property
    def micro_batch_size(self) -> int:
        """The rows that a rank holds at once, at most its share of a step."""
        if self.train.micro_batch_size != "auto":
            return min(self.train.micro_batch_size, self._share)
        rows = self.even_rows(max(1, _ENOUGH_TOKENS[self._kind] // self.row_length))
        most = (1 + _MOST_REPEATED) * self._saving(self._share).computed_share
        while self._saving(rows).computed_share > most:
            rows = math.ceil(self._share / (math.ceil(self._share / rows) - 1))
        return rows

    @property
    def least_rows(self) -> int:
        """The smallest micro-batch that the settings allow."""
        return 1 if self.train.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def computed_share(self) -> float:
        """The share of the tokens that goes through the model, since shared prefixes are computed once."""
        return self._saving(self.micro_batch_size).computed_share

    def even_rows(self, most: int) -> int:
        """The size of micro-batches that cut a rank's share of a step evenly, and have at most this many rows."""
        return math.ceil(self._share / math.ceil(self._share / most))

    def tensor_bytes(self) -> float:
        """Estimates the most memory that tensors take on a rank's device."""
        return self.state_bytes() + self._step_bytes()

    def peak_bytes(self) -> float:
        """Estimates the most memory that a process takes on its device."""
        is_tiny = self._rough_step_bytes() < _NEGLIGIBLE_BYTES
        return RUNTIME_BYTES[self.device] + (self.state_bytes() if is_tiny else self.tensor_bytes())

    def fits(self, room: float) -> bool:
        """Whether `tensor_bytes` is at most `room`. A clear case needs no simulated step, which takes a second."""
        left = room - self.state_bytes()
        return left > 0 and (_ROUGH_MARGIN * self._rough_step_bytes() <= left or self._step_bytes() <= left)

    def offloaded_bytes(self) -> float:
        """What DeepSpeed keeps in CPU memory for all GPUs together."""
        return self.ranks * sum(self._zero_parts()[name] for name in self._offloaded)

    def tokens_per_second(self, peak: float, target_share: float = 1.0) -> float:
        """Estimates the speed of all ranks, if a device's matmuls run at `peak` FLOP/s. Ranks on CPU share a device."""
        computed, context = self._saving(self.micro_batch_size)
        flops = self.shape.training_flops(min(target_share / computed, 1), context)
        if self._recomputes:
            flops += self.shape.forward_flops(0, context)
        flops += _SCORING_PASSES.get(self.train.objective, 0) * self.shape.forward_flops(target_share, context)
        return _SHARE_OF_PEAK[self._kind] * peak * (self.ranks if self.device == "cuda" else 1) / (computed * flops)

    def _saving(self, rows: int) -> Saving:
        return self._savings.at(self.ranks, rows) if self._savings else Saving(1, self.row_length / 2)

    @property
    def _kind(self) -> tuple[str, str]:
        return self.device, "lora" if self.model.lora else "full"

    @property
    def _share(self) -> int:
        return math.ceil(self.train.global_batch_size / self.ranks)

    @property
    def _recomputes(self) -> bool:
        return self.train.gradient_checkpointing is True

    @property
    def _zero_stage(self) -> int:
        return self.train.deepspeed.stage if self.train.strategy == "deepspeed" else 0

    @property
    def _is_plain(self) -> bool:
        return not (self._zero_stage or self.train.strategy == "fsdp")

    @property
    def _holds_gradients(self) -> bool:
        """Whether gradients exist during a forward pass. If not, they take the place of activations that are freed."""
        return not self._is_plain or self.ranks > 1 or self.micro_batch_size < self._share

    @property
    def _offloaded(self) -> list[str]:
        if not (self._zero_stage and self.device == "cuda"):
            return []
        zero = self.train.deepspeed
        of_optimizer = ["optimizer", "gradients"] if self._zero_stage > 1 else ["optimizer"]
        return of_optimizer * zero.offload_optimizer + ["weights"] * zero.offload_params

    def _zero_parts(self) -> dict[str, float]:
        """The optimizer has a copy of each trained weight, the weight's gradient and two moments, all in fp32."""
        shape, size = self.shape, self._element_bytes
        parts = {"optimizer": 16 * shape.trained, "gradients": size * shape.trained, "weights": size * shape.parameters}
        shared = list(parts)[: self._zero_stage]
        return {name: each / self.ranks if name in shared else each for name, each in parts.items()}

    def state_bytes(self) -> float:
        """Weights, gradients and the optimizer's state, with what a strategy gathers of them."""
        shape, size = self.shape, self._element_bytes
        gathered = shape.outside_blocks + 2 * shape.block  # The block that runs, and the next.
        if self._zero_stage:
            kept = sum(each for name, each in self._zero_parts().items() if name not in self._offloaded)
            live = max(gathered, min(shape.parameters, _ZERO_LIVE_WEIGHTS)) if self._zero_stage == 3 else 0
            return kept + size * (live + min(shape.trained, _ZERO_BUCKETS))
        frozen = shape.parameters - shape.quantized if self.model.lora else 0
        state = frozen * (4 if self.model.dtype == "fp32" else size) + (12 + 4 * self._holds_gradients) * shape.trained
        if self._is_plain:  # A quantized matrix is unpacked while it is multiplied.
            return state + shape.quantized_bytes + size * shape.largest_quantized
        # A unit's whole gradient is copied into an fp32 buffer, while the last block's buffer is still being reduced.
        outer, block = (min(shape.trained, each) for each in (shape.outside_blocks, shape.block))
        return state / self.ranks + size * gathered + (size + 4) * (outer + block) + 4 * block

    def _step_bytes(self) -> float:
        """What a micro-batch adds to the state, from running the model's own code on fake tensors."""
        try:
            return self._fake_model().step_bytes(
                self.micro_batch_size * self._answers, self.max_length, has_gradients=self._holds_gradients
            )
        except Exception:  # Each model whose shapes depend on its values fails in its own way.
            return self._rough_step_bytes()

    def _fake_model(self) -> FakeModel:
        key = repr(self.model), self._recomputes, self._is_plain
        if key not in self._fake_models:
            new = FakeModel(self._config, self.model, self._rules, self._new_ids, self.max_length)
            new.place(DTYPES[self.precision], recomputes=self._recomputes, is_plain=self._is_plain)
            self._fake_models[key] = new
        return self._fake_models[key]

    def _rough_step_bytes(self) -> float:
        """A generous figure from the model's sizes alone, as if no fast path suited the model."""
        shape, size, tokens = self.shape, self._element_bytes, self.micro_batch_size * self._answers * self.max_length
        inside = 2 * size * shape.features / shape.layers + 4 * shape.heads * self.max_length  # Of one block.
        kept = 4 * shape.layers * shape.width + inside if self._recomputes else shape.layers * inside
        casts = 0 if size == 4 or not self._is_plain else size * shape.trained
        gradients = 4 * (max(shape.head, shape.block) if self._holds_gradients else shape.trained)
        return tokens * (kept + inside + _LOGIT_BYTES * shape.vocab_size) + casts + gradients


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
