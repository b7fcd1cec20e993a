"""Exports `adapter/`, which PEFT loads."""

import shutil
from pathlib import Path

from lmloom.trainer.export.portable import respell_tokenizer
from lmloom.trainer.export.saving import SavedModel


def write(saved: SavedModel, folder: Path) -> None:
    if (lora := saved.start.model.lora) is None or lora.export == "merged":
        (folder / "README.md").write_text("This run exported no adapter.\n")  # DVC warns of an empty output.
        return
    shutil.copytree(saved.folder, folder, dirs_exist_ok=True)
    if saved.ships:
        respell_tokenizer(folder, None)
