"""Stage 5: test perplexity of the exported model, loaded afresh, and of its base."""

from typing import Any

import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.errors import UnusableTokenizer
from lmloom.params.load import load
from lmloom.params.schema import EvaluateSettings
from lmloom.params.validate import validate
from lmloom.tasks import models, starts
from lmloom.tasks.scoring import Protocol, score, score_once, summarize
from lmloom.tasks.stage import Context
from lmloom.trainer.shards import Tokens
from lmloom.trainer.trackers import TrackedRun, Trackers


def run(context: Context) -> str:
    workspace, pinned = context.workspace, context.pinned()
    settings, base = validate(EvaluateSettings, pinned["evaluate"]), pinned["base"]
    model = starts.whole(workspace.artifacts / "model", workspace)
    window = settings.max_length or Tokens.open(workspace.artifacts / "tokens").max_length
    if (limit := models.length_limit(model)) and window > limit:
        context.events.warn(f"evaluate.max_length: the model reads at most {limit} tokens, so that is the window.")
        window = limit
    protocol = Protocol(window, min(settings.stride or window // 2, window), **pinned["targets"])

    scores = {"model": score(model, protocol, context)}
    if base:
        context.events.info(f"scoring the base, {base['reference']}")
        try:
            scores["base"] = score_once(base, lambda: starts.fetch(base, workspace), protocol, context)
        except UnusableTokenizer as error:  # It may lack a tokenizer or a usable template, and have been given others.
            context.events.warn(f"The base is not scored: {error}")
    with atomic.building(workspace.artifacts / "scores") as folder:
        for name, table in scores.items():
            pq.write_table(table, folder / f"{name}.parquet")

    figures, base_figures = summarize(scores["model"]), summarize(scores["base"]) if "base" in scores else None
    if unread := len(scores["model"]) - figures["documents"]:
        context.events.warn(f"Test records that the chat template refuses, and that are not scored: {unread:,}.")
    context.write_metrics({**figures, "base": base_figures, "protocol": protocol._asdict()})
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
    trackers.send("summarize", {f"test_{name}": each for name, each in figures.items() if each}, training["steps"])
    trackers.finish()
