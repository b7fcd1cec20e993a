"""Everything that a rank needs to know, and the figures that a run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmloom.base.events import Events
from lmloom.stored.checkpoints import Checkpoint, Origin, Rules
from lmloom.stored.pins import ModelPin
from lmloom.trainer.checkpoint.remote import Remote
from lmloom.trainer.settings import ModelSettings, TrainSettings


@dataclass(kw_only=True)
class Start:
    """The model before its first step."""

    seed: int
    model: ModelSettings
    base_folder: Path | None = None
    base_pin: ModelPin | None = None
    """Written into an adapter, so that it finds that base again."""
    architecture: dict[str, Any] | None = None
    """The config of a new model."""
    adapter: Path | None = None
    """One to go on training."""
    rules: Rules = field(default_factory=Rules)


@dataclass(kw_only=True)
class Job:
    name: str
    run_id: str
    """The same after a resume, and new when training starts afresh."""
    start: Start
    train: TrainSettings
    origin: Origin
    tokens: Path
    output: Path
    """Receives `model/`, `adapter/`, `metrics/` and `logs/`."""
    checkpoints: Path
    events: Events
    remote: Remote | None = None
    """With a remote, `checkpoints` is only a cache, and each machine may have its own."""
    cache: Path | None = None
    """A folder on rank 0's machine, for what later runs may use again."""
    resume_from: Checkpoint | None = None
    prompt_ids: list[list[int]] = field(default_factory=list)
    deepspeed: dict[str, Any] = field(default_factory=dict)
    """What the user's DeepSpeed JSON says beyond `train`."""
    scheduler: dict[str, Any] | None = None
    """Its `scheduler` section."""
    blend: float = 1.0
    """How far each exported weight lies on the way from its value at the start to its trained value."""

    @property
    def inputs(self) -> tuple[Path, ...]:
        """Every folder that the ranks read."""
        folders = self.tokens, self.start.base_folder, self.start.adapter, self.resume_from and self.resume_from.folder
        return tuple(each for each in folders if each)

    @property
    def first_step(self) -> int:
        """Earlier steps belong to the run that `resume_from` is from."""
        return self.resume_from.step if self.resume_from else 0
