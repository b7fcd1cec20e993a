"""Each rank's sign of life, by which its launcher tells a slow run from a stalled one."""

import faulthandler
import fcntl
import itertools
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from lmloom.base.locks import is_held

# A rank is UNWATCHED until its work beats, and may then be silent for any time.
UNWATCHED, STARTING, COMPUTING, WRITING = "unwatched", "starting", "computing", "writing"
_LOADING_MINUTES = 30  # The least that loading or writing a model may take, however short a step is.
_COUNT_AT = 22  # In a beat, after the process id and the phase.
stop_requested = threading.Event()
_files: list[int] = []
_count = itertools.count()


def start(folder: Path, rank: int) -> None:
    _files.append(os.open(folder / f"{rank}.heartbeat", os.O_WRONLY | os.O_CREAT))
    fcntl.flock(_files[0], fcntl.LOCK_EX)
    # faulthandler's handler is in C, so it answers even from a collective that never returns.
    faulthandler.register(signal.SIGUSR1, os.open(folder / f"{rank}.stack", os.O_WRONLY | os.O_CREAT))
    beat(UNWATCHED)


def is_rank() -> bool:
    """Whether a launcher has started this process, and so has reserved its device."""
    return bool(_files)


def beat(phase: str = COMPUTING) -> None:
    """Shows the launcher that this rank is making progress, and in which phase."""
    for file in _files:
        os.pwrite(file, f"{os.getpid():10} {phase:10} {next(_count):20}".encode(), 0)


def beat_aside() -> None:
    """Shows progress from any thread, and leaves the phase as it is."""
    for file in _files:
        os.pwrite(file, f"{next(_count):20}".encode(), _COUNT_AT)


class Monitor:
    """Reads the heartbeats of the ranks on the launcher's own machine."""

    def __init__(self, folder: Path, minutes: float | None) -> None:
        self._folder, self._minutes = folder, minutes or _LOADING_MINUTES
        self._seen: dict[int, list[str]] = {}
        self._changed_at = time.monotonic()

    def phases(self) -> set[str]:
        files = self._folder.glob("*.heartbeat")
        beats = {int(path.stem): beat for path in files if (beat := path.read_text().split())}
        if beats != self._seen:
            self._seen, self._changed_at = beats, time.monotonic()
        return {phase for _, phase, _ in beats.values()}

    def is_under_way(self) -> bool:
        return bool(self.phases() & {COMPUTING, WRITING})

    def is_stalled(self) -> bool:
        phases = self.phases()
        minutes = self._minutes if phases == {COMPUTING} else max(self._minutes, _LOADING_MINUTES)
        return UNWATCHED not in phases and self._has_been_silent_for(minutes)

    def _has_been_silent_for(self, minutes: float) -> bool:
        return time.monotonic() - self._changed_at > 60 * minutes

    def stacks(self) -> str:
        self.signal_ranks(signal.SIGUSR1)
        self.signal_ranks(signal.SIGCONT)
        time.sleep(2)
        stacks = {rank: (self._folder / f"{rank}.stack").read_text(errors="replace") for rank in sorted(self._seen)}
        return "".join(f"\nStack of rank {rank}:\n{stack or 'It did not answer.'}\n" for rank, stack in stacks.items())

    def signal_ranks(self, number: int) -> None:
        """Signals each living rank. Only such a rank holds its file's lock, so no reused process id is hit."""
        self.phases()
        for rank, (pid, _, _) in self._seen.items():
            if is_held(self._folder / f"{rank}.heartbeat"):
                with suppress(ProcessLookupError):
                    os.kill(int(pid), number)
