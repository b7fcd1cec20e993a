import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention, varlen

from lmloom.trainer.data.batches import collate_tree
from lmloom.trainer.data.packing import cut
from lmloom.trainer.data.prefixes import Trie
from lmloom.trainer.kernels import attention, cpu, fast_paths, gpu_attention, gpu_paths, guarded
from tests import samples
from tests.trainer import families
from tests.trainer.trees import random_trees, tree_and_ancestors

CPU = torch.device("cpu")


def by_the_book(q, k, v, lengths, kept=1.0):
    """(1, heads, tokens, width) in, with the whole masked square."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    owners = torch.repeat_interleave(torch.tensor(lengths))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~(owners[:, None] == owners).tril(), -torch.inf)
    return ((scores.softmax(-1) * kept) @ v).transpose(1, 2)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("lengths", [[300], [129, 128, 1, 60, 50, 30], [1]])
def test_attention_and_its_gradients_match_the_masked_square_with_the_same_draws(lengths, rate, monkeypatch):
    torch.manual_seed(0)
    total, draws = sum(lengths), []
    inputs = [torch.randn(1, heads, total, 8, requires_grad=True) for heads in (4, 2, 2)]
    monkeypatch.setattr(cpu, "draw", lambda *given, draw=cpu.draw: draws.append(draw(*given)) or draws[-1])
    ours, _ = attention.attend(None, *inputs, None, documents=attention.Documents(lengths, CPU), dropout=rate)

    kept, end = torch.ones(4, total, total), 0
    for block, factor in draws:  # Each is some queries by the keys of their group up to the last of them.
        end += block.shape[1]
        kept[:, end - block.shape[1] : end, end - block.shape[2] : end] = block * factor
    assert end == (total if rate else 0)
    theirs, direction = by_the_book(*inputs, lengths, kept), torch.randn_like(ours)
    results = [(each, *torch.autograd.grad(each, inputs, direction)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_attention_in_a_random_tree_sees_each_ancestor_in_its_window_and_nothing_else(seed, lean):
    batch, seen = tree_and_ancestors(random_trees(seed, longest=500), window := (None, None, 150)[seed % 3])
    documents = attention.Documents(batch.lengths, CPU, batch.depths, lean=lean)
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(seen), 8, requires_grad=True) for heads in (4, 2, 2)]
    ours, _ = attention.attend(None, *inputs, None, documents=documents, sliding_window=window)
    theirs = functional.scaled_dot_product_attention(*inputs, seen, enable_gqa=True).transpose(1, 2)
    direction = torch.randn_like(ours)
    results = [(each, *torch.autograd.grad(each, inputs, direction)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    blocks, places = documents.block_mask(window), torch.arange(len(seen))
    assert torch.equal(blocks.mask_mod(0, 0, places[:, None], places), seen)
    listed, needed = blocks.to_dense().float(), functional.max_pool2d(seen[None, None].float(), 128, ceil_mode=True)
    assert (listed >= needed).all() and (window or torch.equal(listed, needed))


def test_two_branches_whose_positions_could_be_one_documents_do_not_see_each_other():
    """The last position is 14 and the branches have 15 tokens, as if they were one document."""
    inputs = [torch.randn(1, 2, 215, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]
    seen = torch.ones(215, 215, dtype=torch.bool).tril()
    seen[200:210, 10:200] = seen[210:, 10:210] = False
    ours, _ = attention.attend(None, *inputs, None, documents=attention.Documents([200, 10, 5], CPU, [0, 10, 10]))
    torch.testing.assert_close(ours, functional.scaled_dot_product_attention(*inputs, seen).transpose(1, 2))


def test_the_work_of_attention_follows_the_tree_and_not_its_square():
    lengths, depths = [500, *[20] * 400] * 3, [0, *[480] * 400] * 3
    tiles = attention.Documents(lengths, CPU, depths).tiles(None, 128)
    keys = torch.arange(sum(lengths))
    scores = sum(len(keys[tile.rows]) * len(keys[tile.keys]) for tile in tiles)
    needed = sum(length * (depth + (length + 1) / 2) for length, depth in zip(lengths, depths, strict=True))
    assert needed <= scores < 1.3 * needed < sum(lengths) ** 2 / 30


@pytest.mark.parametrize("rate", [0.05, 0.1, 0.9])
def test_dropout_drops_its_share_keeps_the_mean_and_follows_torchs_seed(rate):
    layer, ones = nn.Dropout(rate), torch.ones(999, 1001)
    torch.manual_seed(0)
    first, second = cpu.dropout(layer, ones), cpu.dropout(layer, ones)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=2e-3)
    assert first.mean() == pytest.approx(1, abs=0.015)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(rate**2, abs=2e-3)
    torch.manual_seed(0)
    assert torch.equal(cpu.dropout(layer, ones), first)
    assert torch.equal(cpu.dropout(layer.eval(), ones), ones)


def documented_kernel(q, k, v, starts, key_starts, longest, longest_key, *, scale, window_size, enable_gqa=False):
    """What the documentation of `varlen_attn` promises and its kernel demands, since it has no kernel for the CPU."""
    lengths, (left, right) = starts.diff().tolist(), window_size
    assert starts.dtype == torch.int32 and torch.equal(starts, key_starts) and longest == longest_key == max(lengths)
    assert q.shape[2] == k.shape[2] == v.shape[2] and q.shape[2] % 8 == 0
    assert enable_gqa or q.shape == k.shape
    owners = torch.repeat_interleave(torch.tensor(lengths))
    seen = (owners[:, None] == owners).tril(len(q) if right < 0 else right).triu(-len(q) if left < 0 else -left)
    heads = (each.transpose(0, 1) for each in (q, k, v))
    return functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True).transpose(0, 1)


def kernel_of_torch_2_11(*inputs, scale, window_size):
    return documented_kernel(*inputs, scale=scale, window_size=window_size)


def kernel_with_window(window):
    return lambda *inputs, scale, window_size: documented_kernel(*inputs, scale=scale, window_size=window)


def tried(family, log):
    """Tries the one kernel, checks that a step's loss and gradient have not changed, and returns the model."""
    model = families.model(family) if family in families.FAMILIES else samples.model(family)
    wrapped = fast_paths.tune(model, 64, print)
    batch = fast_paths.probe_batch(fast_paths.probe_documents(wrapped, 19), 1)

    def step():
        total = wrapped(batch)[0]
        return total, *torch.autograd.grad(total, list(wrapped.parameters()))

    expected = step()
    gpu_paths.try_one_kernel(wrapped, CPU, torch.float32, log.append)
    torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-4)
    assert (not wrapped.documents._tiles) == wrapped.paths.one_kernel
    assert log == list(filter(None, [wrapped.paths.left_out.get("one_kernel")]))
    return wrapped


@pytest.mark.parametrize(
    ("family", "kernel", "said"),
    [
        ("llama", documented_kernel, None),
        ("llama", kernel_with_window((-1, -1)), "another result"),
        ("llama", varlen.varlen_attn, "FlashAttention is not used"),
        ("gpt2", documented_kernel, "has no dropout"),
        ("mistral", kernel_of_torch_2_11, None),
        ("mistral", kernel_with_window((-1, 0)), "another result"),
    ],
)
def test_one_kernel_for_a_batch_is_used_only_where_it_runs_and_is_right(family, kernel, said, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    log = []
    assert (tried(family, log).paths.one_kernel, [said in line for line in log]) == (not said, [True] if said else [])


@pytest.mark.slow
def test_the_kernel_is_proven_on_the_models_own_heads(monkeypatch):
    shapes = []

    def kernel(q, k, v, *inputs, **options):
        shapes.append([tuple(each.shape[1:]) for each in (q, k, v)])
        return documented_kernel(q, k, v, *inputs, **options)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    paths = tried("deepseek_v3", []).paths
    assert paths.one_kernel and [(kind.width, kind.value_width) for kind in paths.attention] == [(24, 16)]
    assert shapes == [[(2, 24)] * 3] * 3  # The proof, and then two layers.


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """FlexAttention's own reference computes, whose backward pass torch otherwise refuses on a CPU."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(guarded, "BACKEND", "eager")
    gpu_attention.flex.cache_clear()
    yield
    gpu_attention.flex.cache_clear()
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.usefixtures("flex_on_cpu")
@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("gemma2", marks=pytest.mark.exhaustive)])
def test_sinks_and_soft_caps_take_flex_attention(family):
    assert tried(family, []).paths.one_kernel


@pytest.mark.slow
@pytest.mark.usefixtures("flex_on_cpu")
def test_a_tree_takes_flex_attention_once_that_is_proven():
    wrapped, shards = (
        fast_paths.tune(families.model("mistral"), 40, print),
        [samples.shard(random_trees(0, longest=40))],
    )
    batch = collate_tree(shards, Trie.of(shards, cut(shards, 40)))

    def result():
        total = wrapped(batch)[0]
        return total, *torch.autograd.grad(total, list(wrapped.parameters()))

    by_tile = result()
    gpu_paths.try_one_kernel(wrapped, CPU, torch.float32, pytest.fail, trees=True)
    torch.testing.assert_close(result(), by_tile, rtol=1e-3, atol=1e-4)
    assert wrapped.paths.tree_kernel and wrapped.documents.one_kernel


@pytest.mark.parametrize("window", [None, 1, 129, 200])
def test_the_block_mask_lists_each_block_that_a_query_sees_and_no_other(window):
    lengths = [5, 400, 128, 1, 106, 300]
    mask, places = attention.Documents(lengths, CPU).block_mask(window), torch.arange(sum(lengths))
    owners = torch.repeat_interleave(torch.tensor(lengths))
    seen = (owners[:, None] == owners).tril().triu(1 - (window or 999))
    assert torch.equal(mask.mask_mod(0, 0, places[:, None], places), seen)
    needed = functional.max_pool2d(seen[None, None].float(), 128, ceil_mode=True)
    assert torch.equal(mask.to_dense().float(), needed)
