"""The launcher that has Ray choose the machines. A launch reserves its own devices, so many can share a cluster."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lmloom.base.errors import NodeLost, UserError
from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.cluster import connection, files, libraries
from lmloom.cluster.connection import Machine
from lmloom.cluster.following import Follower, Member
from lmloom.cluster.node import Node, NodeResult, Prepared
from lmloom.cluster.parcels import Parcel, packed
from lmloom.params.schema import Params
from lmloom.storage.store import Store
from lmloom.trainer.launch import devices
from lmloom.trainer.launch.ranks import Launcher
from lmloom.trainer.launch.workload import T, Workload

GPU, CPU = "GPU", "CPU"


class RayLauncher(Launcher):
    """It connects when it is first needed, and `stack` closes that connection."""

    def __init__(self, params: Params, store: Store, events: Events, stack: ExitStack) -> None:
        self._params, self._store, self._events, self._stack = params, store, events, stack
        self._hashes: dict[Path, str] = {}
        self._has_run = False

    @cached_property
    def resource(self) -> str:
        """What each rank reserves one of. It is chosen once, so losing the last GPU does not move a run to CPUs."""
        self._stack.enter_context(connection.connected(self._params.cluster.ray or "auto"))
        device = self._params.cluster.device
        is_gpu = any(each.has(GPU) for each in connection.machines())
        return GPU if device == "gpu" or (device == "auto" and is_gpu) else CPU

    def fitting(self, processes: int) -> list[Machine]:
        """The machines that have devices for this many ranks, whether or not those are free."""
        resource = self.resource
        return [each for each in connection.machines() if each.is_alive and each.has(resource) >= processes]

    def room(self, processes: int) -> int:
        """Counts how many times the cluster has devices for this many ranks on one machine."""
        return sum(each.has(self.resource) // processes for each in self.fitting(processes))

    def gpus(self) -> int:
        """Of the commonest kind of machine."""
        if self.resource == CPU:
            return 0
        while not (counts := Counter(each.has(GPU) for each in self.fitting(1))):
            self.nodes(1, 1)
        return max(counts, key=lambda count: (counts[count], count))

    def has_tf32(self) -> bool:
        probe = Workload(work=_has_tf32, processes=1, folder=Path(), log=Path(os.devnull))
        return bool(self.gpus()) and self.run(probe, self._events)

    def nodes(self, wanted: int, processes: int) -> int:
        settings, count = self._params.cluster, len(self.fitting(processes))
        if count >= wanted:
            return wanted
        least, since = min(wanted, settings.min_nodes), time.monotonic()
        if count < least or settings.wait_minutes:
            self._events.info(f"{self.shortfall(wanted, processes)} Waiting for more nodes.")
        with self._reserved(wanted, processes):  # An autoscaler adds nodes for a reservation that is pending.
            while count < wanted:
                has_waited = time.monotonic() - since >= 60 * settings.wait_minutes
                if has_waited and count >= least:
                    self._events.warn(f"{self.shortfall(wanted, processes)} Going on with {plural(count, 'node')}.")
                    break
                if has_waited and not (count or self._has_run) and self.fitting(1):
                    raise self.too_small(processes)
                time.sleep(1)
                before, count = count, len(self.fitting(processes))
                since = time.monotonic() if count > before else since
        return min(count, wanted)

    def shortfall(self, wanted: int, processes: int) -> str:
        found = plural(len(self.fitting(processes)), "node")
        return f"The cluster has {found} with {plural(processes, self.resource)}, and the run wants {wanted}."

    def too_small(self, processes: int) -> UserError:
        most = max(each.has(self.resource) for each in self.fitting(1))
        return UserError(
            f"cluster.ray: {processes} processes on a node need {processes} {self.resource}s, but no node has more "
            f"than {most}. Lower train.processes_per_node or evaluate.workers. If larger nodes are about to join, "
            "raise cluster.wait_minutes."
        )

    def run(self, workload: Workload[T], events: Events) -> T:
        events.activity("uploading the ranks' files")  # Before any device is reserved.
        parcel, members = packed(workload, self._store, self._hashes), list[Member]()
        try:
            with self._reserved(workload.nodes, workload.processes) as group:
                machines = self._placed(group, workload, events)
                libraries.require_alike(machines, self._params)
                self._has_run, members = True, list(self._members(parcel, group, machines, workload.processes))
                with closing(Follower(members, workload, events)) as follower:
                    events.activity("the nodes fetch their files")
                    prepared = follower.prepare(connection.variables_for_nodes(self._params.train.trackers))
                    _announce(machines, prepared, events)
                    follower.launch(prepared[0].free_port)
        finally:
            outcome = (members[0].outcome if members else None) or NodeResult()
            if outcome.outputs and workload.output:
                files.receive(self._store, outcome.outputs, workload.output)
        return outcome.value

    @contextmanager
    def _reserved(self, nodes: int, processes: int) -> Iterator[Any]:
        """Asks for all the devices at once, so that two launches never wait for each other."""
        group = ray.util.placement_group([{self.resource: processes}] * nodes, strategy="STRICT_SPREAD")
        try:
            yield group
        finally:
            ray.util.remove_placement_group(group)  # It also ends the nodes' processes.

    def _placed(self, group: Any, workload: Workload[Any], events: Events) -> list[Machine]:
        started, has_said = time.monotonic(), False
        while not group.wait(2):
            if len(self.fitting(workload.processes)) < workload.nodes:
                raise NodeLost("cluster.ray: the cluster has lost a node.")
            if not has_said and (has_said := time.monotonic() - started > 5):
                events.info(f"Other work is using the cluster's {self.resource}s. Waiting until they are free.")
        by_id, chosen = {each.id: each for each in connection.machines()}, ray.util.placement_group_table(group)
        found = [by_id.get(chosen["bundles_to_node_id"][at]) for at in range(workload.nodes)]
        if not all(found):
            raise NodeLost("cluster.ray: the cluster has lost a node.")
        return list(filter(None, found))

    def _members(self, parcel: Parcel, group: Any, machines: list[Machine], processes: int) -> Iterator[Member]:
        is_gpu = self.resource == GPU
        actor = ray.remote(num_cpus=0 if is_gpu else processes, num_gpus=processes if is_gpu else 0)(Node)
        for at, machine in enumerate(machines):
            placed = actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, at))
            yield Member(machine, placed.remote(parcel, self._store, machine.address, is_gpu * machine.has(GPU), group))


def _announce(machines: list[Machine], prepared: list[Prepared], events: Events) -> None:
    fetched = {machine.address: each.fetched_bytes for machine, each in zip(machines, prepared, strict=True)}
    said = ", ".join(f"{address} (fetched {size / 1e6:,.1f} MB)" for address, size in fetched.items())
    events.emit("info", f"Running on {plural(len(machines), 'node')}: {said}.", is_detail=True, nodes=fetched)


def _has_tf32(events: Events) -> bool:
    return devices.has_tf32()
