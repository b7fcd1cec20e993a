"""Each document's loss under a sliding window."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from lmloom.trainer import fast_paths
from lmloom.trainer.batches import collate, targets_of
from lmloom.trainer.model import load_pretrained
from lmloom.trainer.packing import Rows, cut
from lmloom.trainer.shards import Shard

_BATCH_TOKENS = 2048


class Scorer:
    """Scores in fp32 on every device, so that figures from different machines compare."""

    def __init__(self, folder: Path, log: Callable[[str], None]) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model, self._packed = fast_paths.tune(load_pretrained(folder), log)
        self._model = model.to(self._device)

    @torch.no_grad()
    def score(self, shard: Shard, window: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
        """The summed loss in nats and the number of scored tokens, for each document of the shard."""
        shards: Sequence[Shard] = [shard]
        losses, counts = np.zeros(len(shard.records)), np.zeros(len(shard.records), np.int64)
        rows = Rows(cut(shards, window, stride), window, packed=self._packed)
        size = max(1, _BATCH_TOKENS // window)
        for start in range(0, len(rows), size):
            batch = [rows[number] for number in range(start, min(start + size, len(rows)))]
            pieces = np.concatenate(batch)
            owners = np.repeat(pieces["document"], [len(targets_of(shards, piece)) for piece in pieces])
            np.add.at(losses, owners, self._model(**collate(shards, batch).inputs(self._device)).cpu().numpy())
            np.add.at(counts, owners, 1)
        return losses, counts
