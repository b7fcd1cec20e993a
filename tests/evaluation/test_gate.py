"""The gate's rules and its error rate, on made-up scores and on those of two real models."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from lmloom.evaluation import gate, intervals
from lmloom.evaluation.comparison import compare, with_loss
from lmloom.evaluation.scores import SCHEMA
from lmloom.params.schema import PublishSettings
from tests.variants import variants

TRIALS = 5000


def table(loss, sizes, sources="a", groups=None, **columns):
    count, ids = len(loss), list(map(str, range(len(loss))))
    values = {
        "id": ids,
        "hash": ids,
        "source": [sources] * count if isinstance(sources, str) else sources,
        "loss": loss,
        **{name: sizes // share for name, share in {"tokens": 4, "hits": 9, "bytes": 1, "words": 5}.items()},
        "lost": np.zeros(count, int),
        "unscored": np.zeros(count),
        "group": [None] * count if groups is None else groups.astype(str),
    }
    return pa.table(values | columns, SCHEMA)


def tables(noise=0.005, **sources):
    """Each source is its number of documents, and the candidate's loss as a share of the baseline's."""
    random = np.random.default_rng(0)
    names = [name for name, (count, _) in sources.items() for _ in range(count)]
    sizes = random.integers(50, 500, len(names))
    theirs = sizes * random.uniform(0.3, 1.2, len(names))  # Documents differ far more than the models do.
    ours = theirs * [sources[name][1] for name in names] * random.normal(1, noise, len(names))
    return [table(loss, sizes, names) for loss in (ours, theirs)]


def changed(scores, **columns):
    return pa.table({name: scores[name] for name in SCHEMA.names} | columns, SCHEMA)


def decide(pair, evaluate_only=(), trained_on=None, carried=gate.NO_LOSSES, **settings):
    options = {"evaluate_only": evaluate_only, "trained_on": trained_on, "carried": carried}
    return gate.decide(*pair, "version 1", PublishSettings(**settings), **options)


def passes(ours, theirs, groups=None):
    """The rule that decides at the default settings, without the rest of a verdict, which takes far longer.

    The permutation test takes most of the time. So it is made only if the model passes with that test's best answer.
    """

    def lower_end():
        if groups is None:
            return intervals.interval(ours, theirs, 0.95)[0]
        pairs = pa.table({"group": groups, "loss": ours, "baseline": theirs, "weight": np.ones(len(ours), int)})
        return compare(pairs, 0.95)["interval"][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "_by_sign_flips", lambda *arguments: (np.inf, np.inf))
        could_pass = lower_end() > 0
    return could_pass and lower_end() > 0


@pytest.mark.parametrize(
    ("sources", "settings", "outcome", "reason"),
    [
        ({"a": (10, 0.99)}, {}, "passed", "it beats version 1"),
        ({"a": (10, 0.99)}, {}, "passed", "a problem that affects under 31% of records could go unnoticed"),
        ({"a": (300, 0.99)}, {}, "passed", "a problem that affects under 1.2% of records could go unnoticed"),
        ({"a": (9, 0.5)}, {}, "inconclusive", "needs 10 test records and has 9"),
        (
            {"a": (4, 0.5)},
            {"min_documents": 4},
            "passed",
            "a problem that affects under 60% of records could go unnoticed",
        ),
        ({"a": (0, 1)}, {}, "inconclusive", "has 0"),
        ({"a": (50, 1.01)}, {}, "failed", "does not beat version 1: "),
        ({"noise": 0, "a": (50, 1)}, {}, "failed", "does not beat"),
        ({"noise": 0.1, "a": (30, 0.955)}, {}, "failed", "does not beat version 1 with confidence"),
        ({"noise": 0.1, "a": (30, 0.955)}, {"confidence": 0.5}, "passed", "50% interval"),
        ({"a": (50, 0.99)}, {"margin": 0.02}, "failed", "by publish.margin, 2.0%"),
        ({"a": (50, 1.005)}, {"margin": -0.01}, "passed", "within publish.margin"),
        ({"a": (90, 0.9), "b": (10, 1.03)}, {}, "failed", "on the source `b` it is"),
        ({"a": (90, 0.9), "b": (10, 1.015)}, {}, "passed", "beats"),
        ({"noise": 0.05, "a": (90, 0.9), "b": (4, 1.5)}, {}, "failed", "on the source `b` it is"),
        ({"noise": 0.05, "a": (90, 0.9), "b": (1, 1.5)}, {}, "failed", "on the source `b` it is"),
        ({"noise": 0.1, "a": (90, 0.9), "b": (2, 0.95)}, {}, "passed", "worse, which chance can explain"),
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


@pytest.mark.parametrize("column", ["group", "hash"])
def test_a_group_and_the_copies_of_a_document_count_once(column):
    pair = [changed(each, **{column: (np.arange(60) % 3).astype(str)}) for each in tables(a=(60, 0.5))]
    assert "needs 6 independent groups in the test split and has 3" in decide(pair)["reason"]


def test_records_that_only_the_new_model_refuses_count_against_it():
    ours, theirs = tables(a=(50, 0.97))
    readable = np.arange(50) >= 10
    verdict = decide([changed(ours, loss=ours["loss"].to_numpy() * readable, tokens=readable * 9), theirs])
    assert (verdict["outcome"], verdict["documents"], verdict["refused"]) == ("failed", 50, 10)
    verdict = decide([ours, changed(theirs, tokens=readable * 9)])
    assert (verdict["outcome"], verdict["documents"], verdict["left_out"]["unreadable"]) == ("passed", 40, 10)


def test_text_that_only_one_model_loses_or_skips_wins_it_nothing():
    ours, theirs = tables(a=(50, 0.5))
    assert decide([changed(ours, lost=[1] * 50), theirs])["saving"] <= 0
    assert decide([changed(each, lost=[1] * 50) for each in (ours, theirs)])["saving"] == pytest.approx(0.5, abs=0.01)
    skipping = changed(theirs, loss=theirs["loss"].to_numpy() - 5, unscored=[6.0] * 50)
    assert decide([skipping, theirs])["outcome"] == "failed"


def lost(share):
    return gate.NO_LOSSES | {"overall": share}


def test_small_losses_cannot_add_up_under_a_negative_margin():
    pair, carried, promotions = tables(a=(300, 1.003)), 0.0, 0
    for _ in range(20):
        if (verdict := decide(pair, margin=-0.01, carried=lost(carried)))["outcome"] == "passed":
            carried, promotions = with_loss(carried, verdict["saving"]), promotions + 1
    assert 0 < promotions <= 3
    assert "earlier promotions have lost" in verdict["reason"]
    assert decide(tables(a=(300, 0.998)), margin=-0.01, carried=lost(0.05))["outcome"] == "passed"


@pytest.mark.parametrize("count", [2000, 20_000])
def test_on_many_documents_the_interval_is_that_of_the_delta_method(count):
    ours, theirs = (each["loss"].to_numpy() for each in tables(noise=0.1, a=(count, 0.97)))
    ratio = ours.sum() / theirs.sum()
    error = np.sqrt(((ours - ratio * theirs) ** 2).sum()) / theirs.sum()
    expected = [1 - ratio - 1.96 * error, 1 - ratio + 1.96 * error]
    assert intervals.interval(ours, theirs, 0.95) == pytest.approx(expected, abs=0.15 * error)


def test_on_few_documents_the_interval_holds_that_of_a_permutation_test():
    ours, theirs = (each["loss"].to_numpy() for each in tables(noise=0.05, a=(8, 0.9)))
    signs = np.array(np.meshgrid(*[[1, -1]] * 8)).reshape(8, -1).T

    def chance(saving):
        gains = (1 - saving) * theirs - ours
        return np.mean(signs @ gains >= gains.sum() - 1e-9)

    low = intervals._by_sign_flips(ours, theirs, 0.95)[0]
    assert chance(low - 1e-6) <= 0.025 < chance(low + 1e-6)
    assert intervals.interval(ours, theirs, 0.95)[0] <= low


@pytest.mark.parametrize(
    ("documents", "spread", "grouped"),
    [(300, 0.5, True), (10, 0.5, False), (10, 1.5, False), *variants((300, 1.5, False))],
)
@pytest.mark.slow
def test_one_of_two_equally_good_models_is_seldom_promoted(documents, spread, grouped):
    random, promoted = np.random.default_rng(1), 0
    for _ in range(TRIALS):
        groups = np.repeat(np.arange(30), random.integers(10, 31, 30))[:documents] if grouped else np.arange(documents)
        noise = random.normal(0, 0.05, (2, documents)) + random.normal(0, 0.05, (2, documents))[:, groups]
        promoted += passes(*random.lognormal(5, spread, documents) * (1 + noise), groups if grouped else None)
    assert 0.01 < promoted / TRIALS <= 0.035


def test_a_model_that_is_much_worse_on_one_document_in_twenty_is_seldom_promoted():
    random, promoted = np.random.default_rng(2), 0
    for _ in range(TRIALS):
        theirs = random.lognormal(5, 0.5, 300)
        promoted += passes(theirs * (0.98 + 0.4 * (random.random(300) < 0.05)), theirs)
    assert promoted / TRIALS <= 0.035


@pytest.mark.parametrize(
    ("documents", "gain", "trials", "least", "most"), [(10, 0, TRIALS, 0, 0.035), (300, 0.03, 500, 0.8, 1)]
)
def test_on_real_scores_only_the_better_model_is_promoted(documents, gain, trials, least, most):
    ours, theirs = np.loadtxt(Path(__file__).with_name("real_scores.csv"), delimiter=",").T
    ours *= (1 - gain) * theirs.sum() / ours.sum()
    draws = np.random.default_rng(3).integers(len(ours), size=(trials, documents))
    assert least < np.mean([passes(ours[each], theirs[each]) for each in draws]) <= most
