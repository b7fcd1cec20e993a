"""The reference model's log-probabilities. The reference is the model before its first step, so no second is loaded.

They are computed once. Each checkpoint holds them, and `Job.cache` keeps them for runs that start from the same model.
"""

import hashlib
import io
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import transformers

from lmloom.base import atomic
from lmloom.base.errors import Interrupted, UserError
from lmloom.base.hashing import hash_value
from lmloom.base.plurals import plural
from lmloom.trainer.data.batches import targets_of
from lmloom.trainer.data.dividing import Divider
from lmloom.trainer.data.packing import cut
from lmloom.trainer.data.shards import Shard, Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.strategies import Strategy

FILE = "reference.npy"
_FORMAT_VERSION = 1  # Of the cache. In a checkpoint, the checkpoint's own version holds.
_ENTRY = np.dtype([("key", "<i8"), ("value", "<f8")])
_CHUNK_BATCHES = 16  # For each rank. After each chunk, the ranks see whether they are asked to stop.
_PROGRESS_SECONDS = 2


class NumberedDocuments:
    """The train and validation documents, numbered through. A key stands for one's prompt with another's answer."""

    def __init__(self, tokens: Tokens, row_length: int) -> None:
        self.splits = {name: tokens.split(name) for name in ("train", "validation")}
        self._shards = [shard for split in self.splits.values() for shard in split]
        self._firsts = np.cumsum([0, *(len(shard.records) for shard in self._shards)])
        self._row_length, self._max_length = row_length, tokens.max_length
        self.good: np.ndarray = np.concatenate([shard.good for shard in self._shards if shard.good is not None])

    def numbers(self, pieces: np.ndarray, split: str) -> np.ndarray:
        skipped = 0 if split == "train" else len(self.splits["train"])
        return self._firsts[skipped + pieces["shard"]] + pieces["document"]

    def keys(self, prompts: np.ndarray, answers: np.ndarray | None = None) -> np.ndarray:
        return prompts * len(self.good) + (prompts if answers is None else answers)

    @torch.no_grad()
    def log_probabilities(self, keys: np.ndarray, strategy: Strategy, micro_batch_size: int) -> np.ndarray:
        """Of each key's answer after its prompt. Every rank calls this, scores its share, and gets them all."""
        world, shards = strategy.world, [self._joined(keys)]
        divider = Divider(shards, strategy.unwrapped.paths.layout._replace(whole=False), self._row_length)
        # Twice the rows have room for a pair, and without gradients they take less memory than a step does.
        division = divider.divide(list(cut(shards, self._max_length)[:, None]), world.size, 2 * micro_batch_size)
        losses, owners = [], [np.empty(0, np.int64)]
        strategy.model.eval()
        for batch in divider.batches(division, world.rank):
            losses.append(strategy.run(batch.to(world.device))[0])
            owners += [np.full(len(targets_of(shards, each)), each["document"]) for each in batch.pieces]
            heartbeat.beat()
        strategy.model.train()
        local = np.bincount(np.concatenate(owners), torch.cat(losses).cpu().double().numpy(), len(keys))
        return -sum(world.gather(local), np.zeros(len(keys)))

    def _joined(self, keys: np.ndarray) -> Shard:
        """An answer to another's prompt may be too long, and is then cut."""
        tokens, masks = list[np.ndarray](), list[np.ndarray]()
        for key in keys.tolist():
            asked, answered = map(self._document, divmod(key, len(self.good)))
            end, start = asked[1].argmax(), answered[1].argmax()
            for parts, first, second in zip((tokens, masks), asked, answered, strict=True):
                parts.append(np.concatenate([first[:end], second[start:]])[: self._max_length])
        bounds = np.cumsum([0, *map(len, tokens)])
        return Shard(np.concatenate(tokens), np.concatenate(masks), bounds, np.arange(len(keys)))

    def _document(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        at = int(self._firsts.searchsorted(number, "right")) - 1
        shard, within = self._shards[at], number - self._firsts[at]
        own = slice(*shard.bounds[within : within + 2])
        return shard.tokens[own], shard.mask[own]


class Reference:
    """The log-probability for each of the `wanted` keys. Every rank holds them all."""

    def __init__(self, job: Job, documents: NumberedDocuments, wanted: np.ndarray) -> None:
        self._job, self._documents, self._wanted = job, documents, wanted
        self._keys, self._values = np.empty(0, np.int64), np.empty(0)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        return self._values[self._keys.searchsorted(keys)]

    def stored(self) -> bytes:
        table, file = np.empty(len(self._keys), _ENTRY), io.BytesIO()
        table["key"], table["value"] = self._keys, self._values
        np.save(file, table)
        return file.getvalue()

    def restore(self, path: Path) -> bool:
        """Returns whether the file has all that is wanted. A run that is longer than the checkpoint's needs more."""
        self._add(*_read(path))
        return not len(self._lacking())

    def complete(self, untrained: Strategy, micro_batch_size: int) -> None:
        events, world, keys = self._job.events, untrained.world, self._lacking()
        path = (
            self._job.cache and self._job.cache / f"reference-{self._identity(keys, untrained, micro_batch_size)}.npy"
        )
        kept = world.from_main(lambda: _read(path) if path else None)
        if kept and np.array_equal(kept[0], keys):
            self._add(*kept)
            events.info(f"The reference model's scores of {plural(len(keys), 'answer')} are kept from an earlier run.")
        else:
            started = time.monotonic()
            self._add(keys, self._computed(keys, untrained, micro_batch_size))
            seconds = time.monotonic() - started
            events.info(f"The reference model has scored {plural(len(keys), 'answer')} in {seconds:,.0f} s.")
        if path and world.is_main and len(keys) == len(self._keys):
            with suppress(OSError, UserError), atomic.replacing(path) as aside:  # Its new time spares it from cleaning.
                aside.write_bytes(self.stored())

    def _computed(self, keys: np.ndarray, strategy: Strategy, micro_batch_size: int) -> np.ndarray:
        world, values, shown_at = strategy.world, [], 0.0
        size = 2 * _CHUNK_BATCHES * micro_batch_size * world.size
        for start in range(0, len(keys), size):
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                self._job.events.activity(f"the reference model has scored {start:,} of {plural(len(keys), 'answer')}")
            values.append(self._documents.log_probabilities(keys[start : start + size], strategy, micro_batch_size))
            if world.sum(heartbeat.stop_requested.is_set())[0]:
                raise Interrupted("Interrupted.")
        if not np.isfinite(found := np.concatenate(values)).all():
            raise UserError(
                "model.base: before any training, the model gives an answer a probability that is not finite. Set "
                "train.precision to fp32, or use another model."
            )
        return found

    def _identity(self, keys: np.ndarray, strategy: Strategy, micro_batch_size: int) -> str:
        """It covers all that decides the rounding, so that a run ends with the same weights without the cache."""
        world, job = strategy.world, self._job
        device = torch.cuda.get_device_name() if world.device.type == "cuda" else torch.get_num_threads()
        set_up = (
            strategy.name,
            strategy.precision,
            world.size,
            micro_batch_size,
            device,
            strategy.unwrapped.paths.used(),
        )
        code = _FORMAT_VERSION, asdict(job.start.rules), str(torch.__version__), transformers.__version__
        return hash_value([job.origin, hashlib.sha256(keys.tobytes()).hexdigest(), set_up, code])[:32]

    def _lacking(self) -> np.ndarray:
        return np.setdiff1d(self._wanted, self._keys, assume_unique=True)

    def _add(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._keys, at = np.unique(np.concatenate([self._keys, keys]), return_index=True)
        self._values = np.concatenate([self._values, values])[at]


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A file that is missing or damaged holds nothing."""
    try:
        table = np.load(path).astype(_ENTRY, casting="no")
    except (OSError, ValueError, EOFError, TypeError):
        table = np.empty(0, _ENTRY)
    return table["key"], table["value"]
