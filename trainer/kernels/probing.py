"""Sets a loaded model up so that a few tokens show whether a fast path is wrong."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lmloom.trainer.kernels.loss import Curve
from lmloom.trainer.model.building import blocks

_WINDOW = 2
_SMALL, _HUGE = 2.0**-10, 2.0**40


@contextmanager
def in_fp32(model: Any, device: torch.device) -> Iterator[None]:
    """Rounding would hide what the probes look for. Each block is on the device, and in fp32, only while it runs."""
    stored = {each: each.data for each in (*model.parameters(), *model.buffers())}

    def bring(tensors: Iterable[Tensor]) -> None:
        for each in stored.keys() & set(tensors):
            there = stored[each].to(device)
            each.data = there.float() if isinstance(each, nn.Parameter) and each.is_floating_point() else there

    def put_back(tensors: Iterable[Tensor]) -> None:
        for each in stored.keys() & set(tensors):
            each.data = stored[each]

    with ExitStack() as undo:
        undo.callback(put_back, stored)
        if device.type == "cuda":  # TF32 rounds too.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for block in blocks(model):
            undo.enter_context(block.register_forward_pre_hook(lambda block, _: bring(block.parameters())))
            undo.enter_context(block.register_forward_hook(lambda block, *_: put_back(block.parameters())))
        bring(stored.keys() - {each for block in blocks(model) for each in block.parameters()})
        yield


@contextmanager
def with_adapters_at_work(model: Any) -> Iterator[None]:
    """A new adapter adds zeros, and any way of adding those would pass."""
    idle = [each for name, each in model.named_parameters() if ".lora_B." in name and not each.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for each in idle:
            each.copy_(0.01 * torch.randn(each.shape, generator=generator))
        yield
    finally:
        for each in idle:
            each.zero_()


@contextmanager
def with_short_windows(model: Any, max_length: int) -> Iterator[None]:
    """The probe's documents fit in any real window. The model's masks read the config, and its layers tell us."""
    with ExitStack() as undo:
        for holder in (model.config.get_text_config(), *model.modules()):
            window = vars(holder).get("sliding_window")
            if isinstance(window, int) and 0 < window < max_length:
                undo.callback(setattr, holder, "sliding_window", window)
                holder.sliding_window = _WINDOW
        yield


def with_test_logits(model: Any) -> AbstractContextManager[Any]:
    """Overwrites what the output layer gives for the last token, which predicts nothing, for `curve_of` to read.

    On a model's real logits, a soft cap can be too close to the identity to show.
    """

    def overwrite(_: Any, __: Any, logits: Tensor) -> None:
        logits[..., -1, :] = _test_logits(logits)

    head = model.get_output_embeddings()
    return head.register_forward_hook(overwrite) if type(head) is nn.Linear else nullcontext()


def curve_of(logits: Tensor) -> Curve | None:
    """What the model has done to the test logits, or None if that is more than a scale and a soft cap."""
    last = logits[-1, -1].float()
    small, huge = last[:2].tolist()
    curve = Curve(small / _SMALL, huge if huge < _HUGE**0.5 else None)
    return curve if torch.allclose(curve.of(_test_logits(last)), last, rtol=1e-5, atol=1e-5) else None


def _test_logits(like: Tensor) -> Tensor:
    values = torch.linspace(-100, 100, like.shape[-1])
    values[:2] = torch.tensor([_SMALL, _HUGE])
    return values.to(like.device)
