"""What `lmloom check` and `lmloom forget` ask of every node."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from lmloom.base.errors import LmloomError, UserError, explain
from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.cluster import connection, libraries
from lmloom.cluster.cache import Cache
from lmloom.cluster.launcher import CPU, GPU, RayLauncher
from lmloom.cluster.node import take_over
from lmloom.params import environment
from lmloom.params.schema import Params
from lmloom.storage.store import Store
from lmloom.trainer.launch.devices import processes_per_node


def check(params: Params, store: Store, events: Events) -> str:
    """Tries every node that could get ranks, and reserves nothing."""
    with ExitStack() as stack:
        launcher, train = RayLauncher(params, store, events, stack), params.train
        if not launcher.fitting(1):
            raise UserError(
                f"cluster.ray: the cluster has no node with a {launcher.resource}, so a run would wait until such a "
                "node joins. Start the nodes, unless an autoscaler will do so."
            )
        processes = processes_per_node(train, launcher.gpus)
        if not (machines := launcher.fitting(processes)):
            raise launcher.too_small(processes)
        libraries.require_alike(launcher.fitting(1), params)
        _on_each(launcher.fitting(1), store, params, sweeps=False)
        if len(machines) < min(train.nodes, params.cluster.min_nodes):
            raise UserError(
                f"cluster.min_nodes: {launcher.shortfall(train.nodes, processes)} A run would wait for more nodes. "
                "Start more nodes, or lower this key."
            )
        if len(machines) < train.nodes:
            events.warn(f"train.nodes: {launcher.shortfall(train.nodes, processes)} A run would use fewer nodes.")
        return (
            f"{plural(len(machines), 'node')} with {plural(processes, launcher.resource)} or more. Every node has "
            "this machine's libraries, and reaches the bucket"
        )


def sweep_nodes(params: Params, store: Store, project: Path) -> None:
    """Has each node drop its copies of the files that have left the bucket."""
    with environment.of(project), connection.connected(params.cluster.ray or "auto"):
        machines = [each for each in connection.machines() if each.is_alive and (each.has(CPU) or each.has(GPU))]
        if not machines:
            raise UserError("cluster.ray: the cluster has no node with a CPU or a GPU now. Start the nodes.")
        _on_each(machines, store, params, sweeps=True)


def _on_each(machines: list[connection.Machine], store: Store, params: Params, *, sweeps: bool) -> None:
    variables = connection.variables_for_nodes(params.train.trackers)
    for machine, error in connection.call_on(machines, _visit, store, variables, sweeps):
        if error:
            raise error.reworded(partial("node {}: {}".format, machine.address))


def _visit(store: Store, variables: dict[str, str], sweeps: bool) -> LmloomError | None:
    take_over(variables)
    try:
        if sweeps:
            Cache(store).sweep()
        else:
            with Cache(store).launching():
                store.check(by_writing=True)
    except Exception as error:
        return explain(error)
    return None
