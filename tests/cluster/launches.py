"""Launches whose ranks need no torch. `python -m tests.cluster.launches NAME` runs one of them on a test host."""

import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from lmloom.base.errors import Interrupted, LmloomError, TransientError, UserError
from lmloom.base.events import Events
from lmloom.base.processes import interrupt_on_signals
from lmloom.cluster import launching, require_ray
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.storage import cluster_store
from lmloom.trainer.launch import heartbeat, ranks
from lmloom.trainer.launch.workload import Workload

EVENTS = Events("test", lambda event: print(event["message"], flush=True))


def meet(store, own, other, events):
    """Ends only if the other launch runs at the same time."""
    store.write(own, b"here")
    while not store.read(other):
        time.sleep(0.1)
    return socket.gethostname()


def fail(events):
    if os.environ["RANK"] == "1":
        time.sleep(1)
        print("the warp is torn", flush=True)
        raise UserError("The loom has jammed.")
    raise TransientError("A rank has lost its connection.")


def stop_when_asked(events):
    heartbeat.beat()
    events.info("Under way.")
    heartbeat.stop_requested.wait()
    events.info("Saved.")
    raise Interrupted("Interrupted.")


def launch(params, work, nodes, **options):
    with environment.of(Path.cwd()), launching(params, Path.cwd(), EVENTS):
        workload = Workload(work=work, processes=1, nodes=nodes, folder=Path.cwd(), log=Path("ranks.log"), **options)
        return ranks.launcher().run(workload, EVENTS)


def main(name):
    params = load(Path("params.yaml"))[0]
    store = cluster_store(params.cluster, Path.cwd())
    if name == "side-by-side":
        with ThreadPoolExecutor() as pool:
            works = partial(meet, store, "one", "two"), partial(meet, store, "two", "one")
            return list(pool.map(lambda work: launch(params, work, 1), works))
    if name == "check":
        require_ray()
        from lmloom.cluster.checking import check

        with environment.of(Path.cwd()):
            return check(params, store, EVENTS)
    return launch(params, {"fail": fail, "cancel": stop_when_asked}[name], 2, saves_when_stopped=True)


if __name__ == "__main__":
    from tests.cluster import launches  # So that the ranks can import what they are sent.

    interrupt_on_signals()
    try:
        print(json.dumps(launches.main(sys.argv[1])))
    except LmloomError as error:
        sys.exit(f"{type(error).__name__}: {error}")
