"""The exporters of `model/` and `adapter/`, their table, and the call that runs them on a checkpoint."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from lmloom.base import atomic
from lmloom.stored import adapters
from lmloom.stored.checkpoints import Checkpoint
from lmloom.trainer.checkpoint.saver import read_state
from lmloom.trainer.data.shards import BASE_FILES, Tokens
from lmloom.trainer.export.portable import respell_config, respell_tokenizer
from lmloom.trainer.export.saving import SavedModel, add_tokenizer, dtype_of, save, save_whole
from lmloom.trainer.job import Start
from lmloom.trainer.model import lora
from lmloom.trainer.model.loading import load_pretrained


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
        add_tokenizer(saved.tokens.folder / BASE_FILES, folder)
    if saved.ships:
        respell_tokenizer(folder, base)


# Each fills the empty folder of its name.
EXPORTERS: dict[str, Callable[[SavedModel, Path], None]] = {"adapter": _write_adapter, "model": _write_model}


def export(
    start: Start, checkpoint: Checkpoint, output: Path, log: Callable[[str], None] = lambda _: None, ships: bool = True
) -> None:
    """Writes each exporter's folder under `output`. None appears unless all are complete."""
    tokens, scratch = Tokens.open(checkpoint.vocabulary), atomic.aside(output / "saved")
    atomic.remove(scratch)
    with ExitStack() as stack:
        stack.callback(atomic.remove, scratch)
        folders = {name: stack.enter_context(atomic.building(output / name)) for name in EXPORTERS}
        dtype = save(start, tokens, read_state(checkpoint)["weight"], scratch, log)
        for name, exporter in EXPORTERS.items():
            exporter(SavedModel(scratch, start, tokens, dtype, ships, folders), folders[name])


def merge(base: Path, adapter: Path, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Writes the whole model that the base and the adapter make."""
    # Loaded in fp32, or modules that were trained whole would pass through the base's 16 bits.
    wide = torch.float32 if adapters.read_note(adapter)["merge_in_fp32"] else None
    model = load_pretrained(base, dtype=wide or "auto")
    save_whole(lora.merge(model, adapter, wide or dtype or dtype_of(model, base)), adapter, folder)
    respell_config(folder, base)
