"""Tells of a run: in events, the log file, the trackers and, at its end, the metrics files."""

import csv
import io
import json
import time
from contextlib import suppress
from dataclasses import asdict
from statistics import fmean
from typing import Any

from lmloom.base import atomic
from lmloom.base.secrets import redact
from lmloom.stored.checkpoints import Progress
from lmloom.trainer.job import Job
from lmloom.trainer.logging.trackers import TrackedRun, Trackers

_PROGRESS_SECONDS = 0.5
_RECENT_STEPS = 100
VALIDATION_FIGURES = ("loss", "perplexity", "token_accuracy")
_STEP_FIGURES = ("loss", "learning_rate", "grad_norm", "input_tokens", "target_tokens", "token_accuracy")


class Journal:
    """Every rank has one, and only rank 0's says anything."""

    def __init__(self, job: Job, *, is_main: bool) -> None:
        self._job, self._is_main = job, is_main
        self._trackers: Trackers | None = None
        self._shown_at = 0.0

    def info(self, message: str) -> None:
        self._tell("info", message)

    def warn(self, message: str) -> None:
        self._tell("warning", message)

    def start_trackers(self, resumed_from: int) -> None:
        job = self._job
        if self._is_main:
            config = {"seed": job.start.seed, "model": asdict(job.start.model), "train": asdict(job.train)}
            names: dict[str, Any] = {"name": job.name, "run_id": job.run_id, "output": job.output}
            run = TrackedRun(**names, settings=job.train, config=config, resumed_from=resumed_from)
            self._trackers = Trackers(run, job.events)

    def step(self, progress: Progress, total: int) -> None:
        step, figures = progress.step, progress.steps[-1]
        self._send("log", {name: value for name, value in figures.items() if name != "step"}, step)
        self._write(
            f"step {step}/{total}  loss {figures['loss']:.4f}  token accuracy {figures['token_accuracy']:.1%}  "
            f"learning rate {figures['learning_rate']:.3g}  gradient norm {figures['grad_norm']:.3g}"
        )
        if self._is_main and (step == total or time.monotonic() - self._shown_at > _PROGRESS_SECONDS):
            self._shown_at = time.monotonic()
            tokens = [each["input_tokens"] for each in progress.steps[-_RECENT_STEPS:]]
            averages = fmean(tokens), fmean(progress.seconds[-_RECENT_STEPS:])
            self._job.events.progress("step", step, total, figures["loss"], *averages)

    def validation(self, figures: dict[str, Any]) -> None:
        self._send("log", {f"validation_{name}": figures[name] for name in VALIDATION_FIGURES}, figures["step"])
        self.info(
            f"step {figures['step']:,}: validation loss {figures['loss']:.4f}, perplexity "
            f"{figures['perplexity']:,.6g}, token accuracy {figures['token_accuracy']:.1%}"
        )

    def samples(self, progress: Progress) -> None:
        self._send("samples", list(progress.samples), progress.step)
        for each in progress.samples:
            if each["step"] == progress.step:
                # The model may write what it was trained on, and an `info` event reaches Prefect's server.
                self._tell("example", f"step {progress.step:,}: {each['prompt']!r} -> {each['text']!r}")
        if self._is_main:
            lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in progress.samples)
            atomic.write_text(self._job.output / "logs" / "samples.jsonl", "".join(lines))

    def checkpoint(self) -> None:
        """A resumed run will not send the steps so far again."""
        self._send("flush")

    def close(self) -> None:
        if self._trackers:
            self._trackers.finish()

    def write_tables(self, progress: Progress) -> None:
        folder = self._job.output / "metrics"
        tokens = [each["input_tokens"] for each in progress.steps]
        speeds = [
            {"step": step, "tokens_per_second": round(count / seconds, 1)}
            for step, (count, seconds) in enumerate(zip(tokens, progress.seconds, strict=True), 1)
        ]
        tables = {
            "throughput.csv": (list(speeds[0]), speeds),
            "steps.csv": _table(_STEP_FIGURES, progress.steps),
            "validation.csv": _table(VALIDATION_FIGURES, progress.validations),
        }
        for name, (columns, rows) in tables.items():
            table = io.StringIO()
            writer = csv.DictWriter(table, columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
            atomic.write_text(folder / name, table.getvalue())

    def _tell(self, kind: str, message: str) -> None:
        if self._is_main:
            self._job.events.emit(kind, message)
            self._write(f"{kind}: {message}" if kind == "warning" else message)

    def _send(self, method: str, *arguments: Any) -> None:
        if self._trackers:
            self._trackers.send(method, *arguments)

    def _write(self, line: str) -> None:
        if self._is_main:
            path = self._job.output / "logs" / "training.log"
            with suppress(OSError):  # No line of a log is worth the steps since the last checkpoint.
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8") as file:
                    file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {redact(line)}\n")


def _table(figures: tuple[str, ...], rows: list[dict[str, Any]]) -> tuple[list[str], list[dict[str, Any]]]:
    """The token accuracy is also in the column `accuracy`, by which users' plots and scripts know it."""
    columns = ["step", *figures[:-1], "accuracy", figures[-1]]
    return columns, [row | {"accuracy": row["token_accuracy"]} for row in rows]
