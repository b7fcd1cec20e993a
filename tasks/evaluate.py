"""Stage 5: the exported model, loaded afresh, its base and production score the test records and answer a sample."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer, UserError
from lmloom.base.events import Events
from lmloom.base.hashing import hash_folder
from lmloom.base.plurals import plural
from lmloom.catalog.lineage import model_files
from lmloom.catalog.prompting import system_prompt_in
from lmloom.data.pins import unchanged
from lmloom.evaluation import exported, metrics, samples
from lmloom.evaluation.answers.gains import lower_label
from lmloom.evaluation.answers.questions import Answers, questions_in
from lmloom.evaluation.answers.tables import by_constant_answer, judge_fault, score_answers
from lmloom.evaluation.earlier import TEST_RECORDS, pull_test_records, to_score
from lmloom.evaluation.measuring import Exam, Measured, Subject, measure
from lmloom.evaluation.preference import has_reference
from lmloom.evaluation.scores import ScoreTables, figures_of, shares_of, summarize
from lmloom.evaluation.scoring import Method
from lmloom.evaluation.summary import leading_figure
from lmloom.exports import exporters
from lmloom.params.answers import METRICS_KEY
from lmloom.registry.versions import Damaged, weights_of
from lmloom.stored.metrics import EvaluateMetrics, ModelFigures
from lmloom.tasks.inputs import EvaluateInput
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.logging.trackers import TrackedRun, Trackers

_FEW_STOP = 0.5


def run(given: EvaluateInput) -> EvaluateMetrics:
    workspace, events, pins = given.workspace, given.events, given.pins
    identity, test = model_files(workspace.artifacts)[0], workspace.root / TEST_RECORDS
    folder = given.catalog.whole(workspace.artifacts / "model")
    questions = questions_in(
        test, given.settings.answers.max_records, pins["targets"]["turns"], is_trial=given.is_trial
    )
    exam = Exam(_method(given, folder), given.settings, questions, given.drawing)
    prompts = samples.prompts_for(given.drawing, test, system_prompt_in(workspace))
    with tempfile.TemporaryDirectory(prefix="lmloom-") as scratch:
        earlier, fault = _earlier_records(given, test, Path(scratch))
        model = Subject("the new model", identity, [test, *earlier], prompts)
        subjects = {"model": (model, lambda: folder), **dict(_others(given, model, with_production=not fault))}
        results = measure(subjects, exam, workspace, events, workspace.log("scoring"))
        found = {name: each for name, each in results.items() if isinstance(each, Measured)}
        tables = {name: each.scored.table(test) for name, each in found.items()}
        for name in found.keys() - {"base"} if earlier else ():
            tables[f"{name}_earlier"] = tables[name] if earlier == [test] else found[name].scored.table(earlier[0])

    errors = {name: str(each) for name, each in results.items() if name not in found}
    if "base" in errors:  # It may lack a tokenizer or a usable template, and have been given others.
        events.warn(f"The base model could not be scored, so a first version will wait for a person: {errors['base']}")
    formats = exporters(given.export, workspace)
    with atomic.building(workspace.artifacts / "scores") as output:
        by_format = exported.export_and_ask(formats, folder, output, exam, workspace, events)
        scores = ScoreTables(
            **tables,
            **_answer_tables(given, exam, found, by_format),
            production_identity=pins["production"]["identity"] if pins["production"] else None,
            production_fault=fault or errors.get("production"),
        )
        scores.save(output)
        drawn = {name: each.samples_for(model, exam) for name, each in found.items() if name != "production"}
        samples.save(output, model.prompts, drawn)

    figures = figures_of(scores.model, scores.model_answers, pins["evaluate_only"])
    _warn_of(scores, figures, events)
    _track(figures, given)
    base = None if scores.base is None else figures_of(scores.base, scores.base_answers, pins["evaluate_only"])
    result: EvaluateMetrics = {**figures, "base": base}
    if formats:
        result["exports"] = exported.figures_of(formats, workspace.artifacts / "scores", scores, pins["evaluate_only"])
    return result


def summary(result: EvaluateMetrics) -> str:
    if result["perplexity"] is None:
        return "nothing to score" if not result["scored_tokens"] else "the model's loss is not finite"
    job = f"{lower_label(name)} {shares_of(result)[name]:.0%}, " if (name := leading_figure(result)) else ""
    return f"{job}test perplexity {result['perplexity']:,.2f} on {result['scored_tokens']:,} tokens"


def _method(given: EvaluateInput, model: Path) -> Method:
    trained = Tokens.open(given.workspace.artifacts / "tokens").max_length
    method = Method.of(given.settings, model, trained, **given.pins["targets"])
    if method.window < (given.settings.max_length or trained):
        given.events.info(
            f"evaluate.max_length: the model reads at most {method.window} tokens, so the window is lowered to that "
            "length."
        )
    return method


def _earlier_records(given: EvaluateInput, test: Path, scratch: Path) -> tuple[list[Path], str | None]:
    """The folder of the test records that production was judged on, if they are kept, and any fault in them."""
    if not (pinned := given.pins["production"]):
        return [], None
    try:
        manifest = given.versions.manifest(pinned["version"])
        if manifest["identity"] != pinned["identity"]:
            return [], f"Version {pinned['version']} of this registry is not the model that the snapshot has pinned."
        if manifest["inputs"] and manifest["data"]["test"] == hash_folder(test):
            return [test], None
        kept = pull_test_records(given.versions, pinned["version"], scratch)
    except (Damaged, UserError) as error:
        return [], str(error)
    return to_score(kept, given.forgotten, scratch), None


def _others(given: EvaluateInput, model: Subject, *, with_production: bool) -> Iterator[tuple[str, Any]]:
    """The base and production, each with the function that finds its folder."""
    catalog, versions = given.catalog, given.versions
    if base := given.pins["base"]:
        label, identity = f"the base, {base['reference']}", weights_of(base["identity"]) if "identity" in base else base
        subject = Subject(label, identity, model.records[:1], model.prompts, (UnusableTokenizer,))
        yield "base", (subject, lambda: catalog.fetch(base))
    if with_production and (pinned := given.pins["production"]):
        find = partial(catalog.checked_model, versions, pinned["version"])
        label, identity = f"version {pinned['version']}", weights_of(pinned["identity"])
        yield "production", (Subject(label, identity, model.records, [], (Damaged, UserError)), find)


def _answer_tables(
    given: EvaluateInput, exam: Exam, found: dict[str, Measured], by_format: dict[str, Answers]
) -> dict[str, Any]:
    if not exam.questions:
        return {}
    settings, pins, workspace = given.settings.answers, given.pins["answers"], given.workspace
    for file in pins["files"]:
        unchanged(file, workspace)
    scores = metrics.available(settings, METRICS_KEY, workspace, given.events)
    answers = {f"{name}_answers": each.answers(exam) for name, each in found.items()} | by_format
    needed, events = pins["decide_by"], given.events
    tables = score_answers(exam.questions, answers, settings, scores, needed, workspace, events, unjudged=by_format)
    export_answers = {name: tables.pop(name) for name in by_format}
    return {**tables, "export_answers": export_answers}


def _warn_of(scores: ScoreTables, figures: ModelFigures, events: Events) -> None:
    if unread := int(has_reference(scores.model).sum()) - summarize(scores.model)["documents"]:
        events.warn(
            f"The chat template refuses {plural(unread, 'test record')}. Each refused record counts against the model."
        )
    if (share := figures.get("answers", {}).get("stops", 1)) < _FEW_STOP:
        events.warn(f"{1 - share:.0%} of the model's answers do not end by themselves. Train for more steps.")
    if scores.model_answers and "macro_f1" in figures.get("answers", {}):
        constant = fmean(each for each in by_constant_answer(scores.model_answers) if each is not None)
        if figures["answers"]["exact_match"] <= constant < 1:
            events.warn(
                "The model is no more accurate than always giving the commonest label of each source, which scores "
                f"{constant:.0%}. Train for longer."
            )
    if fault := judge_fault(scores.model_answers):
        events.warn(f"The verdict will be inconclusive without {fault}")


def _track(figures: ModelFigures, given: EvaluateInput) -> None:
    """Adds the test figures to the training's run in each tracker."""
    if not given.train.trackers:
        return
    training, output = atomic.read_json(given.workspace.metrics("train")), given.workspace.artifacts
    run = TrackedRun(name=given.versions.name, run_id=training["run_id"], settings=given.train, output=output)
    trackers = Trackers(run, given.events)
    flat = {**figures, **figures.get("answers", {})}
    numbers = {f"test_{name}": each for name, each in flat.items() if isinstance(each, int | float)}
    trackers.send("summarize", numbers, training["steps"])
    trackers.finish()
