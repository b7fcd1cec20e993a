"""Saves and finds the checkpoints of one run.

The data order, the learning rate and dropout's draws are all functions of the step, so the step is
all that a checkpoint needs beside the strategy's weights and optimizer.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.hashing import visible_files
from lmloom.trainer.strategies import Strategy

FORMAT_VERSION = 1
_INDEX = "checkpoint.json"


@dataclass
class Progress:
    steps: list[dict[str, float]] = field(default_factory=list)
    """The rows of `steps.csv`."""
    input_tokens: int = 0
    seconds: float = 0.0


class Checkpoints:
    def __init__(self, folder: Path, keep: int, strategy: Strategy, events: Events) -> None:
        self._folder, self._keep, self._strategy, self._events = folder, keep, strategy, events

    def save(self, progress: Progress) -> None:
        """Every rank calls this."""
        folder = self._folder / f"step-{len(progress.steps):09d}"
        partial = atomic.aside(folder)
        if self._strategy.rank == 0:
            for leftover in self._folder.glob(".*.partial"):
                atomic.remove(leftover)
            partial.mkdir(parents=True)
        self._strategy.barrier()
        self._strategy.save(partial)
        self._strategy.barrier()
        if self._strategy.rank == 0:
            index = {"format_version": FORMAT_VERSION, "layout": self._strategy.layout, "sizes": _sizes(partial)}
            atomic.write_json(partial / _INDEX, {**index, "progress": asdict(progress)})
            atomic.commit(folder)
            for old in [each for each in self._newest_first() if each <= folder][self._keep :]:
                atomic.remove(old)
            self._events.emit("checkpoint", step=len(progress.steps))

    def resume(self) -> Progress:
        """Loads the newest whole checkpoint, if there is one."""
        for folder in self._newest_first():
            index = atomic.read_json(folder / _INDEX, FORMAT_VERSION) if _has_index(folder) else None
            if index is None or index["sizes"] != _sizes(folder):
                if self._strategy.rank == 0:
                    self._events.warn(f"The checkpoint {folder} is incomplete, and is passed over.")
                continue
            if index["layout"] != self._strategy.layout:
                raise UserError(
                    f"train: this run has a checkpoint saved under `{index['layout']}`, which cannot resume "
                    f"under `{self._strategy.layout}`. Restore those settings, or delete {self._folder} to "
                    "start afresh."
                )
            self._strategy.load(folder)
            return Progress(**index["progress"])
        return Progress()

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"), reverse=True)


def _has_index(folder: Path) -> bool:
    try:
        atomic.read_json(folder / _INDEX)
    except (FileNotFoundError, UserError):
        return False
    return True


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in visible_files(folder) if path.name != _INDEX)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
