"""The loss of the output layer, on target positions only and without ever holding all logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Logits in one chunk. In fp32 this is 128 MB, and 667 positions of GPT-2's vocabulary: enough rows
# for the matmuls to run at full speed.
CHUNK_ELEMENTS = 1 << 25


class LossModel(nn.Module):
    """Wraps a causal language model, so that the loss is computed inside whatever wraps this.

    Outside that wrapper, DDP would skip its gradient sync in silence and ZeRO-3 would not gather the
    output layer.
    """

    def __init__(self, model: Any, *, chunked: bool = True) -> None:
        super().__init__()
        self.model = model
        self.config = model.config
        self.chunked = chunked

    def forward(self, *, generate: bool = False, **inputs: Any) -> Any:
        """Sampling goes through here too, since only `forward` gathers sharded weights."""
        return self.model.generate(**inputs) if generate else self._loss(**inputs)

    def _loss(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        target_positions: Tensor,
        target_ids: Tensor,
        target_weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the targets' losses or, where gradients are off, the loss of each.

        With it comes, for each target, whether it was the likeliest token.
        """
        # With a cache or an attention mask, packed documents would see each other.
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False}
        if not self.chunked:
            logits = self.model(**inputs).logits.flatten(0, 1)[target_positions]
            losses = functional.cross_entropy(logits.float(), target_ids, reduction="none")
            hits = logits.argmax(1) == target_ids
            return (losses * target_weights).sum() if torch.is_grad_enabled() else losses, hits

        hidden = self.model.base_model(**inputs).last_hidden_state.flatten(0, 1)[target_positions]
        head = self.model.get_output_embeddings()
        if torch.is_grad_enabled():
            return _ChunkedLoss.apply(hidden, head.weight, head.bias, target_ids, target_weights)
        return _losses_and_gradients(hidden, head.weight, head.bias, target_ids, target_weights, (False,) * 3)[:2]


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        wanted = ctx.needs_input_grad[:3]
        losses, hits, ctx.gradients = _losses_and_gradients(hidden, weight, bias, targets, shares, wanted)
        ctx.mark_non_differentiable(hits)
        return (losses * shares).sum(), hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None)


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Each target's loss, whether it was hit, and the wanted gradients of hidden, weight and bias.

    Those are of the losses' sum, weighted by `shares`. Matmuls run in the autocast dtype.
    The softmax and all sums are fp32.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    count, vocab_size = len(targets), len(weight)
    size = max(1, min(count, CHUNK_ELEMENTS // vocab_size))
    with torch.autocast(device, enabled=False):
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        losses = hidden.new_empty(count, dtype=torch.float32)
        hits = hidden.new_empty(count, dtype=torch.bool)
        d_hidden, d_weight, d_bias = (
            hidden.new_zeros(shape, dtype=torch.float32) if want else None
            for want, shape in zip(wanted, (hidden.shape, weight.shape, (vocab_size,)), strict=True)
        )
        buffer = hidden.new_empty(size, vocab_size)
        for start in range(0, count, size):
            chunk = slice(start, start + size)
            states, ids = hidden[chunk], targets[chunk, None]
            logits = torch.mm(states, weight.T, out=buffer[: len(states)]).float()
            if bias is not None:
                logits += bias
            highest, likeliest = logits.max(1, keepdim=True)
            hits[chunk] = (likeliest == ids).squeeze(1)
            logits -= highest
            chosen = logits.gather(1, ids)
            totals = logits.exp_().sum(1, keepdim=True)
            losses[chunk] = (totals.log() - chosen).squeeze(1)
            if not any(wanted):
                continue

            # The gradient of the loss by the logits is the softmax, less one at the target.
            share = shares[chunk, None].float()
            d_logits = logits.mul_(share / totals).scatter_add_(1, ids, -share)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(dtype)
            if d_hidden is not None:
                d_hidden[chunk] = d_logits @ weight
            if d_weight is not None and dtype == torch.float32:
                d_weight.addmm_(d_logits.T, states)
            elif d_weight is not None:
                d_weight += d_logits.T @ states
    return losses, hits, [d_hidden, d_weight, d_bias]
