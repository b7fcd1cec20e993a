"""Writes a checkpoint as `model/` and `adapter/`. Its weights are saved once, and each exporter starts from that."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.stored import adapters
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.data.shards import BASE_FILES, Tokens
from lmloom.trainer.export.portable import respell_config, respell_tokenizer
from lmloom.trainer.job import Start
from lmloom.trainer.model import lora, pages
from lmloom.trainer.model.building import assign, build, trainable
from lmloom.trainer.model.loading import DTYPES, load_config, load_pretrained, save_pretrained, scratch_for, stops_of

_SAMPLED_WEIGHTS = 1 << 14
_MOST_LOST_TO_ROUNDING = 0.02


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    """The whole model or, for LoRA, the adapter, with the tokenizer."""
    start: Start
    tokens: Tokens
    dtype: torch.dtype
    ships: bool
    """A copy that only lmloom reads does not. Its tokenizer stays as it was saved, since runs pin those bytes."""
    exports: dict[str, Path]
    """Each exporter's folder. Those that come earlier in the table are complete."""


def _write_adapter(saved: SavedModel, folder: Path) -> None:
    """Writes what PEFT loads."""
    if (settings := saved.start.model.lora) is None or settings.export == "merged":
        (folder / "README.md").write_text("This run exported no adapter.\n")  # DVC warns of an empty output.
        return
    shutil.copytree(saved.folder, folder, dirs_exist_ok=True)
    if saved.ships:
        respell_tokenizer(folder, None)


def _write_model(saved: SavedModel, folder: Path) -> None:
    """Writes what plain transformers loads."""
    base, settings = saved.start.base_folder, saved.start.model.lora
    if settings and settings.export == "adapter":
        shutil.copytree(saved.exports["adapter"], folder, dirs_exist_ok=True)
        return
    if settings and base:
        merge(base, saved.folder, folder, saved.dtype)
    else:
        saved.folder.replace(folder)  # Moved, since a copy would take the model's size on disk again.
        respell_config(folder, base, saved.start.architecture)
    if (saved.tokens.folder / BASE_FILES).exists():
        _add_tokenizer(saved.tokens.folder / BASE_FILES, folder)
    if saved.ships:
        respell_tokenizer(folder, base)


# Each fills the empty folder of its name.
EXPORTERS: dict[str, Callable[[SavedModel, Path], None]] = {"adapter": _write_adapter, "model": _write_model}


def export(
    start: Start, checkpoint: Checkpoint, output: Path, log: Say = lambda _: None, ships: bool = True, blend: float = 1
) -> None:
    """Writes each exporter's folder under `output`. None appears unless all are complete."""
    tokens, scratch = Tokens.open(checkpoint.vocabulary), atomic.aside(output / "saved")
    atomic.remove(scratch)
    with ExitStack() as stack:
        stack.callback(atomic.remove, scratch)
        folders = {name: stack.enter_context(atomic.building(output / name)) for name in EXPORTERS}
        dtype = _save(start, tokens, read_state(checkpoint)["weight"], blend, scratch, log)
        for name, exporter in EXPORTERS.items():
            exporter(SavedModel(scratch, start, tokens, dtype, ships, folders), folders[name])


def merge(base: Path, adapter: Path, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Writes the whole model that the base and the adapter make."""
    # Loaded in fp32, or modules that were trained whole would pass through the base's 16 bits.
    wide = torch.float32 if adapters.read_note(adapter)["merge_in_fp32"] else None
    scratch = scratch_for(base, wide, folder.parent)
    model = load_pretrained(base, dtype=wide or "auto", scratch=folder.parent)
    _save_whole(lora.merge(model, adapter, wide or dtype or _dtype_of(model, base), scratch), adapter, folder)
    respell_config(folder, base)


def _save(start: Start, tokens: Tokens, weights: dict[str, Tensor], blend: float, folder: Path, log: Say) -> Any:
    """Puts the weights into a fresh model, so that no strategy or fast path leaves a trace. Returns their type."""
    model, adapter = build(start, tokens, scratch=folder.parent)
    dtype = DTYPES.get(start.model.dtype, torch.float32)
    if start.base_folder and start.model.dtype != "fp32":
        dtype = _dtype_of(model, start.base_folder)
    before = _sample_of(model, adapted=False)
    if blend < 1:
        log(
            f"Blending {blend:.0%} of the trained model with {1 - blend:.0%} of the model that the run started from "
            "(retrain.blend)."
        )
        weights = _blended(model, weights, blend, folder.parent)
    assign(model, weights)
    lost = _share_lost(before, _sample_of(model, adapted=True), dtype)
    if start.rules.widen_export and start.base_folder and dtype != torch.float32 and lost > _MOST_LOST_TO_ROUNDING:
        log(
            f"Exporting in fp32, since the base model's 16-bit weights would round away {lost:.0%} of what training "
            "changed."
        )
        dtype = torch.float32
    model.generation_config = _generation_config(model, tokens.stop_ids)
    if start.model.lora is None:
        pages.cast(model, dtype, pages.spill_folder(folder.parent, pages.size_of(model), is_alone=True))
        _save_whole(model, tokens.tokenizer_folder, folder)
    else:
        in_fp32 = start.rules.widen_export and dtype == torch.float32
        lora.save(adapter, start, folder, in_fp32=in_fp32)
        model.generation_config.save_pretrained(folder)
        _add_tokenizer(tokens.tokenizer_folder, folder)
    return dtype


def _blended(model: Any, trained: dict[str, Tensor], share: float, scratch: Path) -> dict[str, Tensor]:
    """Goes this share of the way from the model's weights to the trained weights (Wortsman et al., 2022).

    The gain on new data comes early on that way, and most of the harm to old data comes late.
    """
    spill, blended = pages.spill_folder(scratch, sum(each.nbytes for each in trained.values()), is_alone=True), {}
    for name, weight in trainable(model).items():
        begun, ended = weight.data, trained[name].view(weight.shape)
        blended[name] = pages.spilled(begun.to(ended.dtype).lerp(ended, share), spill)
        pages.give_back(begun)
        pages.give_back(ended)
    return blended


def _dtype_of(model: Any, folder: Path) -> torch.dtype:
    return load_config(folder).dtype or model.dtype


def _save_whole(model: Any, tokenizer: Path, folder: Path) -> None:
    if not all(map(_is_finite, model.parameters())):
        raise UserError(
            f"train: the weights are not finite in {model.dtype}, and were not exported. Lower train.learning_rate."
        )
    save_pretrained(model, folder)
    _add_tokenizer(tokenizer, folder)


def _is_finite(weight: Tensor) -> bool:
    extremes = torch.stack(weight.detach().aminmax()) if weight.numel() else weight  # Both are NaN if any value is.
    pages.give_back(weight)
    return bool(extremes.isfinite().all())


def _add_tokenizer(source: Path, folder: Path) -> None:
    others = shutil.ignore_patterns("adapter_*", "base.json", "generation_config.json")
    shutil.copytree(source, folder, ignore=others, dirs_exist_ok=True, copy_function=shutil.copyfile)
    # safetensors writes for its owner alone, which locks out a model server that runs as another user.
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


@torch.no_grad()
def _sample_of(model: Any, *, adapted: bool) -> Tensor:
    """Some weights of each matrix, with or without what an adapter adds."""
    parts = [torch.empty(0)]
    for name, layer in model.named_modules():
        is_plain = isinstance(layer, nn.Linear | Conv1D) and "lora_" not in name
        if is_plain or lora.is_linear(layer):
            parts.append(layer.weight.flatten()[:_SAMPLED_WEIGHTS].float())
            if adapted and not is_plain:
                parts[-1] = parts[-1] + layer.get_delta_weight(*layer.active_adapters).flatten()[:_SAMPLED_WEIGHTS]
    return torch.cat(parts)


def _share_lost(before: Tensor, after: Tensor, dtype: torch.dtype) -> float:
    """The share of what training changed that rounding takes back.

    A change of less than half the gap between two 16-bit numbers is rounded away.
    """
    change, kept = after - before, after.to(dtype).float() - before.to(dtype).float()
    return 1 - float(kept @ change / (change @ change)) if change.any() else 0.0


def _generation_config(model: Any, stop_ids: list[int]) -> Any:
    """The base's config, which now also stops at every token that ended a trained answer."""
    stops = list(dict.fromkeys(token for token in (*stop_ids, *stops_of(model)) if token is not None))
    values = {**model.generation_config.to_diff_dict(), "eos_token_id": stops if len(stops) > 1 else stops[0]}
    values.setdefault("pad_token_id", stops[0])
    values.pop("_from_model_config", None)
    if any(name in values for name in ("temperature", "top_p", "top_k")):
        values.setdefault("do_sample", True)  # transformers loads a config without this, but will not save it.
    return GenerationConfig(**values)
