"""The copies under `.lmloom/`: checkpoints, data that came from Python, and what is only kept to save time."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.workspace import Workspace, nearby
from lmloom.catalog.versions import versions_named
from lmloom.data.joining import rows_behind
from lmloom.data.reading import Chunk, Reading, in_chunks
from lmloom.data.search import search
from lmloom.operations import bucket_checkpoints, checkpoint_folders, python_inputs
from lmloom.operations.deletion import Key, pins_in
from lmloom.operations.forgetting import Copy
from lmloom.operations.references import References
from lmloom.storage.checkpoints import BucketRun
from lmloom.storage.store import Store
from lmloom.stored.forgotten import Forgotten

_CACHES = {
    "dump": ("dumps/*/",),
    "kept answers": ("scores/*.json", "scores/*.parquet", "scores/trial-*", "scores/.*"),
    "kept models": ("models/*",),
    "left by a killed process": ("reproduce-*", f"{atomic.DISCARDED}*", f"*/{atomic.DISCARDED}*"),
}


def caches(home: Workspace, *, with_datasets: bool) -> Iterator[Copy]:
    """The next run that needs one of these makes it again, so they go unread."""
    for kind, patterns in (_CACHES | ({"dataset": ("datasets/*",)} if with_datasets else {})).items():
        if paths := sorted({path for pattern in patterns for path in home.state.glob(pattern)}):
            yield Copy(kind, nearby(paths[0].parent if paths[1:] else paths[0]), partial(_discard, paths))


def _discard(paths: list[Path]) -> None:
    for path in filter(os.path.lexists, paths):
        atomic.discard(path)


def python_data(home: Workspace, readings: list[Reading], forgotten: Forgotten) -> Iterator[Copy]:
    """Data that params name loses the records' lines, and other data goes whole."""
    for path in list(python_inputs.unused(home.project)):
        if path.parent.name == "data":
            yield Copy("data from Python", nearby(path), partial(atomic.remove, path))
    lines: dict[Path, set[int | None]] = {}
    for reading in readings:
        if data := python_inputs.data_file(home, reading.settings.path):
            lines.setdefault(data, set()).update(_lines_with(forgotten, data, reading))
    for path, going in lines.items():
        if going:
            yield Copy("data from Python", nearby(path), partial(_remove_lines, path, going))


def _lines_with(forgotten: Forgotten, data: Path, reading: Reading) -> Iterable[int | None]:
    def chunks() -> Iterator[Chunk]:
        with data.open("rb") as file:
            yield from in_chunks(data.name, (((at, json.loads(line)), len(line)) for at, line in enumerate(file)))

    positions = {hit.position for hit in search(reading, chunks(), forgotten)}
    return rows_behind(positions, chunks, reading)


def _remove_lines(path: Path, going: set[int | None]) -> None:
    with path.open("rb") as file, atomic.replacing(path) as aside, aside.open("wb") as rest:
        aside.chmod(0o600)
        rest.writelines(line for number, line in enumerate(file) if number not in going)


def checkpoints_of(
    home: Workspace,
    is_clean: dict[str, bool],
    affected: Collection[Key],
    bases: References,
    buckets: Iterable[Store],
) -> Iterator[Copy | str]:
    """Yields the runs whose checkpoints go, and a sentence for each that must stay although it may be affected.

    `is_clean` says of the hashes of tokens whether they lack the records, and `bases` has what adapters need to load.
    """
    references = References.of(home.project)
    for folder, origin, copy in _runs(home, buckets):
        descends = any(key in affected for pin in pins_in(origin) for key in versions_named(pin["reference"]))
        verdict = False if descends else is_clean.get(origin.get("tokens", ""))
        if verdict:
            continue
        if place := bases.to_path(folder) or (verdict is None and references.to_path(folder)):
            yield (
                f"The checkpoints in {copy.place} may have learnt from the records, but stay because {place} "
                "needs them."
            )
        else:
            yield copy


def _runs(home: Workspace, buckets: Iterable[Store]) -> Iterator[tuple[Path, Mapping[str, Any], Copy]]:
    """Each run with the folder by which params would name it, and what it was made from."""
    for folder in checkpoint_folders.own(home):
        copy = Copy("checkpoints", nearby(folder), partial(checkpoint_folders.discard, folder))
        yield folder, checkpoint_folders.origin_of(folder), copy
    for run in (run for store in buckets for run in BucketRun.all_in(store)):
        copy = Copy("checkpoints", run.uri, partial(bucket_checkpoints.discard, run))
        yield run.folder_in(home), index["origin"] if (index := run.index()) else {}, copy
