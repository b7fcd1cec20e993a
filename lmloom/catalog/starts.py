"""Turns what was pinned into a model that transformers loads, and into the start of a run.

A checkpoint, an adapter or a state dict is made into a whole model once, under `.lmloom/models/`.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmloom.base.errors import UnusableTokenizer, UserError, first_line
from lmloom.base.hashing import hash_folder
from lmloom.base.workspace import Workspace
from lmloom.catalog import models
from lmloom.catalog.models import Pin
from lmloom.data.pins import pin_named, unchanged
from lmloom.params.validate import validate
from lmloom.stored import adapters
from lmloom.stored.checkpoints import Checkpoint, Origin
from lmloom.stored.rules import Rules
from lmloom.trainer.job import Start
from lmloom.trainer.model import weight_files
from lmloom.trainer.settings import SCRATCH_SIZES, ModelSettings

_EARLIER_BASE = "the base that it was trained on"


def pin_base(model: ModelSettings, workspace: Workspace) -> Pin | None:
    """The trained model that the settings name. A new model has none."""
    if model.base and workspace.resolve(model.base).resolve().is_relative_to(workspace.artifacts.resolve()):
        raise UserError(f"model.base: this run would replace {model.base}. Copy it elsewhere, or use `registry:NAME`.")
    base = models.pin(model.base, workspace) if model.base else None
    if base and "checkpoint" in base and model.lora and model.lora.export == "adapter":
        raise UserError(
            "model.lora.export: an adapter alone would always need its base, and a checkpoint does not last. Use "
            "`both`, or give model.base a folder that `lmloom export` has written."
        )
    if not model.weights:
        return base
    weights = pin_named("model.weights", model.weights, workspace)
    return {"reference": model.weights, "weights": weights, "in": base or architecture_of(model, workspace)}


def check_weights(model: ModelSettings, workspace: Workspace) -> None:
    """Names a local file of weights that would not load, without loading it."""
    if model.weights and workspace.resolve(model.weights).is_file():
        weight_files.check_file(workspace.resolve(model.weights), "model.weights")
    elif model.base and not model.weights and workspace.resolve(model.base).is_dir():
        weight_files.check_folder(workspace.resolve(model.base), "model.base")


def architecture_of(model: ModelSettings, workspace: Workspace) -> dict[str, Any] | None:
    if model.scratch:
        layers, heads, width = SCRATCH_SIZES[model.scratch]
        return {"model_type": "gpt2", "n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": 1024}
    if not model.config:
        return None
    path = unchanged(pin_named("model.config", model.config, workspace), workspace)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"model.config: {model.config} is not valid JSON: {first_line(error)} Correct it.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UserError(f"model.config: {model.config} has no `model_type`. Give a config.json of transformers.")
    return config


def fetch(pinned: Pin, workspace: Workspace, key: str = "model.base", *, weights: bool = True) -> Path:
    """A local folder with the whole model. Without `weights`, those may be missing."""
    if "weights" in pinned:
        return models.made(pinned, workspace, lambda folder: _from_state_dict(pinned, workspace, folder)) / "model"
    return whole(_exported(pinned, workspace, key, weights), workspace)


def whole(folder: Path, workspace: Workspace) -> Path:
    """The folder itself or, if it holds just an adapter, the model with that merged in."""
    if not adapters.is_adapter(folder):
        return folder

    def make(target: Path) -> None:
        from lmloom.trainer.export.whole_model import merge

        merge(_earlier_base(adapters.read_note(folder)["base"], folder, workspace), folder, target / "model")

    return models.made(hash_folder(folder), workspace, make) / "model"


def adapter_of(pinned: Pin, workspace: Workspace) -> Path | None:
    """The adapter that this model was made with, if it was exported with one."""
    if "weights" in pinned or "revision" in pinned:
        return None
    return adapters.beside(_exported(pinned, workspace, "model.base", True))


def start_of(origin: Origin, rules: Rules, workspace: Workspace) -> Start:
    base, adapter = origin["base"], None
    if origin["adapter"]:
        adapter = adapter_of(base, workspace)
        if adapter is None or hash_folder(adapter) != origin["adapter"]:
            raise UserError(f"model.base: the adapter of {base['reference']} has changed. Restore it, or start anew.")
        base = adapters.read_note(adapter)["base"]
    return Start(
        seed=origin["seed"],
        model=validate(ModelSettings, origin["model"]),
        base_folder=base and (_earlier_base(base, adapter, workspace) if adapter else fetch(base, workspace)),
        base_pin=base,
        architecture=origin["architecture"],
        adapter=adapter,
        rules=rules,
    )


def export_checkpoint(checkpoint: Checkpoint, workspace: Workspace, folder: Path) -> None:
    """Writes `model/` and `adapter/` there, in a type that keeps what was learnt."""
    _export(checkpoint, workspace, folder, ships=True)


def _export(checkpoint: Checkpoint, workspace: Workspace, folder: Path, *, ships: bool) -> None:
    """A copy that does not ship follows the checkpoint's own rules, since one pin must always give the same weights."""
    from lmloom.trainer.export.writing import export

    origin = checkpoint.index["origin"]
    if origin["base"]:
        _earlier_base(origin["base"], checkpoint.folder, workspace)
    rules = replace(checkpoint.rules, widen_export=True) if ships else checkpoint.rules
    export(start_of(origin, rules, workspace), checkpoint, folder, ships=ships)


def _exported(pinned: Pin, workspace: Workspace, key: str, weights: bool) -> Path:
    def make(folder: Path) -> None:
        _export(Checkpoint.named(models.locate(pinned, workspace, key), key), workspace, folder, ships=False)

    if "checkpoint" in pinned:
        return models.made(pinned["checkpoint"], workspace, make) / "model"
    return models.locate(pinned, workspace, key, weights=weights)


def _earlier_base(pinned: Pin, needed_by: Path, workspace: Workspace) -> Path:
    try:
        return fetch(pinned, workspace, _EARLIER_BASE)
    except UserError as error:
        if _EARLIER_BASE not in str(error):
            raise
        raise UserError(
            f"{needed_by} needs {_EARLIER_BASE}, {pinned['reference']}, which has changed or cannot be found from "
            f"{workspace.project}. Restore it, or work in the project that trained it."
        ) from error


def _from_state_dict(pinned: Pin, workspace: Workspace, folder: Path) -> None:
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.export.portable import respell_config
    from lmloom.trainer.model.loading import load_config, new_config
    from lmloom.trainer.model.state_dicts import save_as_model

    base = fetch(pinned["in"], workspace, weights=False) if "reference" in pinned["in"] else None
    config = load_config(base) if base else new_config(pinned["in"])
    base_size = config.get_text_config().vocab_size
    # Weights of another size were trained with another tokenizer, which the user must then name.
    if save_as_model(unchanged(pinned["weights"], workspace), config, folder / "model") == base_size and base:
        with suppress(UnusableTokenizer):
            load_tokenizer(base).save_pretrained(folder / "model")
    respell_config(folder / "model", base, pinned["in"])
