"""Stage 4: launches the trainer, which resumes from a checkpoint if the same run was cut short."""

import math
from dataclasses import asdict, replace
from pathlib import Path

from tokenizers import Tokenizer

from lmloom.base.errors import NoRecords, UserError
from lmloom.base.events import Events
from lmloom.base.hashing import hash_folder, hash_value
from lmloom.base.plurals import plural
from lmloom.base.settings import shaping
from lmloom.base.workspace import nearby
from lmloom.catalog.models import Catalog
from lmloom.exports.trial import try_out
from lmloom.operations import bucket_checkpoints, checkpoint_folders
from lmloom.params.validate import validate
from lmloom.storage.checkpoints import BucketRun
from lmloom.stored.checkpoints import UNRECORDED, Checkpoint, Origin, Rules, latest
from lmloom.stored.metrics import TrainMetrics
from lmloom.stored.pins import ModelPin
from lmloom.stored.replay import share_in
from lmloom.stored.snapshot import Settings
from lmloom.tasks.inputs import TrainInput
from lmloom.tasks.replay import nothing_usable
from lmloom.tokenization.examples import marked_example
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch.training import launch
from lmloom.trainer.settings import ModelSettings, SampleSettings, TrainSettings

# A checkpoint folder's name is a hash that spells these out, even at their defaults.
_ALWAYS_IN_KEY = {"betas": [0.9, 0.999], "no_decay": ["bias", "norm"], "validation": {}}


def run(given: TrainInput) -> TrainMetrics:
    workspace, events = given.workspace, given.events
    if reason := nothing_usable(workspace):  # The flow skips such a retraining, but a person may resume it.
        raise NoRecords.quoting_nothing(reason)
    if not workspace.restored:  # A reproduction exports nothing.
        try_out(given.export, given.pins, given.catalog)
    job, key = job_of(given)
    _introduce(Tokens.open(job.tokens), events)
    with bucket_checkpoints.claimed(workspace, key, events, given.bucket, job.origin) as (folder, run_id, remote):
        job, rules = replace(job, remote=remote), _recorded_rules(job, folder, remote)
        if rules.share_prefixes != job.start.rules.share_prefixes:
            events.info(
                f"This run goes on {'with' if rules.share_prefixes else 'without'} shared prefixes, as it began."
            )
        metrics = launch(replace(job, start=replace(job.start, rules=rules), checkpoints=folder, run_id=run_id))
    metrics["rules"] = asdict(rules)  # `reproduce` puts these into its snapshot.
    if (keep := job.train.checkpoint.keep_runs) != "all":
        checkpoint_folders.prune(workspace, keep)
        if given.bucket and not workspace.restored:
            bucket_checkpoints.prune(given.bucket, workspace, keep)
    if folder.exists() and not workspace.restored:
        events.detail(f"The checkpoints are in {remote.uri if remote else nearby(folder)}.")
    return metrics


def summary(result: TrainMetrics) -> str:
    validation = "" if result["validation_loss"] is None else f", validation loss {result['validation_loss']:.3f}"
    validation += " before blending" if validation and "blend" in result else ""
    return f"{plural(result['steps'], 'step')} at {result['tokens_per_second']:,.0f} tokens/s{validation}"


def job_of(given: TrainInput) -> tuple[Job, str]:
    """The job, which still needs a folder for its checkpoints, and the key of that folder."""
    pins, tokens = given.pins, Tokens.open(given.workspace.artifacts / "tokens")
    train = _in_proportion(given.settings, share_in(tokens.folder))
    if pins["base"]:
        given.events.activity(f"loading {pins['base']['reference']}")
    origin = Origin(
        base=pins["base"],
        adapter=pins["adapter"],
        architecture=pins["architecture"],
        seed=pins["seed"],
        model=_without_defaults(pins["model"]),
        tokens=hash_folder(tokens.folder),
        global_batch_size=train.global_batch_size,
        packing=train.packing,
        mixture=train.mixture,
    )
    if train.group_by_prefix:
        origin["group_by_prefix"] = True
    if train.objective != "sft":
        origin["objective"] = train.objective
    unpinned = UNRECORDED if given.workspace.restored else {"share_prefixes": train.share_prefixes is not False}
    start = given.catalog.start_of(origin, Rules(**unpinned | pins["rules"]))
    # Neither the code nor a default is part of the key: a checkpoint outlives an upgrade.
    chosen = {"train": _ALWAYS_IN_KEY | train.shaping_weights()}
    key = hash_value([{**origin, **chosen}, pins["scheduler"], pins["resume_from"]])[:16]
    job = Job(
        name=given.versions.name,
        run_id="",
        start=start,
        train=train,
        origin=origin,
        tokens=tokens.folder,
        output=given.workspace.artifacts,
        checkpoints=Path(),
        events=given.events,
        cache=None if given.bucket else given.workspace.state / "scores",  # With a bucket, ranks may be elsewhere.
        resume_from=_to_resume(pins["resume_from"], origin, given.catalog) if pins["resume_from"] else None,
        prompt_ids=_prompt_ids(train.samples, tokens),
        deepspeed=given.deepspeed.engine,
        scheduler=pins["scheduler"],
        blend=pins.get("blend", 1.0),
    )
    return job, key


def _in_proportion(train: TrainSettings, share: float) -> TrainSettings:
    """Counts of steps are meant for the whole train split. A replay has only a share of it."""
    max_steps, warmup_steps = (each and math.ceil(each * share) for each in (train.max_steps, train.warmup_steps))
    return replace(train, max_steps=max_steps, warmup_steps=warmup_steps)


def _recorded_rules(job: Job, checkpoints: Path, remote: BucketRun | None) -> Rules:
    """A resumed run goes on under its checkpoint's rules."""
    if stored := remote.listed(checkpoints) if remote else []:
        return stored[-1].rules
    if own := latest(checkpoints, lambda warning: None):
        return own.rules
    if job.resume_from:  # This is a new run, but with that run's rows, model and loss.
        theirs = job.resume_from.rules
        kept = "narrow_rows", "keep_stored_head", "adapt_text_model", *UNRECORDED
        return replace(job.start.rules, **{name: getattr(theirs, name) for name in kept})
    return job.start.rules


def _without_defaults(model: Settings) -> Settings:
    return shaping(validate(ModelSettings, model))


def _to_resume(pinned: ModelPin, origin: Origin, catalog: Catalog) -> Checkpoint:
    checkpoint = Checkpoint.named(catalog.locate(pinned, "train.resume_from"), "train.resume_from")
    recorded = checkpoint.index["origin"] | {"model": _without_defaults(checkpoint.index["origin"]["model"])}
    if differing := [name for name in {**recorded, **origin} if origin.get(name) != recorded.get(name)]:
        raise UserError(
            f"train.resume_from: that checkpoint's run differs from this one in: {', '.join(differing)}. Change these "
            "settings back, or name the checkpoint as model.base to start a new run from its weights."
        )
    return checkpoint


def _prompt_ids(settings: SampleSettings, tokens: Tokens) -> list[list[int]]:
    if not settings.prompts:
        return []
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(tokens.tokenizer_folder)
    encoder, as_chat = Encoder(tokenizer), bool(tokenizer.chat_template) and not settings.raw
    return [
        encoder.prompt_ids(prompt, f"train.samples.prompts.{number}", as_chat=as_chat, limit=tokens.max_length)
        for number, prompt in enumerate(settings.prompts)
    ]


def _introduce(tokens: Tokens, events: Events) -> None:
    backend = Tokenizer.from_file(str(tokens.tokenizer_folder / "tokenizer.json"))

    def spelt(token: int | None) -> str:
        return "none" if token is None else f"{backend.id_to_token(token)} ({token})"

    roles = ", ".join(f"{name.removesuffix('_token_id')} {spelt(token)}" for name, token in tokens.special_ids.items())
    events.detail(f"Special tokens: {roles}; stops at {', '.join(map(spelt, tokens.stop_ids))}")
    example = marked_example(tokens, backend)
    events.emit("example", f"An example, with its [[trained]] tokens: {example!r}", is_detail=True)
