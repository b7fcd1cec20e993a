"""Runs ranks on a Ray cluster whose machines share no disk.

`launcher` places one `node` on each machine, and `following` hears what they report. `files` carries folders there and
back through `cluster.storage`. Call `require_ray` before importing a module that imports Ray.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.base.installed import require_extra
from lmloom.params.schema import Params
from lmloom.storage import cluster_store
from lmloom.trainer.launch.ranks import launching_with
from lmloom.trainer.logging import mlflow_runs


@contextmanager
def launching(params: Params, project: Path, events: Events) -> Iterator[None]:
    """Within the block, this thread's ranks run where `cluster.ray` says."""
    with ExitStack() as stack:
        if params.cluster.ray and (store := cluster_store(params.cluster, project, events.warn)):
            require_ray()
            from lmloom.cluster.launcher import RayLauncher

            stack.enter_context(launching_with(RayLauncher(params, store, events, stack)))
        yield


def check_cluster(params: Params, project: Path) -> None:
    """Refuses what would otherwise fail only after the data has been tokenized. It does not need the cluster."""
    if store := cluster_store(params.cluster, project):
        store.check()
    if params.cluster.ray:
        check_ray(params)


def check_ray(params: Params) -> None:
    require_ray()
    if "mlflow" in params.train.trackers and not mlflow_runs.has_server():
        raise UserError(
            "train.trackers: the cluster's nodes cannot log to an MLflow database on this machine. Set "
            "MLFLOW_TRACKING_URI in .env to a server that the nodes can reach."
        )


def require_ray() -> None:
    """Also sets the variables that Ray reads as it is imported."""
    require_extra("ray", "ray", "cluster.ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # Or Ray would upload the project, with its `.env`.
