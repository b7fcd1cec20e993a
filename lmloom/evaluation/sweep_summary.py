"""What a sweep has found, as data and in words."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmloom.base.alignment import in_columns, labelled
from lmloom.base.plurals import plural
from lmloom.base.workspace import nearby
from lmloom.evaluation.likelihood import LIKELIHOODS
from lmloom.evaluation.scores import labels_of, shown
from lmloom.evaluation.summary import RunResult
from lmloom.params.load import as_options
from lmloom.stored.sweep import SweepState, Trial


@dataclass(frozen=True)
class SweepResult:
    """What a sweep has found. Print it for the table and the summary that `lmloom sweep` ends with."""

    trials: list[Trial]
    """The best trial comes first. Each has `number`, `overrides`, `state`, `figure` and `reason`."""
    decide_by: str
    records: int
    """How many validation records decided."""
    plot: Path
    run: RunResult
    """The winner's run, with its test figures and its verdict."""

    @property
    def winner(self) -> Trial:
        """The trial that was evaluated and published."""
        return self.trials[0]

    def as_dict(self) -> dict[str, Any]:
        """Returns what `lmloom sweep --json` prints: the keys of the winner's run, and those of the sweep."""
        names = ("number", "overrides", "state", "figure", "reason")
        return self.run.as_dict() | {
            "winner": self.winner.number,
            "overrides": self.winner.overrides,
            "set": as_options(self.winner.overrides),
            "decide_by": self.decide_by,
            "validation_records": self.records,
            "trials": [{name: asdict(each)[name] for name in names} for each in self.trials],
            "plot": str(self.plot),
        }

    def __str__(self) -> str:
        found = table(self.trials, self.decide_by)
        lines = in_columns([list(found[0]), *(list(row.values()) for row in found)])
        rows = {
            "Winner": f"trial {self.winner.number}, chosen on {plural(self.records, 'validation record')}",
            "Its settings": as_options(self.winner.overrides),
            "Plot": nearby(self.plot),
        }
        return "\n".join([*lines, "", labelled(rows), str(self.run)])

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


def in_order(state: SweepState) -> list[Trial]:
    """The finished trials by their rank, and then the others."""
    ranked = [state.trials[number - 1] for number in state.ranking]
    return ranked + [each for each in state.trials if each.number not in state.ranking]


def table(trials: list[Trial], decide_by: str) -> list[dict[str, str]]:
    """A row for each trial, with its cells by their headings."""
    return [
        {
            "Trial": str(each.number),
            **{key: json.dumps(value, ensure_ascii=False) for key, value in each.overrides.items()},
            figure_label(decide_by): shown(_as_figures(decide_by, each.figure), decide_by),
            "State": ": ".join(filter(None, [each.state, each.reason.partition("\n")[0].partition(". ")[0]])),
        }
        for each in trials
    ]


def outcome(trial: Trial, decide_by: str) -> str:
    """Says how a trial has ended."""
    if trial.state == "finished":
        figure = shown(_as_figures(decide_by, trial.figure), decide_by)
        return f"Trial {trial.number} has finished. {figure_label(decide_by)} on the validation records: {figure}"
    return f"Trial {trial.number} {'was stopped' if trial.state == 'stopped' else 'has failed'}: {trial.reason}"


def figure_label(decide_by: str) -> str:
    return labels_of(_as_figures(decide_by, None))[decide_by]


def _as_figures(name: str, value: float | None) -> dict[str, Any]:
    return {name: value} if name in LIKELIHOODS else {"answers": {name: value}}
