"""Scores a new model against production or its base, and says whether it passes, fails or must wait for a person."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from lmloom.catalog import models, starts
from lmloom.evaluation import ancestry, continuity, gate, guards
from lmloom.evaluation.comparison import paired, with_loss
from lmloom.evaluation.figures import figures_of, read_scores, summarize
from lmloom.params.schema import PublishSettings
from lmloom.registry import pointer
from lmloom.registry.versions import Damaged, Versions
from lmloom.tasks.scoring import Protocol, protocol_of, remember, score_once
from lmloom.tasks.stage import Context

_TEST_RECORDS = "artifacts/records/test"


@dataclass
class Judgement:
    gate: dict[str, Any] | None = None
    production: dict[str, Any] | None = None
    """The figures of the version in production, on today's test records."""
    carried: dict[str, Any] | None = None
    """The losses that the next model inherits if this one is promoted: `overall`, and for each of the `sources`."""
    doubts: list[str] = field(default_factory=list)
    """Why only a person can decide."""

    def outcome(self) -> tuple[str, str]:
        """`passed`, `failed`, `inconclusive` or `held`, and the reason."""
        if self.doubts or not self.gate:
            return "held", "; ".join(self.doubts)
        return self.gate["outcome"], self.gate["reason"]


class Judge:
    def __init__(
        self,
        versions: Versions,
        identity: str,
        lineage: dict[str, Any],
        seen: ancestry.Ancestry,
        settings: PublishSettings,
        context: Context,
    ) -> None:
        self._versions, self._identity, self._lineage, self._seen = versions, identity, lineage, seen
        self._settings, self._context, self._artifacts = settings, context, context.workspace.artifacts
        self._scores = read_scores(self._artifacts / "scores" / "model.parquet")
        self._protocol = Protocol.of(protocol_of(self._scores))
        remember(identity, self._scores, context, self._protocol)  # It may be tomorrow's rival.

    def against_base(self) -> Judgement:
        """For the first model to reach production."""
        path = self._artifacts / "scores" / "base.parquet"
        base = read_scores(path) if path.exists() else None
        if base is not None and (summarize(base)["documents"] or not summarize(self._scores)["documents"]):
            return self._decided(base, "its base", self._seen.has_seen(self._scores))
        found = self._decided(self._uniform(), "a uniform guess", self._seen.has_seen(self._scores))
        if self._lineage["base"] and found.outcome()[0] == "passed":
            found.doubts.append("its base cannot be scored, so nothing shows that training has improved it")
        return found

    def against(self, current: pointer.Pointer) -> Judgement:
        number, workspace = current["version"], self._context.workspace
        name, manifest = f"version {number}", self._versions.manifest(number)

        def find() -> Path:
            self._context.events.info(f"scoring version {number}, which is in production")
            self._versions.require_whole(number)
            return starts.whole(models.local_copy(self._versions, number, workspace) / "model", workspace)

        score_rival = partial(score_once, manifest["identity"], find, self._protocol, self._context)
        has_seen = partial(self._seen.has_seen, rivals=ancestry.trained_by(self._versions, number))
        rival, carried = score_rival(), self._carried(current)
        found = self._decided(rival, name, has_seen(self._scores), carried["overall"])
        figures = figures_of(rival, _evaluate_only(self._lineage))
        found.production = {"version": number, **figures, "protocol": protocol_of(rival)}

        today = _data(paired(self._scores, rival, has_seen(self._scores)).table, self._lineage)
        is_same = manifest["data"]["test"] == self._lineage["data"]["test"] and manifest["inputs"]
        stored = today.pairs if is_same else self._on_stored_records(number, score_rival, has_seen)
        then = _data(today.pairs.slice(0, 0) if stored is None else stored, manifest)
        checked = continuity.check(then, today, name, carried["sources"], self._settings)
        assert found.gate
        found.gate["earlier_records"] = checked.sources
        found.doubts += checked.changes or (checked.losses if found.gate["outcome"] == "passed" else [])
        overall = with_loss(carried["overall"], found.gate["saving"] or 0)
        found.carried = {"overall": overall, "sources": checked.carried}
        return found

    def _decided(self, rival: pa.Table, name: str, trained_on: Any, carried: float = 0.0) -> Judgement:
        names = _evaluate_only(self._lineage)
        decided = gate.decide(
            self._scores, rival, name, self._settings, trained_on=trained_on, evaluate_only=names, carried=carried
        )
        documents = {each: decided["sources"].get(each, {}).get("documents", 0) for each in names}
        doubts = guards.too_small(documents, self._settings) if decided["outcome"] == "passed" else ()
        return Judgement(decided, doubts=list(doubts))

    def _carried(self, current: pointer.Pointer) -> dict[str, Any]:
        """A person's promotion starts the count afresh."""
        by_run = current["history"][-1]["action"] == pointer.PUBLISH
        verdict = self._versions.verdict(current["version"]) if by_run else None
        return (verdict or {}).get("carried") or {"overall": 0.0, "sources": {}}

    def _on_stored_records(
        self, number: int, score_rival: Callable[..., pa.Table], has_seen: Callable[[pa.Table], Any]
    ) -> pa.Table | None:
        """Both models' losses on that version's test records. Only those that have left the data are scored anew."""
        with tempfile.TemporaryDirectory(prefix="lmloom-") as folder:
            try:
                self._versions.pull_inputs(number, Path(folder), lambda name: name.startswith(f"{_TEST_RECORDS}/"))
            except Damaged as error:
                raise Damaged(f"Its test records cannot be read: {error}") from None
            if not (records := Path(folder, _TEST_RECORDS)).exists():
                return None
            find = partial(starts.whole, self._artifacts / "model", self._context.workspace)
            ours = score_once(self._identity, find, self._protocol, self._context, records)
            return paired(ours, score_rival(records), has_seen(ours)).table

    def _uniform(self) -> pa.Table:
        """What a model with no base must beat: every token as likely as any other."""
        nats = math.log(self._lineage["metrics"]["tokenize"]["vocab_size"])
        losses = pa.array(self._scores["tokens"].to_numpy() * nats)
        return self._scores.set_column(self._scores.schema.get_field_index("loss"), "loss", losses)


def _evaluate_only(lineage: dict[str, Any]) -> list[str]:
    return [name for name, each in lineage["params"]["sources"].items() if each["evaluate_only"]]


def _data(pairs: pa.Table, lineage: dict[str, Any]) -> continuity.Data:
    sizes = {name: each["kept"] for name, each in lineage["metrics"]["ingest"]["sources"].items()}
    return continuity.Data(pairs, sizes, _evaluate_only(lineage))
