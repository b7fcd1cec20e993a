"""What DPO and KTO have in common: a loss on each answer's reward.

A reward is beta times the answer's summed log-probability, less the reference model's.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.data.batches import Batch, moved, targets_of
from lmloom.trainer.data.order import order_of, total_steps, validation_rows
from lmloom.trainer.data.preferences import completed
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.objectives.objective import Model, Objective
from lmloom.trainer.objectives.reference import FILE, NumberedDocuments, Reference
from lmloom.trainer.strategies import Strategy


class Answers(NamedTuple):
    """A batch's answers, in the order of its pieces."""

    numbers: np.ndarray
    """Among all documents. A rejected answer's number follows that of its chosen answer."""
    good: np.ndarray
    is_validation: bool


class Preference(Objective):
    def __init__(self, job: Job, tokens: Tokens) -> None:
        super().__init__(job, tokens)
        order = order_of(tokens, job.train, job.start.seed, packed=False, narrow=job.start.rules.narrow_rows)
        self.documents = documents = NumberedDocuments(tokens, order.row_length)
        wanted = [np.empty(0, np.int64)]
        for row in validation_rows(tokens, job.train.validation, packed=False):
            wanted.append(documents.keys(documents.numbers(row, "validation")))
        for step in range(total_steps(order, job.train)):  # A short run pays only for the records that it takes.
            pieces = np.concatenate(completed(documents.splits["train"], order.rows(step + 1)))
            wanted.append(self.keys_of(documents.numbers(pieces, "train")))
        self.reference = Reference(job, documents, np.unique(np.concatenate(wanted)))

    def keys_of(self, step: np.ndarray) -> np.ndarray:
        """What a step with these documents needs of the reference model."""
        return self.documents.keys(step)

    @abstractmethod
    def of_rewards(self, rewards: Tensor, answers: Answers) -> Sequence[Tensor]:
        """The loss of each thing that `count` counts, followed by each figure."""

    def start(self, untrained: Strategy, micro_batch_size: int) -> None:
        self.reference.complete(untrained, micro_batch_size)

    def files(self) -> dict[str, bytes]:
        return {FILE: self.reference.stored()}

    def resume(self, checkpoint: Checkpoint) -> bool:
        return self.reference.restore(checkpoint.folder / FILE)

    def loss(self, model: Model, batch: Batch, scale: float) -> Sequence[Tensor]:
        read = _Reading(self, batch, "train")

        def loss_of(token_losses: Tensor) -> Tensor:
            return (scale * read(token_losses)[0].sum()).float()

        # These weights are only for a mixture's balancing loss, in which each answer then counts once.
        weights = moved(torch.from_numpy(np.repeat(scale / read.counts, read.counts)).float(), batch.input_ids.device)
        total, token_losses = model(replace(batch, target_weights=weights, loss_of=loss_of))
        return total, *(each.sum() for each in read(token_losses)[1:])

    def measure(self, model: Model, batch: Batch) -> Sequence[Tensor]:
        return _Reading(self, batch, "validation")(model(batch)[0])


class _Reading:
    """Turns the losses of one batch's targets into the objective's loss and figures."""

    def __init__(self, objective: Preference, batch: Batch, split: str) -> None:
        documents, device = objective.documents, batch.input_ids.device
        numbers = documents.numbers(batch.pieces, split)
        self.counts = np.array([len(targets_of(documents.splits[split], each)) for each in batch.pieces], np.int64)
        self._owners = moved(torch.from_numpy(np.repeat(np.arange(len(numbers)), self.counts)), device)
        self._reference = moved(torch.from_numpy(objective.reference[documents.keys(numbers)]), device)
        self._objective, self._answers = objective, Answers(numbers, documents.good[numbers], split == "validation")

    def __call__(self, token_losses: Tensor) -> Sequence[Tensor]:
        # In fp32, a long answer's sum would round away a margin's fourth digit.
        ratios = (-self._reference).index_add(0, self._owners, -token_losses.double())
        return self._objective.of_rewards(self._objective.job.train.beta * ratios, self._answers)
