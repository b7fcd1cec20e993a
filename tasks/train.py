"""Stage 4: launches the trainer, which resumes from a checkpoint if the same run was cut short."""

from dataclasses import replace

from lmloom.base import atomic
from lmloom.base.hashing import hash_folder, hash_value
from lmloom.base.locks import locked
from lmloom.base.settings import shaping
from lmloom.params.load import load
from lmloom.params.validate import validate
from lmloom.tasks import models
from lmloom.tasks.stage import Context
from lmloom.trainer.launch import launch
from lmloom.trainer.settings import Job, ModelSettings


def run(context: Context) -> str:
    workspace, pinned = context.workspace, context.pinned()
    # Operational settings are read afresh, so that a smaller micro-batch applies to a resumed run.
    params, _ = load(workspace.params_file)
    model, train = validate(ModelSettings, pinned["model"]), replace(params.train, **pinned["train"])
    base, tokens = pinned["base"], workspace.artifacts / "tokens"
    if shaping(params.train) != pinned["train"]:
        context.events.warn("`train` has changed in params.yaml since the snapshot, whose settings still apply.")
    if base:
        context.events.info(f"loading {base['reference']}")

    # The code is no part of the key: a checkpoint outlives an upgrade.
    chosen = shaping({"model": model, "train": train}, keep_defaults=False)
    key = hash_value([hash_folder(tokens), base, pinned["seed"], chosen])[:16]
    job = Job(
        name=params.name,
        seed=pinned["seed"],
        model=model,
        train=train,
        base_folder=models.fetch(base, workspace) if base else None,
        base_revision=base.get("revision") if base else None,
        tokens=tokens,
        output=workspace.artifacts,
        checkpoints=workspace.state / "checkpoints" / key,
        events=context.events,
    )
    waiting = "Another run is training this very model. Waiting for it."
    with locked(workspace.state / "locks" / f"train-{key}", lambda: context.events.info(waiting)):
        launch(job)
        atomic.remove(job.checkpoints)

    metrics = atomic.read_json(workspace.metrics("train"))
    validation = "" if metrics["validation_loss"] is None else f", validation loss {metrics['validation_loss']:.3f}"
    return f"{metrics['steps']:,} steps at {metrics['tokens_per_second']:,.0f} tokens/s{validation}"
