"""Fits a model that only runs forward onto its device, even if the device cannot hold all the weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch
from accelerate import infer_auto_device_map
from accelerate.utils import find_tied_parameters
from torch import nn

from lmloom.trainer.launch import devices
from lmloom.trainer.model import offloading, pages
from lmloom.trainer.model.building import blocks
from lmloom.trainer.model.loading import unload

T = TypeVar("T")
R = TypeVar("R")
_CPU_SHARE = 0.25  # Of the machine's memory, for a copy of weights that are mapped from their files already.
_WORKING_SHARE, _MOST_WORKING_BYTES = 0.4, 10e9  # Of a GPU, for activations, logits and the cache of an answer.


@contextmanager
def placed(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Makes the model compute in `dtype` on the device, and unloads the model afterwards.

    If there is no room for all the weights in `dtype`, each block is converted only while it runs. The block waits
    on the device in its stored type or, if that is full too, Accelerate offloads it to its mapped file. The arithmetic
    is the same.
    """
    waiting = [] if has_room_for(model, device, dtype) else _unshared_blocks(model)
    inner = {each for block in waiting for each in block.parameters()}
    outer = [each for each in model.parameters() if each not in inner]
    with ExitStack() as undo:
        undo.callback(unload, model)
        largest = max((_bytes(block.parameters(), dtype) for block in waiting), default=0)
        resident = _resident(waiting, device, _room(device) - _bytes(outer, dtype) - largest)
        for weight in outer:
            stored, weight.data = weight.data, weight.data.to(device, dtype, copy=True)
            pages.give_back(stored)
        for buffer in model.buffers():  # They keep their type: rotary frequencies must stay in fp32.
            buffer.data = buffer.data.to(device)
        shared_inputs = getattr(model, "_skip_keys_device_placement", None)  # Accelerate would copy these.
        for block in waiting:
            if block in resident:
                _convert_while_running(block, device, dtype, undo)
            else:
                undo.enter_context(offloading.offloaded(block, device, dtype, shared_inputs))
        yield


def has_room_for(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device can hold a copy of all the weights in this type."""
    return _bytes(model.parameters(), dtype) <= _room(device)


class Shrinking(Generic[T, R]):
    """Calls `work` on a batch. After running out of memory, it calls `work` on smaller parts of each batch."""

    def __init__(self, work: Callable[[list[T]], list[R]], *, may_shrink: bool) -> None:
        self._work, self._may_shrink, self._most = work, may_shrink, 1 << 30

    def __call__(self, batch: list[T]) -> list[R]:
        results: list[R] = []
        while batch:
            part = batch[: self._most]
            try:
                results += self._work(part)
                batch = batch[len(part) :]
            except Exception as error:
                if not (self._may_shrink and len(part) > 1 and devices.is_out_of_memory(error)):
                    raise
                self._most = len(part) // 2
        return results


def _unshared_blocks(model: nn.Module) -> list[nn.Module]:
    shared = {model.get_parameter(names[0]) for names in find_tied_parameters(model)}
    return [block for block in blocks(model) if shared.isdisjoint(block.parameters())]


def _room(device: torch.device) -> float:
    free = devices.free_memory(device)
    return _CPU_SHARE * free if device.type == "cpu" else free - min(_WORKING_SHARE * free, _MOST_WORKING_BYTES)


def _bytes(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> int:
    return sum(each.numel() for each in weights) * dtype.itemsize


def _resident(waiting: list[nn.Module], device: torch.device, room: float) -> list[nn.Module]:
    """The blocks that a GPU holds in their stored type."""
    if device.type == "cpu" or not waiting:
        return []
    kinds, limits = list({type(each).__name__ for each in waiting}), {device.index or 0: int(max(room, 0))}
    places = infer_auto_device_map(nn.ModuleList(waiting), limits, kinds, clean_result=False, offload_buffers=True)
    return [block for number, block in enumerate(waiting) if places.get(str(number), places.get("")) in limits]


def _convert_while_running(block: nn.Module, device: torch.device, dtype: torch.dtype, undo: ExitStack) -> None:
    """Not through Accelerate's hook, which empties a GPU's cache after each weight."""
    stored = {each: each.data.to(device) for each in block.parameters()}
    for weight in stored:
        pages.give_back(weight.data)

    def convert(*_: Any) -> None:
        for weight, data in stored.items():
            weight.data = data.to(dtype)

    def put_back(*_: Any) -> None:
        for weight, data in stored.items():
            weight.data = data

    put_back()
    undo.callback(stored.clear)
    undo.enter_context(block.register_forward_pre_hook(convert))
    undo.enter_context(block.register_forward_hook(put_back, always_call=True))
