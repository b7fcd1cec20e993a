"""Stage 6: stores the model as a version, and promotes it if it has earned that. Running it twice changes nothing.

It loads no model, and only compares the scores that evaluate has left.
"""

from functools import partial

from lmloom.base import atomic
from lmloom.catalog.lineage import Files, inputs_of, lineage_of, version_files
from lmloom.catalog.production import JUDGE, ask_for_scores
from lmloom.catalog.versions import require_loadable
from lmloom.evaluation import ancestry, report
from lmloom.evaluation.card import card
from lmloom.evaluation.contest import Contest, sources_of
from lmloom.evaluation.key_figures import key_figures
from lmloom.evaluation.scores import ScoreTables
from lmloom.evaluation.verdict import Candidate, verdict_on
from lmloom.registry import hub, pointer
from lmloom.stored.registry import Description, PublishMetrics, Verdict, choices_of, state_of
from lmloom.tasks.inputs import PublishInput


def run(given: PublishInput) -> PublishMetrics:
    workspace, versions, settings = given.workspace, given.versions, given.settings
    pointer.refresh(versions)
    identity, files = version_files(workspace.artifacts)
    number, lineage = versions.reserve(identity), lineage_of(given.pins, given.checkout["lineage"], workspace)
    scores = ScoreTables.read(workspace.artifacts / "scores")
    seen = ancestry.Ancestry(workspace, versions.store, lineage["base"])
    contest = Contest(scores, sources_of(lineage), seen, settings, lineage["metrics"]["evaluate"].get("exports", {}))
    candidate = Candidate(contest, versions, lineage, given.checkout)

    while True:  # Another publisher may move the pointer while we decide.
        verdict, current = verdict_on(number, identity, candidate)
        description: Description = {"name": versions.name, "version": number, **lineage, "verdict": verdict}
        check = partial(require_loadable, known=_store(description, files, seen, given))
        if settings.promote != "never" or not versions.verdict(number):  # An experiment can arrive at a known model.
            versions.set_verdict(number, verdict)
        if not verdict["promoted"] or pointer.publish(versions, number, verdict["reason"], current, check):
            break
    if current and (verdict.get("outdated") or (verdict["held"] and scores.production_fault)):
        ask_for_scores(current["history"][-1]["identity"], given.pins["training_hash"], workspace)
    if verdict.get("lacks_judge"):
        ask_for_scores(JUDGE, given.pins["training_hash"], workspace)

    _announce(verdict, number, given, was_there=pointer.version_of(current) == number)
    report.write(workspace.artifacts / "report.html", report.facts_of(description, workspace.artifacts, versions))
    atomic.write_json(workspace.artifacts / "summary.json", key_figures(lineage["metrics"], settings.decide_by))
    hub.upload_production(versions, settings, given.events)
    return {"version": number, **verdict, "model_uri": versions.uri(number, "model")}


def headline(result: PublishMetrics) -> str:
    return f"version {result['version']}, {state_of(result)}"


def summary(result: PublishMetrics) -> str:
    return f"{headline(result)}: {result['reason']}"


def _store(description: Description, files: Files, seen: ancestry.Ancestry, given: PublishInput) -> dict[str, str]:
    """A version that is stored already is checked, and mended from this run's files. Returns the checksums it read."""
    versions, number, known = given.versions, description["version"], dict[str, str]()
    inputs = inputs_of(given.pins, given.catalog, given.events.warn) if given.settings.keep_inputs else {}
    notes = {ancestry.FILE: seen.stored()}
    if versions.has(number):
        notes[hub.CARD] = card(versions.manifest(number)).encode()
        for file in versions.repair(number, files, inputs, notes, known):
            given.events.info(f"restored {file}, which was missing or damaged")
    else:
        facts = report.facts_of(description, given.workspace.artifacts, versions, with_text=given.settings.report_text)
        notes |= {hub.CARD: card(description).encode(), "report.html": report.page(facts).encode()}
        versions.add(number, files, notes, inputs, description)
    return known


def _announce(verdict: Verdict, number: int, given: PublishInput, *, was_there: bool) -> None:
    events, reason = given.events, verdict["reason"]
    if verdict["promoted"] and not was_there:
        events.emit("promoted", f"Version {number} is in production: {reason}.")
    elif verdict["held"]:
        choices = choices_of(verdict, f"{given.versions.name}@{number}").items()
        commands = "\n".join(f"{purpose}, run: {command}" for purpose, command in choices)
        events.emit("held", f"Version {number} waits for a person: {reason}. {commands}")
    elif not (verdict["promoted"] or verdict.get("outdated")) and given.settings.promote != "never":
        events.emit("declined", f"Version {number} is not promoted: {reason}.")
