"""What the snapshot of a retraining chooses: the version to go on from, and whether to train on only what is new."""

from dataclasses import replace
from typing import NamedTuple

from lmloom.base.errors import UserError
from lmloom.catalog.production import starting_from_production
from lmloom.evaluation import ancestry
from lmloom.params.load import apply, validated
from lmloom.registry import pointer
from lmloom.stored import run_state
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.pins import ModelPin
from lmloom.stored.snapshot import ReplayPins, Settings
from lmloom.tasks.inputs import Setup


class RetrainingStart(NamedTuple):
    setup: Setup
    """With the chosen overrides applied."""
    chosen: Settings
    replay: ReplayPins | None = None


def start_of(given: Setup, forgotten: Forgotten) -> RetrainingStart:
    """Under `retrain.start_from: production`, a retraining goes on from that version. Other runs choose nothing."""
    if not (_is_retraining(given) and given.params.retrain.start_from == "production"):
        return RetrainingStart(given, {})
    if not (current := pointer.version_of(pointer.production(given.versions))):
        return RetrainingStart(given, {})
    if ancestry.is_affected(given.versions, current, forgotten):
        given.events.info(
            f"Version {current} has learnt from forgotten records, so this run starts from model.base, and trains on "
            "all records."
        )
        return RetrainingStart(given, {})
    raw, chosen = dict(given.raw), starting_from_production(given.versions.name, current, given.raw)
    replay = _pin_replay(given, current)
    if replay and replay["mixture"]:  # It has shaped the sample, and would now repeat a small source's few records.
        chosen["train.mixture"] = None
    apply(raw, chosen)
    return RetrainingStart(
        replace(given, params=validated(raw, lambda key: "retrain.start_from"), raw=raw), chosen, replay
    )


def require_unaffected(base: ModelPin | None, given: Setup, forgotten: Forgotten) -> None:
    """Stops a retraining that would go on from a version that has learnt from forgotten records."""
    if not (forgotten and _is_retraining(given)):
        return
    for versions, number in ancestry.versions_behind(base, given.workspace, given.versions.store):
        if ancestry.is_affected(versions, number, forgotten):
            raise UserError(
                f"model.base: {versions.name}@{number} has learnt from forgotten records, so no retraining goes on "
                "from it. Set model.base to a model that has not seen those records."
            )


def _is_retraining(given: Setup) -> bool:
    state = run_state.read(given.workspace)
    return bool(state and state.series)


def _pin_replay(given: Setup, version: int) -> ReplayPins | None:
    if (ratio := given.params.retrain.replay) is None:
        return None
    manifest = given.versions.manifest(version)
    return ReplayPins(
        ratio=ratio,
        seed=given.params.seed,
        mixture=given.params.train.mixture,
        version=version,
        trained=manifest["files"].get(ancestry.FILE),
        max_length=manifest["metrics"]["tokenize"]["max_length"],
    )
