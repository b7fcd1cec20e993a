"""The model as the strategies see it: a batch goes in, and its loss comes out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmloom.trainer.data.batches import Batch
from lmloom.trainer.kernels import attention
from lmloom.trainer.kernels.loss import each_loss, summed_loss


@dataclass(frozen=True)
class FastPaths:
    """Which ways of computing the loss suit a model."""

    chunked: bool = False
    """Its output layer is a plain matmul."""
    packed: bool = False
    """Documents can share a row."""
    flat: bool = False
    """It takes our attention, so a batch is one sequence with no padding."""
    auxiliary: bool = False
    """Its own loss has a further term."""
    one_kernel: bool = False
    compiled: bool = False


class LossModel(nn.Module):
    """Wraps a causal language model, so that the loss is computed inside whatever wraps this.

    Outside that wrapper, DDP would skip its gradient sync in silence and ZeRO-3 would not gather the
    output layer.
    """

    def __init__(self, model: Any, paths: FastPaths) -> None:
        super().__init__()
        self.model, self.config, self.paths = model, model.config, paths

    def forward(self, batch: Batch | None = None, *, in_place: bool = False, **sampling: Any) -> Any:
        """The weighted sum of the targets' losses or, where gradients are off, the loss of each.

        With it comes, for each target, whether it was the likeliest token. `summed_loss` explains `in_place`.
        With no batch it is the model's `generate`, since only `forward` gathers sharded weights.
        """
        if batch is None:
            with (
                attending(self.model, "sdpa") if self.paths.flat else nullcontext(),
                torch.compiler.set_stance("force_eager") if self.paths.compiled else nullcontext(),
            ):
                return self.model.generate(**sampling)
        ids = batch.input_ids
        # With a cache or an attention mask, packed documents would see each other.
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": batch.position_ids, "use_cache": False}
        if self.paths.flat:
            inputs["documents"] = attention.Documents(batch.lengths, ids.device, one_kernel=self.paths.one_kernel)
        if not self.paths.chunked:
            return self._from_logits(batch, **inputs)
        hidden = self.model.base_model(**inputs).last_hidden_state.flatten(0, 1)[batch.target_positions]
        head = self.model.get_output_embeddings()
        if torch.is_grad_enabled():
            return summed_loss(hidden, head, batch.target_ids, batch.target_weights, in_place=in_place)
        return each_loss(hidden, head, batch.target_ids)

    def _from_logits(self, batch: Batch, **inputs: Any) -> tuple[Tensor, Tensor]:
        labels = batch.input_ids if self.paths.auxiliary and torch.is_grad_enabled() else None
        output = self.model(**inputs) if labels is None else self.model(**inputs, labels=labels)
        logits, ids = output.logits.flatten(0, 1)[batch.target_positions], batch.target_ids
        losses, hits = functional.cross_entropy(logits.float(), ids, reduction="none"), logits.argmax(1) == ids
        if not torch.is_grad_enabled():
            return losses, hits
        total = (losses * batch.target_weights).sum()
        if labels is not None:
            # Each family has its own name for the term's weight, so it is taken as what the model's loss adds.
            plain = functional.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
            term = (output.loss - plain) * batch.target_weights.sum()
            total = total + (term - term.detach())  # It steers the gradient, and stays out of the reported loss.
        return total, hits


@contextmanager
def attending(model: Any, implementation: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.config._attn_implementation = implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before
