"""A large model is loaded, merged and written from mapped files, to the same weights as a small model."""

import json
import shutil
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from lmloom.base import locks
from lmloom.base.errors import UserError
from lmloom.trainer.export.exporters import merge
from lmloom.trainer.job import Start
from lmloom.trainer.launch.devices import trim_heap
from lmloom.trainer.model import lora, offloading, pages
from lmloom.trainer.model.loading import load_pretrained, save_pretrained
from lmloom.trainer.settings import LoraSettings, ModelSettings
from tests import samples
from tests.trainer import families

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def mapped_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(int(status.partition(kind)[2].split()[0]) for kind in ("RssFile:", "RssShmem:"))


@only_on_linux
def test_only_unchanged_pages_of_a_file_are_given_back(tmp_path):
    own = torch.arange(4e6)
    save_file({"kept": own, "changed": own.clone()}, tmp_path / "file")
    weights = load_file(tmp_path / "file")
    weights["changed"][2_000_000] = -1
    assert torch.equal(weights["kept"], own)
    before = mapped_bytes()
    for each in (*weights.values(), own):
        pages.give_back(each)
    assert before - mapped_bytes() > 0.8 * own.nbytes
    assert torch.equal(weights["kept"], torch.arange(4e6))
    assert torch.equal(own, torch.arange(4e6))
    assert weights["changed"][2_000_000] == -1


def treat_as_large(monkeypatch):
    monkeypatch.setattr(pages, "LARGE_MODEL", 0)
    monkeypatch.setattr(pages, "_LARGE_WEIGHT", 4096)
    monkeypatch.setattr(offloading, "_SHARD_BYTES", 20_000)


def stored(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[] if each in ("mixtral", "deepseek_v3") else pytest.mark.exhaustive)
        for each in families.FAMILIES
    ],
)
def test_a_large_model_is_loaded_and_saved_as_transformers_does_with_a_small_one(tmp_path, monkeypatch, family):
    families.model(family, tie_word_embeddings=family == "mixtral").bfloat16().save_pretrained(tmp_path / "base")
    small, ids = load_pretrained(tmp_path / "base"), torch.arange(9)[None]
    small.save_pretrained(tmp_path / "small")
    treat_as_large(monkeypatch)
    (scratch := tmp_path / "scratch").mkdir()
    large = load_pretrained(tmp_path / "base", scratch=scratch)

    assert_equal(large.named_parameters(), small.named_parameters())
    assert_equal(large.named_buffers(), small.named_buffers())
    assert torch.equal(large(ids).logits, small(ids).logits)
    assert not any(vars(each).keys() & {"forward", "_hf_hook", "hf_device_map"} for each in large.modules())
    in_memory = [each.nbytes for each in large.parameters() if each.untyped_storage().resizable()]
    assert (max(in_memory, default=0) <= 4096, list(scratch.iterdir())) == (True, [])

    save_pretrained(large, tmp_path / "large")
    assert_equal(stored(tmp_path / "large"), stored(tmp_path / "small"))
    index = json.loads((tmp_path / "large" / "model.safetensors.index.json").read_text())["weight_map"]
    assert all(name in load_file(tmp_path / "large" / index[name]) for name in stored(tmp_path / "small"))


def test_a_large_models_misshapen_matrix_is_refused(tmp_path, monkeypatch):
    model = samples.model("llama")
    model.config.intermediate_size = 48
    model.save_pretrained(tmp_path)
    treat_as_large(monkeypatch)
    with pytest.raises(UserError, match=r"does not load.*shape"):
        load_pretrained(tmp_path, scratch=tmp_path)


def test_what_a_killed_process_had_converted_is_removed_by_the_next(llama, tmp_path, monkeypatch):
    for name in ("dead", "alive"):
        (folder := tmp_path / f"{offloading._PREFIX}{name}").mkdir()
        (folder / "experts.safetensors").touch()
    treat_as_large(monkeypatch)
    with locks.locked(folder / "lock"):
        load_pretrained(llama, scratch=tmp_path)
    assert list(tmp_path.glob(".lmloom*")) == [folder]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"model.lora": {}, "train.learning_rate": 0.03}, torch.bfloat16),
        ({"model.lora": {}, "train.learning_rate": 1e-4}, torch.float32),
        pytest.param(
            {"model.lora": {}, "model.quantize": "4bit", "train.learning_rate": 0.03},
            torch.bfloat16,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({}, torch.bfloat16, marks=pytest.mark.exhaustive),
    ],
    ids=["merged", "widened", "quantized", "full"],
)
def test_a_large_models_export_has_the_same_weights(project, monkeypatch, settings, dtype):
    samples.model("mixtral", num_local_experts=4).bfloat16().save_pretrained(project.root / "base")
    samples.tokenizer().save_pretrained(project.root / "base")
    project.set({"model.base": "base", "train.max_steps": 2, "train.validation.max_rows": 2} | settings)
    project.stages("train")
    shutil.copytree(project.artifacts / "model", small := project.root / "small")
    assert {each.dtype for each in stored(small).values()} == {dtype}
    treat_as_large(monkeypatch)
    large = project.stages("train").artifacts / "model"
    assert len(list(large.glob("*.safetensors"))) > 1
    assert_equal(stored(large), stored(small))
    assert (large / "config.json").read_text() == (small / "config.json").read_text()


def growth_during(work, *, with_files):
    """How far this process's memory rises, with or without the pages of mapped files."""

    def memory():
        now = process.memory_info()
        return now.rss - (0 if with_files else now.shared)

    trim_heap()
    process, done = psutil.Process(), threading.Event()
    seen = [memory()]

    def watch():
        while not done.wait(0.002):
            seen.append(memory())

    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        done.set()
    return max(seen) - seen[0]


@only_on_linux
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_merge_holds_a_small_share_of_a_large_model(tmp_path, monkeypatch, family, in_fp32):
    experts = {"num_local_experts": 2, "intermediate_size": 2048} if family == "mixtral" else {}
    shape = {"hidden_size": 512, "num_hidden_layers": 32, "intermediate_size": 4096} | experts
    model = samples.model(family, **shape).bfloat16()
    size = pages.size_of(model) * (2 if in_fp32 else 1)
    model.save_pretrained(tmp_path / "base")
    settings = ModelSettings(base="base", lora=LoraSettings())
    start = Start(seed=0, model=settings, base_pin={"reference": "base", "sha256": ""})
    lora.save(lora.add(model, settings.lora, []), start, tmp_path / "adapter", in_fp32=in_fp32)
    model.generation_config.save_pretrained(tmp_path / "adapter")
    del model

    def share(name):
        # While transformers converts experts, it keeps their files mapped. The kernel can drop those pages.
        work = partial(merge, tmp_path / "base", tmp_path / "adapter", tmp_path / name)
        return growth_during(work, with_files=not experts) / size

    held = share("held")
    monkeypatch.setattr(pages, "LARGE_MODEL", 0)
    monkeypatch.setattr(offloading, "_SHARD_BYTES", 20_000_000)
    spilled = share("spilled")
    print(f"Of {size / 1e6:.0f} MB: {held:.0%} in memory, {spilled:.0%} through files")
    assert spilled < 0.5 < 0.9 < held
    assert_equal(stored(tmp_path / "spilled"), stored(tmp_path / "held"))
