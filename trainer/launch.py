"""Starts the ranks through torchrun, and reports the failing rank's own error."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from lmloom.base.errors import TransientError, UserError
from lmloom.base.events import EventReader, first_error
from lmloom.base.processes import python_module, supervised
from lmloom.trainer import worker
from lmloom.trainer.settings import Job, TrainSettings

_STOP_SECONDS = 120


def check_installed(settings: TrainSettings) -> None:
    needed = dict.fromkeys(map(str, settings.trackers), "train.trackers")
    if settings.strategy == "deepspeed":
        needed["deepspeed"] = "train.strategy"
    for extra, key in needed.items():
        if find_spec(extra) is None:
            also = " ninja" if extra == "deepspeed" else ""
            raise UserError(
                f"{key}: {extra} is not installed. Install lmloom with its `{extra}` extra, or run: "
                f"{sys.executable} -m pip install {extra}{also}"
            )


def launch(job: Job) -> None:
    """Returns once the model is exported. On KeyboardInterrupt the ranks first save a checkpoint."""
    check_installed(job.train)
    processes = _process_count(job.train)
    job.checkpoints.mkdir(parents=True, exist_ok=True)
    job.stop_file.unlink(missing_ok=True)
    log, reader = worker.log_file(job), EventReader(job.events.path)
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="lmloom-job-") as folder:
        job_file = Path(folder) / "job.pickle"
        job_file.write_bytes(pickle.dumps(job))
        command = python_module(
            "torch.distributed.run",
            f"--nproc-per-node={processes}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",  # Port 0 is any free one, so that runs can overlap.
            "--local-addr=127.0.0.1",
            f"--log-dir={folder}",
            "--module",
            worker.__name__,
            str(job_file),
        )
        with supervised(command, job.output, log, _environment(processes)) as torchrun:
            try:
                torchrun.wait()
            except KeyboardInterrupt:
                job.events.info("Saving a checkpoint after this step. Interrupt again to stop at once.")
                job.stop_file.touch()
                with suppress(subprocess.TimeoutExpired):
                    torchrun.wait(_STOP_SECONDS)
                if error := first_error(reader.read(), worker.RANK_FAILED):
                    raise error from None
                raise
    if torchrun.returncode != 0:
        raise first_error(reader.read(), worker.RANK_FAILED) or TransientError(
            f"train: a training process was killed. If memory ran out, lower train.micro_batch_size. See {log}."
        )


def _process_count(settings: TrainSettings) -> int:
    import torch

    gpus, wanted = torch.cuda.device_count(), settings.processes_per_node
    if settings.strategy == "deepspeed" and not gpus and not shutil.which(os.environ.get("CXX", "c++")):
        raise UserError(
            "train.strategy: on CPU, DeepSpeed compiles an operator and needs a C++ compiler. "
            "Install g++, or use `ddp`."
        )
    if wanted == "auto":
        return 1 if settings.strategy == "single" else max(gpus, 1)
    if 0 < gpus < wanted:
        raise UserError(
            f"train.processes_per_node: {wanted} processes need {wanted} GPUs, and {gpus} are visible. Use `auto`."
        )
    return wanted


def _environment(processes: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for large tensors: fewer page faults on CPU.
        "WANDB_SILENT": "true",
    }
    if processes > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, cores // processes))  # torchrun would give each rank one.
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
