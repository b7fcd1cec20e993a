"""Runs the parts on ranks, as a training is run. After a part has crashed or hung, new ranks take up the rest."""

import faulthandler
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import lmloom
from lmloom.base.errors import LmloomError, TransientError, UserError
from lmloom.base.events import Events
from lmloom.trainer.launch import devices, ranks
from lmloom.trainer.launch.workload import Workload
from lmloom.trainer.selftest import plan
from lmloom.trainer.selftest.plan import Part
from lmloom.trainer.selftest.report import Report, Result

_CLEANING_SHARE = 0.03  # Of the time limit, for ending the ranks and removing the models.
_PART_SHARE = 1 / 3  # Of the time limit. A part that takes longer is taken to hang.


class _OutOfTime(Exception):
    pass


def selftest(output: Path, only: Sequence[str], minutes: float) -> bool:
    """Runs the parts that suit this machine, prints and writes their results, and returns whether all have passed."""
    if not 0 < minutes < 24 * 60:
        raise UserError("--minutes: expected a number above 0 and below 1,440, such as 8.")
    if output.exists() and not output.is_file():
        raise UserError(f"--output: {output} is a folder or a device. Name a file, such as selftest.json.")
    report = Report(output.resolve())
    report.environment["gpus"] = gpus = len(devices.gpus())
    parts = plan.parts(gpus)
    for text in only:
        if not any(part.is_named_by(text) for part in parts):
            raise UserError(f"--only: no part's name holds `{text}`. They are: {'; '.join(p.name for p in parts)}.")
    chosen = [part for part in parts if not only or any(map(part.is_named_by, [plan.MACHINE, *only]))]
    run(chosen, report, 60 * minutes)
    return report.finish()


def run(parts: list[Part], report: Report, seconds: float) -> None:
    """Gives the report a result for each part, within this many seconds of the report's start."""
    report.write()  # A file that cannot be written shows now, and not after eight minutes.
    for part in parts:
        if part.lacks:
            report.skip(part.name, part.lacks)
    waiting, deadline = [part for part in parts if not part.lacks], report.started + (1 - _CLEANING_SHARE) * seconds
    with tempfile.TemporaryDirectory(prefix="lmloom-selftest-") as folder, patch.dict(os.environ, _environment()):
        while waiting and time.monotonic() < deadline:
            _launch(waiting, Path(folder), report, deadline, _PART_SHARE * seconds)
    for part in waiting:
        _out_of_time(part, report)


def _environment() -> dict[str, str]:
    """The ranks work in another folder, so they must be told where a checkout is."""
    root, known = Path(lmloom.__file__).absolute().parents[1], os.environ.get("PYTHONPATH", "").split(os.pathsep)
    is_installed = root.name in ("site-packages", "dist-packages")
    paths = [*([] if is_installed else [root]), *(Path(each).absolute() for each in known if each)]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}


def _launch(waiting: list[Part], folder: Path, report: Report, deadline: float, limit: float) -> None:
    """Starts ranks for the first parts that wait, and removes each part from the list once it has a result."""
    first, log = waiting[0], folder / "ranks.log"
    batch = [first, *takewhile(lambda part: part.processes == first.processes and not part.starts_afresh, waiting[1:])]
    count = len(waiting) - len(batch)

    def hear(event: Any) -> None:
        if event["kind"] == "result":
            report.add(waiting.pop(0).name, event["result"])
            _set_alarm(min(limit, deadline - time.monotonic()))
        elif event["kind"] == "info":  # The launcher's own, such as that another run has the GPUs.
            print(event["message"], flush=True)

    log.write_bytes(b"")
    workload = Workload(work=partial(_work, batch, folder, limit), processes=first.processes, folder=folder, log=log)
    try:
        with _alarm(min(limit, deadline - time.monotonic())):
            ranks.launcher().run(workload, Events("selftest", hear))
    except (LmloomError, _OutOfTime) as error:
        if len(waiting) == count:  # Every part had ended.
            return
        part, output = waiting.pop(0), log.read_text(errors="replace")
        if part.kills_itself and isinstance(error, TransientError):
            report.add(part.name, Result(True, "the process was killed"))
        elif time.monotonic() >= deadline:
            _out_of_time(part, report)
        elif isinstance(error, _OutOfTime):
            report.add(part.name, Result(False, f"it gave no result in {limit:.0f} seconds", log=output))
        else:
            cause = str(error).replace(str(log), "the JSON file").removeprefix("selftest: ")
            report.add(part.name, Result(False, cause, log=output))


def _out_of_time(part: Part, report: Report) -> None:
    cause = "no time was left for it. Raise --minutes"
    report.skip(part.name, cause) if part.is_timing else report.add(part.name, Result(False, cause))


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raises `_OutOfTime` in the block after this long, at which the launcher kills its ranks."""

    def ring(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, ring)
    _set_alarm(seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _set_alarm(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))


def _work(parts: list[Part], folder: Path, limit: float, events: Events) -> None:
    """Runs on every rank. An error ends the ranks, since it may have left a GPU unusable."""
    faulthandler.enable()
    for part in parts:
        print(f"--- {part.name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(0.7 * limit)  # So the log shows where a part hangs.
        events.emit("result", result=resolve_name(part.function)(folder, **part.arguments))
