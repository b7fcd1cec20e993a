"""Stage 1: pins all that DVC cannot see, in one file for each later stage.

A later stage depends on its file and not on params.yaml, so it reruns only when something that shapes
its result has changed.
"""

from dataclasses import asdict
from typing import Any

from lmloom.base import atomic
from lmloom.base.settings import shaping
from lmloom.data.sources import source_for
from lmloom.params.load import load
from lmloom.tasks import models
from lmloom.tasks.fingerprint import code_hash
from lmloom.tasks.stage import PINNED_VERSION, Context
from lmloom.trainer.launch import check_installed


def run(context: Context) -> str:
    workspace = context.workspace
    params, _ = load(workspace.params_file)
    check_installed(params.train)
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
