"""One self-contained HTML page about a run. Everything that it shows is first gathered as plain data."""

import csv
import json
import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_file, hash_value
from lmloom.data.conversations import answer_text, excerpt
from lmloom.data.records import Record, judged_in, record_files
from lmloom.evaluation import samples
from lmloom.evaluation.answers.gains import in_points
from lmloom.evaluation.answers.tables import confusions
from lmloom.evaluation.report.answers import side_by_side
from lmloom.evaluation.scores import ScoreTables, exports_in, labels_of, shares_of, shown
from lmloom.evaluation.summary import headline, leading_figure
from lmloom.params.answers import LOSS
from lmloom.registry.versions import Damaged, Versions, now
from lmloom.stored.registry import Description
from lmloom.trainer.data.shards import Tokens

_TEMPLATE = Path(__file__).with_name("page.html")
_WORST, _EXCERPT, _POINTS, _VERSIONS = 10, 600, 500, 30
_BINS_PER_DOUBLING = 4  # Narrower bins would hold one length or two by turns, and the chart would look like a comb.


def facts_of(manifest: Description, artifacts: Path, versions: Versions, *, with_text: bool = True) -> dict[str, Any]:
    """All that the page shows. Without text, that is no record's text or id, and nothing written from a record."""
    scores, figures = ScoreTables.read(artifacts / "scores"), manifest["metrics"]["evaluate"]
    deciding = manifest["params"]["publish"].get("decide_by")
    leading, of_answers = (
        leading_figure(each, deciding) for each in (figures, {"answers": figures.get("answers", {})})
    )
    return {
        **manifest,
        "with_text": with_text,
        "headline": headline(figures, manifest["verdict"]),
        "labels": labels_of(figures),
        "exports": exports_in(figures),
        "answers": side_by_side(scores, of_answers) if with_text and of_answers else [],
        "confusions": confusions(scores.model_answers) if with_text and scores.model_answers else [],
        "history": _history(manifest, versions, leading or LOSS),
        "curves": {name: _columns(artifacts, name) for name in ("steps", "validation", "throughput")},
        "lengths": _lengths(artifacts),
        "samples": [each for each in samples.load(artifacts / "scores") if with_text or not each["is_record"]],
        "worst": _worst(scores.model, artifacts, with_text),
    }


def page(facts: dict[str, Any]) -> str:
    from jinja2 import Environment, StrictUndefined

    from lmloom.evaluation.report.charts import charts

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": shown, "count": "{:,}".format, "share": _share, "points": in_points}
    environment.filters |= {"labels": labels_of, "json": partial(json.dumps, indent=2, ensure_ascii=False)}
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(**facts, charts=charts(facts), key=_key(facts))


def write(path: Path, facts: dict[str, Any]) -> None:
    """Drawing takes seconds, so a page that shows these very facts is left as it is."""
    if not (path.exists() and _key(facts).encode() in path.read_bytes()):
        atomic.write_text(path, page(facts))


def _key(facts: dict[str, Any]) -> str:
    return hash_value([facts, hash_file(_TEMPLATE)])


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:+,.1%}"


def _columns(artifacts: Path, name: str) -> dict[str, list[float]]:
    """A long run is averaged down to about as many points as a chart has pixels."""
    with (artifacts / "metrics" / f"{name}.csv").open(encoding="utf-8") as file:
        names, *rows = ([cell or "nan" for cell in row] for row in csv.reader(file))  # A skipped step has no norm.
    groups = np.array_split(np.array(rows, float), min(len(rows), _POINTS)) if rows else []
    return {name: [float(group[:, at].mean()) for group in groups] for at, name in enumerate(names)}


def _lengths(artifacts: Path) -> dict[str, Any]:
    tokens = Tokens.open(artifacts / "tokens")
    lengths = np.concatenate([np.diff(shard.bounds) for shard in tokens.split("train")])
    low, high = lengths.min(), lengths.max() + 1
    edges = np.unique(np.geomspace(low, high, math.ceil(_BINS_PER_DOUBLING * math.log2(high / low)) + 1).round())
    return {"edges": edges.tolist(), "counts": np.histogram(lengths, edges)[0].tolist(), "row": tokens.max_length}


def _history(own: Description, versions: Versions, name: str) -> dict[str, Any]:
    """The newest versions' values of one figure, each on its own test records. This version may not be stored yet."""
    found: dict[int, Any] = {own["version"]: {"created": now(), **own}}
    for number in versions.numbers()[-_VERSIONS:]:
        with suppress(Damaged, UserError):
            found[number] = versions.manifest(number)
    served = {entry["version"] for entry in versions.index()["history"]}
    if own["verdict"]["promoted"]:
        served.add(own["version"])
    points = []
    for number, each in sorted(found.items()):
        figures = each["metrics"]["evaluate"]
        if (value := (figures if name == LOSS else shares_of(figures)).get(name)) is not None:
            points.append({"version": number, "time": each["created"], "value": value, "served": number in served})
    return {"label": labels_of(own["metrics"]["evaluate"])[name], "is_share": name != LOSS, "points": points}


def _worst(scores: pa.Table, artifacts: Path, with_text: bool) -> list[dict[str, Any]]:
    loss, size, tokens = (scores[name].to_numpy() for name in ("loss", "bytes", "tokens"))
    bits = np.where((tokens > 0) & (size > 0), np.nan_to_num(loss, nan=1e30) / math.log(2) / np.maximum(size, 1), -1)
    rows = [int(row) for row in np.argsort(-bits, kind="stable")[:_WORST] if bits[row] >= 0]
    worst = {
        row: {**{name: scores[name][row].as_py() for name in ("source", "hash", "tokens")}, "bits_per_byte": bits[row]}
        for row in rows
    }
    files = record_files(artifacts / "records" / "test") if with_text else []
    for row, record in enumerate(record for path in files for record in judged_in(path)):
        if row in worst:
            worst[row] |= {"id": record.id, "text": excerpt(record.text or _transcript(record), _EXCERPT)}
    return list(worst.values())


def _transcript(record: Record) -> str:
    return "\n".join(f"{turn['role']}: {answer_text(turn)}" for turn in record.chat().messages)
