"""Stage 1: pins all that DVC cannot see, for each later stage.

A later stage depends on its pins and not on params.yaml, so it reruns only when something that shapes
its result has changed.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

from lmloom.base.hashing import hash_folder, hash_value
from lmloom.base.settings import shaping
from lmloom.catalog import starts
from lmloom.catalog.checkout import describe
from lmloom.catalog.models import limit_in
from lmloom.catalog.production import JUDGE, attempts, pin_production
from lmloom.catalog.starts import pin_tokenizer
from lmloom.cluster import check_cluster
from lmloom.data.copies import remove_run_copies
from lmloom.data.pins import pin_file, pin_named
from lmloom.data.reading import Reading
from lmloom.data.sources import source_for
from lmloom.data.user_code import code_files
from lmloom.evaluation import metrics
from lmloom.exports import exporters
from lmloom.operations import checkpoint_folders
from lmloom.params.answers import METRICS_KEY
from lmloom.params.load import apply
from lmloom.params.schema import Params
from lmloom.registry import forgotten as registry_list
from lmloom.stored import checkout, forgotten as project_list, sweep
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.pins import FilePin, ProductionPin, SourcePin
from lmloom.stored.snapshot import (
    AnswerPins,
    EvaluatePins,
    IngestPins,
    PublishPins,
    Settings,
    Snapshot,
    TokenizePins,
    TrainPins,
    write_all,
)
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.tasks import retraining
from lmloom.tasks.inputs import Setup
from lmloom.trainer.launch.training import check_installed, check_quantize
from lmloom.trainer.settings import DeepSpeedSettings, WandbSettings


def take(given: Setup) -> Snapshot:
    """Brings in the files that DVC tracks, and writes the snapshot with its place in Git."""
    workspace, raw = given.workspace, dict(given.raw)
    edited = given.tracked.provide_all(workspace, given.params, given.events.info)
    for name in edited:
        given.events.warn(f"{name} differs from what DVC has saved, and is read as it is. To save it: dvc add {name}")
    pins = run(given)
    apply(raw, pins["publish"]["chosen"])
    place = describe(workspace, given.params, raw, given.versions, edited)
    if place["lacks_registry"]:
        pins["evaluate"]["production"] = _production_as_committed(pins, given)
    write_all(workspace, pins)
    checkout.write(workspace, place)
    return pins


def run(given: Setup) -> Snapshot:
    forgotten = _forgotten(given)
    given, chosen, replay = retraining.start_of(given, forgotten)
    params, deepspeed = given.with_launch_files()
    for note in deepspeed.notes:
        given.events.warn(note)
    if not given.sample:
        _check_early(params, given)
    params, train = _pin_training(params, deepspeed.scheduler, given)
    base, architecture = train["base"], train["architecture"]
    retraining.require_unaffected(base, given, forgotten)
    files = pin_tokenizer(params.tokenize, params.model, given.catalog)

    ingest, sources = pin_data(given, forgotten)
    tokenize = TokenizePins(
        base=base,
        limit=limit_in(architecture) if architecture else None,
        grows=bool(architecture and params.model.scratch),
        max_length=params.model.max_length,
        tokenize=shaping(params.tokenize),
        files=files,
    )
    if replay:
        tokenize["replay"], train["blend"] = replay, params.retrain.blend
    if "objective" in ingest:
        tokenize["preferences"] = True
    training_hash = hash_value([ingest, tokenize, train, STAGE_VERSIONS | {"evaluate": None}])
    evaluate = EvaluatePins(
        base=base,
        production=None if given.sample else pin_production(given.versions, training_hash, given.workspace),
        evaluate=shaping(params.evaluate),
        targets={"turns": params.tokenize.turns, "add_eos": params.tokenize.add_eos},
        samples=shaping(params.train.samples),
        evaluate_only=sorted(name for name, each in params.sources.items() if each.evaluate_only),
        answers=_pin_answers(params, training_hash, given),
    )
    if forgotten:
        evaluate["forgotten"] = hash_value(ingest["forgotten"])
    if params.export.formats:
        evaluate["export"] = shaping(params.export)
    publish = PublishPins(
        base=base, sources=sources, tokenizer=files, params=asdict(params), chosen=chosen, training_hash=training_hash
    )
    return Snapshot(ingest=ingest, tokenize=tokenize, train=train, evaluate=evaluate, publish=publish)


def summary(result: Snapshot) -> str:
    base = result["train"]["base"]
    return f"pinned {', '.join([*result['ingest']['sources'], *([base['reference']] if base else [])])}"


def pin_data(given: Setup, forgotten: Forgotten) -> tuple[IngestPins, dict[str, SourcePin]]:
    """Returns all that ingest reads, and also each source's pin alone."""
    params = given.params
    remove_run_copies(given.workspace)
    readings = [given.reading(name, params.sources[name], params.ingest) for name in sorted(params.sources)]
    lent = sweep.borrowed(given.workspace, forgotten)
    sources = {reading.name: lent.get(reading.name) or pin_source(reading) for reading in readings}
    ingest = IngestPins(
        sources={name: {"settings": shaping(params.sources[name]), **pin} for name, pin in sources.items()},
        split=shaping(params.split),
        ingest=shaping(params.ingest),
    )
    if params.train.objective != "sft":
        ingest["objective"] = params.train.objective
    if forgotten:
        ingest["forgotten"] = sorted(forgotten)
    return ingest, sources


def pin_source(reading: Reading) -> SourcePin:
    """Pins a source's data, and the files that its filters run or read."""
    workspace, files = reading.workspace, []
    for at, entry in enumerate(reading.settings.filters):
        if entry.python:
            paths = code_files(reading.key(f"filters.{at}.python"), entry.python, workspace.checkout)
            files += [pin_file(path, workspace) for path in paths]
        files += [pin_named(reading.key(f"filters.{at}.deps"), path, workspace) for path in entry.deps]
    return SourcePin(filter_files=files, pin=source_for(reading.settings).pin(reading))


def ignored_settings(params: Params, raw: Settings) -> Iterator[str]:
    if params.train.deepspeed.config and params.train.strategy != "deepspeed":
        yield (
            "Without `strategy: deepspeed`, train.deepspeed.config sets only the batch sizes, the optimizer and the "
            "precision."
        )
    elif params.train.deepspeed != DeepSpeedSettings() and params.train.strategy != "deepspeed":
        yield "train.deepspeed has no effect without `strategy: deepspeed`."
    if params.train.wandb != WandbSettings() and "wandb" not in params.train.trackers:
        yield "train.wandb has no effect without `trackers: [wandb]`."
    for key, objectives in {"beta": ("dpo", "kto"), "bad_weight": ("kto",)}.items():
        if key in (raw.get("train") or {}) and params.train.objective not in objectives:
            yield f"train.{key} has no effect without `objective: {'` or `'.join(objectives)}`."
    if "blend" in (raw.get("retrain") or {}) and params.retrain.replay is None:
        yield "retrain.blend has no effect without retrain.replay."
    if "vocab_size" in (raw.get("tokenize") or {}) and params.model.base and params.tokenize.tokenizer != "train":
        yield "tokenize.vocab_size has no effect without `tokenizer: train`."


def _production_as_committed(pins: Snapshot, given: Setup) -> ProductionPin | None:
    """Lets a clone without the registry keep the scores of an unchanged model, and with them its `dvc.lock`."""
    then = given.tracked.committed_pins(given.workspace)
    is_unchanged = then and then["publish"].get("training_hash") == pins["publish"]["training_hash"]
    return then["evaluate"].get("production") if then and is_unchanged else None


def _forgotten(given: Setup) -> Forgotten:
    """The project's copy of the list, which a real run first brings up to date from the registry."""
    if not given.sample:
        project_list.add_to_project(given.workspace, registry_list.read(given.versions))
    return project_list.in_project(given.workspace)


def _check_early(params: Params, given: Setup) -> None:
    """These faults would otherwise show only after hours of training, or never."""
    check_quantize(params.model, params.train)
    check_installed(params.train)
    given.versions.store.check()
    check_cluster(params, given.workspace.project)
    starts.check_weights(params.model, given.workspace)
    for exporter in exporters(params.export, given.workspace).values():
        exporter.require_tools()
    for message in ignored_settings(params, given.raw):
        given.events.warn(message)


def _pin_answers(params: Params, training_hash: str, given: Setup) -> AnswerPins:
    """It also loads the user's functions and schemas, whose faults would otherwise show only after training."""
    workspace, entries, files = given.workspace, params.evaluate.answers.entries, list[FilePin]()
    for entry in entries:
        paths = code_files(METRICS_KEY, entry.python, workspace.checkout) if entry.python else []
        files += [pin_file(path, workspace) for path in paths]
        files += [pin_named(METRICS_KEY, entry.json.schema, workspace)] if entry.json else []
    if files:
        metrics.available(params.evaluate.answers, METRICS_KEY, workspace, given.events)
    has_judge = any(entry.judge for entry in entries) and not given.sample
    attempt = attempts(JUDGE, training_hash, workspace) if has_judge else 0
    return AnswerPins(files=files, decide_by=params.publish.answer_figure, attempt=attempt)


def _pin_training(params: Params, scheduler: Settings | None, given: Setup) -> tuple[Params, TrainPins]:
    """Also returns the params as they apply, since an adapter that is continued keeps its shape."""
    catalog, workspace, model = given.catalog, given.workspace, params.model
    base = starts.pin_base(model, catalog)
    config, rules = starts.base_config(base, catalog), {"narrow_rows": model.max_length == "auto"}
    starts.check_unquantized(model, config)
    if model.lora and starts.has_towers_or_experts(config):
        rules["adapt_text_model"] = True
    adapter = catalog.adapter_of(base) if base and model.lora and not model.lora.fresh else None
    if adapter and model.lora:
        model = replace(model, lora=starts.continuing(model.lora, given.raw["model"]["lora"] or {}, adapter))
        given.events.info(f"Continuing the adapter of {model.base}, on the base that it was trained on.")
    resume_from = starts.pin_checkpoint(params.train.resume_from, catalog) if params.train.resume_from else None
    for pin in (base, resume_from):
        if pin and "checkpoint" in pin and not given.sample:
            checkpoint_folders.spare(workspace.resolve(pin["reference"]), workspace)

    # The trainer takes the row length from the tokens, and the base from its pin.
    settings = shaping(replace(model, max_length="auto", revision=None))
    if base and not model.weights:
        settings["base"] = base["reference"]
    return replace(params, model=model), TrainPins(
        base=base,
        adapter=hash_folder(adapter) if adapter else None,
        architecture=None if base else starts.architecture_of(model, workspace),
        seed=params.seed,
        model=settings,
        train=params.train.shaping_weights(),
        scheduler=scheduler,
        resume_from=resume_from,
        rules=rules,
    )
