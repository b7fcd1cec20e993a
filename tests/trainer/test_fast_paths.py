import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from lmloom.trainer.data.batches import collate
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.kernels import adapters, attention, cpu, fast_paths, layers, loss
from lmloom.trainer.model import lora
from lmloom.trainer.model.loss_model import FastPaths
from lmloom.trainer.model.preparing import recompute
from lmloom.trainer.settings import LoraSettings
from tests import samples

EVERY_PATH = FastPaths(forms=True, chunked=True, packed=True, flat=True, shared=True, trimmed=True)
MASKED, UNPACKED = FastPaths(forms=True, chunked=True, packed=True), FastPaths(forms=True, chunked=True)


def documents(*lengths):
    """Each starts with an untrained prompt and ends with token 0, which is also the padding's id."""
    random = np.random.default_rng(0)
    return [
        samples.Document(np.append(random.integers(4, 400, length - 1), 0), np.arange(length) > length // 3)
        for length in lengths
    ]


def batch_of(docs, paths=EVERY_PATH):
    shards = [samples.shard(docs)]
    rows = Rows(cut(shards, 40), 40, packed=paths.packed)
    rows = [rows[number] for number in range(len(rows))]
    return collate(shards, rows, flat=paths.flat), [docs[number] for number in np.concatenate(rows)["document"]]


def alone(model, document):
    ids = torch.tensor(document.tokens)[None]
    return model(input_ids=ids, labels=ids.masked_fill(~torch.tensor(document.mask), -100), use_cache=False)


def events_of(profile):
    """`profile.events()` would first build a tree of them, which takes longer than the work that was profiled."""
    return profile.profiler.kineto_results.events()


def tuned(model, log=print):
    return fast_paths.tune(copy.deepcopy(model), 40, log)


def assert_same_loss_and_gradients(wrapped, reference, lengths=(31, 17, 12, 9, 5, 2), **options):
    batch, docs = batch_of(documents(*lengths), wrapped.paths)
    targets = sum(each.mask.sum() for each in docs)
    ours = wrapped(replace(batch, target_weights=batch.target_weights / targets), **options)[0]
    theirs = sum(alone(reference, each).loss * each.mask.sum() for each in docs) / targets
    ours.backward()
    theirs.backward()
    for mine, own in zip(wrapped.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, own.grad, rtol=1e-4, atol=1e-6)
    return ours.item(), theirs.item()


@pytest.fixture(autouse=True)
def small_chunks_and_blocks(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_ELEMENTS, "cpu", 7 * 400)
    monkeypatch.setattr(attention.Documents, "BLOCK", 16)
    monkeypatch.setattr(cpu, "_LEAST_ELEMENTS", 0)


@pytest.mark.parametrize(
    ("family", "changes", "paths"),
    [
        ("gpt2", {}, EVERY_PATH),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, EVERY_PATH),
        ("llama", {}, EVERY_PATH),
        ("llama", {"tie_word_embeddings": True, "pad_token_id": 0}, EVERY_PATH),
        ("phi", {}, EVERY_PATH),  # Its output layer has a bias.
        ("gpt_neo", {}, MASKED),
        ("bloom", {}, UNPACKED),  # It ignores position ids.
    ],
)
def test_loss_and_gradients_match_the_models_own_and_each_fallback_takes_one_line(family, changes, paths):
    reference, log = samples.model(family, **changes), []
    wrapped = tuned(reference, log.append)
    assert (wrapped.paths, len(log)) == (paths, 3 - paths.chunked - paths.flat - paths.shared)
    assert set(wrapped.paths.left_out) == {"forms", "chunked", "packed", "flat", "shared"} - set(paths.used())
    ours, theirs = assert_same_loss_and_gradients(wrapped, reference)
    assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("always", [False, True])
def test_either_choice_of_matmul_has_the_models_own_loss_and_gradients(family, always, monkeypatch):
    monkeypatch.setattr(cpu, "ONEDNN_ALWAYS_WINS", always)
    reference = samples.model(family)
    with torch.profiler.profile() as profile:
        ours, theirs = assert_same_loss_and_gradients(tuned(reference), reference)
    assert ours == pytest.approx(theirs, rel=1e-6)
    assert ("_DenseBackward" in {each.name() for each in events_of(profile)}) == always


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_heads_gradient_adds_up_in_place_over_batches(family):
    reference = samples.model(family, tie_word_embeddings=True)
    wrapped = tuned(reference)
    assert_same_loss_and_gradients(wrapped, reference, in_place=True)
    with torch.profiler.profile(record_shapes=True) as profile:
        batch, _ = batch_of(documents(20, 9))
        wrapped(batch, in_place=True)[0].backward()
    made = [each for each in events_of(profile) if each.name() in ("aten::fill_", "aten::zero_", "aten::copy_")]
    assert made and not any(each.shapes()[0] == [400, 32] for each in made)
    wrapped.zero_grad()
    reference.zero_grad()
    for lengths in ([20, 9], [31, 4]):
        assert_same_loss_and_gradients(wrapped, reference, lengths, in_place=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_fused_adapter_has_pefts_loss_and_gradients(family, dropout):
    reference = samples.model(family, **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0))
    lora.add(reference, LoraSettings(dropout=dropout), [])
    for name, weight in reference.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    wrapped, forms = tuned(reference).train(), layers.quicker_forms(reference.train(), plain_weights=True, lean=True)
    wrapped.paths = replace(wrapped.paths, trimmed=not dropout)  # With fewer positions, dropout draws otherwise.
    layers.install({each: form for each, form in forms.items() if isinstance(each, torch.nn.Dropout)})  # Same draws.
    for model in (wrapped.model, reference):
        model.get_input_embeddings().register_forward_hook(lambda *_: torch.manual_seed(0) and None)
    with torch.profiler.profile() as profile:
        ours, theirs = assert_same_loss_and_gradients(wrapped, reference, [31])
    assert ours == pytest.approx(theirs, rel=1e-6)
    assert "_LoraBackward" in {each.name() for each in events_of(profile)}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_a_fused_adapter_that_is_disabled_gives_the_bases_logits(family):
    model, ids = samples.model(family), torch.arange(20)[None]
    base = model(ids).logits
    adapter = lora.add(model, LoraSettings(), [])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    layers.install(layers.quicker_forms(model.eval(), plain_weights=True, lean=True))
    with adapter.disable_adapter():
        torch.testing.assert_close(model(ids).logits, base)
    assert (model(ids).logits - base).abs().max() > 0.01


def test_a_quicker_form_that_differs_is_left_out_and_the_adapter_still_starts_at_zero(monkeypatch):
    model, log = samples.model("llama"), []
    lora.add(model, LoraSettings(), [])
    monkeypatch.setattr(adapters, "lean_linear", lambda layer, x: layer.base_layer(x))
    assert fast_paths.tune(model, 40, log.append).paths == replace(EVERY_PATH, forms=False, trimmed=False)
    assert ["keeps its own" in line for line in log] == [True]
    assert not any("forward" in vars(each) for each in model.modules())
    assert not any(each.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neo"])
@torch.no_grad()
def test_packed_token_losses_and_hits_are_those_of_the_documents_alone(family):
    reference = samples.model(family, initializer_range=0.3)  # Large weights, so that a leak would show.
    wrapped, docs = tuned(reference), documents(17, 12, 9, 30, 5)
    docs[0].tokens[-1] = alone(reference, docs[0]).logits[0, -2].argmax()
    batch, docs = batch_of(docs, wrapped.paths)
    assert batch.input_ids.shape == ((1, 73) if wrapped.paths.flat else (2, 39))
    logits = torch.cat([alone(reference, each).logits[0, :-1][each.mask[1:]] for each in docs])
    losses, hits = wrapped(batch)
    expected = functional.cross_entropy(logits, batch.target_ids, reduction="none")
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-5)
    assert hits.any() and torch.equal(hits, logits.argmax(1) == batch.target_ids)


def test_a_target_whose_probability_underflows_has_its_true_loss():
    losses, _ = loss.to_gradient(torch.tensor([[200.0, -100.0, 0.0]]), 3, None, torch.tensor([[1]]))
    assert losses.item() == 300


def test_no_tensor_holds_all_the_logits():
    wrapped, (batch, _) = tuned(samples.model("gpt2")), batch_of(documents(40, 40, 40))
    with torch.profiler.profile(record_shapes=True) as profile:
        wrapped(batch)[0].backward()
    shapes = {tuple(shape) for event in events_of(profile) for shape in event.shapes() if shape[-1:] == [400]}
    assert max(np.prod(shape) for shape in shapes - {(32, 400)}) == 7 * 400  # (32, 400) is the layer's own weight.


def test_an_idle_ranks_batch_gives_every_weight_a_zero_gradient():
    wrapped = tuned(samples.model("llama"))
    wrapped(collate([], [], flat=True))[0].backward()
    assert all(each.grad is not None and not each.grad.any() for each in wrapped.parameters())


@pytest.mark.parametrize("adapted", [False, True])
def test_bf16_stays_close_to_fp32(adapted):
    model = samples.model("llama")
    if adapted:
        lora.add(model, LoraSettings(), [])
    wrapped, inputs, results = tuned(model), batch_of(documents(31, 17, 12))[0], []
    for mixed in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            total = wrapped(inputs)[0]
        gradients = torch.autograd.grad(total, [each for each in wrapped.parameters() if each.requires_grad])
        results.append((total, torch.cat([each.flatten() for each in gradients])))
    (exact, exact_gradient), (rounded, rounded_gradient) = results
    assert 0 < abs(rounded / exact - 1) < 1e-3
    assert (rounded_gradient - exact_gradient).norm() < 0.02 * exact_gradient.norm()


def test_recomputed_blocks_draw_the_same_dropout():
    gradients = []
    for recomputes in (False, True):
        wrapped = tuned(samples.model("gpt2")).train()
        if recomputes:
            recompute(wrapped.model)
        torch.manual_seed(0)
        total = wrapped(batch_of(documents(31, 9, 5))[0])[0]
        gradients.append(torch.autograd.grad(total, list(wrapped.parameters())))
    torch.testing.assert_close(*gradients)


def test_sampling_uses_the_models_own_attention():
    reference, options = samples.model("llama"), {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6}
    assert torch.equal(tuned(reference)(**options), reference.generate(**options))


def test_in_fp16_many_targets_with_large_states_give_the_output_layer_its_gradient(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_ELEMENTS, "cpu", 1000 * 16)
    head, targets = torch.nn.Linear(8, 16, bias=False), torch.full([1000], 3)
    hidden = torch.randn(1000, 8, generator=torch.Generator().manual_seed(0)).index_fill_(1, torch.tensor([0]), 200)
    torch.nn.init.zeros_(head.weight)
    [expected] = torch.autograd.grad(functional.cross_entropy(head(hidden), targets), head.weight)
    with torch.autocast("cpu", torch.float16):
        total, _ = loss.summed_loss(hidden, head, targets, torch.full([1000], 1e-3), loss.to_gradient)
    total.backward()
    torch.testing.assert_close(head.weight.grad, expected, rtol=2e-3, atol=1e-4)
