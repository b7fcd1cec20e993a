"""Writes `model/`, which plain transformers loads, and for LoRA `adapter/`, which PEFT loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.trainer import lora
from lmloom.trainer.checkpoints import Checkpoint
from lmloom.trainer.job import Start
from lmloom.trainer.loading import DTYPES, load_config, load_pretrained, save_pretrained
from lmloom.trainer.model import assign, blocks, build
from lmloom.trainer.saver import read_state
from lmloom.trainer.shards import BASE_FILES, Tokens

_SAMPLED_WEIGHTS = 1 << 16


def export(start: Start, checkpoint: Checkpoint, output: Path) -> float:
    """Puts the weights into a fresh model, so that no strategy or fast path leaves a trace in the files.

    Returns the share of what training changed that is lost by rounding to the export's type.
    """
    tokens, settings = Tokens.open(checkpoint.vocabulary), start.model.lora
    model, adapter = build(start, tokens)
    dtype = DTYPES.get(start.model.dtype, torch.float32)
    if start.base_folder and start.model.dtype != "fp32":
        dtype = _dtype_of(model, start.base_folder)
    before = _sample_of(model)
    assign(model, read_state(checkpoint)["weight"])
    lost = _share_lost(before, _sample_of(model), dtype)
    model.generation_config = _generation_config(model.generation_config, tokens.stop_ids)
    with atomic.building(output / "model") as whole, atomic.building(output / "adapter") as apart:
        if settings is None:
            _save(model.to(dtype), tokens.tokenizer_folder, whole)
        else:
            assert start.base_folder and start.base_pin, "the settings allow no adapter without a base"
            lora.save(adapter, start.base_pin, settings, apart)
            model.generation_config.save_pretrained(apart)
            _add_tokenizer(tokens.tokenizer_folder, apart)
            if settings.export == "adapter":
                shutil.copytree(apart, whole, dirs_exist_ok=True)
            else:
                merge(start.base_folder, apart, whole, dtype)
        if (whole / "config.json").exists() and (tokens.folder / BASE_FILES).exists():
            _add_tokenizer(tokens.folder / BASE_FILES, whole)
        if settings is None or settings.export == "merged":
            for path in apart.iterdir():
                atomic.remove(path)
            (apart / "README.md").write_text("This run exported no adapter.\n")  # DVC warns of an empty output.
    return lost


def merge(base: Path, adapter: Path, folder: Path, dtype: torch.dtype | None = None) -> None:
    model = load_pretrained(base)
    _save(lora.merge(model, adapter, dtype or _dtype_of(model, base)), adapter, folder)


@torch.no_grad()
def _sample_of(model: Any) -> Tensor:
    """Some weights of each matrix in the last block, with any adapter added."""
    parts = [torch.empty(0)]
    for block in blocks(model)[-1:]:
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear | Conv1D) and "lora_" not in name:
                parts.append(layer.weight.flatten()[:_SAMPLED_WEIGHTS].float())
            elif lora.is_linear(layer):
                whole = layer.weight + layer.get_delta_weight(*layer.active_adapters).float()
                parts.append(whole.flatten()[:_SAMPLED_WEIGHTS])
    return torch.cat(parts)


def _share_lost(before: Tensor, after: Tensor, dtype: torch.dtype) -> float:
    """A change of less than half the gap between two 16-bit numbers is rounded away."""
    change, kept = after - before, after.to(dtype).float() - before.to(dtype).float()
    return 1 - float(kept @ change / (change @ change)) if change.any() else 0.0


def _dtype_of(model: Any, folder: Path) -> torch.dtype:
    return load_config(folder).dtype or model.dtype


def _save(model: Any, tokenizer: Path, folder: Path) -> None:
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise UserError(
            f"train: the weights are not finite in {model.dtype}, and were not exported. Lower train.learning_rate."
        )
    save_pretrained(model, folder)
    _add_tokenizer(tokenizer, folder)


def _add_tokenizer(source: Path, folder: Path) -> None:
    others = shutil.ignore_patterns("adapter_*", "base.json", "generation_config.json")
    shutil.copytree(source, folder, ignore=others, dirs_exist_ok=True, copy_function=shutil.copyfile)
    _make_readable(folder)


def _generation_config(base: Any, stop_ids: list[int]) -> Any:
    """The base's config, which now also stops at every token that ended a trained answer."""
    own = base.eos_token_id if isinstance(base.eos_token_id, list) else [base.eos_token_id]
    stops = list(dict.fromkeys(token for token in (*stop_ids, *own) if token is not None))
    values = {**base.to_diff_dict(), "eos_token_id": stops if len(stops) > 1 else stops[0]}
    values.setdefault("pad_token_id", stops[0])
    values.pop("_from_model_config", None)
    if any(name in values for name in ("temperature", "top_p", "top_k")):
        values.setdefault("do_sample", True)  # transformers loads a config without this, but will not save it.
    return GenerationConfig(**values)


def _make_readable(folder: Path) -> None:
    """safetensors writes for its owner alone, which locks out a model server that runs as another user."""
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)
