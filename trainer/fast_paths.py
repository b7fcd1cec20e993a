"""Turns on each fast path that gives this model's own result, and says which ones do not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation

from lmloom.trainer.loss import LossModel

_PROBE_LENGTH = 4
_LOGIT_TRANSFORMS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def tune(model: Any, log: Callable[[str], None]) -> tuple[LossModel, bool]:
    """The model wrapped with its loss, and whether documents may share a row. Expects fp32 weights."""
    _fuse_gelu(model)
    model.eval()
    vocab_size = model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(0)
    documents = torch.randint(vocab_size, (2, _PROBE_LENGTH), generator=generator).to(model.device)
    with torch.no_grad():
        logits = model(input_ids=documents, use_cache=False).logits[:, :-1]
        alone = functional.cross_entropy(logits.flatten(0, 1).float(), documents[:, 1:].flatten(), reduction="none")

        wrapped = LossModel(model, chunked=_has_plain_head(model))
        if not (wrapped.chunked and _agrees(wrapped, documents, alone, rows=2)):
            wrapped.chunked = False
            log("This model's output layer is more than a matmul, so the loss uses its full logits.")
        packed = _agrees(wrapped, documents, alone, rows=1)
    if not packed:
        log("Documents packed in one row would see each other in this model, so each gets its own row.")
    return wrapped, packed


def _has_plain_head(model: Any) -> bool:
    """Soft caps are looked up, not probed: on small logits they are too close to the identity to show."""
    config = model.config.get_text_config()
    return (
        type(model.get_output_embeddings()) is nn.Linear
        and model.base_model is not model
        and not any(getattr(config, name, None) for name in _LOGIT_TRANSFORMS)
    )


def _agrees(wrapped: LossModel, documents: Tensor, alone: Tensor, rows: int) -> bool:
    """Whether the two documents, laid out in this many rows, get the losses that they have alone."""
    positions = torch.arange(_PROBE_LENGTH, device=documents.device).repeat(2)
    targets = positions.nonzero().squeeze(1)
    of_targets = targets - 1, documents.flatten()[targets], torch.ones_like(alone)
    losses = wrapped(documents.view(rows, -1), positions.view(rows, -1), *of_targets)
    return torch.allclose(losses, alone, rtol=2e-5, atol=2e-5)


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2's `gelu_new` spells out in seven operations what PyTorch does in one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
