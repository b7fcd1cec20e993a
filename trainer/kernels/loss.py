"""The loss of the output layer, on target positions only and without ever holding all logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lmloom.trainer.kernels.cpu import Multiply, linear

# Logits in one chunk. On CPU this is 104 MB, and 512 positions of GPT-2's vocabulary: enough rows for the
# matmuls to run at full speed.
CHUNK_ELEMENTS = {"cpu": 26_000_000, "cuda": 1 << 28}
_TINY = 1e-30
_FP16_TERMS = 64  # So many hidden states of 1,000 add up to less than the largest fp16 number.
_ALIGNMENT = 64  # With rows of 50,257 logits in 16 bits, a GPU cannot use its best kernels.

ToGradient = Callable[[Tensor, int, Tensor | None, Tensor], tuple[Tensor, Tensor]]
LossOf = Callable[[Tensor], Tensor]


class Curve(NamedTuple):
    """What a model does to its output layer's result. Granite and Cohere scale it, and Gemma 2 caps it softly."""

    scale: float = 1.0
    cap: float | None = None

    def of(self, raw: Tensor) -> Tensor:
        return (raw * (self.scale / self.cap)).tanh_().mul_(self.cap) if self.cap else raw * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative where the curve gives these logits."""
        return logits.square().mul_(-self.scale / self.cap**2).add_(self.scale) if self.cap else self.scale


STRAIGHT = Curve()


def summed_loss(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    shares: Tensor | LossOf,
    kernel: ToGradient,
    *,
    in_place: bool = False,
    multiply: Multiply | None = None,
) -> tuple[Tensor, Tensor]:
    """The targets' losses, summed by their shares, and whether each target was the likeliest token.

    `shares` can also be a function from the targets' losses to the batch's. Each target's loss then replaces its hit.

    `kernel` is `to_gradient`, or its compiled form, with the model's curve. `multiply` replaces PyTorch's matmul
    for the gradients.

    With `in_place`, the head's gradient is added to its `grad` at once, which spares a second tensor of that size.
    The sum must then go into `backward` as it is, with no factor.
    """
    if in_place and head.weight.requires_grad and head.weight.grad is None:
        head.weight.grad = torch.zeros_like(head.weight)
    into = head.weight.grad if in_place else None
    return _ChunkedLoss.apply(hidden, head.weight, head.bias, targets, shares, into, kernel, multiply)


def each_loss(hidden: Tensor, head: Any, targets: Tensor, kernel: ToGradient) -> tuple[Tensor, Tensor]:
    return _losses(hidden, head.weight, head.bias, targets, (None, None, None), kernel, multiply=None, shares=None)


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shares: Tensor | LossOf,
        into: Tensor | None,
        kernel: ToGradient,
        multiply: Multiply | None,
    ) -> tuple[Tensor, Tensor]:
        own = hidden, weight if into is None else None, bias
        ctx.gradients = d_hidden, d_weight, d_bias = [
            each.new_zeros(each.shape, dtype=torch.float32) if wanted and each is not None else None
            for wanted, each in zip(ctx.needs_input_grad[:3], own, strict=True)
        ]
        gradients = d_hidden, d_weight if into is None else into, d_bias
        with_shares = partial(_losses, hidden, weight, bias, targets, gradients, kernel, multiply)
        if callable(shares):
            total, losses = _through(shares, with_shares, gradients)
            ctx.mark_non_differentiable(losses)
            return total, losses
        losses, hits = with_shares(shares.float())
        ctx.mark_non_differentiable(hits)
        return (losses * shares).sum(), hits

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if gradient is None else gradient.mul_(scale) for gradient in gradients), *[None] * 5)


def _through(
    loss_of: LossOf, with_shares: Callable[[Tensor | None], tuple[Tensor, Tensor]], gradients: tuple[Tensor | None, ...]
) -> tuple[Tensor, Tensor]:
    """The shares are the derivatives of `loss_of`, and so are known only once every target has its loss.

    A frozen head passes back gradients that are scaled afterwards. For a trained head, the logits are made twice.
    """
    d_hidden, is_frozen = gradients[0], gradients[1] is None and gradients[2] is None
    ones = d_hidden.new_ones(len(d_hidden)) if is_frozen and d_hidden is not None else None
    losses = with_shares(ones)[0]
    with torch.enable_grad():
        total = loss_of(watched := losses.detach().requires_grad_())
        (shares,) = torch.autograd.grad(total, watched)
    if not is_frozen:
        with_shares(shares)
    elif d_hidden is not None:
        d_hidden.mul_(shares[:, None])
    return total.detach(), losses


def _losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    gradients: tuple[Tensor | None, ...],
    kernel: ToGradient,
    multiply: Multiply | None,
    shares: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each target's loss and hit. Adds to the given gradients of hidden, weight and bias.

    Matmuls run in the autocast dtype. The softmax and all sums are fp32.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    count, vocab_size, (d_hidden, d_weight, d_bias) = len(targets), len(weight), gradients
    chunks = -(-count // max(1, CHUNK_ELEMENTS[device] // vocab_size))
    size = -(-count // chunks) if count else 1
    with torch.autocast(device, enabled=False):
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        if dtype != torch.float32 and vocab_size % _ALIGNMENT:
            weight = functional.pad(weight, (0, 0, 0, -vocab_size % _ALIGNMENT))
        losses, hits = hidden.new_empty(count, dtype=torch.float32), hidden.new_empty(count, dtype=torch.bool)

        def take(chunk: slice) -> None:
            states = hidden[chunk]
            rows = linear(states, weight)
            losses[chunk], hits[chunk] = kernel(rows, vocab_size, bias, targets[chunk, None])
            if shares is None:
                return
            # The shares go onto the small side of each product, which spares a pass over the logits.
            share = shares[chunk, None]
            if d_hidden is not None:
                d_hidden[chunk] = (multiply or torch.matmul)(rows, weight) * share
            if d_bias is not None:
                d_bias.addmv_(rows[:, :vocab_size].float().T, share[:, 0])
            if d_weight is not None and dtype == torch.float32:
                d_weight.addmm_(rows.T, states * share)
            elif d_weight is not None:
                most = share.abs().max().clamp(min=_TINY)  # Kept out of the product, where fp16 would underflow.
                if dtype == torch.float16:  # A sum over many targets would overflow, whatever the loss scale is.
                    most = torch.maximum(most, share.abs().sum() / _FP16_TERMS)
                d_weight.addcmul_((rows.T @ (states * (share / most)).to(dtype))[:vocab_size], most)

        for start in range(0, count, size):
            take(slice(start, start + size))
    return losses, hits


def to_gradient(
    rows: Tensor, vocab_size: int, bias: Tensor | None, ids: Tensor, curve: Curve = STRAIGHT
) -> tuple[Tensor, Tensor]:
    """Overwrites logits with their loss's gradient: the softmax, less one at the target.

    Returns each row's loss and hit. A tie is no hit, which spares `argmax`, the slowest pass of all.
    """
    logits = rows.float()
    if bias is not None:
        logits[:, :vocab_size] += bias
    if curve != STRAIGHT:
        logits = curve.of(logits)
    slope = curve.slope(logits)
    logits[:, vocab_size:] = -torch.inf
    chosen = logits.gather(1, ids)
    best_other = logits.scatter_(1, ids, -torch.inf).amax(1, keepdim=True)
    logits.scatter_(1, ids, chosen)
    softmax = torch.softmax(logits, 1, out=logits) if logits.is_cpu else logits.softmax(1)
    # By way of the likeliest token, since the target's own probability can underflow.
    losses = (best_other - chosen).clamp(min=0) - softmax.amax(1, keepdim=True).log()
    softmax.scatter_add_(1, ids, torch.full_like(chosen, -1))
    rows.copy_(softmax if curve == STRAIGHT else softmax.mul_(slope))
    return losses[:, 0], (chosen > best_other)[:, 0]


def fused_to_gradient(
    rows: Tensor, vocab_size: int, bias: Tensor | None, ids: Tensor, curve: Curve = STRAIGHT
) -> tuple[Tensor, Tensor]:
    """`to_gradient` for the compiler. It has no scatter, so no logits need ever be written in fp32."""
    columns = torch.arange(rows.shape[1], device=rows.device)
    raw = rows.float() if bias is None else rows.float() + functional.pad(bias, (0, len(columns) - vocab_size))
    curved, is_target = curve.of(raw), columns == ids
    logits = torch.where(columns < vocab_size, curved, -torch.inf)
    chosen = torch.where(is_target, logits, 0).sum(1, keepdim=True)
    best_other = torch.where(is_target, -torch.inf, logits).amax(1, keepdim=True)
    best = torch.maximum(chosen, best_other)
    total = (logits - best).exp().sum(1, keepdim=True)
    rows.copy_(((logits - best).exp() / total - is_target.float()) * curve.slope(curved))
    return (best - chosen + total.log())[:, 0], (chosen > best_other)[:, 0]
