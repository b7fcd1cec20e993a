"""The program of each rank."""

import errno
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from lmloom.base.errors import LmloomError, OutOfMemory, TransientError, explain, first_line
from lmloom.base.processes import watch_parent
from lmloom.base.remote_code import trusting
from lmloom.base.secrets import redact
from lmloom.trainer.job import Job
from lmloom.trainer.launch import heartbeat

RANK_FAILED = "rank_failed"
JOB_FILE = "job.pickle"


def main(folder: Path) -> None:
    watch_parent(lambda: os._exit(1))
    signalled, rank = threading.Event(), int(os.environ["RANK"])
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())  # A scheduler sends it to every process of a job.
    heartbeat.start(folder, rank)
    job: Job = pickle.loads((folder / JOB_FILE).read_bytes())  # From the launcher's private temporary folder.
    status = 1
    try:
        from lmloom.trainer.loop import train

        with trusting(job.start.model.trust_remote_code):
            train(job, signalled.is_set)
        status = 0
    except Exception as error:
        with suppress(OSError):
            print(f"Rank {rank}: {redact(traceback.format_exc())}", file=sys.stderr)
        job.events.error(RANK_FAILED, _explain(error, job, rank))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # Everything is on disk. An orderly exit can hang or abort in gloo's and DeepSpeed's destructors.
        os._exit(status)


def _explain(error: Exception, job: Job, rank: int) -> LmloomError:
    import torch

    text = str(error)
    if isinstance(error, LmloomError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in text for sign in ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    ):
        return OutOfMemory(f"train: rank {rank} ran out of memory.")
    if isinstance(error, torch.distributed.DistError) or "gloo/transport" in text:
        return TransientError(f"train: rank {rank} lost its link to the others. Was one killed? {first_line(error)}")
    if "(os error 28)" in text:  # As safetensors puts it.
        error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(job.output))
    explained = explain(error, job.ranks_log)
    return type(explained)(f"train: rank {rank}: {explained}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
