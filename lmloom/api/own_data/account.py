"""Tells the user what `lmloom init` has found. An event's `stage` is the subject of its line."""

from collections.abc import Iterator

from lmloom.api.own_data.columns import listing, unused_answer
from lmloom.api.own_data.draft import SOURCE
from lmloom.api.own_data.reading import DataSample, IngestedSample
from lmloom.api.own_data.recipe import FAIR_TEST, labels_as_written, labels_of
from lmloom.base.events import Events, Sink
from lmloom.base.plurals import plural
from lmloom.data.conversations import answer_text, is_trained
from lmloom.data.fields import folded
from lmloom.data.filters.rules import for_lack_of
from lmloom.data.preferences import answers_in
from lmloom.data.records import Record
from lmloom.params.schema import Params

_FEW_TRAIN, _ENOUGH = 100, 150
_TURNS, _CHARACTERS = 6, 240
_LEFT_OUT = {"filtered": "skipped", "duplicate": "duplicate", "rejected": "unreadable"}


def report(params: Params, sample: DataSample, trial: IngestedSample, notes: list[str], sink: Sink) -> None:
    for subject, line in _findings(params, sample, trial):
        Events(subject, sink).info(line)
    Events("Example", sink).emit("example", "\n".join(_example(trial.train[0])))
    for note in [*notes, *_notes(params, sample, trial)]:
        Events("Note", sink).info(note)
    needed = [each.field for each in params.sources["data"].filters if each.field and each.exists]
    said_already = {"metadata", *(for_lack_of(field, "exists", True) for field in needed)}
    for event in trial.events:
        message = event["message"].removeprefix(f"{SOURCE}: ")
        if event["kind"] in ("info", "warning") and event.get("about") not in said_already:
            Events("Note", sink).emit(event["kind"], message[:1].upper() + message[1:])
    for warning in _warnings(params, sample, trial):
        Events("Note", sink).warn(warning)


def _findings(params: Params, sample: DataSample, trial: IngestedSample) -> Iterator[tuple[str, str]]:
    source, counts = params.sources["data"], dict(trial.counts)
    kind = "conversation" if any(record.messages for record in trial.train) else "text"
    noun = "row" if source.fields.prompt else kind
    yield "Read", f"{'the first ' * bool(sample.cut_after)}{plural(trial.counts['read'], noun)} of {source.path}"
    if len(sample.columns) > 1:
        yield "Columns", listing(sample.columns)
    names = source.fields
    if names.prompt:
        parts = [names.prompt] if isinstance(names.prompt, str) else names.prompt
        yield "Prompt", " + ".join(parts).replace("\n", r"\n")
    answer = [names.completion] if names.completion else []
    if labels := labels_of(trial.train):
        label, count = labels.most_common(1)[0]
        share = f"{count / labels.total():.0%} of the training rows"
        answer.append(f"{plural(len(labels), 'label')}; the commonest is {_short(label)}, in {share}")
    if answer:
        yield "Answer", ": ".join(answer)
    yield from ((subject, name) for subject, name in (("Id", names.id), ("Group", names.group)) if name)
    left_out = [f"{counts[name]:,} {word}" for name, word in _LEFT_OUT.items() if counts[name]]
    if left_out:
        empty = [f"`{each.field}`" for each in source.filters if each.exists]
        why = f" (a row is skipped if {' or '.join(empty)} is empty)" if empty and counts["filtered"] else ""
        yield "Left out", ", ".join(left_out) + why
    split = f"{counts['train']:,} to train on, {counts['validation']:,} to validate, {counts['test']:,} to test"
    if copies := trial.counts["test"] - trial.judged:
        split += f" (the test uses {trial.judged:,}, and leaves out {copies:,} too similar to a training record)"
    yield "Split", split
    model, epochs = params.model, params.train.epochs
    length = (
        plural(params.train.max_steps, "step") if params.train.max_steps else f"{epochs:g} epoch{'s' * (epochs != 1)}"
    )
    yield "Model", f"{model.base or 'a new one'}{' with LoRA' * bool(model.lora)}, for {length}"


def _example(record: Record) -> Iterator[str]:
    if record.text:
        yield _short(record.text)
    turns = record.chat().messages
    for turn in turns[:_TURNS]:
        if judged := answers_in([turn]):
            for each in judged:
                verdict = "good" if each.is_good else "bad"
                yield f"assistant: {_short(answer_text(each.messages[0]))}  <- a {verdict} answer"
        else:
            yield f"{turn['role']}: {_short(answer_text(turn))}{'  <- learned' * is_trained(turn)}"
    if len(turns) > _TURNS:
        yield f"({len(turns) - _TURNS:,} more turns)"


def _notes(params: Params, sample: DataSample, trial: IngestedSample) -> Iterator[str]:
    source = params.sources["data"]
    if not any(record.messages for record in trial.train) and (answer := unused_answer(sample)):
        yield (
            f"The model will learn to continue these texts. To have it answer with `{answer}` instead, start a new "
            "project with --prompt and --completion."
        )
    openings = [record.chat().messages[0] for record in trial.train if record.messages]
    if not any(turn["role"] == "system" and turn["content"] != source.system for turn in openings):
        return
    column = next((name for name in sample.columns if folded(name) in ("system", "system_prompt")), None)
    if column and source.fields.prompt:
        yield f"`{column}` is each row's system prompt. If the column means something else, list it in fields.ignore."
    elif source.system:
        yield "Some conversations have a system prompt of their own, which they keep."


def _warnings(params: Params, sample: DataSample, trial: IngestedSample) -> Iterator[str]:
    least, judged, train = params.publish.min_documents, trial.judged, trial.counts["train"]
    if len(labels_of(trial.train)) == 1:
        yield "Every answer that was read is the same, so the model would learn to give no other answer."
    yield from _uneven_labels(trial.train)
    if sample.cut_after:
        return
    if judged < least:
        yield (
            f"A model is promoted only after a test on {least} records or more, and this data leaves {judged}. A run "
            f"will train a model, but will not promote it. Add data: aim for {_ENOUGH} different records or more."
        )
    elif judged < FAIR_TEST:
        yield f"With {plural(judged, 'test record')}, only a large gain is clear enough for the model to be promoted."
    if train < _FEW_TRAIN and judged >= least and trial.train[0].messages:
        yield (
            f"There is little to learn from in {plural(train, 'record')}. A few hundred records give a much better "
            "model."
        )


def _uneven_labels(records: list[Record]) -> Iterator[str]:
    spellings: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels_as_written(records)):
        spellings.setdefault(label.strip().casefold(), []).append(label)
    if uneven := [each for each in spellings.values() if len(each) > 1]:
        examples = ", or ".join(f"{first!r} and {second!r}" for first, second, *_ in uneven[:2])
        yield (
            f"Some labels differ only in letter case or in the spaces around them, such as {examples}. The test counts "
            f"{plural(len(spellings), 'label')}, but the model would learn every spelling. Spell each label in one way."
        )


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _CHARACTERS else f"{line[:_CHARACTERS]} [...]"
