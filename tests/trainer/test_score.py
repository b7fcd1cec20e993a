"""Scoring on one rank and on several."""

from functools import partial

import numpy as np
import pytest

from lmloom.base.events import Events
from lmloom.trainer.inference.sample import sampling
from lmloom.trainer.inference.score import scoring
from lmloom.trainer.launch.world import World
from tests import samples
from tests.trainer.ranks import launched


def scores_and_samples(folders, batch_size, events):
    """What every rank got from each model."""
    random, world, results = np.random.default_rng(0), World(), []
    lengths = [70, 3, 25, 16, 9, 41, 2, 12]
    shard = samples.shard([samples.Document(random.integers(4, 400, each), np.ones(each, bool)) for each in lengths])
    events.info(f"rank {world.rank}")
    for folder in folders:
        with scoring(folder, "fp32", 16, batch_size, events) as scorer:
            results.append([each.tolist() for each in scorer.score(shard, 16, 8)])
        assert all(each.is_meta for each in scorer.model.parameters()), "the model is freed"
        with sampling(folder) as sample:
            results.append(sample([5, 6], 4, 0.7, 0))
    return world.gather(results)


@pytest.mark.slow
def test_every_rank_gets_the_scores_of_one_process(gpt2, llama):
    work = partial(scores_and_samples, [gpt2, llama], 3)
    (alone,) = work(Events("test", [].append))
    results, events = launched(work, 2)
    assert results == [alone, alone]
    assert [each["message"] for each in events if each["kind"] == "info"] == ["rank 0"]


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_the_batch_size_changes_no_score(llama, batch_size):
    """On some CPUs a matmul's last bit depends on the number of its rows."""
    events = Events("test", [].append)
    ((ours, *_),), ((theirs, *_),) = (scores_and_samples([llama], size, events) for size in (batch_size, "auto"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
