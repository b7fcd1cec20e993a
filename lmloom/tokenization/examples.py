"""A tokenized document as text again, with what is trained of it marked."""

from itertools import groupby
from typing import Any

from lmloom.trainer.data.shards import PROMPT, TARGET, Tokens

_RUN_END, _RUNS = 100, 6  # How much of an example goes into the log.


def weighted_runs(ids: list[int], mask: list[int], prompt_weight: float, backend: Any) -> list[tuple[str, float]]:
    """Decodes a document into runs of one loss weight."""
    weights = {0: 0.0, TARGET: 1.0, PROMPT: prompt_weight}
    runs, done, shown = [], 0, 0
    for flag, run in groupby(mask):
        done += len(list(run))
        # From the start each time, since a decoder can drop the space before a first token.
        text = backend.decode(ids[:done], skip_special_tokens=False)
        text = text if done == len(ids) else text.rstrip("\ufffd")  # A character can span two runs.
        runs.append((text[shown:], weights[flag]))
        shown = len(text)
    return runs


def marked(text: str, weight: float, end: int) -> str:
    """Puts a run in the brackets of its weight. A long run keeps only `end` characters at each end."""
    if len(text) > 2 * end:
        text = f"{text[:end]} [... {len(text) - 2 * end:,} characters ...] {text[-end:]}"
    return f"[[{text}]]" if weight == 1 else f"(({text}))" if weight else text


def marked_example(tokens: Tokens, backend: Any) -> str:
    """Returns the start of the first train document, with its trained tokens marked."""
    shard = tokens.split("train")[0]
    ids, mask = (each[: shard.bounds[1]].tolist() for each in (shard.tokens, shard.mask))
    runs = weighted_runs(ids, mask, tokens.prompt_weight, backend)
    return "".join(marked(*run, _RUN_END) for run in runs[:_RUNS]) + (" [...]" if runs[_RUNS:] else "")
