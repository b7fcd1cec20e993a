"""Takes a training job to its end, through lost nodes, and in less memory when memory runs out."""

from dataclasses import replace
from functools import partial
from typing import Any

from lmloom.base.errors import NodeLost, OutOfMemory, TransientError, UserError, writing
from lmloom.base.events import Events
from lmloom.base.installed import require_extra
from lmloom.stored.metrics import TrainMetrics
from lmloom.trainer.job import Job
from lmloom.trainer.launch import devices, fitting, heartbeat, ranks
from lmloom.trainer.launch.workload import Workload
from lmloom.trainer.settings import ModelSettings, TrainSettings

_LOG = "logs/ranks.log"
_MOST_LOSSES = 5  # Beyond this, the training itself may be what kills the nodes.


def check_installed(settings: TrainSettings) -> None:
    """Refuses settings that need an extra which is not installed."""
    needed = dict.fromkeys(map(str, settings.trackers), "train.trackers")
    if settings.strategy == "deepspeed":
        needed["deepspeed"] = "train.strategy"
    if settings.deepspeed.config:
        needed["deepspeed"] = "train.deepspeed.config"
    for extra, key in needed.items():
        require_extra(extra, extra, key)


def check_quantize(model: ModelSettings, train: TrainSettings) -> None:
    """Refuses a quantized run that could not start."""
    if not model.quantize:
        return
    if train.strategy == "fsdp" or (train.strategy == "deepspeed" and train.deepspeed.stage):
        raise UserError(
            f"model.quantize: the strategy `{train.strategy}` cannot share out quantized weights. Set train.strategy "
            "to `auto`, `single` or `ddp`, or remove model.quantize."
        )
    require_extra("bitsandbytes", "quantize", "model.quantize")


def launch(job: Job) -> TrainMetrics:
    """Trains and exports the model, and returns the run's figures."""
    check_quantize(job.start.model, job.train)
    check_installed(job.train)
    job.checkpoints.mkdir(parents=True, exist_ok=True)
    (job.output / _LOG).unlink(missing_ok=True)
    asked, heard, launcher, losses = job.train, dict[str, Any](), ranks.launcher(), list[NodeLost]()

    def hear(event: Any) -> None:
        if event["kind"] in (fitting.CHOSEN, fitting.LOADED, fitting.TRAINED):
            heard[event["kind"]] = event
        else:
            job.events.sink(event)
        if event["kind"] == "checkpoint":
            losses.clear()

    processes = devices.processes_per_node(asked, launcher.gpus)
    while True:
        heard.clear()
        nodes = launcher.nodes(job.train.nodes, processes)
        remote = job.remote and job.remote.next_attempt(job.events.warn)
        attempt = replace(job, train=replace(job.train, nodes=nodes), remote=remote)
        try:
            return launcher.run(_workload(attempt, processes), Events(job.events.stage, hear))
        except NodeLost as error:
            losses.append(error)
            if len(losses) > _MOST_LOSSES:
                raise TransientError(f"{error} That makes {len(losses)} losses since the last checkpoint.") from None
            job = replace(job, train=asked)  # Other ranks have other room.
            job.events.warn(f"{error} Training goes on from the last checkpoint.")
        except OutOfMemory as error:
            placed = replace(asked, nodes=nodes)
            leaner = fitting.after_running_out(placed, job.start.model, processes * nodes, heard, error)
            job = replace(job, train=leaner)
            job.events.warn(f"{error} Trying again with {fitting.described(job.train)}, and the same global batch.")


def _workload(job: Job, processes: int) -> Workload[Any]:
    return Workload(
        work=partial(_train, replace(job, events=Events("", print))),  # The caller's events may not pickle.
        processes=processes,
        folder=job.output,
        log=job.output / _LOG,
        reads=job.inputs,
        output=job.output,
        scratch=job.checkpoints,
        nodes=job.train.nodes,
        rendezvous=job.train.rendezvous,
        stall_minutes=job.train.stall_minutes,
        saves_when_stopped=True,
    )


def _train(job: Job, events: Events) -> TrainMetrics | None:
    if job.remote:  # Before the first beat, since a download may take any time.
        with writing(job.checkpoints):
            job.remote.restore(job.checkpoints)
    heartbeat.beat(heartbeat.STARTING)
    from lmloom.trainer.loop import train

    with writing(job.output):
        return train(replace(job, events=events))
