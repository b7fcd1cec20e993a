"""Each document's loss under a sliding window."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lmloom.base.events import Events
from lmloom.trainer import fast_paths
from lmloom.trainer.batches import collate, targets_of
from lmloom.trainer.loading import load_pretrained
from lmloom.trainer.packing import Rows, cut
from lmloom.trainer.shards import Shard

_BATCH_TOKENS = 2048
_PROGRESS_SECONDS = 2


class Scorer:
    """Scores in fp32 on every device, so that figures from different machines compare."""

    def __init__(self, folder: Path, events: Events) -> None:
        self._events = events
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model, self._packed = fast_paths.tune(load_pretrained(folder, dtype=torch.float32), events.info)
        self._model = model.to(self._device)

    @torch.no_grad()
    def score(self, shard: Shard, window: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The summed loss in nats and the number of scored tokens, for each document of the shard."""
        shards: Sequence[Shard] = [shard]
        losses, counts = np.zeros(len(shard.records)), np.zeros(len(shard.records), np.int64)
        rows = Rows(cut(shards, window, stride), window, packed=self._packed)
        size = max(1, _BATCH_TOKENS // window)
        started = shown_at = time.monotonic()
        for start in range(0, len(rows), size):
            done = min(start + size, len(rows))
            batch = [rows[number] for number in range(start, done)]
            pieces = np.concatenate(batch)
            owners = np.repeat(pieces["document"], [len(targets_of(shards, piece)) for piece in pieces])
            np.add.at(losses, owners, self._model(**collate(shards, batch).inputs(self._device))[0].cpu().numpy())
            np.add.at(counts, owners, 1)
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at, loss = time.monotonic(), losses.sum() / max(counts.sum(), 1)
                self._events.progress(
                    "row", done, len(rows), loss, rows.tokens / len(rows), (shown_at - started) / done
                )
        return losses, counts
