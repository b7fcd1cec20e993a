"""Stage 1: pins all that DVC cannot see, in one file for each later stage.

A later stage depends on its file and not on params.yaml, so it reruns only when something that shapes
its result has changed.
"""

import os
from dataclasses import asdict
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.settings import shaping
from lmloom.data.sources import source_for
from lmloom.params.load import load
from lmloom.params.schema import Params
from lmloom.tasks import models
from lmloom.tasks.fingerprint import code_hash
from lmloom.tasks.stage import PINNED_VERSION, Context
from lmloom.trainer.launch import check_installed
from lmloom.trainer.settings import DeepSpeedSettings


def run(context: Context) -> str:
    workspace = context.workspace
    params, raw = load(workspace.params_file)
    _check_before_work(params, raw, context)
    base = models.pin(params.model.base, workspace) if params.model.base else None
    atomic.remove(workspace.artifacts / "snapshot" / "dumps")
    pins = {name: source_for(source).pin(name, source, workspace) for name, source in sorted(params.sources.items())}

    settings = shaping(params)
    # The trainer takes the row length from the tokens, and the base from its pin.
    model = {**settings["model"], "base": base and base["reference"], "max_length": "auto"}
    inputs: dict[str, dict[str, Any]] = {
        "ingest": {
            "sources": {name: {"settings": settings["sources"][name], "pin": pin} for name, pin in pins.items()},
            "split": settings["split"],
            "ingest": settings["ingest"],
        },
        "tokenize": {"base": base, "max_length": params.model.max_length, "tokenize": settings["tokenize"]},
        "train": {"base": base, "seed": params.seed, "model": model, "train": settings["train"]},
        "evaluate": {"base": base, "evaluate": settings["evaluate"]},
        "publish": {"base": base, "sources": pins, "params": asdict(params)},
    }
    for stage, pinned in inputs.items():
        atomic.write_json(
            workspace.pinned(stage), {"format_version": PINNED_VERSION, "code": code_hash(stage), **pinned}
        )
    return f"pinned {', '.join([*pins, *([base['reference']] if base else [])])}"


def _check_before_work(params: Params, raw: dict[str, Any], context: Context) -> None:
    """What would otherwise show only after hours of training, or never."""
    check_installed(params.train)
    registry = context.workspace.resolve(params.registry)
    nearest = next(path for path in (registry, *registry.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"registry: {nearest} is not a folder that can be written to. Give another path.")
    if "lora" in raw["model"] and params.model.lora is None:
        context.events.warn("model.lora is empty, so every weight is trained. For LoRA, write `lora: {}`.")
    if params.train.deepspeed != DeepSpeedSettings() and params.train.strategy != "deepspeed":
        context.events.warn("train.deepspeed has no effect without `strategy: deepspeed`.")
