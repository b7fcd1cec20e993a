"""Stage 5: test figures and samples of the exported model, loaded afresh, and the scores of its base and production."""

import tempfile
from dataclasses import replace
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UnusableTokenizer, UserError
from lmloom.base.hashing import hash_folder
from lmloom.catalog.loading import fetch, whole
from lmloom.catalog.models import length_limit
from lmloom.catalog.versions import require_loadable
from lmloom.evaluation import samples
from lmloom.evaluation.figures import figures_of, summarize
from lmloom.evaluation.measuring import Measurement, Request, measure
from lmloom.evaluation.scores import Scores
from lmloom.evaluation.scoring import Method
from lmloom.registry.versions import Damaged
from lmloom.stored.metrics import EvaluateMetrics, ModelFigures
from lmloom.stored.pins import ProductionPin
from lmloom.tasks.inputs import EvaluateInput
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.logging.trackers import TrackedRun, Trackers

_TEST_RECORDS = "artifacts/records/test"


def run(given: EvaluateInput) -> EvaluateMetrics:
    workspace, events, test = given.workspace, given.events, given.workspace.root / _TEST_RECORDS
    model = whole(workspace.artifacts / "model", given.catalog)
    prompts = samples.prompts_for(given.drawing, test)
    with tempfile.TemporaryDirectory(prefix="lmloom-") as scratch:
        requests, fault = _requests(
            given, Request("the new model", lambda: model, [test], prompts, given.drawing), scratch
        )
        found = measure(requests, _method(given, model), given.settings, workspace, events, workspace.log("scoring"))

    measured = {name: each for name, each in found.items() if isinstance(each, Measurement)}
    if isinstance(error := found.get("base"), LmloomError):  # It may have been given another tokenizer or template.
        events.warn(f"The base is not scored, so a first version will wait for a person: {error}")
    scores = Scores(
        **{name: each.scores[0] for name, each in measured.items()},
        **{f"{name}_earlier": each.scores[1] for name, each in measured.items() if each.scores[1:]},
        production_identity=given.production["identity"] if given.production else None,
        production_fault=str(error) if isinstance(error := found.get("production", fault), LmloomError) else None,
    )
    with atomic.building(workspace.artifacts / "scores") as folder:
        scores.save(folder)
        samples.save(folder, prompts, {name: each.samples for name, each in measured.items() if name != "production"})

    if unread := len(scores.model) - summarize(scores.model)["documents"]:
        events.warn(f"Test records that the chat template refuses, which count against the model: {unread:,}.")
    figures = figures_of(scores.model, given.evaluate_only)
    _track(figures, given)
    return {**figures, "base": None if scores.base is None else figures_of(scores.base, given.evaluate_only)}


def summary(result: EvaluateMetrics) -> str:
    if result["perplexity"] is None:
        return "nothing to score" if not result["scored_tokens"] else "the model's loss is not finite"
    return f"test perplexity {result['perplexity']:,.2f} on {result['scored_tokens']:,} tokens"


def _method(given: EvaluateInput, model: Path) -> Method:
    settings = given.settings
    window = settings.max_length or Tokens.open(given.workspace.artifacts / "tokens").max_length
    if (limit := length_limit(model)) and window > limit:
        given.events.info(f"evaluate.max_length: the model reads at most {limit} tokens, so that is the window.")
        window = limit
    return Method(window, min(settings.stride or window // 2, window), settings.precision, **given.targets)


def _requests(given: EvaluateInput, model: Request, scratch: str) -> tuple[dict[str, Request], LmloomError | None]:
    """What to measure of the model, its base and production. Also returns why production is left out, if it must be."""
    requests = {"model": model}
    if base := given.base:
        requests["base"] = replace(
            model,
            label=f"the base, {base['reference']}",
            find=lambda: fetch(base, given.catalog),
            identity=base.get("identity", base),
            tolerated=(UnusableTokenizer,),
        )
    if given.production:
        try:
            requests["production"] = _production(given, given.production, model.records[0], Path(scratch))
        except (Damaged, UserError) as error:
            return requests, error
        requests["model"] = replace(model, records=requests["production"].records)
    return requests, None


def _production(given: EvaluateInput, pinned: ProductionPin, test: Path, scratch: Path) -> Request:
    """Production is scored on today's test records and, if the registry has kept them, on its own."""
    versions, number = given.versions, pinned["version"]
    manifest, earlier = versions.manifest(number), scratch / _TEST_RECORDS
    if manifest["inputs"] and manifest["data"]["test"] == hash_folder(test):
        earlier = test
    else:
        try:
            versions.pull_inputs(number, scratch, lambda name: name.startswith(f"{_TEST_RECORDS}/"))
        except Damaged as error:
            raise Damaged(f"Its test records cannot be read: {error}") from None

    def find() -> Path:
        require_loadable(versions, number)
        return whole(given.catalog.local_copy(versions, number) / "model", given.catalog)

    records = [test, earlier] if earlier.exists() else [test]
    return Request(f"version {number}", find, records, identity=pinned["identity"], tolerated=(Damaged, UserError))


def _track(figures: ModelFigures, given: EvaluateInput) -> None:
    """Adds the test figures to the training's run in each tracker."""
    if not given.train.trackers:
        return
    training, output = atomic.read_json(given.workspace.metrics("train")), given.workspace.artifacts
    run = TrackedRun(name=given.versions.name, run_id=training["run_id"], settings=given.train, output=output)
    trackers = Trackers(run, given.events)
    numbers = {f"test_{name}": each for name, each in figures.items() if isinstance(each, int | float)}
    trackers.send("summarize", numbers, training["steps"])
    trackers.finish()
