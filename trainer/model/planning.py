"""Chooses the quickest way to train that fits in memory, and finds what would help if nothing fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lmloom.trainer.launch import devices, fitting
from lmloom.trainer.launch.world import World
from lmloom.trainer.model.costs import RUNTIME_BYTES, Costs
from lmloom.trainer.settings import LoraSettings

# The rest is for the allocator's gaps and the estimate's error, and on a CPU for the system.
_USABLE_SHARE = {"cpu": 0.8, "cuda": 0.9}
_SHORTEST_ROW, _MOST_GPUS = 256, 64


class Room(NamedTuple):
    device: float
    """The bytes that one process has on its device."""
    host: float
    """The bytes of CPU memory that all processes have together."""

    @classmethod
    def measured(cls, world: World) -> "Room":
        """What the rank with the least memory has free now. Every rank calls this."""
        own = devices.free_memory(world.device), devices.host_memory() * world.size
        return cls(*map(min, zip(*world.gather(own), strict=True)))

    def for_tensors(self, device: str) -> float:
        return _USABLE_SHARE[device] * self.device - RUNTIME_BYTES[device]

    def margin(self, device: str) -> float:
        """The bytes that are to stay free."""
        return (1 - _USABLE_SHARE[device]) * self.device

    def holds_offload(self, costs: Costs) -> bool:
        return costs.offloaded_bytes() <= _USABLE_SHARE["cpu"] * self.host


class Plan(NamedTuple):
    costs: Costs
    """In its settings, no `auto` is left that bears on memory."""
    fits: bool


def plan(asked: Costs, room: Room) -> Plan:
    """Takes the first way in which a micro-batch fits. If there is none, it takes the way that needs the least."""
    tensors = room.for_tensors(asked.device)
    ways = fitting.ways(asked.train, asked.model, asked.ranks, can_recompute=asked.shape.can_recompute)
    known = [asked.changed(train=each) for each in ways]
    for way in [each for each in known if room.holds_offload(each)] or known:
        smallest = way.with_rows(way.least_rows)
        if way.fits(tensors):
            return Plan(way.with_rows(way.micro_batch_size), room.holds_offload(way))
        if smallest.fits(tensors):
            return Plan(_largest(smallest, way, tensors), room.holds_offload(way))
    return Plan(smallest, False)


def shortfall(asked: Costs, found: Plan, room: Room) -> str:
    """Says how much is missing, and which changes the estimate finds enough."""
    costs, usable = found.costs, _USABLE_SHARE[asked.device] * room.device
    needs = f"a process needs {costs.peak_bytes() / 1e9:,.1f} GB, and can use {usable / 1e9:,.1f} GB"
    if asked.device == "cpu" and asked.ranks > 1:
        needs += f", since {asked.ranks} processes share the memory"
    if not room.holds_offload(costs):
        needs = f"offload needs {costs.offloaded_bytes() / 1e9:,.1f} GB of the CPU's {room.host / 1e9:,.1f} GB"
    fixes = _fixes(asked, room)
    advice = f"To make it fit, {', or '.join(fixes)}." if fixes else "Choose a smaller model, or a larger device."
    return f"Training may not fit in memory. With {fitting.described(costs.train)}, {needs}. {advice}"


def _largest(fits: Costs, too_large: Costs, tensors: float) -> Costs:
    """Memory grows about evenly with the rows, so the two sizes tell how many rows will fit."""
    while True:
        least, most = fits.tensor_bytes(), too_large.tensor_bytes()
        more = (too_large.micro_batch_size - 1) * (tensors - least) / (most - least)
        too_large = fits.with_rows(fits.even_rows(1 + int(max(more, 0))))
        if too_large.fits(tensors):
            return too_large


def _fixes(asked: Costs, room: Room) -> list[str]:
    """It is best to leave a setting to `auto`, and next best to change the model, its rows or the number of GPUs."""

    def freed(names: list[str]) -> Costs:
        automatic: dict[str, Any] = dict.fromkeys(names, "auto")
        return asked.changed(train=replace(asked.train, **automatic))

    keys = fitting.held_back(asked.train)
    for names in (*([each] for each in keys), *([keys] if keys[1:] else [])):
        if plan(freed(names), room).fits:
            return [fitting.left_to_auto(names)]
    changes = list(_changes(asked, room))
    if keys and not changes:
        changes = [[fitting.left_to_auto(keys), *each] for each in _changes(freed(keys), room)]
    return [" and ".join(each) for each in changes]


def _changes(asked: Costs, room: Room) -> Iterator[list[str]]:
    """Yields the words for each set of changes that is enough."""

    def fits(costs: Costs) -> bool:
        return plan(costs, room).fits

    leanest: list[tuple[list[str], Costs]] = []
    for words, costs in _leaner(asked):
        leanest = [] if fits(costs) else [(words, costs)]
        if not leanest:
            yield words
            break
    lengths = [asked.max_length >> times for times in range(1, (asked.max_length // _SHORTEST_ROW).bit_length())]
    for words, costs in [([], asked), *leanest]:
        if length := next((each for each in lengths if fits(costs.changed(max_length=each))), None):
            yield [*words, f"lower model.max_length to {length}"]
            break
    counts = (asked.ranks << times for times in range(1, (_MOST_GPUS // asked.ranks).bit_length()))
    if asked.device == "cuda" and (count := next((each for each in counts if fits(asked.changed(ranks=each))), None)):
        yield [f"use {count} such GPUs"]


def _leaner(costs: Costs) -> Iterator[tuple[list[str], Costs]]:
    """LoRA, and then LoRA in 4 bits, each with the words for the changes."""
    model, words = costs.model, list[str]()
    if model.is_new:
        return
    if not model.lora:
        model, words = replace(model, lora=LoraSettings()), [fitting.LEANER_MODELS["lora"]]
        yield words, costs.changed(model=model)
    if model.quantize != "4bit" and costs.train.strategy not in ("fsdp", "deepspeed"):
        yield [*words, fitting.LEANER_MODELS["quantize"]], costs.changed(model=replace(model, quantize="4bit"))
