"""Stage 6: stores the model as a version, and promotes it if it has earned that. Running it twice changes nothing."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lmloom.base.errors import LmloomError, TransientError
from lmloom.base.hashing import hash_files
from lmloom.base.workspace import Workspace, experiment_baseline
from lmloom.params.load import load, parse
from lmloom.params.schema import PublishSettings
from lmloom.registry import hub, open_store, pointer
from lmloom.registry.pointer import Pointer
from lmloom.registry.versions import Versions, identity_of
from lmloom.tasks import ancestry, gate, lineage, models, report, starts
from lmloom.tasks.card import card
from lmloom.tasks.figures import figures_of
from lmloom.tasks.scoring import Protocol, protocol_of, remember, score_once
from lmloom.tasks.stage import Context
from lmloom.trainer.adapters import is_adapter


def run(context: Context) -> str:
    workspace = context.workspace
    params, raw = load(workspace.params_file)
    settings = params.publish
    if not _may_promote(raw, workspace):
        settings.promote = "never"
    store = open_store(params.registry, params.registry_s3, workspace, context.events.warn)
    candidate = _Candidate(Versions(store, params.name), settings, context)
    versions, number = candidate.versions, candidate.number

    # Another publisher may move the pointer while we decide. Then we must beat its model.
    while True:
        seen = pointer.production(versions)
        verdict = candidate.verdict(seen)
        if number not in versions.numbers():
            candidate.store(verdict)
        if settings.promote != "never" or not versions.verdict(number):  # An experiment can arrive at a known model.
            versions.set_verdict(number, verdict)
        if not verdict["promoted"] or pointer.publish(versions, number, verdict["reason"], seen):
            break
    if verdict["promoted"] and (seen or {}).get("version") != number:
        context.events.emit("promoted", f"Version {number} is in production: {verdict['reason']}.")
    report.write(workspace.artifacts / "report.html", report.facts_of(candidate.manifest(verdict), context))
    if verdict["promoted"] and settings.hub and hub.upload(versions, number, settings.hub):
        context.events.info(f"uploaded to {settings.hub.repo}")
    context.write_metrics({"version": number, **verdict, "model_uri": versions.uri(number, "model")})
    if not verdict["promoted"] and settings.promote != "never":
        context.events.emit("declined", f"Version {number} is not promoted: {verdict['reason']}.")
    state = "in production" if verdict["promoted"] else "not promoted"
    return f"{params.name} version {number}, {state}: {verdict['reason']}"


class _Candidate:
    def __init__(self, versions: Versions, settings: PublishSettings, context: Context) -> None:
        self.versions, self._settings, self._context = versions, settings, context
        self._workspace = workspace = context.workspace
        parts = ["model", "adapter"] if is_adapter(workspace.artifacts / "adapter") else ["model"]
        self._checksums = {
            f"{part}/{name}": each for part in parts for name, each in hash_files(workspace.artifacts / part).items()
        }
        self._identity = identity_of(self._checksums)
        self.number = versions.reserve(self._identity)
        self._scores = pq.read_table(workspace.artifacts / "scores" / "model.parquet")
        self._protocol = Protocol.of(protocol_of(self._scores))
        self._lineage = lineage.lineage(context)
        self._evaluate_only = [
            name for name, each in self._lineage["params"]["sources"].items() if each["evaluate_only"]
        ]

    def verdict(self, current: Pointer | None) -> dict[str, Any]:
        policy = self._settings.promote
        if current and current["version"] == self.number:
            before = self.versions.verdict(self.number) or {"gate": None, "production": None}
            return {**before, "promoted": True, "reason": current["reason"]}
        try:
            found = self._against(current)
        except LmloomError as error:
            if isinstance(error, TransientError) or (policy == "gate" and not current):
                raise
            if policy == "gate":
                raise type(error)(
                    f"The gate cannot score the version in production. {error} To publish without it, set "
                    "publish.promote to `always` or `never`."
                ) from None
            self._context.events.warn(f"The model is not compared with production: {error}")
            found = {"gate": None, "production": None}
        if policy == "never":
            promoted, reason = False, "publish.promote is `never`, as it is for every experiment that does not set it"
        elif pointer.was_withdrawn(current, self._identity):
            promoted, reason = False, f"it was rolled back. Only `lmloom models promote {self.number}` brings it back"
        elif policy == "always":
            promoted, reason = True, "publish.promote is `always`"
        else:
            promoted, reason = found["gate"]["outcome"] == "passed", found["gate"]["reason"]
        return {"promoted": promoted, "reason": reason, **found}

    def manifest(self, verdict: dict[str, Any]) -> dict[str, Any]:
        return {"name": self.versions.name, "version": self.number, **self._lineage, "verdict": verdict}

    def store(self, verdict: dict[str, Any]) -> None:
        artifacts, manifest = self._workspace.artifacts, self.manifest(verdict)
        facts = report.facts_of(manifest, self._context, with_text=self._settings.report_text)
        notes = {
            hub.CARD: card(manifest).encode(),
            "report.html": report.page(facts).encode(),
            ancestry.FILE: self._ancestry.stored(),
        }
        files = {name: (artifacts / name, checksum) for name, checksum in self._checksums.items()}
        inputs = lineage.inputs(self._context) if self._settings.keep_inputs else {}
        self.versions.add(self.number, files, notes, inputs, manifest)
        remember(self._identity, self._scores, self._context, self._protocol)  # It may be tomorrow's rival.

    @cached_property
    def _ancestry(self) -> ancestry.Ancestry:
        return ancestry.Ancestry(self._workspace, self.versions.store, self._lineage["base"])

    def _against(self, current: Pointer | None) -> dict[str, Any]:
        base, production = self._workspace.artifacts / "scores" / "base.parquet", None
        if current:
            number = current["version"]

            def find() -> Path:
                self._context.events.info(f"scoring version {number}, which is in production")
                return starts.whole(
                    models.local_copy(self.versions, number, self._workspace) / "model", self._workspace
                )

            name = f"version {number}"
            rival = score_once(self.versions.manifest(number)["identity"], find, self._protocol, self._context)
            production = {"version": number, **figures_of(rival, self._evaluate_only), "protocol": protocol_of(rival)}
            trained_on = self._ancestry.has_seen(self._scores, ancestry.trained_by(self.versions, number))
        else:
            name, rival = ("its base", pq.read_table(base)) if base.exists() else ("a uniform guess", self._uniform())
            trained_on = self._ancestry.has_seen(self._scores)
        options: dict[str, Any] = {"trained_on": trained_on, "evaluate_only": self._evaluate_only}
        decided = gate.decide(self._scores, rival, name, self._settings, **options)
        for source in sorted(set(self._evaluate_only) - set(self._settings.ignore_sources)):
            if (count := decided["sources"].get(source, {}).get("documents", 0)) < gate.LEAST_IN_SOURCE:
                self._context.events.warn(
                    f"sources.{source} cannot stop a promotion: the gate needs {gate.LEAST_IN_SOURCE} documents that "
                    f"neither model was trained on, and it has {count}. Give it more records."
                )
        return {"gate": decided, "production": production}

    def _uniform(self) -> pa.Table:
        """What a model with no base must beat: every token as likely as any other."""
        nats = math.log(self._lineage["metrics"]["tokenize"]["vocab_size"])
        losses = pa.array(self._scores["tokens"].to_numpy() * nats)
        return self._scores.set_column(self._scores.schema.get_field_index("loss"), "loss", losses)


def _may_promote(raw: dict[str, Any], workspace: Workspace) -> bool:
    """Under `dvc exp`, only if the experiment itself set `publish.promote`: its commit says something else."""
    if not (baseline := experiment_baseline()):
        return True
    committed = parse(lineage.git(workspace, "show", f"{baseline}:./params.yaml") or "{}", "the committed params.yaml")
    ours, theirs = ((each.get("publish") or {}).get("promote") for each in (raw, committed))
    return ours not in (None, theirs)
