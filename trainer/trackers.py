"""Sends each step's figures to TensorBoard or W&B. A tracker's failure never stops training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from accelerate import tracking

from lmloom.base.errors import first_line
from lmloom.trainer.settings import Job

_TRACKERS: dict[str, Callable[[Job], Any]] = {
    "tensorboard": lambda job: tracking.TensorBoardTracker(job.name, job.output / "tensorboard"),
    "wandb": lambda job: tracking.WandBTracker(
        job.name, dir=str(job.output), config={"model": asdict(job.model), "train": asdict(job.train)}
    ),
}


class Trackers:
    def __init__(self, job: Job, *, enabled: bool) -> None:
        self._events = job.events
        self._live: dict[str, Any] = {}
        for name in job.train.trackers if enabled else ():
            with self._dropped_on_failure(name):
                self._live[name] = _TRACKERS[name](job)
                self._live[name].start()

    def log(self, figures: dict[str, float], step: int) -> None:
        for name, tracker in list(self._live.items()):
            with self._dropped_on_failure(name):
                tracker.log(figures, step=step)

    def finish(self) -> None:
        for name, tracker in list(self._live.items()):
            with self._dropped_on_failure(name):
                tracker.finish()

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._live.pop(name, None)
            self._events.warn(f"train.trackers: {name} failed, and training goes on without it: {first_line(error)}")
