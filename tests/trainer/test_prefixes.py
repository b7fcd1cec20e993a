"""How documents with common beginnings become trees, micro-batches and steps."""

from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest

from lmloom.trainer.data.dividing import BatchLayout, Divider
from lmloom.trainer.data.order import MixtureOrder, StepOrder
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.data.prefixes import Trie
from lmloom.trainer.data.shards import PROMPT, TARGET
from tests import samples
from tests.trainer.trees import random_trees

SHARED = BatchLayout(flat=True, shared=True)


def prefixes(documents):
    """Each beginning that a target follows, or that leads to such a beginning."""
    return {tuple(each.tokens[: at + 1]) for each in documents for at in range(np.flatnonzero(each.mask)[-1])}


def document(*parts):
    tokens = np.concatenate(parts)
    return samples.Document(tokens, (np.arange(len(tokens)) >= len(tokens) - 3).astype(int))


@pytest.mark.parametrize("seed", range(25))
def test_each_target_is_trained_once_after_its_own_beginning_on_any_ranks_and_micro_batches(seed):
    documents, ranks, size = random_trees(seed, longest=40), 1 + seed % 4, 1 + seed % 3
    shards = [samples.shard(documents)]
    divider = Divider(shards, SHARED, 40)
    assert divider.trie([cut(shards, 40)]).size == len(prefixes(documents))

    division, trained, computed = divider.divide(list(Rows(cut(shards, 40), 40, packed=True)), ranks, size), [], 0
    assert len(division.parts) == ranks and len({len(each) for each in division.parts}) == 1
    for batch in (batch for rank in range(ranks) for batch in divider.batches(division, rank)):
        assert batch.input_ids.numel() <= 40 * size
        computed += batch.input_ids.numel() if len(batch.pieces) else 0
        path, before = [], []
        for token, position in zip(batch.input_ids[0].tolist(), batch.position_ids[0].tolist(), strict=True):
            before.append(path := [*path[:position], token])
        pairs = zip(batch.target_positions.tolist(), batch.target_ids.tolist(), strict=True)
        trained += [(*before[at], token) for at, token in pairs]
        assert batch.distinct().target_weights.sum() == len(batch.target_ids)
    assert Counter(trained) == Counter(tuple(ids[: at + 1]) for ids, mask in documents for at in np.flatnonzero(mask))
    assert division.computed_tokens == computed


def test_a_shared_token_that_is_an_answer_here_and_a_prompt_there_has_both_weights():
    answer, prompt = samples.Document([4, 5, 6], [0, TARGET, TARGET]), samples.Document([4, 5, 7], [0, PROMPT, TARGET])
    divider = Divider(shards := [samples.shard([answer, prompt])], SHARED, 40, prompt_weight=0.25)
    batch = divider.batch(divider.trie([cut(shards, 40)])).distinct()
    assert dict(zip(batch.target_ids.tolist(), batch.target_weights.tolist(), strict=True)) == {5: 1.25, 6: 1, 7: 1}


@pytest.mark.parametrize("seed", range(5))
def test_no_other_cuts_balance_the_ranks_better(seed):
    documents = random_trees(seed, longest=60, count=9)
    trie = Trie.of([samples.shard(documents)], cut([samples.shard(documents)], 60))
    in_order = [documents[at] for at in trie.order]
    largest = [
        max(len(prefixes(in_order[start:end])) for start, end in pairwise([0, *cuts, 9]))
        for cuts in combinations(range(1, 9), 2)
    ]
    assert max(each.size for each in trie.among(3)) == min(largest)


def test_micro_batches_are_cut_between_trees_and_documents_that_share_nothing_keep_their_rows():
    random = np.random.default_rng(0)
    openings, ends = random.integers(400, size=(3, 100)), random.integers(400, size=(3, 4, 20))
    shards = [
        samples.shard([document(opening, end) for opening, own in zip(openings, ends, strict=True) for end in own])
    ]
    divider, rows = Divider(shards, SHARED, 150), list(Rows(cut(shards, 150), 150, packed=True))
    assert [len(each) for each in divider.divide(rows, 1, 2).parts[0]] == [4, 4, 4]

    shards = [samples.shard([document(each) for each in random.integers(400, size=(12, 120))])]
    rows = list(Rows(cut(shards, 150), 150, packed=True))
    division = Divider(shards, SHARED, 150).divide(rows, 2, 3)
    assert division.computed_tokens == 12 * 120 and not isinstance(division.parts[0][0], Trie)


def logged_at_each_turn(conversations, seed=0):
    """The shards, and each document's conversation. All have one system prompt."""
    random, documents, owners = np.random.default_rng(seed), [], []
    for number in range(conversations):
        turns = random.integers(400, size=(random.integers(1, 5), 25))
        documents += [document(np.arange(40), *turns[: count + 1]) for count in range(len(turns))]
        owners += [number] * len(turns)
    return [samples.shard(documents)], np.array(owners)


@pytest.mark.parametrize("packed", [True, False])
def test_grouping_keeps_each_conversation_in_one_step_and_the_number_of_steps(packed):
    shards, owners = logged_at_each_turn(100)
    rows = Rows(cut(shards, 192), 192, packed=packed)
    order, epochs = StepOrder(rows, 8, 1, shards), []
    assert order.steps_per_epoch == StepOrder(rows, 8, 1).steps_per_epoch
    for first in (1, 1 + order.steps_per_epoch):
        steps = [order.rows(first + step) for step in range(order.steps_per_epoch)]
        assert all(row["length"].sum() <= 192 and (packed or len(row) == 1) for step in steps for row in step)
        epochs.append([sorted(np.concatenate(step)["document"]) for step in steps])
        assert sorted(np.concatenate(epochs[-1])) == list(range(len(owners)))
        assert sum(len(set(owners[step])) for step in epochs[-1]) == 100
    assert epochs[0] != epochs[1]
    for epoch, steps in enumerate(epochs):  # A resumed run begins in the middle of any epoch.
        resumed = StepOrder(rows, 8, 1, shards).rows(epoch * order.steps_per_epoch + 3)
        assert sorted(np.concatenate(resumed)["document"]) == steps[2]


@pytest.mark.parametrize("size", [1, 2, 5, 16])
def test_grouping_leaves_no_step_empty_and_a_mixture_its_shares(size):
    shards = logged_at_each_turn(40)[0] + logged_at_each_turn(20, seed=1)[0]
    pieces = cut(shards, 192)
    rows = {name: Rows(pieces[pieces["shard"] == at], 192, packed=True) for at, name in enumerate("ab")}
    assert all(StepOrder(rows["a"], size, 0, shards).rows(step) for step in range(1, 70))
    order = MixtureOrder(rows, {"a": 1, "b": 3}, size, 0, shards)
    taken = np.concatenate([np.concatenate(order.rows(step + 1)) for step in range(400 // size)])
    assert taken["length"][taken["shard"] == 1].sum() / taken["length"].sum() == pytest.approx(0.75, abs=0.02)
