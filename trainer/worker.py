"""The program that torchrun starts for each rank."""

import os
import pickle
import sys
import traceback
from pathlib import Path

from lmloom.base.errors import LmloomError, TransientError, UserError, explain, first_line
from lmloom.base.processes import watch_parent
from lmloom.trainer.settings import Job

RANK_FAILED = "rank_failed"


def log_file(job: Job) -> Path:
    return job.output / "logs" / "ranks.log"


def main(job_file: str) -> None:
    watch_parent(lambda: os._exit(1))
    job: Job = pickle.loads(Path(job_file).read_bytes())  # From the launcher's private temporary folder.
    status = 0
    try:
        from lmloom.trainer.loop import train

        train(job)
    except Exception as error:
        traceback.print_exc()
        job.events.error(RANK_FAILED, _explain(error, job))
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # Everything is on disk. An orderly exit can hang or abort in gloo's and DeepSpeed's destructors.
    os._exit(status)


def _explain(error: Exception, job: Job) -> LmloomError:
    import torch

    text = str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return UserError(
            "train: out of memory. Lower train.micro_batch_size or model.max_length, set "
            "train.gradient_checkpointing, or use model.lora or DeepSpeed."
        )
    if isinstance(error, torch.distributed.DistError) or "gloo/transport" in text:
        return TransientError(f"train: a process lost its link to the others: {first_line(error)}")
    if isinstance(error.__context__, OSError):  # torch.save wraps a full disk in an error of its own.
        return explain(error.__context__, log_file(job)) if not isinstance(error, LmloomError) else error
    return explain(error, log_file(job))


if __name__ == "__main__":
    main(sys.argv[1])
