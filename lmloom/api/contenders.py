"""The two sides of `lmloom compare`: where each model's files are, and which records it was trained and judged on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.workspace import STAGES, Workspace
from lmloom.catalog.lineage import model_files
from lmloom.catalog.models import Catalog
from lmloom.catalog.revisions import find_revision, names_revision, require_prefix, stage_behind
from lmloom.catalog.versions import versions_named
from lmloom.evaluation.ancestry import Ancestry, versions_behind
from lmloom.evaluation.contest import Sources, sources_of
from lmloom.evaluation.earlier import TEST_RECORDS, pull_test_records
from lmloom.flows.dvc import revisions
from lmloom.params.load import read_leniently
from lmloom.registry.versions import Versions, weights_of
from lmloom.storage.store import Store
from lmloom.stored import snapshot
from lmloom.stored.pins import ModelPin
from lmloom.stored.stages import has_finished


@dataclass(frozen=True)
class Contender:
    name: str
    identity: object
    """The same for the same files. Evaluate keeps a model's scores under it."""
    folder: Callable[[], Path]
    seen: Callable[[Ancestry], np.ndarray] | None
    """Gives the keys of the records that the model was trained on. None if nothing says which those are."""
    sources: Sources | None = None
    test: Callable[[], Path] | None = None
    """Gives the folder of the test records that the model was judged on."""
    window: int | None = None
    """The length of the rows that it was trained on."""


def contender(reference: str, key: str, here: Workspace, store: Store, spare: Workspace) -> Contender:
    """Finds what a MODEL names. `spare` is an empty workspace for the records that must be fetched."""
    catalog = Catalog(here, store)
    if names_revision(reference):
        revision = find_revision(reference, here.project, key)
        revisions.fetch_pins(revision, spare, key)
        with_records = cache(partial(revisions.fetch_records, revision, spare, key))
        return _of_run(reference, spare, with_records, revisions.model_of(revision, here, key), catalog)
    require_prefix(reference, here.project, key)
    pin, path = catalog.pin(reference, key), here.resolve(reference).resolve()
    run = Workspace(path.parent.parent, here.project)
    if found := _version_of(pin, here, store):
        return _of_version(reference, *found, catalog, spare)
    if path == run.artifacts / "model" and all(has_finished(run, stage) for stage in STAGES[:4]):
        if stage := stage_behind(read_leniently(run.root / "dvc.lock").get("stages") or {}):
            raise UserError(
                f"{key}: the last run stopped before {stage}, so {reference} is older than the records beside it, and "
                "lmloom cannot tell what the model was trained on. Finish that run."
            )
        return _of_run(reference, run, lambda: run, path, catalog)
    # A model from the Hub has seen none of the project's records. A checkpoint may be known by its tokens.
    is_known = "revision" in pin or any(versions_behind(pin, here, store))
    seen = (lambda ancestry: ancestry.seen_behind(pin)) if is_known else None
    return Contender(reference, pin, lambda: catalog.fetch(pin, key), seen)


def _of_run(
    name: str, run: Workspace, with_records: Callable[[], Workspace], model: Path, catalog: Catalog
) -> Contender:
    params = snapshot.read(run, "publish")["params"]
    return Contender(
        name,
        identity=model_files(model.parent)[0],
        folder=lambda: catalog.whole(model),
        seen=lambda ancestry: ancestry.seen_in(with_records()),
        sources=Sources.of(params["sources"], atomic.read_json(run.metrics("ingest"))),
        test=lambda: with_records().root / TEST_RECORDS,
        window=atomic.read_json(run.metrics("tokenize"))["max_length"],
    )


def _version_of(pin: ModelPin, here: Workspace, store: Store) -> tuple[Versions, int] | None:
    """The version that the model is: by its name, or as a copy of its files."""
    if "identity" in pin:
        ((name, number),) = versions_named(pin["reference"])
        return Versions(store, name), number
    return next(versions_behind(pin, here, store), None) if "sha256" in pin else None


def _of_version(name: str, versions: Versions, number: int, catalog: Catalog, spare: Workspace) -> Contender:
    manifest = versions.manifest(number)
    return Contender(
        name,
        identity=weights_of(manifest["identity"]),
        folder=lambda: catalog.checked_model(versions, number),
        seen=lambda ancestry: ancestry.seen_by(versions, number),
        sources=sources_of(manifest),
        test=lambda: pull_test_records(versions, number, spare.root),
        window=manifest["metrics"]["tokenize"]["max_length"],
    )
