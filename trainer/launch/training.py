"""Takes a job to its end: waits for GPUs, meets the other machines, and tries again when memory runs out."""

import pickle
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from lmloom.base.errors import OutOfMemory, TransientError, UserError
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch import devices
from lmloom.trainer.launch.supervisor import Attempt, supervise
from lmloom.trainer.settings import TrainSettings

_OFFER = ".attempt.pickle"


def check_installed(settings: TrainSettings) -> None:
    needed = dict.fromkeys(map(str, settings.trackers), "train.trackers")
    if settings.strategy == "deepspeed":
        needed["deepspeed"] = "train.strategy"
    if settings.deepspeed.config:
        needed["deepspeed"] = "train.deepspeed.config"
    for extra, key in needed.items():
        if find_spec(extra) is None:
            raise UserError(
                f"{key}: {extra} is not installed. Install lmloom with its `{extra}` extra, or run: "
                f"{sys.executable} -m pip install {extra}"
            )


def launch(job: Job) -> None:
    """Returns once the model is exported."""
    check_installed(job.train)
    processes = devices.processes_per_node(job.train)
    job.checkpoints.mkdir(parents=True, exist_ok=True)
    job.ranks_log.unlink(missing_ok=True)
    with devices.reserved(devices.gpus(), processes, lambda: job.events.info(devices.WAITING)) as gpus:
        while True:
            job.stop_file.unlink(missing_ok=True)  # From a launcher that was killed while it was stopping.
            try:
                return supervise(_offered(job, processes) if job.train.nodes > 1 else Attempt(job, processes), gpus)
            except OutOfMemory as error:
                job = replace(job, train=_thriftier(job, processes * job.train.nodes, error))
            finally:
                for request in (job.stop_file, job.output / _OFFER):
                    request.unlink(missing_ok=True)


def join(output: Path, minutes: float, log: Callable[[str], None]) -> None:
    """Lends this machine to the run that writes to `output`, through each of its attempts, until it has finished."""
    attempt = None
    while True:
        log(f"Waiting for a run with train.nodes above 1 to start training in {output.parent}.")
        attempt = _next_offer(output / _OFFER, attempt, minutes)
        log(f"Joining the run at {attempt.host}:{attempt.port}.")
        try:
            with devices.reserved(devices.gpus(), attempt.processes, lambda: log(devices.WAITING)) as gpus:
                return supervise(attempt, gpus, leads=False)
        except (TransientError, OutOfMemory) as error:
            log(str(error))


def _thriftier(job: Job, ranks: int, error: OutOfMemory) -> TrainSettings:
    """Settings that give the same result in less memory."""
    from lmloom.trainer.costs import costs_of
    from lmloom.trainer.model.building import config_of
    from lmloom.trainer.strategies import settled

    settings = job.train
    if settings.strategy == "auto":
        job = replace(
            job, train=settled(settings, job.start.model, config_of(job.start, Tokens.open(job.tokens)), ranks)[0]
        )
    size = costs_of(job, ranks).micro_batch_size
    if size > 1:
        job.events.warn(f"{error} Going on with train.micro_batch_size {size // 2}, and the same global batch.")
        return replace(settings, micro_batch_size=size // 2)
    if not settings.gradient_checkpointing:
        job.events.warn(f"{error} Going on with train.gradient_checkpointing.")
        return replace(settings, gradient_checkpointing=True)
    raise UserError(
        f"{error} That was with one row at a time and gradient checkpointing. Lower model.max_length, or use "
        "model.lora, `fsdp` on more devices, or DeepSpeed's offload."
    )


def _offered(job: Job, processes: int) -> Attempt:
    """Leaves the attempt where `join` looks for it."""
    host, _, port = (job.train.rendezvous or socket.gethostname()).partition(":")
    try:
        with socket.create_server((host, int(port or 0))) as listener:
            attempt = Attempt(job, processes, host, listener.getsockname()[1])
    except OSError as error:
        raise UserError(
            f"train.rendezvous: this machine cannot listen at {host}:{port or 0} ({error.strerror}). Give an address "
            "of its own, and a free port or none."
        ) from None
    aside = job.output / f"{_OFFER}.partial"
    aside.write_bytes(pickle.dumps(attempt))
    aside.replace(job.output / _OFFER)
    job.events.info(
        f"Waiting at {host}:{attempt.port} for `lmloom join` on {job.train.nodes - 1} more of the machines."
    )
    return attempt


def _next_offer(path: Path, last: Attempt | None, minutes: float) -> Attempt:
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        with suppress(OSError):
            attempt = pickle.loads(path.read_bytes())
            if attempt != last:
                # A launcher that was killed leaves its offer behind, and no longer listens.
                socket.create_connection((attempt.host, attempt.port), 5).close()
                return attempt
        time.sleep(0.5)
    raise UserError(
        f"No run that this machine can reach started training in {path.parent.parent} within {minutes:g} minutes. "
        "Check --name, train.nodes and train.rendezvous, or raise --wait. A cached model needs no training."
    )
