"""Work for the launcher's tests. It imports no torch, so that a single rank starts at once."""

import os
import signal
import sys
import time

from lmloom.base.errors import NoRecords
from lmloom.base.remote_code import is_trusted
from lmloom.trainer.launch import heartbeat


def describe(events):
    events.info(f"rank {os.environ['RANK']}")
    return os.environ.get("LOOM_COLOUR"), is_trusted(), "torch" in sys.modules


def refuse(events):
    raise NoRecords("`a private record` is unusable.", public="A record is unusable.")


def die(events):
    os.kill(os.getpid(), signal.SIGKILL)


def pause(seconds, events, *, is_watched):
    if is_watched:
        heartbeat.beat()
    time.sleep(seconds)
    return "done"
