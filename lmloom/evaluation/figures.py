"""From each document's score to the figures of a test set."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lmloom.base.errors import UserError

FORMAT_VERSION = 2
_VERSION_KEY = b"lmloom_format_version"
# `loss` is a document's sum in nats, and `hits` counts the targets that were the likeliest token. `lost` counts the
# bytes that the tokenizer or the template loses, and `unscored` is the nats of guessing a first token with no BOS.
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "hash", "source"), pa.string()),
        "loss": pa.float64(),
        **dict.fromkeys(("tokens", "hits", "bytes", "words", "lost"), pa.int64()),
        "unscored": pa.float64(),
        "group": pa.string(),
    },
    {_VERSION_KEY: str(FORMAT_VERSION)},
)
LABELS = {
    "perplexity": "Perplexity",
    "bits_per_byte": "Bits per byte",
    "word_perplexity": "Word perplexity",
    "token_accuracy": "Token accuracy",
}


def read_scores(path: Path) -> pa.Table:
    scores = pq.read_table(path)
    version = int(scores.schema.metadata[_VERSION_KEY])
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer lmloom. Upgrade lmloom.")
    if version == 1:
        for name, value in {"lost": 0, "unscored": 0.0, "group": None}.items():
            scores = scores.append_column(name, pa.array([value] * len(scores), SCHEMA.field(name).type))
    return scores


def shown(figures: dict[str, Any] | None, name: str) -> str:
    value = (figures or {}).get(name)
    if value is None:
        return "-"
    return format(value, ".2e" if value >= 1e9 else {"bits_per_byte": ".4f", "token_accuracy": ".1%"}.get(name, ",.2f"))


def summarize(scores: pa.Table) -> dict[str, Any]:
    """Each figure is a total over a total, and never a mean over documents."""
    scored = scores["tokens"].to_numpy() > 0
    loss, tokens, hits, size, words = (scores[name].to_numpy()[scored].sum().item() for name in SCHEMA.names[3:8])
    measured = tokens > 0 and math.isfinite(loss)
    return {
        "perplexity": math.exp(min(loss / tokens, 700)) if measured else None,
        "bits_per_byte": loss / math.log(2) / size if measured and size else None,
        "word_perplexity": math.exp(min(loss / words, 700)) if measured and words else None,
        "token_accuracy": hits / tokens if measured else None,
        "scored_tokens": tokens,
        "documents": int(scored.sum()),
    }


def of_sources(scores: pa.Table, names: Collection[str], *, inverted: bool = False) -> pa.Table:
    chosen = pc.is_in(scores["source"], pa.array(list(names), pa.string()))
    return scores.filter(pc.invert(chosen) if inverted else chosen)


def sources_in(scores: pa.Table) -> list[str]:
    return sorted(scores["source"].unique().to_pylist())


def figures_of(scores: pa.Table, evaluate_only: Collection[str]) -> dict[str, Any]:
    """Overall, which is without the sources that are only evaluated, and for each source."""
    by_source = {name: summarize(of_sources(scores, [name])) for name in sources_in(scores)}
    return {**summarize(of_sources(scores, evaluate_only, inverted=True)), "sources": by_source}
