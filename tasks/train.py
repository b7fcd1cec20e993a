"""Stage 4: launches the trainer, which resumes from a checkpoint if the same run was cut short."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder, hash_value
from lmloom.base.settings import shaping, shaping_fields
from lmloom.catalog import models, starts
from lmloom.operations import checkpoint_folders
from lmloom.operations.results import nearby
from lmloom.params.load import load
from lmloom.params.validate import validate
from lmloom.stored.checkpoints import Checkpoint, Origin, latest
from lmloom.stored.rules import Rules
from lmloom.tasks.resolving import resolved
from lmloom.tasks.stage import Context
from lmloom.tokenization.examples import marked_example
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch.training import launch
from lmloom.trainer.settings import ModelSettings, SampleSettings, TrainSettings

_ORDER_KEYS = ("global_batch_size", "packing", "mixture")
# A checkpoint folder's name is a hash that spells these out, even at their defaults.
_ALWAYS_IN_KEY = {"betas": [0.9, 0.999], "no_decay": ["bias", "norm"], "validation": {}}


def run(context: Context) -> str:
    workspace = context.workspace
    job, key = job_of(context)
    _introduce(Tokens.open(job.tokens), context)
    with checkpoint_folders.claimed(workspace, key, context.events) as (folder, run_id):
        recorded = _as_recorded(replace(job, checkpoints=folder, run_id=run_id))
        metrics = launch(recorded)
        if recorded.start.rules != job.start.rules:
            metrics["rules"] = asdict(recorded.start.rules)
        atomic.write_json(workspace.metrics("train"), metrics)
    if (keep := job.train.checkpoint.keep_runs) != "all":
        checkpoint_folders.prune(workspace, keep)
    if folder.exists() and not workspace.restored:
        context.events.info(f"The checkpoints are in {nearby(folder)}.")

    validation = "" if metrics["validation_loss"] is None else f", validation loss {metrics['validation_loss']:.3f}"
    return f"{metrics['steps']:,} steps at {metrics['tokens_per_second']:,.0f} tokens/s{validation}"


def job_of(context: Context) -> tuple[Job, str]:
    """The job, which still needs a folder for its checkpoints, and the key of that folder."""
    workspace, pinned = context.workspace, context.pinned()
    # Operational settings are read afresh, so that a smaller micro-batch applies to a resumed run.
    params, deepspeed = resolved(*load(workspace.params_file), workspace)
    then = validate(TrainSettings, pinned["train"])
    then.samples = params.train.samples
    train = replace(params.train, **{each.name: getattr(then, each.name) for each in shaping_fields(then)})
    if shaping(params.train) != shaping(then):
        context.events.warn("`train` has changed in params.yaml since the snapshot, whose settings still apply.")
    if pinned["base"]:
        context.events.info(f"loading {pinned['base']['reference']}")

    tokens = Tokens.open(workspace.artifacts / "tokens")
    origin = _without_defaults({name: pinned[name] for name in ("base", "adapter", "architecture", "seed", "model")})
    origin |= {"tokens": hash_folder(tokens.folder), **{name: getattr(train, name) for name in _ORDER_KEYS}}
    start = starts.start_of(cast(Origin, origin), Rules(**pinned["rules"]), workspace)
    start.model.trust_remote_code = params.model.trust_remote_code
    # Neither the code nor a default is part of the key: a checkpoint outlives an upgrade.
    chosen = {"train": _ALWAYS_IN_KEY | train.shaping_weights()}
    key = hash_value([origin | chosen, pinned["scheduler"], pinned["resume_from"]])[:16]
    job = Job(
        name=params.name,
        run_id="",
        start=start,
        train=train,
        origin=cast(Origin, origin),
        tokens=tokens.folder,
        output=workspace.artifacts,
        checkpoints=Path(),
        events=context.events,
        resume_from=pinned["resume_from"] and _to_resume(pinned["resume_from"], origin, context),
        prompt_ids=_prompt_ids(train.samples, tokens),
        deepspeed=deepspeed.engine,
        scheduler=pinned["scheduler"],
    )
    return job, key


def _as_recorded(job: Job) -> Job:
    """A resumed run goes on under its checkpoint's rules. `reproduce` needs any that are not the snapshot's."""
    rules = job.start.rules
    if own := latest(job.checkpoints, lambda warning: None):
        rules = own.rules
    elif job.resume_from:  # This is a new run, but with that one's rows and model.
        theirs = Checkpoint.named(job.resume_from, "train.resume_from").rules
        rules = replace(rules, narrow_rows=theirs.narrow_rows, keep_stored_head=theirs.keep_stored_head)
    return replace(job, start=replace(job.start, rules=rules))


def _without_defaults(origin: dict[str, Any]) -> dict[str, Any]:
    return {**origin, "model": shaping(validate(ModelSettings, origin["model"]))}


def _to_resume(pinned: models.Pin, origin: dict[str, Any], context: Context) -> Path:
    checkpoint = Checkpoint.named(models.locate(pinned, context.workspace, "train.resume_from"), "train.resume_from")
    recorded = _without_defaults({**checkpoint.index["origin"]})
    if differing := [name for name, value in recorded.items() if origin.get(name) != value]:
        raise UserError(
            f"train.resume_from: that checkpoint's run differs from this one in: {', '.join(differing)}. Restore "
            "that, or name the checkpoint as model.base to start from its weights alone."
        )
    return checkpoint.folder


def _prompt_ids(settings: SampleSettings, tokens: Tokens) -> list[list[int]]:
    if not settings.prompts:
        return []
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(tokens.tokenizer_folder)
    encoder, as_chat = Encoder(tokenizer), bool(tokenizer.chat_template) and not settings.raw
    prompts = [encoder.prompt_ids(prompt, as_chat=as_chat) for prompt in settings.prompts]
    for number, ids in enumerate(prompts):
        if not 0 < len(ids) < tokens.max_length:
            raise UserError(
                f"train.samples.prompts.{number}: it is {len(ids):,} tokens long, and a row holds "
                f"{tokens.max_length:,}. Change the prompt, or raise model.max_length."
            )
    return prompts


def _introduce(tokens: Tokens, context: Context) -> None:
    backend = Tokenizer.from_file(str(tokens.tokenizer_folder / "tokenizer.json"))

    def spelt(token: int | None) -> str:
        return "none" if token is None else f"{backend.id_to_token(token)} ({token})"

    roles = ", ".join(f"{name.removesuffix('_token_id')} {spelt(token)}" for name, token in tokens.special_ids.items())
    context.events.info(f"Special tokens: {roles}; stops at {', '.join(map(spelt, tokens.stop_ids))}")
    context.events.emit("example", f"An example, with its [[trained]] tokens: {marked_example(tokens, backend)!r}")
