"""What ships is what is judged: each exported file answers the test questions, and the gate guards its figures."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from lmloom.base.errors import TransientError
from lmloom.base.events import Events
from lmloom.base.plurals import plural
from lmloom.base.workspace import Workspace
from lmloom.evaluation.answers.gains import Gains
from lmloom.evaluation.answers.local import requests_of
from lmloom.evaluation.answers.questions import Answer, Answers
from lmloom.evaluation.answers.server import Server
from lmloom.evaluation.answers.tables import answer_figures
from lmloom.evaluation.measuring import Exam
from lmloom.evaluation.samples import Writer
from lmloom.evaluation.scores import ScoreTables, of_sources, sources_in
from lmloom.exports import Exporter
from lmloom.params.schema import PublishSettings
from lmloom.stored.metrics import ExportFigures
from lmloom.trainer.data.shards import Tokens

_KEY = "export.formats"
_LEAST_LENGTH = 256
_ANSWER_SECONDS = 3600


def export_and_ask(
    formats: dict[str, Exporter], model: Path, output: Path, exam: Exam, workspace: Workspace, events: Events
) -> dict[str, Answers]:
    """Writes a folder for each format into `output`. Returns the answers of each format that has given any."""
    found = {}
    for name, exporter in formats.items():
        events.activity(f"writing the {exporter.label} file")
        (folder := output / name).mkdir()
        exporter.write(model, folder, Tokens.open(workspace.artifacts / "tokens").max_length)
        if answers := _answers_of(exporter, folder, model, exam, events):
            found[name] = answers
    return found


def _answers_of(exporter: Exporter, folder: Path, model: Path, exam: Exam, events: Events) -> Answers | None:
    """Asks the files in `folder` as a client would, within the limits that the `model` itself had.

    Returns None if there is nothing to ask. The engine is started even then, which shows that the files load.
    """
    writer, questions = Writer(model), exam.questions
    requests = requests_of(writer, questions, exam.settings.answers.max_new_tokens) if writer.can_chat else {}
    length = max([_LEAST_LENGTH, *(len(each.prompt) + each.limit for each in requests.values())])
    with exporter.serving(folder, length) as endpoint:
        if not requests:
            return None
        events.activity(f"the {exporter.label} file answers {plural(len(requests), 'conversation')}")
        server = Server(endpoint.url, "model", endpoint.key, _ANSWER_SECONDS, _KEY, "Run again.", is_own=True)
        try:
            replies = server.replies([(questions[at], requests[at].limit) for at in requests], events, endpoint.slots)
        except TransientError:
            raise TransientError.quoting_nothing(
                f"{_KEY}: the server for the {exporter.label} file has stopped. It may have run out of memory."
            ) from None
    found = {at: each for at, each in zip(requests, replies, strict=True) if isinstance(each, Answer)}
    if refused := len(requests) - len(found):
        events.warn(
            f"The server for the {exporter.label} file has failed on {plural(refused, 'prompt')}. Each scores 0."
        )
    return [found.get(at) for at in range(len(questions))]


def figures_of(
    formats: dict[str, Exporter], output: Path, scores: ScoreTables, evaluate_only: Collection[str]
) -> dict[str, ExportFigures]:
    found = {}
    for name, exporter in formats.items():
        size = sum(path.stat().st_size for path in (output / name).iterdir())
        found[name] = ExportFigures(label=exporter.label, bytes=size, is_quantized=exporter.is_quantized, sources={})
        if (answers := scores.export_answers.get(name)) is None or scores.model_answers is None:
            continue
        if counted := of_sources(answers, evaluate_only, inverted=True):
            found[name]["answers"] = answer_figures(counted)
        for source in sources_in(answers):
            found[name]["sources"][source] = {"answers": answer_figures(of_sources(answers, [source]))}
        pairs = zip(answers["answer"].to_pylist(), scores.model_answers["answer"].to_pylist(), strict=True)
        found[name]["agreement"] = sum(ours == theirs for ours, theirs in pairs) / len(answers)
    return found


def check(exports: dict[str, ExportFigures], scores: ScoreTables, settings: PublishSettings) -> tuple[str, list[str]]:
    """Says what the exported files have lost against the model, if too much, and which are too little tested.

    Only a person can decide on a quantized file that has given too few answers to be judged.
    """
    losses, doubts = list[str](), list[str]()
    for name, export in exports.items():
        label, gain = export["label"], None
        if (answers := scores.export_answers.get(name)) is not None and scores.model_answers is not None:
            # Both sides have seen the same records, so none is left out.
            gains = Gains(answers, scores.model_answers, np.zeros(len(answers), bool), (), settings.confidence)
            worse, gain = gains.losses("the model that it was made from", {}, settings), gains.overall.get("stops")
            fix = ". Choose a larger type in export.quantize" if export["is_quantized"] else ""
            losses += [f"its {label} file has lost too much: {each}{fix}" for each in worse.values()]
        if export["is_quantized"] and not (gain and gain["interval"] and gain["records"] >= settings.min_documents):
            doubts.append(f"there are too few test conversations to show that its {label} file answers as well")
    return "; ".join(losses), doubts
