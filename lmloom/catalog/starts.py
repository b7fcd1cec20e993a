"""Pins what the `model` and `train` sections say that a run starts from."""

import json
from dataclasses import replace
from pathlib import Path

from lmloom.base.errors import UserError, first_line
from lmloom.base.workspace import Workspace
from lmloom.catalog.models import Catalog
from lmloom.data.pins import pin_named, unchanged
from lmloom.stored import adapters
from lmloom.stored.checkpoints import Checkpoint, weights_only
from lmloom.stored.pins import Architecture, ModelPin
from lmloom.stored.snapshot import Settings
from lmloom.trainer.model import weight_files
from lmloom.trainer.settings import SCRATCH_SIZES, LoraSettings, ModelSettings


def pin_base(model: ModelSettings, catalog: Catalog) -> ModelPin | None:
    """The trained model that the settings name. A new model has none."""
    workspace = catalog.workspace
    if model.base and workspace.resolve(model.base).resolve().is_relative_to(workspace.artifacts.resolve()):
        raise UserError(f"model.base: this run would replace {model.base}. Copy it elsewhere, or use `registry:NAME`.")
    base = catalog.pin(model.base) if model.base else None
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


def architecture_of(model: ModelSettings, workspace: Workspace) -> Architecture | None:
    """The config of a new model."""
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


def pin_checkpoint(path: str, catalog: Catalog) -> ModelPin:
    """Pins `train.resume_from`."""
    folder = Checkpoint.named(catalog.workspace.resolve(path), "train.resume_from").folder
    if folder in weights_only(folder.parent):
        raise UserError(
            f"train.resume_from: {folder} holds weights and no optimizer. Name it as model.base, or name a checkpoint "
            "that `lmloom checkpoints` lists."
        )
    return catalog.pin(path, "train.resume_from")


def continuing(lora: LoraSettings, written: Settings, adapter: Path) -> LoraSettings:
    """The settings with the adapter's own shape, which the user need not have `written` and cannot change."""
    shape = adapters.read_note(adapter)["lora"]
    for name, value in shape.items():
        if written.get(name) is not None and getattr(lora, name) != value:
            raise UserError(
                f"model.lora.{name}: the base's adapter, which this run continues, has {value or 'none'}. Remove the "
                "key, or set model.lora.fresh for a new adapter on the merged model."
            )
    return replace(lora, **shape)
