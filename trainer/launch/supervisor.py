"""Runs one attempt of a job on this machine, and reports the failing rank's own error."""

import os
import pickle
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmloom.base.errors import LmloomError, OutOfMemory, TransientError
from lmloom.base.events import EventReader, first_error
from lmloom.base.parallel import cores
from lmloom.base.processes import python_module, supervised
from lmloom.trainer.job import Job
from lmloom.trainer.launch import devices, heartbeat, worker

_JOIN_SECONDS = 900
_LAST_WORDS_SECONDS = 8  # After one rank's error, for the others to finish a checkpoint that they are writing.


@dataclass(frozen=True)
class Attempt:
    job: Job
    processes: int
    """On each machine."""
    host: str = "127.0.0.1"
    port: int = 0
    """Of the rendezvous. 0 is any free one, so that runs can overlap."""
    made_at: int = field(default_factory=time.time_ns)
    """Tells a retry from the attempt before it."""


def supervise(attempt: Attempt, gpus: list[str], *, leads: bool = True) -> None:
    """Returns once the ranks have finished. On KeyboardInterrupt they first save a checkpoint."""
    job, kills = attempt.job, devices.oom_kills()
    with tempfile.TemporaryDirectory(prefix="lmloom-job-") as name:
        folder = Path(name)
        (folder / worker.JOB_FILE).write_bytes(pickle.dumps(job))
        monitor, reader = heartbeat.Monitor(folder, job.train.stall_minutes), EventReader(job.output / "events.jsonl")
        command, environment = _command(attempt, folder, leads), _environment(attempt.processes, gpus)
        with supervised(command, job.output, job.ranks_log, environment, grace=0) as process:
            try:
                error = _watch(job, process, monitor, reader)
            except KeyboardInterrupt:
                if monitor.phases() <= {heartbeat.STARTING}:
                    raise
                job.stop_file.touch()
                job.events.info("Saving a checkpoint after this step. Interrupt again to stop at once.")
                raise _watch(job, process, monitor, reader) or KeyboardInterrupt from None
            finally:
                monitor.signal_ranks(signal.SIGKILL)
        has_started = bool(monitor.phases())
    if error is None and process.returncode == 0:
        return
    if (error is None or isinstance(error, TransientError)) and devices.oom_kills() > kills:
        raise OutOfMemory("train: the system killed a process for lack of memory.")
    if error is None and job.train.nodes > 1 and not has_started:
        raise TransientError(
            f"train.nodes: the {job.train.nodes} machines did not meet at {attempt.host}:{attempt.port}. Run "
            f"`lmloom join` on each further one, and check train.rendezvous. See {job.ranks_log}."
        )
    raise error or TransientError(f"train: a training process was killed. See {job.ranks_log}.")


def _watch(
    job: Job, process: subprocess.Popen[bytes], monitor: heartbeat.Monitor, reader: EventReader
) -> LmloomError | None:
    """Waits for the process's end, a rank's error or a stall."""
    while True:
        has_ended = process.poll() is not None
        if error := first_error(reader.read(), worker.RANK_FAILED):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS_SECONDS)
            return error
        if has_ended:
            return None
        if monitor.is_stalled():
            with job.ranks_log.open("a", encoding="utf-8") as log:
                log.write(monitor.stacks())
            return TransientError(
                f"train: the run stalled, and was ended. Each rank's stack is in {job.ranks_log}. If it was "
                "only slow, raise train.stall_minutes."
            )
        time.sleep(0.1)


def _command(attempt: Attempt, folder: Path, leads: bool) -> list[str]:
    nodes = attempt.job.train.nodes
    if nodes * attempt.processes == 1:
        return python_module(worker.__name__, str(folder))
    return python_module(
        "lmloom.trainer.launch.agent",
        f"--nnodes={nodes}",
        f"--nproc-per-node={attempt.processes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={attempt.host}:{attempt.port}",
        f"--rdzv-id={attempt.job.run_id}",
        f"--rdzv-conf=is_host={leads},join_timeout={_JOIN_SECONDS}",
        *([f"--local-addr={attempt.host}"] if leads or attempt.host == "127.0.0.1" else []),
        f"--shutdown-timeout={_LAST_WORDS_SECONDS}",
        f"--log-dir={folder}",
        "--module",
        worker.__name__,
        str(folder),
    )


def _environment(processes: int, gpus: list[str]) -> dict[str, str]:
    defaults = {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **({} if gpus else {"GLIBC_TUNABLES": devices.KEEPING_ALLOCATOR}),
    }
    if processes > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, cores() // processes))  # torchrun would give each rank one.
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}  # torchrun replaces these.
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | alone | visible
