import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from lmloom.trainer import fast_paths, loss
from lmloom.trainer.batches import collate
from lmloom.trainer.packing import Rows, cut
from tests import samples

CPU = torch.device("cpu")


def documents(*lengths):
    """Each starts with an untrained prompt and ends with token 0, which is also the padding's id."""
    random = np.random.default_rng(0)
    return [
        samples.Document(np.append(random.integers(4, 400, length - 1), 0), np.arange(length) > length // 3)
        for n, length in enumerate(lengths)
    ]


def batch_of(docs, packed=True):
    shards = [samples.shard(docs)]
    rows = Rows(cut(shards, 40), 40, packed=packed)
    rows = [rows[number] for number in range(len(rows))]
    return collate(shards, rows), [docs[number] for number in np.concatenate(rows)["document"]]


def alone(model, document):
    ids = torch.tensor(document.tokens)[None]
    return model(input_ids=ids, labels=ids.masked_fill(~torch.tensor(document.mask), -100))


@pytest.fixture(autouse=True)
def chunks_of_seven(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_ELEMENTS", 7 * 400)


@pytest.mark.parametrize(
    ("family", "changes", "chunked", "packed"),
    [
        ("gpt2", {}, True, True),
        ("llama", {}, True, True),
        ("gpt_neo", {}, True, True),
        ("phi", {}, True, True),  # Its output layer has a bias.
        ("gemma2", {}, False, True),  # It caps its logits.
        ("granite", {"logits_scaling": 4.0}, False, True),
        ("bloom", {}, True, False),  # It ignores position ids.
    ],
)
def test_loss_and_gradients_match_the_models_own(family, changes, chunked, packed):
    reference, log = samples.model(family, **changes), []
    wrapped, may_pack = fast_paths.tune(copy.deepcopy(reference), log.append)
    assert (wrapped.chunked, may_pack, len(log)) == (chunked, packed, 2 - chunked - packed)
    batch, docs = batch_of(documents(31, 17, 12, 9, 5, 2), may_pack)
    targets = sum(each.mask.sum() for each in docs)

    ours = wrapped(**batch.inputs(CPU))[0] / targets
    theirs = sum(alone(reference, each).loss * each.mask.sum() for each in docs) / targets
    ours.backward()
    theirs.backward()
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    for mine, own in zip(wrapped.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, own.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neo"])
@torch.no_grad()
def test_a_packed_rows_token_losses_are_those_of_its_documents_alone(family):
    reference = samples.model(family, initializer_range=0.3)  # Large weights, so that a leak would show.
    wrapped, _ = fast_paths.tune(copy.deepcopy(reference), print)
    batch, docs = batch_of(documents(17, 12, 9, 30, 5))
    assert len(batch.input_ids) == 2
    expected = [
        functional.cross_entropy(
            alone(reference, each).logits[0, :-1], torch.tensor(each.tokens[1:]), reduction="none"
        )[each.mask[1:]]
        for each in docs
    ]
    torch.testing.assert_close(wrapped(**batch.inputs(CPU))[0], torch.cat(expected), rtol=1e-5, atol=1e-5)


def test_no_tensor_holds_all_the_logits():
    wrapped, _ = fast_paths.tune(samples.model("gpt2"), print)
    batch, _ = batch_of(documents(40, 40, 40))
    with torch.profiler.profile(record_shapes=True) as profile:
        wrapped(**batch.inputs(CPU))[0].backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if shape[-1:] == [400]}
    assert max(np.prod(shape) for shape in shapes - {(32, 400)}) == 7 * 400  # (32, 400) is the layer's own weight.


def test_an_idle_ranks_batch_gives_every_weight_a_zero_gradient():
    wrapped, _ = fast_paths.tune(samples.model("llama"), print)
    wrapped(**collate([], []).inputs(CPU))[0].backward()
    assert all(each.grad is not None and not each.grad.any() for each in wrapped.parameters())


def test_bf16_stays_close_to_fp32():
    wrapped, _ = fast_paths.tune(samples.model("llama"), print)
    inputs, results = batch_of(documents(31, 17, 12))[0].inputs(CPU), []
    for mixed in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            total = wrapped(**inputs)[0]
        results.append(
            (total, torch.cat([each.flatten() for each in torch.autograd.grad(total, wrapped.parameters())]))
        )
    (exact, exact_gradient), (rounded, rounded_gradient) = results
    assert 0 < abs(rounded / exact - 1) < 1e-3
    assert (rounded_gradient - exact_gradient).norm() < 0.02 * exact_gradient.norm()
