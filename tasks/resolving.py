"""Folds into the params what the files that they name decide: a DeepSpeed JSON, and an adapter to continue."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.params.deepspeed_json import DeepSpeedFile, with_config
from lmloom.params.schema import Params
from lmloom.stored import adapters
from lmloom.trainer.launch.training import check_installed
from lmloom.trainer.settings import LoraSettings


def resolved(params: Params, raw: dict[str, Any], workspace: Workspace) -> tuple[Params, DeepSpeedFile]:
    if not params.train.deepspeed.config:
        return params, DeepSpeedFile()
    check_installed(replace(params.train, trackers=[]))
    train, rest = with_config(params, raw, workspace.resolve(params.train.deepspeed.config))
    return replace(params, train=train), rest


def continuing(lora: LoraSettings, raw: dict[str, Any], adapter: Path) -> LoraSettings:
    """The settings with the adapter's own shape, which the user need not repeat and cannot change."""
    shape = adapters.read_note(adapter)["lora"]
    for name, value in shape.items():
        if (raw["model"]["lora"] or {}).get(name) is not None and getattr(lora, name) != value:
            raise UserError(
                f"model.lora.{name}: the base's adapter, which this run continues, has {value or 'none'}. Remove the "
                "key, or set model.lora.fresh for a new adapter on the merged model."
            )
    return replace(lora, **shape)
