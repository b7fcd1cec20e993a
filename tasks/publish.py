"""Stage 6: stores the model as a version, and promotes it if it has earned that. Running it twice changes nothing."""

from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lmloom.base.errors import LmloomError, TransientError, UserError, first_line
from lmloom.base.hashing import hash_files
from lmloom.base.workspace import Workspace, experiment_baseline
from lmloom.evaluation import ancestry
from lmloom.evaluation.card import card
from lmloom.operations.results import state_of
from lmloom.params.load import load, parse
from lmloom.params.schema import PublishSettings
from lmloom.registry import hub, open_store, pointer
from lmloom.registry.pointer import Pointer
from lmloom.registry.versions import Versions, identity_of
from lmloom.stored.adapters import is_adapter
from lmloom.tasks import lineage, report
from lmloom.tasks.judging import Judge, Judgement
from lmloom.tasks.stage import Context

Verdict = dict[str, Any]
_NEVER = "publish.promote is `never`, as it is for every experiment that does not set it"


def run(context: Context) -> str:
    workspace = context.workspace
    params, raw = load(workspace.params_file)
    settings = params.publish
    if not _may_promote(raw, workspace):
        settings.promote = "never"
    versions = Versions(open_store(params.registry, params.registry_s3, workspace, context.events.warn), params.name)
    pointer.refresh(versions)
    candidate = _Candidate(versions, settings, context)
    number = candidate.number

    # Another publisher may move the pointer while we decide. Then we must beat its model.
    while True:
        try:
            seen = pointer.production(versions)
            verdict = candidate.verdict(seen)
        except pointer.Lost as error:
            seen, verdict = None, candidate.without_production(error)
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
    if verdict["held"]:
        accept = f"To accept it, run: lmloom models promote {params.name}@{number}"
        context.events.emit("held", f"Version {number} waits for a person: {verdict['reason']}. {accept}")
    elif not verdict["promoted"] and settings.promote != "never":
        context.events.emit("declined", f"Version {number} is not promoted: {verdict['reason']}.")
    return f"{params.name} version {number}, {state_of(verdict)}: {verdict['reason']}"


class _Candidate:
    def __init__(self, versions: Versions, settings: PublishSettings, context: Context) -> None:
        self.versions, self._settings, self._context = versions, settings, context
        self._workspace = workspace = context.workspace
        parts = ["model", "adapter"] if is_adapter(workspace.artifacts / "adapter") else ["model"]
        self._files = {
            f"{part}/{name}": (workspace.artifacts / part / name, checksum)
            for part in parts
            for name, checksum in hash_files(workspace.artifacts / part).items()
        }
        for path, _ in self._files.values():
            _require_readable(path)
        self._identity = identity_of({name: checksum for name, (_, checksum) in self._files.items()})
        self.number = versions.reserve(self._identity)
        self._lineage = lineage.lineage(context)

    def verdict(self, current: Pointer | None) -> Verdict:
        if current and current["version"] == self.number:
            return self._in_production(current)
        policy, found = self._settings.promote, self._judgement(current)
        outcome, reason = ("passed", "publish.promote is `always`") if policy == "always" else found.outcome()
        if policy == "never":
            outcome, reason = "failed", _NEVER
        elif pointer.was_withdrawn(current, self._identity):
            outcome, reason = "failed", f"it was rolled back. Only `lmloom models promote {self.number}` brings it back"
        elif outcome == "passed" and pointer.awaits_person(current):
            outcome, reason = "held", f"there has been a rollback. The run would have promoted it: {reason}"
        carried = found.carried if policy == "gate" and outcome == "passed" else None
        return _verdict(outcome, reason, gate=found.gate, production=found.production, carried=carried)

    def without_production(self, error: pointer.Lost) -> Verdict:
        return _verdict("failed", _NEVER) if self._settings.promote == "never" else _verdict("held", str(error))

    def manifest(self, verdict: Verdict) -> dict[str, Any]:
        return {"name": self.versions.name, "version": self.number, **self._lineage, "verdict": verdict}

    def store(self, verdict: Verdict) -> None:
        """A version that is stored already is checked, and mended from this run's files."""
        inputs = lineage.inputs(self._context) if self._settings.keep_inputs else {}
        seen = {ancestry.FILE: self._ancestry.stored()}
        if self.versions.has(self.number):
            notes = {hub.CARD: card(self.versions.manifest(self.number)).encode(), **seen}
            for file in self.versions.repair(self.number, self._files, inputs, notes):
                self._context.events.info(f"restored {file}, which was missing or damaged")
            return
        manifest = self.manifest(verdict)
        facts = report.facts_of(manifest, self._context, with_text=self._settings.report_text)
        notes = {hub.CARD: card(manifest).encode(), "report.html": report.page(facts).encode(), **seen}
        self.versions.add(self.number, self._files, notes, inputs, manifest)

    @cached_property
    def _ancestry(self) -> ancestry.Ancestry:
        return ancestry.Ancestry(self._workspace, self.versions.store, self._lineage["base"])

    def _judgement(self, current: Pointer | None) -> Judgement:
        judge = Judge(self.versions, self._identity, self._lineage, self._ancestry, self._settings, self._context)
        if current is None:
            return judge.against_base()
        try:
            return judge.against(current)
        except TransientError:
            raise
        except LmloomError as error:
            cause = f"it cannot be compared with version {current['version']}, which is in production. {error}"
            if self._settings.promote != "gate":
                self._context.events.info(cause)
            return Judgement(doubts=[cause.rstrip(".")])

    def _in_production(self, current: Pointer) -> Verdict:
        """A retry repeats the verdict that has just put it there. Any older comparison is no longer about today."""
        before = self.versions.verdict(self.number) or {}
        is_by_run = current["history"][-1]["action"] == pointer.PUBLISH and before.get("promoted")
        if is_by_run and self.versions.has(self.number):
            stored = self.versions.manifest(self.number)["metrics"]["evaluate"]["protocol"]
            if stored == self._lineage["metrics"]["evaluate"]["protocol"]:
                return {**_verdict("passed", current["reason"]), **before}
        return _verdict("passed", "it is the version that is there already", carried=before.get("carried"))


def _verdict(outcome: str, reason: str, **found: Any) -> Verdict:
    empty = dict.fromkeys(("gate", "production", "carried"))
    return {"promoted": outcome == "passed", "held": outcome == "held", "reason": reason, **empty, **found}


def _require_readable(path: Path) -> None:
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except SafetensorError as error:
        fix = "Delete its folder, and run again."
        raise UserError(f"{path} is damaged, and is not published: {first_line(error)} {fix}") from None


def _may_promote(raw: dict[str, Any], workspace: Workspace) -> bool:
    """Under `dvc exp`, only if the experiment itself set `publish.promote`: its commit says something else."""
    if not (baseline := experiment_baseline()):
        return True
    committed = parse(lineage.git(workspace, "show", f"{baseline}:./params.yaml") or "{}", "the committed params.yaml")
    ours, theirs = ((each.get("publish") or {}).get("promote") for each in (raw, committed))
    return ours not in (None, theirs)
