"""Chooses the split, and how to train and judge, from the kind and the number of the records."""

import math
from collections import Counter

from lmloom.api.own_data.draft import ParamsDraft
from lmloom.api.own_data.reading import DataSample, IngestedSample, try_ingest
from lmloom.api.own_data.repeats import grouping_pays
from lmloom.base.workspace import Workspace
from lmloom.data.conversations import is_trained
from lmloom.data.preferences import SFT, answers_in
from lmloom.data.records import Record
from lmloom.evaluation.answers.local import SPARE_TOKENS
from lmloom.evaluation.metrics import structured, text

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAIR_TEST = 30
"""With fewer test records, only a large gain is clear."""
_GOOD_TEST = 100  # With this many, accuracy is known to within about 10 points.
_STEPS, _MOST_EPOCHS, _BATCH = 50, 5, 8
_ROW_CHARACTERS = 4000
_LABEL_TOKENS = 16  # Leaves room for the longer labels that a file may gain.


def choose_split(draft: ParamsDraft, sample: DataSample, scratch: Workspace) -> IngestedSample:
    """Holds out more of a small file, so that the gate can tell two models apart. Returns the last trial."""
    trial = try_ingest(draft.params(), sample, scratch)
    if "test" in sample.splits or draft.value("split.test") is not None:
        return trial
    records, least = trial.counts["kept"], draft.params().publish.min_documents
    if records * draft.params().split.test >= _GOOD_TEST and trial.judged >= least:
        return trial
    first = next((each for each in (0.1, 0.15) if records * each >= _GOOD_TEST), 0.2)
    first = first if records * first >= FAIR_TEST else 0.3
    for share in (first, 0.4, 0.5) if records >= 2 * least else (0.3,) if records >= least else ():
        draft.choose("split.test", share, "this share is never trained on, and judges the model")
        if (trial := try_ingest(draft.params(), sample, scratch)).judged >= least:
            break
    return trial


def labels_of(records: list[Record]) -> Counter[str]:
    """Counts the answers if each record has one, and they are labels by the rule that evaluate goes by."""
    return Counter(each.strip() for each in labels_as_written(records))


def labels_as_written(records: list[Record]) -> list[str]:
    """Returns each record's label with any spaces around it, or nothing if the answers are not labels."""
    answers = []
    for record in records:
        turns = list(filter(is_trained, record.chat().messages))
        if len(turns) != 1 or "tool_calls" in turns[0] or answers_in(turns):
            return []
        answers.append(turns[0]["content"])
    stripped = [each.strip() for each in answers]
    return answers if text.are_labels(stripped) and not structured.are_json(stripped) else []


def choose_training(draft: ParamsDraft, sample: DataSample, trial: IngestedSample) -> None:
    if any(record.messages for record in trial.train):
        _choose_for_conversations(draft, sample, trial)
        return
    draft.choose("train.epochs", 1, "passes over the data")
    characters = sum(len(record.text or "") for record in trial.train)
    if (rows := int(characters / _ROW_CHARACTERS / _STEPS)) < _BATCH and not sample.cut_after:
        draft.choose("train.global_batch_size", max(rows, 1), "small steps, so that little text still gives many")


def _choose_for_conversations(draft: ParamsDraft, sample: DataSample, trial: IngestedSample) -> None:
    model, records, labels = draft.params().model, trial.counts["train"], labels_of(trial.train)
    if model.base == CHAT_MODEL:
        reason = "SmolLM2's format without its built-in system prompt; remove for another model"
        draft.choose("tokenize.template", "chatml", reason)
        if any("reasoning_content" in turn for record in trial.train for turn in record.chat().messages):
            draft.choose("tokenize.may_omit", ["reasoning"], "this model cannot reason, so it learns only the answers")

    batch = _BATCH if records >= 16 * _BATCH else _BATCH // 2
    most = _MOST_EPOCHS if labels else 3  # A model soon learns longer answers by heart.
    epochs = 1 if sample.cut_after else min(max(round(_STEPS / math.ceil(records / batch)), 1), most)
    draft.choose("train.epochs", epochs, "passes over the data" + "; with more rows, fewer will do" * (epochs > 1))
    draft.choose("train.packing", False, "so that a batch is counted in records")
    draft.choose("train.global_batch_size", batch, "records in each step")
    imitates = draft.params().train.objective == SFT
    if imitates and grouping_pays([record for record in trial.train if record.messages], batch):
        draft.choose("train.group_by_prefix", True, "many records begin alike, and are faster to train together")
    if not model.is_new:
        draft.choose("model.lora", {"r": 16, "alpha": 32}, "trains a small adapter, which saves time and memory")
    if imitates and not model.is_new:  # DPO and KTO need their own default, which is ten times lower.
        draft.choose("train.learning_rate", 1e-3 if labels else 5e-4, "suits LoRA; without LoRA, use 5e-5")
    if not labels:
        return
    draft.choose("publish.decide_by", "exact_match", "promotes a model only if its accuracy is clearly higher")
    if (tokens := max(len(each.encode()) for each in labels) + 1) < SPARE_TOKENS:  # A token has at least one byte.
        reason = "enough for a label, and keeps the test of the base model short"
        draft.choose("evaluate.answers.max_new_tokens", max(tokens, _LABEL_TOKENS), reason)
