"""Stage 1: pins all that DVC cannot see, in one file for each later stage.

A later stage depends on its file and not on params.yaml, so it reruns only when something that shapes
its result has changed.
"""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder
from lmloom.base.settings import shaping
from lmloom.base.workspace import Workspace
from lmloom.catalog import models, starts, tokenizers
from lmloom.data.filters.python import code_files
from lmloom.data.pins import pin_file, pin_named
from lmloom.data.sources import source_for
from lmloom.operations import checkpoint_folders
from lmloom.params.load import load
from lmloom.params.schema import Params
from lmloom.registry import open_store
from lmloom.storage.s3 import is_s3
from lmloom.stored import snapshot as pinned
from lmloom.stored.checkpoints import Checkpoint, weights_only
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.tasks.resolving import continuing, resolved
from lmloom.tasks.stage import Context
from lmloom.trainer.launch.training import check_installed
from lmloom.trainer.settings import DeepSpeedSettings, WandbSettings


def run(context: Context) -> str:
    workspace = context.workspace
    params, raw = load(workspace.params_file)
    params, deepspeed = resolved(params, raw, workspace)
    if not context.sample:  # These would otherwise show only after hours of training, or never.
        check_installed(params.train)
        check_registry(params, workspace)
        starts.check_weights(params.model, workspace)
        for message in ignored_settings(params, raw):
            context.events.warn(message)
    base, lora = starts.pin_base(params.model, workspace), params.model.lora
    architecture = None if base else starts.architecture_of(params.model, workspace)
    adapter = starts.adapter_of(base, workspace) if base and lora and not lora.fresh else None
    if adapter and lora:
        params.model.lora = continuing(lora, raw, adapter)
        context.events.info(f"Continuing the adapter of {params.model.base}, on the base that it was trained on.")
    resume_from = params.train.resume_from and _pin_checkpoint(params.train.resume_from, workspace)
    for pin in (base, resume_from):
        if pin and "checkpoint" in pin and not context.sample:
            checkpoint_folders.spare(workspace.resolve(pin["reference"]), workspace)
    atomic.remove(workspace.artifacts / "snapshot" / "dumps")
    files = tokenizers.pin(params.tokenize, workspace)
    pins = {name: pin_source(name, params, context) for name in sorted(params.sources)}

    # The trainer takes the row length from the tokens, and the base from its pin.
    model = shaping(replace(params.model, max_length="auto"))
    if base and not params.model.weights:
        model["base"] = base["reference"]
    targets = {"turns": params.tokenize.turns, "add_eos": params.tokenize.add_eos}
    inputs: dict[str, dict[str, Any]] = {
        "ingest": {
            "sources": {name: {"settings": shaping(params.sources[name]), **pin} for name, pin in pins.items()},
            "split": shaping(params.split),
            "ingest": shaping(params.ingest),
        },
        "tokenize": {
            "base": base,
            "limit": architecture and models.limit_in(architecture),
            "grows": bool(architecture and params.model.scratch),  # A preset gets as many positions as a row has.
            "max_length": params.model.max_length,
            "tokenize": shaping(params.tokenize),
            "files": files,
        },
        "train": {
            "base": base,
            "adapter": adapter and hash_folder(adapter),
            "architecture": architecture,
            "seed": params.seed,
            "model": model,
            "train": params.train.shaping_weights(),
            "scheduler": deepspeed.scheduler,
            "resume_from": resume_from,
            "rules": {"narrow_rows": params.model.max_length == "auto"},
        },
        "evaluate": {
            "base": base,
            "evaluate": shaping(params.evaluate),
            "targets": targets,
            "samples": shaping(params.train.samples),
            "evaluate_only": sorted(name for name, each in params.sources.items() if each.evaluate_only),
        },
        "publish": {"base": base, "sources": pins, "tokenizer": files, "params": asdict(params)},
    }
    for stage, content in inputs.items():
        pinned.write(workspace, stage, {"code": STAGE_VERSIONS.get(stage), **content})
    return f"pinned {', '.join([*pins, *([base['reference']] if base else [])])}"


def _pin_checkpoint(path: str, workspace: Workspace) -> models.Pin:
    folder = Checkpoint.named(workspace.resolve(path), "train.resume_from").folder
    if folder in weights_only(folder.parent):
        raise UserError(
            f"train.resume_from: {folder} holds weights and no optimizer. Name it as model.base, or name a checkpoint "
            "that `lmloom checkpoints` lists."
        )
    return models.pin(path, workspace, "train.resume_from")


def pin_source(name: str, params: Params, context: Context) -> dict[str, Any]:
    """Its data, and the files that its filters run or read."""
    source, workspace, files = params.sources[name], context.workspace, []
    for at, entry in enumerate(source.filters):
        key = f"sources.{name}.filters.{at}"
        if entry.python:
            files += [
                pin_file(path, workspace) for path in code_files(f"{key}.python", entry.python, workspace.project)
            ]
        files += [pin_named(f"{key}.deps", path, workspace) for path in entry.deps]
    return {"filter_files": files, "pin": source_for(source).pin(context.reading(name, source, params.ingest))}


def check_registry(params: Params, workspace: Workspace) -> None:
    """It writes nothing."""
    if is_s3(params.registry):
        open_store(params.registry, params.registry_s3, workspace).names()
        return
    registry = workspace.resolve(params.registry)
    nearest = next(path for path in (registry, *registry.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"registry: {nearest} is not a folder that can be written to. Give another path.")


def ignored_settings(params: Params, raw: dict[str, Any]) -> Iterator[str]:
    if params.train.deepspeed.config and params.train.strategy != "deepspeed":
        yield "Without `strategy: deepspeed`, train.deepspeed.config gives only batch sizes, optimizer and precision."
    elif params.train.deepspeed != DeepSpeedSettings() and params.train.strategy != "deepspeed":
        yield "train.deepspeed has no effect without `strategy: deepspeed`."
    if params.train.wandb != WandbSettings() and "wandb" not in params.train.trackers:
        yield "train.wandb has no effect without `trackers: [wandb]`."
    if "vocab_size" in (raw.get("tokenize") or {}) and params.model.base and params.tokenize.tokenizer != "train":
        yield "tokenize.vocab_size has no effect without `tokenizer: train`."
