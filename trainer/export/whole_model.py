"""Exports `model/`, which plain transformers loads."""

import shutil
from pathlib import Path

import torch

from lmloom.stored import adapters
from lmloom.trainer.data.shards import BASE_FILES
from lmloom.trainer.export.portable import respell_config, respell_tokenizer
from lmloom.trainer.export.saving import SavedModel, add_tokenizer, dtype_of, save_whole
from lmloom.trainer.model import lora
from lmloom.trainer.model.loading import load_pretrained


def write(saved: SavedModel, folder: Path) -> None:
    base, settings = saved.start.base_folder, saved.start.model.lora
    if settings and settings.export == "adapter":
        shutil.copytree(saved.exports["adapter"], folder, dirs_exist_ok=True)
        return
    if settings and base:
        _merge(base, saved.folder, folder, saved.dtype)
    else:
        saved.folder.replace(folder)  # Moved, since a copy would take the model's size on disk again.
    if (saved.tokens.folder / BASE_FILES).exists():
        add_tokenizer(saved.tokens.folder / BASE_FILES, folder)
    respell_config(folder, base, saved.start.architecture)
    if saved.ships:
        respell_tokenizer(folder, base)


def merge(base: Path, adapter: Path, folder: Path) -> None:
    """Writes the whole model of an adapter that was exported alone."""
    _merge(base, adapter, folder)
    respell_config(folder, base)


def _merge(base: Path, adapter: Path, folder: Path, dtype: torch.dtype | None = None) -> None:
    # Loaded in fp32, or modules that were trained whole would pass through the base's 16 bits.
    wide = torch.float32 if adapters.read_note(adapter)["merge_in_fp32"] else None
    model = load_pretrained(base, dtype=wide or "auto")
    save_whole(lora.merge(model, adapter, wide or dtype or dtype_of(model, base)), adapter, folder)
