"""`lmloom evaluate`: the figures of any model on any file."""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from lmloom.api.calls import in_project, scratch_workspace
from lmloom.base.errors import LmloomError, UserError, did_you_mean
from lmloom.base.events import Event, Events
from lmloom.base.plurals import plural
from lmloom.base.secrets import read_secret
from lmloom.base.workspace import Workspace
from lmloom.catalog.models import Catalog
from lmloom.data.forgetting import Sieve
from lmloom.data.ingest import ingest
from lmloom.data.reading import FILE_ARGUMENT, PinnedData, Reading, file_settings
from lmloom.data.sources import pin_now
from lmloom.evaluation.answers.questions import Answers, Question, questions_in
from lmloom.evaluation.answers.server import Server
from lmloom.evaluation.answers.tables import answer_figures, confusions, judge_fault, score_answers
from lmloom.evaluation.joined import joined_text
from lmloom.evaluation.measuring import Exam, Measured, Subject, measure
from lmloom.evaluation.metrics import available
from lmloom.evaluation.scores import protocol_of, summarize
from lmloom.evaluation.scoring import AUTO_WINDOW, Method, score_joined
from lmloom.flows.dvc.revisions import local_model
from lmloom.params.answers import check_url
from lmloom.params.load import apply, flatten
from lmloom.params.schema import EvaluateSettings, IngestSettings, SplitSettings
from lmloom.params.validate import Key, as_option, dotted, validate
from lmloom.stored import forgotten
from lmloom.trainer.launch.ranks import run_on_ranks

_PROTOCOLS = ("documents", "joined")
_SERVER_SECONDS = 300
_LIMITS = IngestSettings(max_rejected=1, near_duplicates=False)


def evaluate(
    model: str | Path,
    file: str | Path,
    *,
    metrics: Sequence[str | Mapping[str, Any]] | str | None = None,
    max_records: int | None = None,
    max_new_tokens: int | None = None,
    model_name: str | None = None,
    key_env: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    protocol: str = "documents",
    precision: str = "fp32",
    batch_size: int | None = None,
    workers: int | None = None,
    source: Mapping[str, Any] | None = None,
    project: str | Path = ".",
    trust_remote_code: bool = False,
    on_event: Callable[[Event], None] = lambda event: None,
) -> dict[str, Any]:
    """Measures a model on a file, and returns the metrics together with the settings that they were measured under.

    `source` takes the keys of a source, such as `format`. If you give `metrics`, the model answers every conversation
    in the file. Otherwise, the model answers up to 200 conversations.

    `model` can also be the base URL of an OpenAI-compatible server. The result then has only `answers`.
    """
    is_server = str(model).startswith(("http://", "https://"))
    if protocol not in _PROTOCOLS:
        raise UserError(f"--protocol: there is no protocol `{protocol}`. {did_you_mean(protocol, _PROTOCOLS)}")
    if protocol == "joined" and (metrics or is_server):
        raise UserError(
            "--protocol joined: this protocol scores one long text, and cannot score answers. Leave out --protocol."
        )
    if (model_name or key_env) and not is_server:
        raise UserError("--model-name and --key-env apply only if MODEL is a server's URL. Leave these options out.")
    count = sys.maxsize if metrics and max_records is None else max_records
    answers = {"metrics": metrics, "max_records": count, "max_new_tokens": max_new_tokens}
    options = {"max_length": max_length, "precision": precision, "batch_size": batch_size, "workers": workers}
    settings = validate(EvaluateSettings, {**options, "stride": stride, "answers": answers}, name=_as_option)
    events = Events("evaluate", on_event, is_dry_run=True)
    with in_project(project, trust_remote_code) as here, scratch_workspace(here.project) as scratch:
        scores = available(settings.answers, "--metric", here, events)
        data, test, questions = _source(file, source, scratch, events), scratch.artifacts / "records" / "test", []
        if protocol == "documents":
            sieve = Sieve.of(forgotten.in_project(here))  # Or their answers would be kept in the project again.
            ingest([data], SplitSettings(), _LIMITS, test.parent, replace(events, stage="ingest"), sieve)
            questions = questions_in(test, settings.answers.max_records, "all")
        if not questions and (metrics or is_server):
            raise UserError(
                f"FILE: {file} holds no conversation to answer. For a table, name its columns: --set "
                "fields.prompt=COLUMN --set fields.completion=COLUMN."
            )
        if is_server:
            server = _server(str(model), model_name, key_env)
            figures: dict[str, Any] = {"model": server.model}
            given = server.answers(questions, max_new_tokens, events)
        else:
            text = joined_text(*data) if protocol == "joined" else None
            figures, given = _measured(str(model), text or test, questions, settings, here, events)
            if not figures["scored_tokens"]:
                raise UserError(f"FILE: {file} holds nothing that this model can score. Check its content.")
        if not questions:
            return figures
        table = score_answers(questions, {"model": given}, settings.answers, scores, None, here, events)["model"]
    if fault := judge_fault(table):
        raise LmloomError(f"--metric: {fault}")
    return {**figures, "answers": answer_figures(table), "confusions": confusions(table)}


def _as_option(key: Key) -> str:
    if key[:2] == ("answers", "metrics"):
        return f"--metric {dotted(key[3:])}".removesuffix("name").strip()
    return as_option(key[-1:])


def _server(url: str, name: str | None, key_env: str | None) -> Server:
    try:
        check_url(url)
    except ValueError as error:
        raise UserError(f"MODEL: {error}") from None
    if not (key := read_secret(key_env) if key_env else "") and key_env:
        raise UserError("--key-env: there is no such environment variable. Give its name, and not the key itself.")
    return Server(
        url, name, key, _SERVER_SECONDS, "MODEL", "Name the variable that holds the server's API key with --key-env."
    )


def _measured(
    model: str, data: Path | str, questions: list[Question], settings: EvaluateSettings, here: Workspace, events: Events
) -> tuple[dict[str, Any], Answers]:
    """A local model's likelihoods on a folder of records or on a joined text, and its answers. Nothing is cached."""
    folder = Catalog(here).folder_of(local_model(model, here))
    exam, answers = Exam(_method(settings, folder, add_eos=isinstance(data, Path)), settings, questions), []
    with scratch_workspace(here.project) as scratch:
        log = Path(tempfile.gettempdir(), f"{scratch.root.name}.log")  # It stays if the ranks fail.
        if isinstance(data, str):
            work = partial(score_joined, folder, data, exam.method, settings.batch_size)
            scores = run_on_ranks(work, settings.workers, events, log)
        else:
            subjects = {"model": (Subject(model, None, [data]), lambda: folder)}
            found = cast(Measured, measure(subjects, exam, Workspace.home(scratch.root), events, log)["model"])
            scores, answers = found.scored.table(data), found.answers(exam)
        log.unlink(missing_ok=True)
    figures = summarize(scores)
    if figures["scored_tokens"] and (unread := len(scores) - figures["documents"]):
        events.warn(f"Not scored: {plural(unread, 'record')} that the chat template refuses.")
    return {**figures, "protocol": protocol_of(scores)}, answers


def _source(file: str | Path, keys: Mapping[str, Any] | None, scratch: Workspace, events: Events) -> PinnedData:
    raw: dict[str, Any] = {}
    apply(raw, {**flatten(keys), "path": {"test": str(file)}})
    settings = file_settings(raw)
    most_bytes = IngestSettings().max_record_bytes
    # As a sample, though of all its records, the file need not be hashed.
    reading = Reading(FILE_ARGUMENT, settings, scratch, most_bytes, events.warn, sys.maxsize, events.info)
    return pin_now(reading)


def _method(settings: EvaluateSettings, model: Path, *, add_eos: bool) -> Method:
    method = Method.of(settings, model, AUTO_WINDOW, "all", add_eos)
    if (settings.max_length or 0) > (window := method.window):
        raise UserError(f"--max-length: the model reads at most {window:,} tokens. Lower --max-length.")
    if (settings.stride or 0) > window:
        raise UserError(f"--stride: a stride above the window of {window:,} tokens would skip tokens. Lower --stride.")
    return method
