import datetime
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lmloom
from lmloom.api import in_memory
from lmloom.operations.python_inputs import PythonInputs
from tests import samples
from tests.projects import Project

pytestmark = pytest.mark.preloaded
CHAT = samples.chat("Which wool?", "The red one.")


@pytest.mark.slow
def test_strings_chats_and_records_become_records_with_the_sources_own_filters(tmp_path, gpt2):
    data = ["A text.\ud7ff", CHAT, {"text": "Kept.", "n": np.int64(2), "at": datetime.date(2026, 1, 1)}, "x"]
    params = {"model.base": gpt2, "sources": {"data": {"filters": [{"min_chars": 3}]}}}
    with PythonInputs(tmp_path) as inputs:
        path = in_memory.params_file(inputs, params, iter(data))
        assert in_memory.params_file(inputs, params, data) == path != in_memory.params_file(inputs, params, data[:2])
    records = Project(tmp_path).stages("ingest").all_records()
    assert {each["text"] for each in records} == {data[0], "Kept.", None}
    assert [json.loads(each["messages"]) for each in records if each["messages"]] == [CHAT]


@pytest.mark.slow
def test_only_its_owner_reads_the_data_and_it_goes_when_nothing_refers_to_it(tmp_path, gpt2):
    @contextmanager
    def given(text):
        with PythonInputs(tmp_path) as inputs:
            yield tmp_path / in_memory.params_file(inputs, {"model.base": gpt2}, [text])

    def stored():
        return {json.loads(path.read_text())["text"] for path in tmp_path.glob(".lmloom/data/*")}

    run = tmp_path / "runs" / "a"
    with given("In params.yaml."), given("Of a run.") as params:
        run.mkdir(parents=True)
        (run / "workspace.json").touch()
        shutil.copy(params, run / "params.yaml")
    with pytest.raises(RuntimeError), given("Of a call that failed."):
        raise RuntimeError
    with given("Of a run that is starting."):
        with given("Of a call that ends meanwhile."):
            lmloom.clean(tmp_path)
        assert stored() >= {"In params.yaml.", "Of a run.", "Of a run that is starting."}
        assert "Of a call that failed." not in stored()
        for kind in ("data", "params"):
            paths = [tmp_path / ".lmloom" / kind, *filter(Path.is_file, tmp_path.glob(f".lmloom/{kind}/**/*"))]
            assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    assert stored() == {"In params.yaml.", "Of a run."}
    os.utime(run, (0, 0))
    lmloom.clean(tmp_path)
    assert (stored(), list(tmp_path.glob(".lmloom/params/*"))) == ({"In params.yaml."}, [])


def test_a_table_gives_its_rows(tmp_path):
    table = pd.DataFrame({"prompt": ["Why?"], "completion": ["Because."]})
    with PythonInputs(tmp_path) as inputs:
        path = in_memory.sources(inputs, {}, table)["data"]["path"]
        assert json.loads((tmp_path / path).read_text()) == {"prompt": "Why?", "completion": "Because."}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "one text"}, "and not a str"),
        ({"data": {"text": ["a", "b"]}}, "and not a dict"),
        ({"data": []}, "there are no records"),
        ({"data": ["a", None]}, r"data\[1\]: this item is of type NoneType"),
        ({"data": [{"text": {1}}]}, r"data\[0\]: JSON cannot hold a set"),
        ({"data": ["a"], "params": {"model": {"scratch": "tiny"}, "train": {"epoch": 1}}}, "params: .*`epochs`"),
        ({"params": "params.yaml"}, "To use a file, pass `params_file`"),
        ({"params_file": "other.yaml"}, "either `params` or `params_file`"),
    ],
)
def test_a_mistake_is_refused_before_a_project_is_made(tmp_path, options, message):
    with pytest.raises(lmloom.UserError, match=message):
        lmloom.run(tmp_path, **{"params": {"model": {"scratch": "tiny"}}} | options)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_data_in_place_of_a_projects_own_is_an_experiment(project):
    lmloom.init(project.root)
    result = lmloom.run(project.root, data=[each["text"] for each in samples.texts(50, 100)], progress=False)
    assert (result.metrics["ingest"]["read"], result.metrics["publish"]["promoted"]) == (50, False)
