"""Finds what would stop a run, before it costs a night."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmloom.api.dry_run import Tokenized, dry_run, tokenize_first
from lmloom.base import atomic
from lmloom.base.errors import LmloomError, NoRecords, UserError, explain, first_line
from lmloom.base.events import Event, Events, Say
from lmloom.base.plurals import plural
from lmloom.base.secrets import read_secret
from lmloom.catalog import starts
from lmloom.catalog.starts import pin_tokenizer
from lmloom.cluster import check_ray
from lmloom.data.filters import steps_of
from lmloom.data.records import judged_in, record_files
from lmloom.data.sources import source_for
from lmloom.evaluation.metrics.judge import Judge
from lmloom.exports import exporters
from lmloom.exports.trial import try_out
from lmloom.flows.deploy import check_schedule
from lmloom.operations.notify import heartbeat_url, services_for
from lmloom.registry import hub
from lmloom.storage import cluster_store
from lmloom.storage.store import Store
from lmloom.tasks import snapshot
from lmloom.tasks.inputs import Setup, for_train
from lmloom.trainer.data.preferences import imbalance, marks
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.launch.training import check_installed, check_quantize
from lmloom.trainer.logging import mlflow_runs
from lmloom.trainer.model.weight_files import weight_files


@dataclass(frozen=True)
class Finding:
    """The result of one check. `error` is None if the check passed, and `has_warning` says whether it warned."""

    subject: str
    message: str
    error: LmloomError | None = None
    has_warning: bool = False


def check(
    project: str | Path = ".",
    *,
    params_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[Finding]:
    """Checks the params, the sources, the model and the registry, and returns a `Finding` for each of them.

    A problem is returned in the finding's `error`. Invalid params raise `UserError` instead.
    """
    findings, data = [Finding("params", "valid")], list[Tokenized]()
    heard = list[str]()

    def hear(event: Event) -> None:
        heard.append(event["kind"])
        on_event(event)

    def attempt(subject: str, test: Callable[..., str], *arguments: object) -> None:
        heard.clear()
        try:
            findings.append(Finding(subject, test(*arguments), has_warning="warning" in heard))
        except Exception as error:
            findings.append(Finding(subject, str(explained := explain(error)), explained))

    with dry_run(project, params_file, overrides) as setup:
        params = setup.params
        for name in params.sources:
            attempt(f"sources.{name}", _source, name, setup)
        attempt("model", _model, setup)
        if not any(finding.error for finding in findings):
            attempt("data", _data, setup, data.append, hear)
        attempt("train", _trainer, setup)
        if params.export.formats:
            attempt("export", _export, setup, bool(data) and not any(finding.error for finding in findings))
        attempt("registry", _registry, setup)
        if bucket := cluster_store(params.cluster, setup.workspace.project):
            attempt("cluster.storage", _bucket, bucket)
            if params.cluster.ray:
                attempt("cluster.ray", _cluster, setup, bucket, hear)
        if settings := params.publish.hub:
            attempt("publish.hub", lambda: f"signed in as {hub.check(settings)}. Nothing was uploaded")
        if "mlflow" in params.train.trackers:
            attempt("mlflow", _mlflow, setup)
        if "wandb" in params.train.trackers:
            attempt("wandb", _wandb, setup)
        if judge := next((each.judge for each in params.evaluate.answers.entries if each.judge), None):
            attempt("judge", lambda: Judge(judge, setup.workspace).try_out())
        if "retrain" in setup.raw:
            attempt("retrain", _schedule, setup)
        if read_secret(params.notify.urls_env) or read_secret(params.notify.heartbeat_env):
            attempt("notify", _notify, setup)
        if not (params.cluster.ray or any(finding.error for finding in findings)):  # It knows only this machine.
            from lmloom.api.estimate import estimate

            attempt("estimate", estimate, setup, data[0], Events("train", hear).warn)
        for message in snapshot.ignored_settings(params, setup.raw):
            Events("params", on_event).warn(message)
    return findings


def _source(name: str, setup: Setup) -> str:
    settings = setup.params.sources[name]
    reading = setup.reading(name, settings, setup.params.ingest)
    pinned = snapshot.pin_source(reading)
    steps_of(name, settings, setup.workspace.project)
    parts = source_for(settings).read(reading, pinned["pin"])
    filled = [split for split, chunks in parts.items() if next(iter(chunks), None)]
    if not filled:
        return "reached, but has no records"
    return "reached" if list(parts) == ["train"] else f"reached, with its own splits: {', '.join(filled)}"


def _model(setup: Setup) -> str:
    model, workspace = setup.params.model, setup.workspace
    pin_tokenizer(setup.params.tokenize, model, setup.catalog)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from lmloom.trainer import optimizer
    from lmloom.trainer.model import loading, lora

    starts.check_weights(model, workspace)
    if base := starts.pin_base(model, setup.catalog):
        folder = setup.catalog.fetch(base, weights=False)
        config = atomic.read_json(folder / "config.json")
        starts.check_unquantized(model, config)
        kind = (config.get("architectures") or [config.get("model_type")])[0]
        is_known = config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in config
        if not is_known or str(kind).endswith("ForMaskedLM"):
            raise UserError(
                f"model.base: {model.base} is a {kind}, and not a causal language model. Name a causal language model "
                "instead."
            )
        if "sha256" in base and not weight_files(folder):
            raise UserError(f"model.base: {folder} holds no weights. Copy or download the model again.")
        layers = loading.skeleton(loading.load_config(folder))
    else:
        layers = loading.skeleton(loading.new_config(starts.architecture_of(model, workspace) or {}))
    if model.lora:
        lora.check_names(layers, model.lora)
    else:
        optimizer.without_decay(layers, setup.params.train.no_decay)
    if not base:
        return f"a new GPT-2, size {model.scratch}" if model.scratch else f"a new {type(layers).__name__}"
    return f"{base['reference']}, a {type(layers).__name__} of {layers.num_parameters():,} parameters"


def _data(setup: Setup, keep: Callable[[Tokenized], None], on_event: Callable[[Event], None]) -> str:
    events: list[Event] = []
    is_whole = False
    try:
        keep(found := tokenize_first(setup, 1, events.append))
        records, tokens, is_whole = found
    except NoRecords:
        is_whole = True
        if not any("refusal" in event for event in events):  # A run would stop at that, which is the cause.
            raise
    finally:
        # A share of a sample is an estimate, and stays a warning.
        for event in events:
            if not (is_whole and "refusal" in event):
                on_event(event)
    if is_whole and (refusals := [event["refusal"] for event in events if "refusal" in event]):
        raise UserError(" ".join(refusals))
    publish, warn = setup.params.publish, Events("ingest", on_event).warn
    test = sum(len(judged_in(path)) for path in record_files(setup.workspace.artifacts / "records" / "test"))
    if is_whole and not records["test"]:
        warn("The test split is empty, so no model is promoted.")
    elif is_whole and test < publish.min_documents and publish.is_gated:
        warn(
            f"The gate needs {publish.min_documents} test records and would have {test}, so no model is promoted. Add "
            "data, or raise split.test."
        )
    return (
        f"{'all' if is_whole else 'the first'} {records['read']:,} records give {records['train']:,} to train on, "
        f"with {tokens['train']['target_tokens']:,} target tokens{_marks(setup, warn)}"
    )


def _marks(setup: Setup, warn: Say) -> str:
    """Under KTO, the counts show whether the labels or the threshold mean what the user thinks."""
    if setup.params.train.objective != "kto":
        return ""
    good, bad = marks(Tokens.open(setup.workspace.artifacts / "tokens").split("train"))
    if warning := imbalance(good, bad, setup.params.train.bad_weight):
        warn(warning)
    return f", in {good:,} good and {bad:,} bad answers"


def _trainer(setup: Setup) -> str:
    train = setup.with_launch_files()[0].train
    check_quantize(setup.params.model, train)
    check_installed(train)
    return ", ".join([f"strategy {train.strategy}", *(f"{tracker} is installed" for tracker in train.trackers)])


def _export(setup: Setup, has_tokenizer: bool) -> str:
    chosen = exporters(setup.params.export, setup.workspace).values()
    for exporter in chosen:
        exporter.require_tools()
    labels = ", ".join(exporter.label for exporter in chosen)
    if not has_tokenizer:
        return f"the tools for {labels} are installed. They are tried on the model once the checks above pass"
    try_out(setup.params.export, for_train(setup).pins, setup.catalog)
    return f"the model's architecture and tokenizer suit {labels}"


def _registry(setup: Setup) -> str:
    setup.versions.store.check(by_writing=True)
    return f"{setup.params.registry} can be written to"


def _bucket(bucket: Store) -> str:
    bucket.check(by_writing=True)
    return f"{bucket.uri()} can be written to"


def _cluster(setup: Setup, bucket: Store, on_event: Callable[[Event], None]) -> str:
    check_ray(setup.params)
    from lmloom.cluster import checking

    return checking.check(setup.with_launch_files()[0], bucket, Events("train", on_event))


def _mlflow(setup: Setup) -> str:
    check_installed(setup.params.train)
    return mlflow_runs.check(setup.workspace, setup.params.name)


def _wandb(setup: Setup) -> str:
    check_installed(setup.params.train)
    if (mode := os.environ.get("WANDB_MODE", "online")) not in ("online", "shared"):
        return f"WANDB_MODE is {mode}, so W&B needs no server"
    import wandb

    read_secret("WANDB_API_KEY")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        return f"signed in as {wandb.Api(timeout=10).viewer.username}"
    except Exception as error:  # wandb raises its own kinds, and those of its HTTP client.
        raise UserError(
            f"train.trackers: W&B cannot be used: {first_line(error)} Set WANDB_API_KEY in .env, or WANDB_MODE=offline."
        ) from None


def _schedule(setup: Setup) -> str:
    check_schedule(settings := setup.params.retrain)
    return f"at `{settings.cron}`, {settings.timezone}" if settings.cron else "not scheduled"


def _notify(setup: Setup) -> str:
    variable, problems = setup.params.notify.urls_env, list[str]()
    services = services_for(variable, problems.append)
    heartbeat_url(setup.params.notify.heartbeat_env, problems.append)
    if problems:
        raise UserError(problems[0])
    return f"{variable} names {plural(len(services), 'service')}. No message was sent"
