import numpy as np
import pytest
from hypothesis import given, strategies as st

from lmloom.trainer import optimizer
from lmloom.trainer.data.batches import collate
from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import StepOrder
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.settings import TrainSettings
from tests import samples

LENGTHS = st.lists(st.integers(2, 90), min_size=1, max_size=25)


def counting_shard(lengths):
    """Every token is its own offset in the shard."""
    starts = np.cumsum([0, *lengths])
    return samples.shard([(starts[n] + np.arange(size), np.arange(size) > 0) for n, size in enumerate(lengths)])


@given(LENGTHS, st.integers(2, 40), st.integers(1, 50), st.booleans())
def test_every_token_but_a_documents_first_is_a_target_once(lengths, window, stride, packed):
    shard = counting_shard(lengths)
    rows = Rows(cut([shard], window, stride), window, packed=packed)
    batch = collate([shard], [rows[number] for number in range(len(rows))])
    assert batch.input_ids.shape[1] <= window
    assert sorted(batch.target_ids.tolist()) == np.flatnonzero(shard.mask).tolist()
    assert (batch.input_ids.flatten()[batch.target_positions] + 1).tolist() == batch.target_ids.tolist()


@given(LENGTHS, st.integers(1, 7), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_trains_each_target_once_on_any_number_of_ranks(lengths, global_size, world_size, micro_size):
    shards = [counting_shard(lengths)]
    order = StepOrder(Rows(cut(shards, 32), 32, packed=True), global_size, seed=1)
    seen = []
    for step in range(order.steps_per_epoch + 1, 2 * order.steps_per_epoch + 1):
        divider = Divider(shards, BatchLayout(), 32)
        division = divider.divide(order.rows(step), world_size, micro_size)
        ranks = [list(divider.batches(division, rank)) for rank in range(world_size)]
        assert len({len(batches) for batches in ranks}) == 1
        seen += [token for batches in ranks for batch in batches for token in batch.target_ids.tolist()]
    assert sorted(seen) == np.flatnonzero(shards[0].mask).tolist()


def test_the_order_depends_on_seed_and_epoch_and_not_on_what_was_asked_before():
    rows = Rows(cut([counting_shard([32] * 40)], 32), 32, packed=True)

    def starts(seed, *steps):
        order = StepOrder(rows, 10, seed)
        return [np.concatenate(order.rows(step))["start"].tolist() for step in steps][-1]

    assert starts(1, 5) == starts(1, 1, 9, 5)
    assert starts(1, 1) != starts(1, 5) != starts(2, 5)


def test_short_documents_leave_little_padding():
    lengths = np.random.default_rng(0).integers(20, 300, 3000)
    assert lengths.sum() / (len(Rows(cut([counting_shard(lengths)], 512), 512, packed=True)) * 512) > 0.98


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 0.853553, 0.5, 0.146447]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_schedules(schedule, expected):
    settings = TrainSettings(learning_rate=1.0, warmup_ratio=0.2, schedule=schedule)
    assert [optimizer.schedule(settings, 5, None)(step) for step in range(1, 6)] == pytest.approx(expected, abs=1e-6)
