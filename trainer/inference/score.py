"""Each document's loss under a sliding window, on one device or several."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lmloom.base.events import Events
from lmloom.base.parallel import Workers, cores
from lmloom.base.remote_code import is_trusted, trusting
from lmloom.trainer.data.batches import Batch, collate, targets_of
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.data.shards import Shard
from lmloom.trainer.forward import LossModel
from lmloom.trainer.kernels import fast_paths
from lmloom.trainer.launch import devices
from lmloom.trainer.model.loading import DTYPES, load_pretrained

_BATCH_TOKENS = 2048
_PROGRESS_SECONDS = 2


class Scores(NamedTuple):
    """For each document."""

    loss: np.ndarray
    """Summed, in nats."""
    tokens: np.ndarray
    hits: np.ndarray


class _Model:
    """Loads in the process that first calls it, onto a GPU that no other lmloom process holds."""

    def __init__(self, folder: Path, precision: str, window: int, threads: int | None, events: Events) -> None:
        self._folder, self._precision, self._threads, self._events = folder, precision, threads, events
        self._window, self._is_trusted = window, is_trusted()
        self.held = ExitStack()
        self._loaded: tuple[LossModel, torch.device] | None = None

    @torch.no_grad()
    def __call__(self, inputs: dict[str, Any] | None) -> Any:
        """Each target's loss and hit or, given nothing, the paths that suit the model."""
        model, device = self._loaded = self._loaded or self._load()
        if inputs is None:
            return model.paths
        results = model(**Batch.of_arrays(inputs).inputs(device))
        return [each.cpu().numpy() for each in results]

    def _load(self) -> tuple[LossModel, torch.device]:
        if self._threads and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(self._threads)
        with trusting(self._is_trusted):
            model = fast_paths.tune(load_pretrained(self._folder), self._window, lambda message: None)
        device = torch.device(self.held.enter_context(devices.one_device(lambda: self._events.info(devices.WAITING))))
        for weight in model.parameters():  # Not the buffers: rotary frequencies must stay in fp32.
            weight.data = weight.data.to(device, DTYPES[self._precision], copy=True)
        self.held.enter_context(devices.keeping_heap())
        return model.to(device), device


@dataclass(frozen=True)
class Scorer:
    workers: Workers
    batch_size: int | str
    events: Events

    def score(self, shard: Shard, window: int, stride: int, *, disjoint: bool = False) -> Scores:
        """The rows and the order of summation depend on neither the batch size nor the number of workers."""
        shards: Sequence[Shard] = [shard]
        (paths,) = self.workers.map([None])
        rows = Rows(cut(shards, window, stride, disjoint=disjoint), window, packed=paths.packed)
        size = self.batch_size if isinstance(self.batch_size, int) else max(1, _BATCH_TOKENS // window)
        batches = [[rows[row] for row in range(at, min(at + size, len(rows)))] for at in range(0, len(rows), size)]
        tasks = (collate(shards, batch, flat=paths.flat).arrays() for batch in batches)
        scores = Scores(*(np.zeros(len(shard.records), dtype) for dtype in (np.float64, np.int64, np.int64)))
        started = shown_at = time.monotonic()
        for number, (losses, hits) in enumerate(self.workers.map(tasks)):
            pieces = np.concatenate(batches[number])
            owners = np.repeat(pieces["document"], [len(targets_of(shards, piece)) for piece in pieces])
            for total, values in zip(scores, (losses, 1, hits), strict=True):
                np.add.at(total, owners, values)
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at, done = time.monotonic(), min((number + 1) * size, len(rows))
                loss, seconds = scores.loss.sum() / max(scores.tokens.sum(), 1), (shown_at - started) / done
                self.events.progress("row", done, len(rows), loss, rows.tokens / len(rows), seconds)
        return scores


@contextmanager
def scoring(
    folder: Path, precision: str, window: int, batch_size: int | str, workers: int | str, events: Events
) -> Iterator[Scorer]:
    gpus = len(devices.gpus())
    count = min(workers, gpus or workers) if isinstance(workers, int) else max(gpus, 1)
    model = _Model(folder, precision, window, max(1, cores() // count) if count > 1 else None, events)
    with model.held, Workers(model, count) as pool:
        yield Scorer(pool, batch_size, events)
