"""Runs one stage: reads params.yaml, builds the stage's input, stores its result, and records how it ended."""

import sys
import traceback
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, UserError, did_you_mean, explain, failed_write, writing
from lmloom.base.events import Events
from lmloom.base.git import ignore_all_in
from lmloom.base.locks import shared
from lmloom.base.remote_code import trusting
from lmloom.base.secrets import redact
from lmloom.base.workspace import STAGES, Workspace
from lmloom.catalog.checkout import NO_DVC, TrackedFiles
from lmloom.cluster import launching
from lmloom.data.copies import remove_run_copies
from lmloom.operations import own_files
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.stored import forgotten, snapshot
from lmloom.stored.stages import OUTPUTS, has_finished
from lmloom.tasks import inputs

_WITH_RANKS = ("train", "evaluate")
_INPUTS = {
    "ingest": inputs.for_ingest,
    "tokenize": inputs.for_tokenize,
    "train": inputs.for_train,
    "evaluate": inputs.for_evaluate,
    "publish": inputs.for_publish,
}


def check_name(stage: str) -> None:
    if stage not in STAGES:
        raise UserError(f"There is no stage `{stage}`. {did_you_mean(stage, STAGES)}")


def run_stage(
    stage: str,
    workspace: Workspace,
    overrides: Mapping[str, Any] | None = None,
    tracked: TrackedFiles = NO_DVC,
    *,
    ends_process: bool = False,
) -> None:
    """`ends_process` says that nothing else will run in this process."""
    check_name(stage)
    if not workspace.params_file.exists():
        raise UserError(f"{workspace.root} has no params.yaml. Go to your project's folder, or run `lmloom init`.")
    events = workspace.events(stage)
    try:
        for earlier in STAGES[: STAGES.index(stage)]:
            if not has_finished(workspace, earlier):
                raise UserError(
                    f"The {stage} stage needs the output of the {earlier} stage. Run `lmloom stage {earlier}` first."
                )
        with shared(workspace.in_use), shared(workspace.activity), own_files.replacing(workspace, stage):
            events.emit("started")
            fields = _run(stage, workspace, overrides or {}, events, tracked, ends_process)
    except (Exception, KeyboardInterrupt) as error:
        explained = explain(error, workspace.log(stage))
        with suppress(OSError):  # A full disk must not hide the error.
            events.error("failed", explained)
            if not isinstance(error, LmloomError):
                workspace.log(stage).parent.mkdir(exist_ok=True)
                with workspace.log(stage).open("a", encoding="utf-8") as log:
                    log.write(redact(traceback.format_exc()))
        raise explained from None
    events.emit("finished", **fields)


def _run(
    stage: str,
    workspace: Workspace,
    overrides: Mapping[str, Any],
    events: Events,
    tracked: TrackedFiles,
    ends_process: bool,
) -> dict[str, str]:
    """Returns the fields of the event that ends the stage."""
    ignore_all_in(workspace.state)
    if stage not in STAGES[:2]:  # DVC may have had the records already, and then ingest has not removed these.
        remove_run_copies(workspace)
    if stage != "snapshot" and not workspace.restored:
        forgotten.require_pinned(workspace, forgotten.in_project(workspace))
    chosen = {} if stage == "snapshot" else snapshot.read(workspace, "publish")["chosen"]
    params, raw = load(workspace.params_file, {**chosen, **overrides})
    folder = next((output for output, files in OUTPUTS[stage].items() if files), "")
    trusted = params.model.trust_remote_code
    if stage == "tokenize" and ends_process and not trusted:
        # transformers spends seconds on importing torch if it finds it, and only a model's own tokenizer may need it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        with (
            environment.of(workspace.project),
            trusting(trusted),
            launching(params, workspace.project, events) if stage in _WITH_RANKS else nullcontext(),
            writing(workspace.artifacts / folder),
        ):
            module = import_module(f"lmloom.tasks.{stage}")
            setup = inputs.Setup.of(workspace, params, raw, events, tracked)
            if stage == "snapshot":
                result = module.take(setup)
            else:
                result = module.run(_INPUTS[stage](setup))
                atomic.write_json(workspace.metrics(stage), result)
    except OSError as error:
        if failed_write(error):  # What is freed here lets a full disk still take the message.
            own_files.remove(workspace, stage)
        raise
    return {"message": module.summary(result)} | ({"headline": module.headline(result)} if stage == "publish" else {})
