"""Takes one trial through the stages up to train, and has it scored. It runs in a thread of the sweep's process."""

import csv
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lmloom.base import atomic, stopping
from lmloom.base.errors import Interrupted, LmloomError, TransientError, UserError
from lmloom.base.events import Event, EventReader, Events, first_error, following
from lmloom.base.hashing import hash_value
from lmloom.base.processes import python_module, supervised
from lmloom.base.settings import shaping
from lmloom.base.workspace import Workspace
from lmloom.data.copies import remove_run_copies
from lmloom.evaluation import gate
from lmloom.flows.stages import Stages
from lmloom.flows.sweep.search import MARGIN, curve_of
from lmloom.flows.ui import PrefectLog
from lmloom.flows.workspace import CheckedRun, require_own_files
from lmloom.operations import bucket_checkpoints, checkpoint_folders
from lmloom.operations.notify import Notifier
from lmloom.operations.references import References
from lmloom.params.schema import Params, PublishSettings
from lmloom.storage import cluster_store
from lmloom.stored import snapshot
from lmloom.stored.sweep import Trial, lending
from lmloom.tasks import validate
from lmloom.tasks.ingest import require_answers
from lmloom.trainer.logging.tenths import Tenth, tenths

_SCALE_KEYS = ("objective", "beta", "bad_weight", "mixture")


class BadData(Exception):
    """The trial's records are of no use, so the same goes for every trial with these data settings."""

    def __init__(self, error: LmloomError) -> None:
        self.error = error


@dataclass(frozen=True)
class Common:
    """What the trials of a sweep share."""

    folder: Path
    """The sweep's own `artifacts/`."""
    judging: PublishSettings
    """What the winner will be judged by. A trial's own settings promote nothing."""
    notifier: Notifier
    hear: Callable[[Trial, Event], None]
    is_hopeless: Callable[[Trial], bool]
    stopped_before: dict[str, Trial]
    """The trials that the same sweep stopped last time, by their `training_hash`."""
    preparing: threading.Lock = field(default_factory=threading.Lock)
    """Trials prepare their data in turn, so that the later ones find it in the cache."""


def pins_of_data(params: Params, folder: Path) -> Path:
    """The file in which a sweep keeps the pins of the data that these params read.

    Its name covers every setting of ingest, since old pins are of use only if the cache has their records.
    """
    settings = [shaping([params.sources, params.split, params.ingest]), params.train.objective]
    return folder / f".data-{hash_value(settings)[:16]}.json"


def scale_of(workspace: Workspace) -> str:
    """Hashes what changes the meaning of a loss. Dropout raises the training loss of a model that is no worse."""
    ingest, tokenize, train = (snapshot.read(workspace, stage) for stage in ("ingest", "tokenize", "train"))
    dropouts = [train["model"].get("dropout"), (train["model"].get("lora") or {}).get("dropout") or None]
    return hash_value([ingest, tokenize, [train["train"].get(each) for each in _SCALE_KEYS], dropouts])


class TrialRun:
    def __init__(self, trial: Trial, run: CheckedRun, common: Common) -> None:
        self.trial, self._run, self._workspace, self._common = trial, run, run.workspace, common
        self.stop = threading.Event()
        self._fresh_tokens, self._is_hopeless = 0, False

    def run(self) -> bool:
        """Returns True once the trial has its scores, and False if it was hopeless."""
        stopping.switch.set(self.stop)
        require_own_files(self._workspace)
        stages = _TrialStages(self._run, self._common.notifier, None)
        stages.prefix = f"trial {self.trial.number}: "
        with self._run.opened(), following(self._workspace.events_file, partial(self._common.hear, self.trial)):
            with self._common.preparing:
                self._prepare(stages)
            if earlier := self._common.stopped_before.get(self.trial.training_hash):
                self.trial.curve, self.trial.reason = earlier.curve, earlier.reason
                return False
            try:
                with following(self._workspace.events_file, self._watch):
                    stages.run("train")
            except Interrupted:
                if not self._is_hopeless:
                    raise
            if self._is_hopeless:
                self._discard_checkpoints()
                return False
            self.trial.curve = curve_of(self._all_tenths(), self._fresh_tokens)
            stages.run(validate.NAME)
        return True

    def _prepare(self, stages: Stages) -> None:
        workspace, data = self._workspace, pins_of_data(self._run.params, self._common.folder)
        with lending(data, workspace):
            stages.run("snapshot")
        try:
            stages.run("ingest")
            self._require_a_chance()
        except Interrupted:
            raise
        except LmloomError as error:
            data.unlink(missing_ok=True)  # What was lent has left the cache, and the source may have changed since.
            raise BadData(error) from None
        remove_run_copies(workspace)
        atomic.write_text(data, workspace.pinned("ingest").read_text(encoding="utf-8"))
        stages.run("tokenize")

        self.trial.training_hash = snapshot.read(workspace, "publish")["training_hash"]
        self.trial.scale = scale_of(workspace)
        if not snapshot.read(workspace, "train")["train"].get("mixture"):  # It may repeat a small source early on.
            self._fresh_tokens = atomic.read_json(workspace.metrics("tokenize"))["train"]["tokens"]

    def _require_a_chance(self) -> None:
        """Stops a trial that could not be ranked or pass the gate. Its own ingest knows of no gate."""
        workspace, judging = self._workspace, self._common.judging
        ingested = atomic.read_json(workspace.metrics("ingest"))
        if not ingested["validation"]:
            raise UserError(
                "sweep: the winner is chosen on validation records, and there are none. Raise split.validation."
            )
        guards = (name for name, each in self._run.params.sources.items() if each.evaluate_only)
        sizes = {name: ingested["sources"][name]["kept"] for name in guards}
        gate.require_large_enough(sizes, judging, workspace.events("ingest"))
        require_answers(workspace, judging)

    def _watch(self, event: Event) -> None:
        if "tenths" not in event or self._is_hopeless:
            return
        self.trial.curve = curve_of(map(Tenth._make, event["tenths"]), self._fresh_tokens)
        if self._common.is_hopeless(self.trial):
            share = len(self.trial.curve) / 10
            self.trial.reason = f"its loss was over {MARGIN:.0%} above the median after {share:.0%} of its steps"
            self._is_hopeless = True
            self.stop.set()

    def _all_tenths(self) -> list[Tenth]:
        """From the tables, since a model that comes from the cache sends no events."""
        folder = self._workspace.metrics("train").parent
        steps, validations = (
            list(csv.DictReader((folder / name).read_text(encoding="utf-8").splitlines()))
            for name in ("steps.csv", "validation.csv")
        )
        return tenths(steps, validations, len(steps))

    def _discard_checkpoints(self) -> None:
        """Nothing will resume from the checkpoint that the trainer has saved on being stopped."""
        workspace, store = self._workspace, cluster_store(self._run.params.cluster, self._workspace.project)
        own = workspace, [workspace.root.name], -math.inf, References.of(workspace.project)
        with suppress(OSError, LmloomError):  # The clean-up removes what is left.
            for folder in checkpoint_folders.abandoned(*own):
                if not checkpoint_folders.is_finished(folder):
                    checkpoint_folders.discard(folder)
            for run in bucket_checkpoints.abandoned(store, *own) if store else ():
                if run.index():  # Another trial's run has no index while it begins.
                    bucket_checkpoints.discard(run)


class _TrialStages(Stages):
    """Also scores on the validation records, as a task with the same retries as a stage."""

    def _attempt(self, events: Events, minutes: float | None) -> bool:
        if events.stage != validate.NAME:
            return super()._attempt(events, minutes)
        workspace, log = self._workspace, self._workspace.log(validate.NAME)
        if validate.has_scores(workspace):
            return False
        reader, command = EventReader(workspace.events_file), python_module("lmloom", "score-trial")
        with (
            following(workspace.events_file, PrefectLog(workspace)),
            supervised(command, workspace.root, log) as process,
        ):
            if not stopping.wait(process, None):
                return True
        killed = TransientError(f"The process that scores the trial was killed, perhaps for lack of memory. See {log}.")
        raise first_error(reader.read(), validate.FAILURE) or killed
