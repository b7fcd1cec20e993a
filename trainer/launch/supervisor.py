"""Runs this machine's ranks of one attempt, and reports the failing rank's own error."""

import os
import pickle
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmloom.base.errors import LmloomError, OutOfMemory, TransientError
from lmloom.base.events import Events
from lmloom.base.parallel import cores
from lmloom.base.processes import LOOPBACK, python_module, supervised
from lmloom.trainer.launch import devices, heartbeat, worker
from lmloom.trainer.launch.workload import Attempt, RankResult, Receive

_WAITING = "Another run is using the GPUs. Waiting until they are free."
_JOIN_SECONDS = 900
_LAST_WORDS_SECONDS = 8  # After one rank's error, for the others to finish a checkpoint that they are writing.


def supervise(attempt: Attempt, events: Events, receive: Receive, *, leads: bool = True) -> Any:
    """Returns rank 0's result once the ranks have ended, or None on a machine that has only joined."""
    workload, results = attempt.workload, list[RankResult]()

    def wait() -> LmloomError | None:
        """Passes events on until the process ends, a rank fails or the ranks stall."""
        while True:
            has_ended, errors = process.poll() is not None, []
            for message in receive():
                if isinstance(message, LmloomError):
                    errors.append(message)
                elif isinstance(message, RankResult):
                    results.append(message)
                else:
                    events.sink(message)
            if errors:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_LAST_WORDS_SECONDS)
                return errors[0]
            if has_ended:
                return None
            if monitor.is_stalled():
                return _stalled(attempt, monitor)
            time.sleep(0.1)

    with (
        devices.reserved(devices.gpus(), workload.processes, lambda: events.info(_WAITING)) as gpus,
        tempfile.TemporaryDirectory(prefix="lmloom-job-") as name,
    ):
        folder, kills = Path(name), devices.oom_kills()
        (folder / worker.ATTEMPT_FILE).write_bytes(pickle.dumps(attempt))
        monitor = heartbeat.Monitor(folder, workload.stall_minutes)
        command, environment = _command(attempt, folder, leads), rank_environment(workload.processes, gpus)
        if seat := attempt.seat:  # torchrun replaces these too.
            environment |= {"RANK": str(seat.node), "WORLD_SIZE": str(workload.nodes)}
            environment |= {"MASTER_ADDR": seat.host, "MASTER_PORT": str(attempt.port)}
        with supervised(command, workload.folder, workload.log, environment, grace=0) as process:
            try:
                error = wait()
            except KeyboardInterrupt:
                if not (workload.saves_when_stopped and monitor.is_under_way()):
                    raise
                monitor.signal_ranks(signal.SIGTERM)
                events.info("Saving a checkpoint after this step. Interrupt again to stop at once.")
                raise wait() or KeyboardInterrupt from None
            finally:
                monitor.signal_ranks(signal.SIGKILL)
        has_started = bool(monitor.phases())
    if error is None and process.returncode == 0 and (results or not leads):
        return results[0].value if leads else None
    if (error is None or isinstance(error, TransientError)) and devices.oom_kills() > kills:
        raise OutOfMemory(f"{attempt.stage}: the system killed a process for lack of memory.")
    if error is None and workload.nodes > 1 and not (has_started or attempt.seat):
        raise TransientError(
            f"train.nodes: the {workload.nodes} machines did not meet at {attempt.address.host}:{attempt.port}. Run "
            f"`lmloom join` on every machine except the first, and check train.rendezvous. See {workload.log}."
        )
    raise error or TransientError(f"{attempt.stage}: a process was killed. See {workload.log}.")


def _stalled(attempt: Attempt, monitor: heartbeat.Monitor) -> TransientError:
    stage, log = attempt.stage, attempt.workload.log
    with log.open("a", encoding="utf-8") as file:
        file.write(monitor.stacks())
    fix = f" If the run was only slow, raise {stage}.stall_minutes." if attempt.workload.stall_minutes else ""
    return TransientError(f"{stage}: the run stalled, and was ended. Each rank's stack is in {log}.{fix}")


def _command(attempt: Attempt, folder: Path, leads: bool) -> list[str]:
    nodes, processes, host = attempt.workload.nodes, attempt.workload.processes, attempt.address.host
    if processes == 1 and (nodes == 1 or attempt.seat):
        return python_module(worker.__name__, str(folder))
    if seat := attempt.seat:
        meeting = [f"--node-rank={seat.node}", f"--master-addr={seat.host}", f"--master-port={attempt.port}"]
    else:
        meeting = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={host}:{attempt.port}",
            f"--rdzv-id=lmloom-{attempt.address.port}",
            f"--rdzv-conf=is_host={leads},join_timeout={_JOIN_SECONDS}",
            *([f"--local-addr={host}"] if leads or host == LOOPBACK else []),
        ]
    return python_module(
        "lmloom.trainer.launch.agent",
        f"--nnodes={nodes}",
        f"--nproc-per-node={processes}",
        *meeting,
        f"--log-dir={folder}",
        "--module",
        worker.__name__,
        str(folder),
    )


def rank_environment(processes: int, gpus: list[str]) -> dict[str, str]:
    defaults = {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_LAST_WORDS_SECONDS),  # The torchrun of torch 2.11 always waits 30 s.
        **({} if gpus else {"GLIBC_TUNABLES": devices.KEEPING_ALLOCATOR}),
    }
    if processes > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, cores() // processes))  # torchrun would give each rank one.
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}  # torchrun replaces these.
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | alone | visible
