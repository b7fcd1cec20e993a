"""Connects to a Ray cluster that is already running, and says which machines it has. lmloom never starts a cluster."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lmloom.base.errors import NodeLost, TransientError, UserError, first_line
from lmloom.base.secrets import read_secret

_CLIENT = "ray://"
_TRACKER_VARIABLES = {"mlflow": ("MLFLOW_", "DATABRICKS_"), "wandb": ("WANDB_",)}
_S3_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_REQUEST_CHECKSUM_CALCULATION"),
)
_lock = threading.Lock()
_open_blocks = 0


class Machine(NamedTuple):
    id: str
    address: str
    is_alive: bool
    resources: dict[str, float]

    def has(self, resource: str) -> int:
        return int(self.resources.get(resource, 0))


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A process has one connection, which its threads share. A connection of the caller's own is used, and stays."""
    global _open_blocks
    with _lock:
        if is_ours := bool(_open_blocks) or not ray.is_initialized():
            if not _open_blocks:
                _connect(address)
            _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= is_ours
            if is_ours and not _open_blocks:
                ray.shutdown()


def _connect(address: str) -> None:
    if address != "auto":  # Ray would try for minutes.
        host, _, port = address.removeprefix(_CLIENT).partition(":")
        try:
            socket.create_connection((host, int(port)), 10).close()
        except OSError as error:
            raise TransientError(
                f"cluster.ray: {address} cannot be reached ({error.strerror or error}). Check the address, and that "
                "the cluster's head node is running."
            ) from None
    read_secret("RAY_AUTH_TOKEN")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise UserError(
            f"cluster.ray: this machine lacks the token of the cluster at `{address}`. Run `ray get-auth-token` on the "
            "head node, and save the token here as ~/.ray/auth_token, or as RAY_AUTH_TOKEN in .env. If the cluster has "
            "no token, set RAY_AUTH_MODE=disabled instead."
        ) from None
    except ConnectionAbortedError:  # The head forks a server for each client, and gRPC sometimes crashes in the fork.
        raise TransientError(
            f"cluster.ray: the head at `{address}` could not start its server for this machine. If that happens again, "
            "see ray_client_server.err in Ray's logs, and set GRPC_ENABLE_FORK_SUPPORT=0 for `ray start --head`."
        ) from None
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(
            f"cluster.ray: this machine cannot join the cluster at `{address}`: {first_line(error)} If this machine is "
            "no node of the cluster, write the address as ray://HEAD:10001. Python and Ray must have the same versions "
            "here as on the cluster."
        ) from None
    finally:
        if threading.current_thread() is threading.main_thread():  # Ray's handler would exit without a checkpoint.
            signal.signal(signal.SIGTERM, on_sigterm)


def machines() -> list[Machine]:
    """Also those that have left the cluster."""
    fields = itemgetter("NodeID", "NodeManagerAddress", "Alive", "Resources")
    return sorted((Machine(*fields(each)) for each in ray.nodes()), key=lambda each: each.address)


def require_alive(wanted: Sequence[Machine]) -> None:
    alive = {each.id for each in machines() if each.is_alive}
    if lost := [each.address for each in wanted if each.id not in alive]:
        raise NodeLost(f"cluster.ray: the cluster has lost the node {' and the node '.join(lost)}.")


def call_on(wanted: Sequence[Machine], function: Any, *arguments: Any) -> list[tuple[Machine, Any]]:
    """Calls the function on each of these machines, however busy they are. Returns each with its result."""
    calls = []
    for machine in wanted:
        there = NodeAffinitySchedulingStrategy(machine.id, soft=False)
        calls.append(ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(function).remote(*arguments))
    while ray.wait(calls, num_returns=len(calls), timeout=2)[1]:
        require_alive(wanted)
    try:
        return list(zip(wanted, ray.get(calls), strict=True))
    except ray.exceptions.RayError as error:
        require_alive(wanted)
        cause = first_line(getattr(error, "cause", None) or error)
        raise TransientError(f"cluster.ray: a call to a node has failed: {cause} See Ray's logs.") from None


def variables_for_nodes(trackers: Sequence[str]) -> dict[str, str]:
    """The bucket's keys and the trackers' settings. They go as a call's argument, which Ray does not log."""
    prefixes = (*_S3_VARIABLES, *(prefix for name in trackers for prefix in _TRACKER_VARIABLES.get(name, ())))
    return {name: os.environ[name] for name in os.environ if name.startswith(prefixes) and not name.endswith("_DIR")}
