"""Scoring on one rank and on several."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from lmloom.base.errors import OutOfMemory, UserError
from lmloom.base.events import Events
from lmloom.trainer.inference import placing
from lmloom.trainer.inference.answer import Request, answer
from lmloom.trainer.inference.sample import sampling
from lmloom.trainer.inference.score import scoring
from lmloom.trainer.launch import devices
from lmloom.trainer.launch.world import World
from tests import samples
from tests.trainer.ranks import in_this_process, launched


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
@pytest.mark.preloaded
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


@pytest.fixture
def narrow(llama, tmp_path):
    """A model of eight blocks in bf16."""
    config = AutoConfig.from_pretrained(llama, num_hidden_layers=8, hidden_size=128, intermediate_size=512)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    return tmp_path


def scores_and_answers(folder, batch_size="auto"):
    events, tokens = Events("test", [].append), np.random.default_rng(0).integers(4, 400, 90)
    with scoring(folder, "fp32", 16, batch_size, events) as scorer:
        scores = scorer.score(samples.shard([samples.Document(tokens, np.ones(90, bool))]), 16, 8)
    requests = [Request([5, 6, each], 2) for each in range(7, 11)]
    return scores.loss.item(), scores.hits.item(), answer(folder, requests, 16, "fp32", batch_size, events)


@pytest.mark.slow
def test_a_model_with_no_room_in_fp32_is_widened_a_block_at_a_time_and_scores_the_same(narrow, monkeypatch):
    """As on a small GPU, some blocks wait on the device, and the others in their files."""
    expected, widened, forward = scores_and_answers(narrow), [], LlamaDecoderLayer.forward

    def count_widened(block, *args, **more):
        layers = [each for each in met if each.mlp.up_proj.weight.dtype == torch.float32]
        widened.append(len({each for each in (*layers, block) if not each.mlp.up_proj.weight.is_meta}))
        met.add(block)
        return forward(block, *args, **more)

    met = set()
    monkeypatch.setattr(LlamaDecoderLayer, "forward", count_widened)
    monkeypatch.setattr(placing, "_CPU_SHARE", 0)
    monkeypatch.setattr(placing, "_resident", lambda waiting, *_: waiting[:3])
    assert scores_and_answers(narrow) == expected
    assert set(widened) == {1}
    with sampling(narrow) as sample:
        assert len(sample([5, 6], 3, 0, 0)) == 3


def test_a_gpu_keeps_the_blocks_that_it_has_room_for():
    blocks = [torch.nn.Linear(100, 100, bias=False, dtype=torch.bfloat16) for _ in range(6)]
    kept = [len(placing._resident(blocks, torch.device("cuda", 0), room)) for room in (-1, 85_000, 1e6)]
    assert kept == [0, 3, 6]  # Accelerate leaves room for one block that comes and goes.


@pytest.mark.slow
def test_batches_shrink_until_they_fit_unless_the_user_has_set_their_size(llama, monkeypatch):
    (loss, *expected), forward = scores_and_answers(llama), LlamaDecoderLayer.forward

    def hold_little(block, hidden, *args, **more):
        if len(hidden) > 3 or hidden.shape[:2].numel() > 40:
            raise torch.OutOfMemoryError
        return forward(block, hidden, *args, **more)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", hold_little)
    assert scores_and_answers(llama) == (pytest.approx(loss, rel=1e-6), *expected)
    with pytest.raises(torch.OutOfMemoryError):
        scores_and_answers(llama, 4)


def test_on_a_recent_gpu_every_model_is_scored_in_tf32_and_the_protocol_says_so(project, in_process, monkeypatch):
    before = project.set({"train.max_steps": 1}).stages("evaluate").metrics("evaluate")
    monkeypatch.setattr(devices, "has_tf32", lambda: True)
    after = project.stages("evaluate").metrics("evaluate")
    used = [each["protocol"]["precision"] for each in (before, before["base"], after, after["base"])]
    assert used == ["fp32", "fp32", "tf32", "tf32"]
    assert torch.get_float32_matmul_precision() == "highest"


def test_scoring_that_is_killed_for_its_memory_goes_on_with_one_row(project, in_process, monkeypatch):
    def launcher(workload, events):
        if events.stage == "evaluate" and workload.work.args[-1].settings.batch_size != 1:
            raise OutOfMemory("evaluate: the system killed a process for lack of memory.")
        return in_this_process(workload, events)

    monkeypatch.setattr("lmloom.trainer.launch.local.launch", launcher)
    assert project.set({"train.max_steps": 1}).stages("evaluate").metrics("evaluate")["perplexity"] > 1
    assert "Going on with evaluate.batch_size 1" in project.warnings()
    with pytest.raises(UserError, match=r"set evaluate\.batch_size to `auto`"):
        project.set({"evaluate": {"batch_size": 4, "max_length": 8}}).stages("evaluate")
