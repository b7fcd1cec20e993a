"""Each family's fast paths, held against plain transformers on one document at a time."""

import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from lmloom.stored.checkpoints import UNRECORDED, Rules
from lmloom.trainer.data.dividing import Divider
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.kernels import attention, balancing, fast_paths, loss, mixers, probing
from lmloom.trainer.kernels.documents import Documents
from lmloom.trainer.model import lora
from lmloom.trainer.model.building import blocks
from lmloom.trainer.model.preparing import recompute
from lmloom.trainer.settings import LoraSettings
from tests import samples
from tests.trainer import families
from tests.trainer.ranks import on_ranks, train_and_record, variant
from tests.trainer.test_fast_paths import alone, assert_same_loss_and_gradients, documents
from tests.trainer.trees import random_trees

pytestmark = pytest.mark.slow
DOCUMENTS = documents(31, 29, 17, 12, 9, 5, 2)
EVERY_PATH = ["forms", "chunked", "packed", "flat"]


@pytest.fixture(autouse=True)
def small_chunks_and_tiles(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_ELEMENTS, "cpu", 20 * 400)
    monkeypatch.setattr(Documents, "BLOCK", 16)
    monkeypatch.setitem(attention._TILE, "cpu", 12)


def tuned(model, **options):
    return fast_paths.tune(copy.deepcopy(model), 40, print, **options)


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def our_step(wrapped, ranks=1, micro_batch_size=9, documents=DOCUMENTS, shared=False):
    """The loss and the gradient of a step, summed over what each rank would compute."""
    shards, total = [samples.shard(documents)], 0.0
    rows = Rows(cut(shards, 40), 40, packed=wrapped.paths.packed)
    wrapped.train().zero_grad()
    divider = Divider(shards, wrapped.paths.layout._replace(shared=shared), 40)
    division = divider.divide(list(rows), ranks, micro_batch_size)
    for rank in range(ranks):
        for batch in divider.batches(division, rank):
            part, _ = wrapped(replace(batch, target_weights=batch.target_weights / shards[0].mask.sum()))
            part.backward()
            total += part.item()
    return total, gradient(wrapped)


def their_step(model, documents=DOCUMENTS, *, balanced):
    """The same from transformers. The gradient includes the balancing loss, and the reported loss does not."""
    model.zero_grad()
    if balanced:
        model.config.output_router_logits = True
    total = 0.0
    for document in documents:
        output, share = alone(model, document), document.mask.sum() / sum(each.mask.sum() for each in documents)
        (output.loss * share).backward()
        total += share * (output.loss - (0.5 * output.aux_loss if balanced else 0)).item()
    return total, gradient(model)


@cache
def plain_step(family, *, balanced):
    """`their_step` for the family's model as it is built, which several tests are held against."""
    return their_step(families.model(family), balanced=balanced)


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=2e-6)
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_gets_every_path_and_the_loss_and_gradient_of_transformers(family):
    reference, balanced = families.model(family), family in families.BALANCED
    wrapped, head_calls, shapes = tuned(reference), [], []
    shared, is_dense = family not in families.HYBRIDS, not balancing.experts_per_token(reference.config)
    sharing = ["shared"] * shared + ["trimmed"] * (shared and is_dense)
    assert wrapped.paths.used() == EVERY_PATH + sharing + ["balanced"] * balanced
    assert ("shared" in wrapped.paths.left_out) != shared
    assert wrapped.paths == fast_paths.expected(reference, 40)
    wrapped.model.get_output_embeddings().register_forward_hook(lambda *_: head_calls.append(1))
    blocks(wrapped.model)[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))

    assert_same(our_step(wrapped), plain_step(family, balanced=balanced))
    assert not head_calls
    assert shapes == [(1, sum(len(each.tokens) for each in DOCUMENTS))]
    windows = {kind.window for kind in wrapped.documents.kinds}
    assert windows or family == "mamba"
    assert (8 in windows) == ("sliding_window" in families.FAMILIES[family])
    assert ("stacks" in vars(wrapped.documents)) == (family in families.HYBRIDS)

    if shared:
        trees = random_trees(1, longest=40)
        assert_same(our_step(wrapped, 1, 9, trees, shared=True), their_step(reference, trees, balanced=balanced))
        assert wrapped.documents.is_tree


@pytest.mark.parametrize("seed", range(12))
def test_random_trees_get_the_loss_and_gradient_of_each_document_alone(seed):
    reference, trees = families.model(("qwen3", "mistral", "gemma2")[seed % 3]), random_trees(seed, longest=40)
    if seed % 2:
        lora.add(reference, LoraSettings(), [])
        for weight in (each for name, each in reference.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
    wrapped = tuned(reference)
    if seed % 4 < 2:
        recompute(wrapped.model)
    ours = our_step(wrapped, 1 + seed // 6, 1 + seed % 5, trees, shared=True)
    assert_same(ours, their_step(reference, trees, balanced=False))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_the_balancing_loss_depends_on_no_layout_and_survives_gradient_checkpointing(family):
    reference = families.model(family)
    wrapped, padded, unbalanced = tuned(reference), tuned(reference), plain_step(family, balanced=False)
    expected = plain_step(family, balanced=True)
    assert (expected[1] - unbalanced[1]).norm() > 0.01 * expected[1].norm()
    assert_same(our_step(wrapped, ranks=2, micro_batch_size=1), expected)  # One rank has an idle batch.
    recompute(wrapped.model)
    assert_same(our_step(wrapped), expected)
    padded.paths = replace(padded.paths, chunked=False, packed=False, flat=False)
    padded.config._attn_implementation = reference.config._attn_implementation
    assert_same(our_step(padded), expected)


def test_a_mixture_under_lora_is_balanced_through_its_adapters():
    reference = families.model("qwen3_moe")
    lora.add(reference, LoraSettings(dropout=0.0, target_modules=["q_proj", "v_proj"]), [])
    assert_same(our_step(tuned(reference)), their_step(reference, balanced=True))


@pytest.mark.parametrize(
    ("family", "paths"),
    [
        ("qwen3_moe", EVERY_PATH),
        ("mistral", ["forms", "chunked", "packed"]),
        ("granite", ["forms", "packed", "flat"]),
        ("gemma2", ["forms", "packed"]),
        ("lfm2", ["forms", "chunked"]),
    ],
)
def test_a_run_of_an_earlier_release_keeps_its_paths_and_its_loss(family, paths):
    wrapped = tuned(families.model(family), rules=Rules(**UNRECORDED))
    assert wrapped.paths.used() == paths
    assert_same(our_step(wrapped), plain_step(family, balanced=False))


def test_an_auxiliary_loss_with_an_unknown_formula_is_left_to_the_model(monkeypatch):
    monkeypatch.setattr(balancing, "summed", lambda *_: torch.tensor(1.0))
    reference = families.model("mixtral", output_router_logits=True)
    wrapped = tuned(reference)
    assert wrapped.paths.auxiliary and "auxiliary loss" in wrapped.paths.left_out["chunked"]
    ours, theirs = assert_same_loss_and_gradients(wrapped, reference, [31])
    assert theirs - ours == pytest.approx(0.5 * alone(reference, documents(31)[0]).aux_loss.item(), rel=1e-5)


def ignoring(name):
    def broken(*inputs, **options):
        return attention.attend(*inputs, **options | {name: None})

    return lambda patch: patch.setitem(attention.AttentionInterface._global_mapping, attention.NAME, broken)


@pytest.mark.parametrize(
    ("family", "damage", "lost"),
    [
        ("mistral", ignoring("sliding_window"), {"flat"}),
        ("gpt_oss", ignoring("s_aux"), {"flat"}),
        ("gemma2", ignoring("softcap"), {"flat"}),
        ("gemma2", lambda patch: patch.setattr(probing, "curve_of", lambda _: loss.STRAIGHT), {"chunked"}),
        ("lfm2", lambda patch: patch.setattr(mixers, "_by_document", plain_forward), {"flat", "packed"}),
        ("mixtral", lambda patch: patch.setattr(balancing, "experts_per_token", lambda _: 1), {"balanced"}),
    ],
)
def test_a_path_that_is_wrong_fails_its_proof_and_only_that_path_is_left_out(family, damage, lost, monkeypatch):
    damage(monkeypatch)
    wrapped = tuned(families.model(family))
    # In transformers 5.17, GPT-OSS's own masks do not keep packed documents apart.
    assert set(wrapped.paths.left_out) - {"shared", "packed" if family == "gpt_oss" else ""} == lost
    assert wrapped.paths.shared == ("flat" not in lost)
    assert_same(our_step(wrapped), plain_step(family, balanced=wrapped.paths.balanced))


def plain_forward(module, *inputs, **options):
    return type(module).forward(module, *inputs, **options)


def test_an_output_layer_that_does_more_than_scale_and_cap_keeps_its_full_logits():
    model = families.model("qwen3")
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.clamp(max=50)))
    assert set(fast_paths.tune(model, 40, print).paths.left_out) == {"chunked"}


def test_the_proof_takes_two_passes_widens_one_block_at_a_time_and_leaves_the_weights_where_they_were():
    model, wide = families.model("gpt_oss", num_hidden_layers=3, layer_types=None).bfloat16(), []
    places, layers = [each.data_ptr() for each in model.parameters()], blocks(model)
    layers[1].mlp.register_forward_pre_hook(
        lambda *_: wide.append([next(each.parameters()).dtype == torch.float32 for each in layers])
    )
    assert not fast_paths.tune(model, 40, print).paths.left_out
    assert wide == [[False, True, False]] * 2
    assert [each.data_ptr() for each in model.parameters()] == places
    assert model.config.sliding_window == layers[0].self_attn.sliding_window == 8


@pytest.mark.parametrize("family", ["gpt_oss", "lfm2"])
def test_sampling_after_a_step_uses_the_models_own_layers(family):
    reference, options = families.model(family), {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 10}
    wrapped = tuned(reference)
    our_step(wrapped)
    assert torch.equal(wrapped.eval()(**options), reference.generate(**options))


def test_a_hybrids_mixers_see_little_padding_in_few_calls():
    lengths = np.random.default_rng(0).lognormal(5, 1, 200).clip(2, 2048).astype(int).tolist()
    shapes, sources, places = Documents(lengths, torch.device("cpu")).stacks
    assert len(shapes) < 20 and len(sources) <= 1.125 * sum(lengths)
    assert torch.equal(sources[places], torch.arange(sum(lengths)))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("adapter", [None, {"dropout": 0.0}])
def test_a_hybrid_mixture_trains_alike_on_one_rank_and_on_two_under_each_strategy(adapter, project, tmp_path):
    project.set({"model.base": str(families.save("qwen3_next", tmp_path / "base")), "model.lora": adapter})
    project.set({"train": {"max_steps": 3, "global_batch_size": 5, "micro_batch_size": 2}})
    strategies = {
        "ddp": {},
        "fsdp": {"train.strategy": "fsdp", "train.gradient_checkpointing": True},
        "zero3": {"train.strategy": "deepspeed", "train.deepspeed": {"stage": 3}},
    }
    expected = project.stages("train").steps()
    runs = [variant(project, name, settings) for name, settings in strategies.items()]
    on_ranks(2, [(train_and_record, job) for _, job in runs])
    for run, _ in runs:
        assert run.steps() == [pytest.approx(row, rel=1e-4) for row in expected]


def test_llama_4_gets_no_flat_batch_in_which_a_later_document_would_have_larger_queries():
    sizes = {"head_dim": 16, "intermediate_size_mlp": 32, "moe_layers": [], "no_rope_layers": [1, 0]}
    reference = samples.model("llama4_text", **sizes, initializer_range=0.1, floor_scale=48, attn_scale=1.0)
    assert_same(our_step(tuned(reference)), their_step(reference, balanced=False))
