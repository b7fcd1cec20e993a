"""Tables with a row for each test record's score, the figures that they add up to, and the folder that holds them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.hashing import hash_value
from lmloom.data.records import VERSION_KEY
from lmloom.evaluation import preference
from lmloom.evaluation.answers.tables import answer_figures
from lmloom.evaluation.likelihood import LIKELIHOODS
from lmloom.evaluation.metrics import label_of
from lmloom.params.answers import PREFERENCE
from lmloom.stored.metrics import ExportFigures, Figures, ModelFigures, ScoringProtocol
from lmloom.stored.stages import EXPORTS

FORMAT_VERSION = 2
PROTOCOL_KEY = b"lmloom_protocol"
# `loss` is a document's sum in nats, and `hits` counts the targets that were the likeliest token. `tokens` is 0 if the
# model cannot read the record. `lost` counts the bytes that the tokenizer or the template loses, and `unscored` is the
# nats of guessing a first token with no BOS. With preferences, the table also has the columns of `preference.py`.
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "hash", "source"), pa.string()),
        "loss": pa.float64(),
        **dict.fromkeys(("tokens", "hits", "bytes", "words", "lost"), pa.int64()),
        "unscored": pa.float64(),
        "group": pa.string(),
    },
    {VERSION_KEY: str(FORMAT_VERSION)},
)
_TABLES = (
    *("model", "base", "production", "model_earlier", "production_earlier"),
    *("model_answers", "base_answers", "production_answers"),
)
_EXPORT_TABLES = {name: f"model_{name}_answers" for name in EXPORTS}
_NOTE = "production.json"


@dataclass(frozen=True)
class ScoreTables:
    """All that publish compares."""

    model: pa.Table
    base: pa.Table | None = None
    production: pa.Table | None = None
    model_earlier: pa.Table | None = None
    """On the test records that production was judged on, if the registry has kept them."""
    production_earlier: pa.Table | None = None
    model_answers: pa.Table | None = None
    """The tables of `answers/tables.py`, if there were conversations to answer."""
    base_answers: pa.Table | None = None
    production_answers: pa.Table | None = None
    export_answers: dict[str, pa.Table] = field(default_factory=dict)
    """Of the model's exported files, by their format."""
    production_identity: str | None = None
    """Of the version that was pinned as production."""
    production_fault: str | None = None
    """Why that version could not be scored."""

    def save(self, folder: Path) -> None:
        exported = {_EXPORT_TABLES[name]: table for name, table in self.export_answers.items()}
        for name, table in ({name: getattr(self, name) for name in _TABLES} | exported).items():
            if table is not None:
                metadata = {**(table.schema.metadata or {}), **SCHEMA.metadata}
                pq.write_table(table.replace_schema_metadata(metadata), folder / f"{name}.parquet")
        if self.production_identity:
            note = {"identity": self.production_identity, "fault": self.production_fault}
            atomic.write_json(folder / _NOTE, {"format_version": FORMAT_VERSION, **note})

    @classmethod
    def read(cls, folder: Path) -> "ScoreTables":
        names = (*_TABLES, *_EXPORT_TABLES.values())
        tables = {name: read_table(path) for name in names if (path := folder / f"{name}.parquet").exists()}
        tables["export_answers"] = {name: tables.pop(file) for name, file in _EXPORT_TABLES.items() if file in tables}
        note = atomic.read_json(folder / _NOTE, FORMAT_VERSION) if (folder / _NOTE).exists() else {}
        return cls(**tables, production_identity=note.get("identity"), production_fault=note.get("fault"))


def read_table(path: Path) -> pa.Table:
    scores = pq.read_table(path)
    version = int(scores.schema.metadata[VERSION_KEY])
    atomic.require_format(version, FORMAT_VERSION, path)
    if version == 1:
        for name, value in {"lost": 0, "unscored": 0.0, "group": None}.items():
            scores = scores.append_column(name, pa.array([value] * len(scores), SCHEMA.field(name).type))
    return scores.replace_schema_metadata({**scores.schema.metadata, **SCHEMA.metadata})


def protocol_of(scores: pa.Table) -> ScoringProtocol:
    return json.loads(scores.schema.metadata[PROTOCOL_KEY]) | {"data": hash_value(scores["hash"].to_pylist())}


def of_sources(scores: pa.Table, names: Collection[str], *, inverted: bool = False) -> pa.Table:
    chosen = pc.is_in(scores["source"], pa.array(list(names), pa.string()))
    return scores.filter(pc.invert(chosen) if inverted else chosen)


def sources_in(scores: pa.Table) -> list[str]:
    return sorted(scores["source"].unique().to_pylist())


def labels_of(figures: Mapping[str, Any]) -> dict[str, str]:
    """The name and the label of each figure that a model has, those of its answers first."""
    answers = {name: label_of(name) for name in shares_of(figures)}
    return answers | {name: each.label for name, each in LIKELIHOODS.items() if name in figures}


def exports_in(figures: Mapping[str, Any]) -> dict[str, ExportFigures]:
    """The figures of each exported file that has answered, under its label."""
    return {each["label"]: each for each in figures.get("exports", {}).values() if "answers" in each}


def shares_of(figures: Mapping[str, Any]) -> dict[str, float]:
    """A model's figures that go from 0 to 1: its preference, if it has one, and those of its answers."""
    own = {PREFERENCE: figures[PREFERENCE]} if PREFERENCE in figures else {}
    return own | {name: value for name, value in figures.get("answers", {}).items() if name != "records"}


def shown(figures: Mapping[str, Any] | None, name: str) -> str:
    """A figure as text."""
    figures = figures or {}
    if name in LIKELIHOODS:
        value, form = figures.get(name), LIKELIHOODS[name].format
    else:
        value, form = shares_of(figures).get(name), ".1%"
    return "-" if value is None else format(value, ".2e" if value >= 1e9 else form)


def summarize(scores: pa.Table, answers: pa.Table | None = None) -> Figures:
    """Each likelihood is a total over a total, and never a mean over documents."""
    preferred, scores = preference.figure_of(scores), scores.filter(pa.array(scores["tokens"].to_numpy() > 0))
    is_finite, figures = np.isfinite(scores["loss"].to_numpy().sum()), dict[str, Any]()
    for name, each in LIKELIHOODS.items():
        total, per = (scores[column].to_numpy().sum() for column in (each.total, each.per))
        figures[name] = each.figure(float(total / per)) if is_finite and per else None
    figures |= {"scored_tokens": int(scores["tokens"].to_numpy().sum()), "documents": len(scores)}
    figures |= {} if preferred is None else {PREFERENCE: preferred}
    return cast(Figures, figures | ({"answers": answer_figures(answers)} if answers else {}))


def figures_of(scores: pa.Table, answers: pa.Table | None, evaluate_only: Collection[str]) -> ModelFigures:
    """The figures for each source and overall, which is without the sources that are only evaluated."""

    def of(names: Collection[str], inverted: bool) -> Figures:
        tables = (each for each in (scores, answers) if each is not None)
        return summarize(*(of_sources(each, names, inverted=inverted) for each in tables))

    by_source = {name: of([name], False) for name in sources_in(scores)}
    return {**of(evaluate_only, True), "sources": by_source, "protocol": protocol_of(scores)}
