"""What a run has produced, as data and in words."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from lmloom.base import atomic
from lmloom.base.events import Event, Progress
from lmloom.base.workspace import STAGES, Workspace
from lmloom.params.schema import Params
from lmloom.storage.s3 import is_s3


@dataclass(frozen=True)
class RunResult:
    name: str
    """The model's name in the registry."""
    workspace: Path
    metrics: dict[str, dict[str, Any]]
    """The content of `metrics/STAGE.json`, for each stage that the run reached."""
    model: Path | None
    """The folder that transformers loads: the copy in a registry folder once published, and None before training."""
    skipped: str | None = None
    """Why a retraining was not needed."""

    @classmethod
    def of(cls, workspace: Workspace, params: Params, until: str) -> "RunResult":
        metrics = {stage: atomic.read_json(workspace.metrics(stage)) for stage in STAGES[1 : STAGES.index(until) + 1]}
        model = workspace.artifacts / "model" if "train" in metrics else None
        if "publish" in metrics and not is_s3(params.registry):
            model = Path(metrics["publish"]["model_uri"])
        return cls(params.name, workspace.root, metrics, model)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))

    def lines(self) -> list[str]:
        if self.skipped:
            return [f"{'Skipped':<17}{self.skipped}"]
        rows = {}
        if scores := self.metrics.get("evaluate"):
            base = f"{_figure(scores['base']['perplexity'])} base -> " if scores["base"] else ""
            size = f"{scores['scored_tokens']:,} tokens in {scores['documents']:,} documents"
            if scores["base"] and scores["base"]["scored_tokens"] != scores["scored_tokens"]:
                size += "; the base's tokens differ, so compare bits per byte"
            measured = f"{base}{_figure(scores['perplexity'])} new ({size})"
            rows["Test perplexity"] = measured if scores["scored_tokens"] else "not measured: there is no test record"
        if published := self.metrics.get("publish"):
            rows["Version"] = f"{self.name} {published['version']}, {state_of(published)}: {published['reason']}"
            if published.get("held"):
                rows["To accept it"] = f"lmloom models promote {self.name}@{published['version']}"
        if self.model:
            rows["Model"] = nearby(self.model)
        if published:
            rows["Report"] = nearby(self.workspace / "artifacts" / "report.html")
        rows["Artifacts"] = nearby(self.workspace / "artifacts")
        return [f"{label:<17}{text}" for label, text in rows.items()]


def state_of(verdict: dict[str, Any]) -> str:
    return "in production" if verdict["promoted"] else "waits for a person" if verdict.get("held") else "not promoted"


def nearby(path: Path) -> str:
    """Relative to the current folder, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def progress_line(progress: Event) -> str:
    event = cast(Progress, progress)
    return (
        f"{event['unit']} {event['done']:,}/{event['total']:,}  loss {event['loss']:.3f}  "
        f"{event['tokens_per_second']:,.0f} tokens/s  {timedelta(seconds=round(event['seconds_left']))} left"
    )


def _figure(perplexity: float | None) -> str:
    return "not finite" if perplexity is None else f"{perplexity:,.2f}" if perplexity < 1e9 else f"{perplexity:.2e}"
