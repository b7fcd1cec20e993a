"""Stage 5: test figures and samples of the exported model, loaded afresh, and of its base."""

from functools import cache
from typing import Any

import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer
from lmloom.catalog import models, starts
from lmloom.evaluation import samples as sampling
from lmloom.evaluation.figures import figures_of, summarize
from lmloom.params.load import load
from lmloom.params.schema import EvaluateSettings
from lmloom.params.validate import validate
from lmloom.tasks.scoring import Protocol, protocol_of, score, score_once
from lmloom.tasks.stage import Context
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.logging.trackers import TrackedRun, Trackers
from lmloom.trainer.settings import SampleSettings


def run(context: Context) -> str:
    workspace, pinned = context.workspace, context.pinned()
    settings, base = validate(EvaluateSettings, pinned["evaluate"]), pinned["base"]
    model = starts.whole(workspace.artifacts / "model", workspace)
    window = settings.max_length or Tokens.open(workspace.artifacts / "tokens").max_length
    if (limit := models.length_limit(model)) and window > limit:
        context.events.info(f"evaluate.max_length: the model reads at most {limit} tokens, so that is the window.")
        window = limit
    protocol = Protocol(window, min(settings.stride or window // 2, window), settings.precision, **pinned["targets"])

    drawing = validate(SampleSettings, pinned["samples"])
    prompts = sampling.prompts_for(drawing, workspace)
    scores, samples = {"model": score(model, protocol, context)}, {"model": sampling.draw(model, prompts, drawing)}
    if base:
        context.events.info(f"scoring the base, {base['reference']}")
        find = cache(lambda: starts.fetch(base, workspace))
        try:
            scores["base"] = score_once(base.get("identity", base), find, protocol, context)
            samples["base"] = sampling.draw_once(base, find, prompts, drawing, workspace)
        except UnusableTokenizer as error:  # It may lack a tokenizer or a usable template, and have been given others.
            context.events.warn(f"The base is not scored, so a first version will wait for a person: {error}")
    with atomic.building(workspace.artifacts / "scores") as folder:
        for name, table in scores.items():
            pq.write_table(table, folder / f"{name}.parquet")
        sampling.save(folder, prompts, samples)

    if unread := len(scores["model"]) - summarize(scores["model"])["documents"]:
        context.events.warn(f"Test records that the chat template refuses, which count against the model: {unread:,}.")
    by_model = {
        name: {**figures_of(table, pinned["evaluate_only"]), "protocol": protocol_of(table)}
        for name, table in scores.items()
    }
    figures = by_model["model"]
    context.write_metrics({**figures, "base": by_model.get("base")})
    _track(figures, context)
    if figures["perplexity"] is None:
        return "nothing to score" if not figures["scored_tokens"] else "the model's loss is not finite"
    return f"test perplexity {figures['perplexity']:,.2f} on {figures['scored_tokens']:,} tokens"


def _track(figures: dict[str, Any], context: Context) -> None:
    """Adds the test figures to the training's run in each tracker."""
    workspace = context.workspace
    params, training = load(workspace.params_file)[0], atomic.read_json(workspace.metrics("train"))
    if not params.train.trackers:
        return
    run = TrackedRun(name=params.name, run_id=training["run_id"], settings=params.train, output=workspace.artifacts)
    trackers = Trackers(run, context.events)
    numbers = {f"test_{name}": each for name, each in figures.items() if isinstance(each, int | float)}
    trackers.send("summarize", numbers, training["steps"])
    trackers.finish()
