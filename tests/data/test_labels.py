import json

import pytest

from lmloom.base.errors import UserError
from tests import samples


def answers(project, labels, completions="abcdef", **fields):
    rows = [
        {"prompt": f"Question {n}", "completion": completion, "label": label}
        for n, (label, completion) in enumerate(zip(labels, completions, strict=False))
    ]
    samples.write_jsonl(project.root / "data.jsonl", rows)
    project.set({"sources.notes.fields": fields, "split": {"test": 0, "validation": 0}}).stages("ingest")
    return [json.loads(record["messages"])[-1]["content"] for record in project.records("train")]


def test_a_label_that_is_the_answer_is_no_verdict(project):
    assert answers(project, [0, 1, 0], prompt="prompt", completion="label") == ["0", "1", "0"]
    assert answers(project, ["no", "yes"], ["No.", "Yes."]) == ["No.", "Yes."]
    assert answers(project, [0, 1], "01") == ["0", "1"]


@pytest.mark.parametrize("labels", [[0, 1, 2], [-1, 0, 1], ["0", "1", "7"], ["no", "yes", "maybe"]])
def test_a_label_with_other_values_than_yes_and_no_is_a_class(project, labels):
    assert answers(project, labels) == ["a", "b", "c"]


def test_a_class_in_a_later_file_counts_too(project):
    for name, labels in {"a": [0, 1] * 30, "b": [2]}.items():
        rows = [{"prompt": f"{name}{n} " * 4000, "completion": "A", "label": each} for n, each in enumerate(labels)]
        samples.write_jsonl(project.root / "data" / f"{name}.jsonl", rows)
    assert project.set({"sources.notes.path": "data"}).stages("ingest").metrics("ingest")["kept"] == 61


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], [False, True, "unsure"]])
def test_a_label_that_could_be_either_stops_the_run_until_it_is_declared(project, labels):
    with pytest.raises(UserError, match="could mark bad answers, or name a class"):
        answers(project, labels)
    assert answers(project, labels, label="label") == ["b"]
    assert answers(project, labels, label="")[:2] == ["a", "b"]


@pytest.mark.parametrize("labels", [[False, True, None], ["FALSE", "TRUE", ""], ["bad", "good", "good"]])
def test_a_yes_or_a_no_is_a_verdict(project, labels):
    assert answers(project, labels) == ["b", "c"]
