"""Decides whether a model replaces the one in production. It reads nothing but scores."""

from typing import NamedTuple

import pyarrow as pa

from lmloom.tasks.scoring import summarize


class Verdict(NamedTuple):
    promoted: bool
    reason: str


def decide(candidate: pa.Table, rival: pa.Table | None, rival_name: str) -> Verdict:
    """Promotes a candidate with fewer bits per byte, on the test records that both models could read."""
    if rival is not None:
        both = (candidate["tokens"].to_numpy() > 0) & (rival["tokens"].to_numpy() > 0)
        candidate, rival = candidate.filter(pa.array(both)), rival.filter(pa.array(both))
    figures = summarize(candidate)
    if figures["bits_per_byte"] is None:
        return Verdict(
            False, "its test loss is not finite" if figures["documents"] else "there is no test record to measure it on"
        )
    if rival is None:
        return Verdict(True, "it is the first model, and has no base to beat")
    ours, theirs = figures["bits_per_byte"], summarize(rival)["bits_per_byte"] or float("inf")
    better = ours < theirs
    return Verdict(
        better, f"it {'beats' if better else 'does not beat'} {rival_name}, {ours:.4f} to {theirs:.4f} bits per byte"
    )
