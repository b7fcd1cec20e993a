"""The program of each rank."""

import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from lmloom.base.errors import LmloomError, OutOfMemory, TransientError, explain, first_line
from lmloom.base.events import Events
from lmloom.base.processes import spare_full_collections, watch_parent
from lmloom.base.remote_code import trusting
from lmloom.base.secrets import redact
from lmloom.trainer.launch import devices, heartbeat
from lmloom.trainer.launch.workload import RankResult

ATTEMPT_FILE = "attempt.pickle"  # In the launcher's private temporary folder.


def main(folder: Path) -> None:
    spare_full_collections()
    watch_parent(lambda: os._exit(1))
    # From the launcher on Ctrl-C, or from a scheduler, which sends it to every process of a job.
    signal.signal(signal.SIGTERM, lambda *_: heartbeat.stop_requested.set())
    rank, status = int(os.environ["RANK"]), 1
    heartbeat.start(folder, rank)
    attempt = pickle.loads((folder / ATTEMPT_FILE).read_bytes())
    workload, stage, launcher = attempt.workload, attempt.stage, attempt.address
    try:
        with trusting(workload.trusts_remote_code):
            result = workload.work(Events(stage, launcher.send if rank == 0 else lambda event: None))
        if rank == 0:
            launcher.send(RankResult(result))
        status = 0
    except Exception as error:
        with suppress(OSError):
            print(f"Rank {rank}: {redact(traceback.format_exc())}", file=sys.stderr)
        launcher.send(_explain(error, f"{stage}: rank {rank}", workload.log))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # Everything is on disk. An orderly exit can hang or abort in gloo's and DeepSpeed's destructors.
        os._exit(status)


def _explain(error: Exception, place: str, log: Path) -> LmloomError:
    if isinstance(error, LmloomError):
        return error
    if devices.is_out_of_memory(error):
        return OutOfMemory(f"{place} ran out of memory.")
    if devices.is_lost_link(error):
        return TransientError(
            f"{place} lost its connection to the other processes, perhaps because one of them was killed. "
            f"{first_line(error)}"
        )
    return explain(error, log).reworded(lambda text: f"{place}: {text}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
