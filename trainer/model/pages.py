"""Keeps a large model's weights in mapped files, whose pages the kernel can drop and read again."""

import ctypes
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lmloom.trainer.launch.devices import trim_heap

LARGE_MODEL = 2_000_000_000  # In bytes. A smaller model is simply held in memory.
_LARGE_WEIGHT = 1 << 20
# The top three bits of an entry in Linux's page map say: in memory, swapped out, belongs to a file.
_ABSENT_OR_OF_A_FILE = (0b000, 0b001, 0b101)


def size_of(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters())


def give_back(weight: Tensor) -> None:
    """Takes a mapped weight's pages out of this process's memory. They return when the weight is next read.

    A tensor that has any page of its own, such as a mapped weight that was changed, is left alone.
    """
    if not (weight.is_cpu and weight.nbytes >= _LARGE_WEIGHT and weight.is_contiguous()):
        return
    first, end = -(-weight.data_ptr() // mmap.PAGESIZE), (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as file:  # Only Linux has the file.
        kinds = np.frombuffer(os.pread(file.fileno(), 8 * (end - first), 8 * first), np.uint64) >> 61
        if len(kinds) == end - first and 0b101 in kinds and np.isin(kinds, _ABSENT_OR_OF_A_FILE).all():
            start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(kinds) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


@contextmanager
def paging(model: nn.Module) -> Iterator[None]:
    """Within the block, each layer of a large model gives its pages back as soon as it has run."""
    with ExitStack() as undo:
        for parent in model.modules() if size_of(model) > LARGE_MODEL else ():
            for layer in parent if isinstance(parent, nn.ModuleList) else ():
                stored = [each.data for each in layer.parameters()]
                undo.enter_context(layer.register_forward_hook(lambda *_, stored=stored: _give_all_back(stored)))
        yield


def _give_all_back(weights: list[Tensor]) -> None:
    for each in weights:
        give_back(each)


def spill_folder(folder: Path, size: int, *, is_alone: bool = False) -> Path | None:
    """Returns the folder if a model of this many bytes is large, and the folder's disk has ample room for it.

    Unless this process is alone at the work, each rank on the machine needs that room.
    """
    needed = 2 * size * (1 if is_alone else int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return folder if size > LARGE_MODEL and shutil.disk_usage(folder).free > needed else None


def spilled(weight: Tensor, folder: Path | None) -> Tensor:
    """The same values as a view of a nameless file in `folder`. A small or a mapped weight is returned as it is."""
    if not (folder and weight.is_cpu and weight.nbytes > _LARGE_WEIGHT and weight.untyped_storage().resizable()):
        return weight
    trim_heap()  # glibc often cannot reuse the gaps that earlier weights have left, and would keep them all.
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written, and not just mapped: on a full disk that gives an error and not SIGBUS.
        file.write(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "r+")).view(weight.dtype).view(weight.shape)


def spilling(folder: Path | None) -> AbstractContextManager[Any]:
    """Within the block, each weight that a module is given is `spilled`.

    So a model that is new, or that transformers converts as it loads, also takes only pages that the
    kernel can drop.
    """

    def spill(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        parameter.data = spilled(parameter.data, folder)

    return register_module_parameter_registration_hook(spill) if folder else nullcontext()


def cast(module: nn.Module, dtype: torch.dtype, folder: Path | None, *, copy: bool = False) -> None:
    """Does what `module.to(dtype)` does, with one weight at a time in memory. The results are `spilled`."""
    for weight in module.parameters():
        if (stored := weight.data).is_floating_point():
            weight.data = spilled(stored.to(dtype, copy=copy), folder)
            give_back(stored)
    module.to(dtype)
