"""The note in an adapter's folder that says what it was trained on. Reading it needs no torch."""

from pathlib import Path
from typing import Any, TypedDict

from lmloom.base import atomic
from lmloom.stored.pins import ModelPin

FORMAT_VERSION = 2
WEIGHTS = "adapter_model.safetensors"
# The settings that a run which continues an adapter cannot change.
SHAPE = ("r", "alpha", "target_modules", "modules_to_save")
_NOTE = "base.json"


class Note(TypedDict):
    base: ModelPin
    lora: dict[str, Any]
    """The settings of `SHAPE`."""
    vocabulary: dict[str, Any]
    merge_in_fp32: bool


def is_adapter(folder: Path) -> bool:
    return (folder / _NOTE).is_file() and (folder / WEIGHTS).is_file()


def beside(folder: Path) -> Path | None:
    """The folder itself if it is an adapter, or the `adapter/` that was exported with this `model/`."""
    return next(filter(is_adapter, [folder, *([folder.with_name("adapter")] if folder.name == "model" else [])]), None)


def write_note(folder: Path, base_pin: ModelPin, lora: object, vocabulary: dict[str, Any], *, in_fp32: bool) -> None:
    note = {"base": base_pin, "lora": {name: getattr(lora, name) for name in SHAPE}, "vocabulary": vocabulary}
    # The oldest version that can say it all, since runs have pinned a checkpoint's adapter by its bytes.
    if in_fp32 or "tie_word_embeddings" in vocabulary:
        atomic.write_json(folder / _NOTE, {"format_version": FORMAT_VERSION, **note, "merge_in_fp32": in_fp32})
    else:
        atomic.write_json(folder / _NOTE, {"format_version": 1, **note})


def read_note(folder: Path) -> Note:
    return {"merge_in_fp32": False} | atomic.read_json(folder / _NOTE, FORMAT_VERSION)  # Version 1 lacks that key.
