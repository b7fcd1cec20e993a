"""The memory estimate against the real peak of a run's tensors."""

from dataclasses import replace

import pytest
import torch

from lmloom.trainer import loop, strategies
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch.world import World
from lmloom.trainer.model import footprint
from lmloom.trainer.model.building import config_of
from lmloom.trainer.model.costs import Costs
from lmloom.trainer.model.footprint import measured_peak
from lmloom.trainer.model.loading import save_pretrained
from lmloom.trainer.settings import LoraSettings
from tests import samples
from tests.projects import Project
from tests.trainer import families
from tests.trainer.ranks import on_ranks, variant

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("footprint")]
exhaustive = pytest.mark.exhaustive
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {},
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "sliding_window": 64},
    "qwen3_moe": EXPERTS,
    "lfm2": {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False},
}
CHEAP = {("gpt2", False), ("llama", True), ("qwen3_moe", True)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two steps of four full rows, in micro-batches of two."""
    folder = tmp_path_factory.mktemp("footprint")
    save_pretrained(samples.model("gpt2", max_position_embeddings=1024), folder / "base")
    samples.tokenizer().save_pretrained(folder / "base")
    project = Project.create(folder / "project", folder / "base")
    samples.write_jsonl(project.root / "data.jsonl", [{"text": samples.sentences(n, 200)} for n in range(20)])
    project.set({"train.max_steps": 2, "train.global_batch_size": 4, "train.micro_batch_size": 2})
    project.set({"model.max_length": 128, "train.validation.max_rows": 2})
    return variant(project.stages("tokenize"), "run", {})[1]


def with_model(job, folder, family, *, lora, width=64, layers=5, vocab_size=2000, model=None, **train):
    """The job on a random model, of such sizes that weights, optimizer, activations and logits each matter."""
    sizes = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "vocab_size": vocab_size,
        "max_position_embeddings": 128,
    }
    own = FAMILIES[family] if family in FAMILIES else dict(families.FAMILIES[family])
    if "layer_types" in own:
        own["layer_types"] = (own["layer_types"] * layers)[:layers]
    if family != "gpt2":
        sizes |= {"intermediate_size": 3 * width, "moe_intermediate_size": width}
    save_pretrained(samples.model(family, **sizes | own), folder / "base")
    settings = replace(job.start.model, dropout=None, lora=LoraSettings() if lora else None, **model or {})
    (folder / "checkpoints").mkdir()
    start = replace(job.start, base_folder=folder / "base", model=settings)
    return replace(job, start=start, train=replace(job.train, **train), checkpoints=folder / "checkpoints")


def run_and_peak(job):
    """The peak is that of loading, training and validating. A checkpoint's copies are not counted."""
    with measured_peak(torch.device("cpu")) as peak:
        run = loop._Run(job)
        run.saver.save = lambda *_, **__: None
        run.train()
    return run, peak.bytes


def estimate_and_peak(job):
    run, peak = run_and_peak(job)
    costs = Costs.of(job.start, run.job.train, run.tokens, run.world.size)
    costs._rough_step_bytes = None  # Only the simulated step may answer.
    estimate = costs.tensor_bytes()
    print(f"estimate {estimate / 1e6:.1f} MB, measured {peak / 1e6:.1f} MB, {estimate / peak - 1:+.1%}")
    return estimate, peak


@pytest.mark.parametrize(
    ("family", "lora", "sizes"),
    [
        pytest.param(family, lora, sizes, id=f"{family}-{'lora' if lora else 'full'}-{name}", marks=marks)
        for family in FAMILIES
        for lora in (False, True)
        for name, sizes, marks in [
            ("small", {}, [] if (family, lora) in CHEAP else [exhaustive]),
            ("large", {"width": 256, "layers": 8, "vocab_size": 16_000}, [exhaustive]),
        ]
    ],
)
def test_the_estimate_is_within_15_percent_of_the_measured_peak(job, tmp_path, family, lora, sizes):
    estimate, peak = estimate_and_peak(with_model(job, tmp_path, family, lora=lora, **sizes))
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"lora": True, "gradient_checkpointing": True}, id="recomputed"),
        pytest.param({"lora": False, "micro_batch_size": 4}, id="no-accumulation", marks=exhaustive),
        pytest.param({"lora": False, "precision": "bf16"}, id="bf16", marks=exhaustive),
        pytest.param({"lora": True, "precision": "bf16"}, id="bf16-lora", marks=exhaustive),
        pytest.param({"lora": True, "model": {"quantize": "4bit"}, "width": 256}, id="4bit", marks=exhaustive),
        pytest.param({"lora": True, "model": {"quantize": "8bit"}, "width": 256}, id="8bit", marks=exhaustive),
    ],
)
def test_the_estimate_follows_the_settings(job, tmp_path, changes):
    estimate, peak = estimate_and_peak(with_model(job, tmp_path, "llama", **changes))
    assert estimate == pytest.approx(peak, rel=0.15)


@exhaustive
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_next"])
def test_the_estimate_holds_for_further_families(job, tmp_path, family):
    estimate, peak = estimate_and_peak(with_model(job, tmp_path, family, lora=True))
    assert estimate == pytest.approx(peak, rel=0.15)


def test_full_logits_are_counted(job, tmp_path):
    """An output layer that is trained beside an adapter is more than a matmul, so the loss is not chunked."""
    job = with_model(job, tmp_path, "llama", lora=True, vocab_size=8000, layers=2)
    job.start.model.lora.modules_to_save = ["lm_head"]
    estimate, peak = estimate_and_peak(job)
    assert peak > 3 * 4 * 256 * 8000
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.fixture
def ddp_alone(monkeypatch):
    """DDP on one rank has the same buckets as on many, and needs no further process."""
    monkeypatch.setattr(strategies, "Single", strategies.Ddp)
    World().connect()
    yield
    torch.distributed.destroy_process_group()


def test_under_ddp_with_accumulation_gradients_are_held_once(job, tmp_path, ddp_alone):
    """With few activations, the peak is the weights, two moments and the gradients."""
    lean = {"vocab_size": 400, "micro_batch_size": 1, "global_batch_size": 2, "gradient_checkpointing": True}
    run, peak = run_and_peak(with_model(job, tmp_path, "llama", lora=False, width=256, **lean))
    assert run.strategy.name == "ddp"
    assert 4 < peak / sum(each.nbytes for each in run.strategy.weights.values()) < 4.5


def test_under_ddp_a_weight_that_a_step_does_not_use_is_not_updated(job, tmp_path, ddp_alone):
    run = loop._Run(with_model(job, tmp_path, "llama", lora=False, layers=2))
    steps = run.loader.steps(1, 2)
    run._step(1, next(steps))
    run.strategy.model.module.model.model.layers[0].mlp.forward = torch.zeros_like
    run._step(2, next(steps))
    updates = run.strategy.counters()["updates"]
    assert updates == {name: 1 if ".0.mlp." in name or ".0.post_" in name else 2 for name in updates}


@exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
def test_the_estimate_follows_the_strategy(job, tmp_path, strategy):
    job = with_model(job, tmp_path, "llama", lora=False, width=256, strategy=strategy, micro_batch_size=1)
    ((estimate, peak),) = on_ranks(2, [(estimate_and_peak, job)])
    print(f"{estimate / peak - 1:+.1%}")
    assert estimate == pytest.approx(peak, rel=0.15)


def test_a_model_that_cannot_be_simulated_gets_a_generous_figure(job, monkeypatch):
    tokens = Tokens.open(job.tokens)
    costs = Costs(config_of(job.start, tokens), job.start.model, job.train, 1, 128, 128)
    simulated = costs.tensor_bytes()
    monkeypatch.setattr(footprint, "skeleton", None)
    assert simulated < costs.changed(_fake_models={}).tensor_bytes() < 5 * simulated


def test_the_measured_peak_is_that_of_the_tensors_that_live_at_one_time_without_mapped_files(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100_000))
    with measured_peak(torch.device("cpu")) as peak:
        mapped = torch.UntypedStorage.from_file(str(tmp_path / "file"), nbytes=100_000)
        kept = torch.empty(1000, dtype=torch.uint8)
        torch.empty(5000, dtype=torch.uint8)
        torch.empty(3000, dtype=torch.uint8)
    assert (peak.bytes, len(mapped)) == (len(kept) + 5000, 100_000)
