"""Finds what would stop a run, before it costs a night."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmloom.api.rehearsal import Rehearsal, rehearsing
from lmloom.base import atomic
from lmloom.base.errors import LmloomError, NoRecords, TransientError, UserError, explain, first_line
from lmloom.base.events import Event
from lmloom.base.secrets import read_secret
from lmloom.catalog import starts, tokenizers
from lmloom.data.filters import steps_of
from lmloom.data.sources import source_for
from lmloom.registry import hub, open_store
from lmloom.storage.s3 import is_s3
from lmloom.tasks import snapshot
from lmloom.tasks.resolving import resolved
from lmloom.trainer.launch.training import check_installed
from lmloom.trainer.model.weight_files import weight_files


@dataclass(frozen=True)
class Finding:
    subject: str
    message: str
    error: LmloomError | None = None


def check(
    project: str | Path = ".",
    *,
    params_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> list[Finding]:
    """One finding for each source, the model, the registry and so on. Invalid params raise at once."""
    with rehearsing(project, params_file, overrides) as rehearsal:
        findings = [Finding("params", "valid")]
        findings += [_attempt(subject, partial(test, rehearsal)) for subject, test in _inputs(rehearsal)]
        if not any(finding.error for finding in findings):
            findings.append(_attempt("data", partial(_data, rehearsal, on_event)))
        findings += [_attempt(subject, partial(test, rehearsal)) for subject, test in _outputs(rehearsal)]
        if not any(finding.error for finding in findings):
            findings.append(_attempt("estimate", partial(_estimate, rehearsal, on_event)))
        for message in snapshot.ignored_settings(rehearsal.params, rehearsal.raw_params):
            on_event({"stage": "params", "kind": "warning", "message": message})
    return findings


Tests = Iterator[tuple[str, Callable[[Rehearsal], str]]]


def _inputs(rehearsal: Rehearsal) -> Tests:
    yield from ((f"sources.{name}", partial(_source, name)) for name in rehearsal.params.sources)
    yield "model", _model


def _outputs(rehearsal: Rehearsal) -> Tests:
    yield "train", _trainer
    yield "registry", _registry
    if rehearsal.params.publish.hub:
        yield "publish.hub", _hub
    if "wandb" in rehearsal.params.train.trackers:
        yield "wandb", _wandb
    if "retrain" in rehearsal.raw_params:
        yield "retrain", _schedule
    if read_secret(rehearsal.params.notify.urls_env) or read_secret(rehearsal.params.notify.heartbeat_env):
        yield "notify", _notify


def _attempt(subject: str, test: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, test())
    except Exception as error:
        explained = explain(error)
        return Finding(subject, str(explained), explained)


def _source(name: str, rehearsal: Rehearsal) -> str:
    params, context = rehearsal.params, rehearsal.context("check", sample=1)
    settings, pinned = params.sources[name], snapshot.pin_source(name, params, context)
    steps_of(name, settings, rehearsal.workspace.project)
    parts = source_for(settings).read(context.reading(name, settings, params.ingest), pinned["pin"])
    filled = [split for split, chunks in parts.items() if next(iter(chunks), None)]
    if not filled:
        return "reached, and has no records"
    return "reached" if list(parts) == ["train"] else f"reached, with its own splits: {', '.join(filled)}"


def _model(rehearsal: Rehearsal) -> str:
    model, workspace = rehearsal.params.model, rehearsal.workspace
    tokenizers.pin(rehearsal.params.tokenize, workspace)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from lmloom.trainer import optimizer
    from lmloom.trainer.model import loading, lora

    starts.check_weights(model, workspace)
    if base := starts.pin_base(model, workspace):
        folder = starts.fetch(base, workspace, weights=False)
        config = atomic.read_json(folder / "config.json")
        kind = (config.get("architectures") or [config.get("model_type")])[0]
        is_known = config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in config
        if not is_known or str(kind).endswith("ForMaskedLM"):
            raise UserError(f"model.base: {model.base} is a {kind}, and not a causal language model. Name one that is.")
        if "sha256" in base and not weight_files(folder):
            raise UserError(f"model.base: {folder} holds no weights. Copy or download the model again.")
        layers = loading.skeleton(loading.load_config(folder))
    else:
        layers = loading.skeleton(loading.new_config(starts.architecture_of(model, workspace) or {}))
    if model.lora:
        lora.check_names(layers, model.lora)
    else:
        optimizer.without_decay(layers, rehearsal.params.train.no_decay)
    if not base:
        return f"a new GPT-2, size {model.scratch}" if model.scratch else f"a new {type(layers).__name__}"
    return f"{base['reference']}, a {type(layers).__name__} of {layers.num_parameters():,} parameters"


def _data(rehearsal: Rehearsal, on_event: Callable[[Event], None]) -> str:
    events: list[Event] = []
    is_whole = False
    try:
        is_whole = rehearsal.tokenize(1, events.append)
    except NoRecords:
        is_whole = True
        if not any("refusal" in event for event in events):  # A run would stop at that, which is the cause.
            raise
    finally:
        # A share of a sample is an estimate, and stays a warning.
        refusals = [event["refusal"] for event in events if is_whole and "refusal" in event]
        for event in events:
            if event.get("refusal") not in refusals:
                on_event(event)
    if refusals:
        raise UserError(" ".join(refusals))
    records, tokens = (atomic.read_json(rehearsal.workspace.metrics(stage)) for stage in ("ingest", "tokenize"))
    publish = rehearsal.params.publish
    if is_whole and not records["test"]:
        on_event({"stage": "ingest", "kind": "warning", "message": "The test split is empty, so no model is promoted."})
    elif is_whole and records["test"] < publish.min_documents and publish.promote == "gate":
        message = (
            f"The gate needs {publish.min_documents} test documents and would have {records['test']}, so no model is "
            "promoted. Add data, or raise split.test."
        )
        on_event({"stage": "ingest", "kind": "warning", "message": message})
    return (
        f"{'all' if is_whole else 'the first'} {records['read']:,} records give {records['train']:,} to train on, "
        f"with {tokens['train']['target_tokens']:,} target tokens"
    )


def _trainer(rehearsal: Rehearsal) -> str:
    train = resolved(rehearsal.params, rehearsal.raw_params, rehearsal.workspace)[0].train
    check_installed(train)
    return ", ".join([f"strategy {train.strategy}", *(f"{tracker} is installed" for tracker in train.trackers)])


def _estimate(rehearsal: Rehearsal, on_event: Callable[[Event], None]) -> str:
    from lmloom.api.estimate import estimate

    return estimate(rehearsal, lambda message: on_event({"stage": "train", "kind": "warning", "message": message}))


def _registry(rehearsal: Rehearsal) -> str:
    params = rehearsal.params
    snapshot.check_registry(params, rehearsal.workspace)
    if is_s3(params.registry):
        store, key = open_store(params.registry, params.registry_s3, rehearsal.workspace), f".check-{uuid.uuid4().hex}"
        answers = [store.swap(key, b"1", None), store.swap(key, b"2", None), store.swap(key, b"3", '"stale"')]
        store.remove(key)
        if answers != [True, False, False]:
            raise UserError(
                "registry: this server ignores If-Match or If-None-Match, so publishers could overwrite each other. "
                "Upgrade it, or use a folder."
            )
    return f"{params.registry} can be written to"


def _hub(rehearsal: Rehearsal) -> str:
    settings = rehearsal.params.publish.hub
    assert settings
    return f"signed in as {hub.user(settings)}. Nothing was uploaded"


def _wandb(rehearsal: Rehearsal) -> str:
    check_installed(rehearsal.params.train)
    if (mode := os.environ.get("WANDB_MODE", "online")) not in ("online", "shared"):
        return f"WANDB_MODE is {mode}, so it needs no server"
    import wandb

    read_secret("WANDB_API_KEY")
    os.environ.setdefault("WANDB_SILENT", "true")
    try:
        return f"signed in as {wandb.Api(timeout=10).viewer.username}"
    except Exception as error:  # wandb raises its own kinds, and those of its HTTP client.
        kind = TransientError if "connect" in str(error).lower() else UserError
        raise kind(
            f"train.trackers: W&B cannot be used: {first_line(error)} Set WANDB_API_KEY in .env, or WANDB_MODE=offline."
        ) from None


def _schedule(rehearsal: Rehearsal) -> str:
    from lmloom.flows.deploy import check_schedule

    check_schedule(settings := rehearsal.params.retrain)
    return f"at `{settings.cron}`, {settings.timezone}" if settings.cron else "not scheduled"


def _notify(rehearsal: Rehearsal) -> str:
    from lmloom.operations.notify import heartbeat_url, services_for

    variable, problems = rehearsal.params.notify.urls_env, list[str]()
    services = services_for(variable, problems.append)
    heartbeat_url(rehearsal.params.notify.heartbeat_env, problems.append)
    if problems:
        raise UserError(problems[0])
    return f"{variable} names {len(services)} service{'s' * (len(services) != 1)}. No message was sent"
