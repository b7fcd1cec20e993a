"""Training examples as the trainer will get them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

from lmloom.api.dry_run import dry_run, tokenize_first
from lmloom.base.events import Event
from lmloom.data.records import read_file
from lmloom.tokenization.examples import weighted_runs
from lmloom.trainer.data.shards import Tokens

UNTRAINED = -100


@dataclass(frozen=True)
class Example:
    id: str
    source: str
    input_ids: list[int]
    labels: list[int]
    """Not shifted: a token's own id where it is trained, and -100 elsewhere."""
    runs: list[tuple[str, float]]
    """The decoded text, in runs of one loss weight."""


def preview(
    project: str | Path = ".",
    *,
    count: int = 3,
    params_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[Example]:
    """The first train records, from each source in turn. It needs no earlier run, and changes no artifact."""
    from tokenizers import Tokenizer

    with dry_run(project, params_file, overrides) as setup:
        tokenize_first(setup, count, on_event)
        artifacts = setup.workspace.artifacts
        tokens = Tokens.open(artifacts / "tokens")
        backend = Tokenizer.from_file(str(tokens.tokenizer_folder / "tokenizer.json"))
        by_source = [_examples(name, tokens, artifacts, backend) for name in setup.params.sources]
        return list(islice(filter(None, chain.from_iterable(zip_longest(*by_source))), count))


def _examples(source: str, tokens: Tokens, artifacts: Path, backend: Any) -> Iterator[Example]:
    for entry, shard in zip(tokens.shards["train"], tokens.split("train"), strict=True):
        if entry["source"] != source:
            continue
        records = read_file(artifacts / "records" / "train" / f"{entry['name']}.parquet")
        for row, (start, end) in zip(shard.records, pairwise(shard.bounds), strict=True):
            ids, mask = shard.tokens[start:end].tolist(), shard.mask[start:end].tolist()
            labels = [token if flag else UNTRAINED for token, flag in zip(ids, mask, strict=True)]
            yield Example(records[row].id, source, ids, labels, weighted_runs(ids, mask, tokens.prompt_weight, backend))
