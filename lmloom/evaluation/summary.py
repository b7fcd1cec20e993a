"""What a run has produced, as data and in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.alignment import labelled
from lmloom.base.plurals import plural
from lmloom.base.workspace import STAGES, Workspace, nearby
from lmloom.evaluation.answers.gains import in_points, lower_label
from lmloom.evaluation.metrics import label_of
from lmloom.evaluation.scores import shares_of, shown
from lmloom.params.answers import PREFERENCE
from lmloom.stored.metrics import EvaluateMetrics, ExportFigures, Figures
from lmloom.stored.registry import Verdict, choices_of, state_of


@dataclass(frozen=True)
class RunResult:
    """What a run has produced. Print it for the summary that `lmloom run` ends with."""

    name: str
    """The model's name in the registry."""
    workspace: Path
    metrics: dict[str, Any]
    """The content of `metrics/STAGE.json`, for each stage that the run reached."""
    model: Path | None
    """The model's folder, which transformers can load. It is None if the run stopped before training."""
    skipped: str | None = None
    """Why a retraining was not needed."""

    @classmethod
    def of(cls, workspace: Workspace, name: str, until: str) -> "RunResult":
        """Reads the result of a run that went as far as the stage `until`."""
        metrics = {stage: atomic.read_json(workspace.metrics(stage)) for stage in STAGES[1 : STAGES.index(until) + 1]}
        model = workspace.artifacts / "model" if "train" in metrics else None
        if "publish" in metrics and Path(metrics["publish"]["model_uri"]).is_absolute():
            model = Path(metrics["publish"]["model_uri"])
        return cls(name, workspace.root, metrics, model)

    def as_dict(self) -> dict[str, Any]:
        """Returns what `lmloom run --json` prints. The fields of stages that did not run are None."""
        published = self.metrics.get("publish", {})
        return {
            "state": "skipped" if self.skipped else "finished",
            "name": self.name,
            "workspace": str(self.workspace),
            "version": published.get("version"),
            "promoted": published.get("promoted", False),
            "held": published.get("held", False),
            "reason": self.skipped or published.get("reason"),
            "model": self.model and str(self.model),
            "report": str(self.workspace / "artifacts" / "report.html") if published else None,
            "metrics": self.metrics,
        }

    def rows(self) -> dict[str, str]:
        """Returns the lines of the summary, each under its label."""
        if self.skipped:
            return {"Skipped": self.skipped}
        rows, published = {}, self.metrics.get("publish")
        if scores := self.metrics.get("evaluate"):
            if job := _job(scores, published):
                name, values, gain = job
                rows[label_of(name)] = " -> ".join(values) + gain
            base = f"{_perplexity(scores['base'])} base -> " if scores["base"] else ""
            note = f"on {plural(scores['documents'], 'test record')}; lower is better"
            if scores["base"] and scores["base"]["scored_tokens"] != scores["scored_tokens"]:
                note += "; the base model uses other tokens, so compare bits per byte in the report"
            measured = f"{base}{_perplexity(scores)} new ({note})"
            rows["Test perplexity"] = measured if scores["scored_tokens"] else "not measured: there is no test record"
            rows |= {
                each["label"]: _of_export(each, scores, job and job[0]) for each in scores.get("exports", {}).values()
            }
        if published:
            rows["Version"] = f"{self.name}@{published['version']}, {state_of(published)}"
            rows["Why"] = published["reason"]
            rows |= choices_of(published, f"{self.name}@{published['version']}")
        if self.model:
            rows["Model"] = nearby(self.model)
        artifacts = self.workspace / "artifacts"
        return rows | ({"Report": nearby(artifacts / "report.html")} if published else {"Artifacts": nearby(artifacts)})

    def __str__(self) -> str:
        return labelled(self.rows())

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def headline(figures: EvaluateMetrics, verdict: Verdict | None) -> str | None:
    """How well each model does the job: `accuracy 12% base, 71% production, 78% new (+7, 95% interval +3 to +11)`."""
    job = _job(figures, verdict)
    return job and f"{lower_label(job[0])} {', '.join(job[1])}{job[2]}"


def _job(figures: EvaluateMetrics, verdict: Verdict | None) -> tuple[str, list[str], str] | None:
    """The leading figure's name, each model's value of it, and the new model's gain in brackets if that is known."""
    gate = verdict["gate"] if verdict else None
    if not (name := leading_figure(figures, gate.get("decided_by") if gate else None)):
        return None
    models = {"base": figures["base"], "production": verdict and verdict["production"], "new": figures}
    values = {model: shares_of(each)[name] for model, each in models.items() if each and name in shares_of(each)}
    digits = int(name == PREFERENCE)  # It moves by little.
    against = "production" if models["production"] else "base"
    gain = gate.get("answers", {}).get(name) if gate else None
    if gain and against in values:  # Without the records that either model was trained on.
        values |= {against: gain["rival"], "new": gain["new"]}
    points = f" ({in_points(gain, gate['confidence'], digits)})" if gate and gain and against in values else ""
    return name, [f"{value:.{digits}%} {model}" for model, value in values.items()], points


def leading_figure(figures: Mapping[str, Any], deciding: str | None = None) -> str | None:
    """The figure of the answers that says most about the job: the one that decides, or else the first."""
    names = list(shares_of(figures))
    return deciding if deciding in names else min(names, key="stops".__eq__, default=None)


def _of_export(export: ExportFigures, model: EvaluateMetrics, leading: str | None) -> str:
    size = f"{export['bytes'] / 1e6:,.1f} MB"
    if not (name := leading_figure(export, leading)) or name not in model.get("answers", ()):
        return f"{size}, and it loads"
    ours, theirs = export["answers"][name], model["answers"][name]
    return f"{size}, {lower_label(name)} {ours:.0%} against the model's {theirs:.0%}"


def _perplexity(figures: Figures) -> str:
    return "not finite" if figures["perplexity"] is None else shown(figures, "perplexity")
