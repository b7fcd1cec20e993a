"""Turns on each fast path that gives this model's own result, and says which ones do not."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation

from lmloom.trainer.batches import Batch
from lmloom.trainer.loss import LossModel
from lmloom.trainer.model import blocks

_PROBE_LENGTH = 4
_LOGIT_TRANSFORMS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def tune(
    model: Any, log: Callable[[str], None], once: Callable[[Callable[[], Any]], Any] = lambda probe: probe()
) -> tuple[LossModel, bool]:
    """The model wrapped with its loss, and whether documents may share a row. `once` can leave that to one rank."""
    _fuse_gelu(model)
    chunked, packed = once(lambda: _probe(model.eval()))
    if not chunked:
        log("The model, or LoRA, makes the output layer more than a matmul, so the loss uses its full logits.")
    if not packed:
        log("Documents packed in one row would see each other in this model, so each gets its own row.")
    return LossModel(model, chunked=chunked), packed


@torch.no_grad()
def _probe(model: Any) -> tuple[bool, bool]:
    vocab_size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    documents = torch.randint(vocab_size, (2, _PROBE_LENGTH), generator=generator).to(model.device)
    with _in_fp32(model):
        logits = model(input_ids=documents, use_cache=False).logits[:, :-1]
        alone = functional.cross_entropy(logits.flatten(0, 1).float(), documents[:, 1:].flatten(), reduction="none")
        chunked = _has_plain_head(model) and _agrees(LossModel(model), documents, alone, rows=2)
        return chunked, _agrees(LossModel(model, chunked=chunked), documents, alone, rows=1)


@contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Rounding would hide what the probes look for. Blocks are converted as they run, and never all at once."""
    stored = {each: each.data for each in model.parameters() if each.is_floating_point()}

    def convert(weights: Iterable[nn.Parameter], wide: bool) -> None:
        for each in stored.keys() & set(weights):
            each.data = stored[each].float() if wide else stored[each]

    with ExitStack() as undo:
        undo.callback(convert, stored, False)
        for block in blocks(model):
            undo.enter_context(block.register_forward_pre_hook(lambda block, _: convert(block.parameters(), True)))
            undo.enter_context(block.register_forward_hook(lambda block, *_: convert(block.parameters(), False)))
        convert(stored.keys() - {each for block in blocks(model) for each in block.parameters()}, True)
        yield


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
    losses, _ = wrapped(**vars(Batch(documents.view(rows, -1), positions.view(rows, -1), *of_targets)))
    return torch.allclose(losses, alone, rtol=2e-5, atol=2e-5)


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2's `gelu_new` spells out in seven operations what PyTorch does in one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU(approximate="tanh"))
