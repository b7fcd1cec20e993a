import numpy as np
import pyarrow as pa
import pytest

from lmloom.params.schema import PublishSettings
from lmloom.tasks import gate
from lmloom.tasks.figures import SCHEMA


def tables(noise=0.005, **sources):
    """Each source is its number of documents, and the candidate's loss as a share of the rival's."""
    random = np.random.default_rng(0)
    names = [name for name, (count, _) in sources.items() for _ in range(count)]
    sizes = random.integers(50, 500, len(names))
    theirs = sizes * random.uniform(0.3, 1.2, len(names))  # Documents differ far more than the models do.
    ours = theirs * [sources[name][1] for name in names] * random.normal(1, noise, len(names))
    ids = list(map(str, range(len(names))))
    return [
        pa.table([ids, ids, names, loss, sizes // 4, sizes // 9, sizes, sizes // 5], SCHEMA) for loss in (ours, theirs)
    ]


def decide(pair, evaluate_only=(), trained_on=None, **settings):
    return gate.decide(
        *pair, "version 1", PublishSettings(**settings), evaluate_only=evaluate_only, trained_on=trained_on
    )


@pytest.mark.parametrize(
    ("sources", "settings", "outcome", "reason"),
    [
        ({"a": (10, 0.99)}, {}, "passed", "it beats version 1"),
        ({"a": (9, 0.5)}, {}, "inconclusive", "needs 10 test documents and has 9"),
        ({"a": (0, 1)}, {}, "inconclusive", "has 0"),
        ({"a": (50, 1.01)}, {}, "failed", "does not beat version 1: "),
        ({"noise": 0, "a": (50, 1)}, {}, "failed", "does not beat"),
        ({"noise": 0.1, "a": (30, 0.955)}, {}, "failed", "does not beat version 1 with confidence"),
        ({"noise": 0.1, "a": (30, 0.955)}, {"confidence": 0.5}, "passed", "50% interval"),
        ({"a": (50, 0.99)}, {"margin": 0.02}, "failed", "by publish.margin, 2.0%"),
        ({"a": (50, 1.005)}, {"margin": -0.01}, "passed", "within publish.margin"),
        ({"a": (90, 0.9), "b": (10, 1.03)}, {}, "failed", "on the source `b` it is"),
        ({"a": (90, 0.9), "b": (10, 1.015)}, {}, "passed", "beats"),
        ({"a": (90, 0.9), "b": (2, 1.05)}, {}, "passed", "worse, but that has too few documents"),
        ({"a": (90, 0.9), "b": (10, 1.03)}, {"max_regression": 0.05}, "passed", "beats"),
        ({"a": (90, 0.9), "b": (10, 1.1)}, {"ignore_sources": ["b"]}, "passed", "beats"),
        ({"a": (20, 1.01), "b": (90, 0.5)}, {"evaluate_only": ["b"]}, "failed", "does not beat"),
        ({"a": (20, 0.9), "b": (90, 1.5)}, {"evaluate_only": ["b"]}, "failed", "on the source `b`"),
        ({"a": (50, 0.9)}, {"max_bits_per_byte": 0.5}, "failed", "above publish.max_bits_per_byte"),
        ({"a": (50, 0.9)}, {"max_perplexity": 5}, "failed", "above publish.max_perplexity"),
        ({"a": (50, 0.9), "b": (1, np.nan)}, {}, "failed", "not finite"),
    ],
)
def test_the_verdict(sources, settings, outcome, reason):
    verdict = decide(tables(**sources), **settings)
    assert (verdict["outcome"], reason in verdict["reason"]) == (outcome, True), verdict["reason"]


def test_records_that_were_trained_on_do_not_count():
    pair = tables(fresh=(20, 1.01), memorised=(20, 0.2))
    assert decide(pair)["outcome"] == "passed"
    verdict = decide(pair, trained_on=np.arange(40) >= 20)
    assert (verdict["outcome"], verdict["documents"], verdict["left_out"]["trained_on"]) == ("failed", 20, 20)


@pytest.mark.parametrize("count", [300, 20_000])
def test_the_interval_is_that_of_the_delta_method(count):
    ours, theirs = (each["loss"].to_numpy() for each in tables(noise=0.1, a=(count, 0.97)))
    ratio = ours.sum() / theirs.sum()
    error = np.sqrt(((ours - ratio * theirs) ** 2).sum()) / theirs.sum()
    expected = [1 - ratio - 1.96 * error, 1 - ratio + 1.96 * error]
    assert gate.interval(ours, theirs, 0.95) == pytest.approx(expected, abs=0.15 * error)


def test_a_model_that_is_no_better_seldom_passes():
    random, passed = np.random.default_rng(1), 0
    for _ in range(200):
        sizes = random.uniform(50, 500, 30)
        passed += gate.interval(*(sizes * random.normal(1, 0.05, (2, 30))), 0.95)[0] > 0
    assert 0 < passed <= 10
