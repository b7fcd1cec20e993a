import json
import subprocess

import pytest

import lmloom
from lmloom.base.workspace import STAGES
from lmloom.params.load import parse
from lmloom.project.sample_text import python_reference
from lmloom.tasks.stage import OUTPUTS
from tests.projects import CHECKOUT


def test_the_checkout_is_what_init_writes(tmp_path):
    lmloom.init(tmp_path)
    for name in ("params.yaml", "dvc.yaml", "prefect.yaml", ".dvcignore", ".dvc/config"):
        assert (tmp_path / name).read_text() == (CHECKOUT / name).read_text(), name
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""
    assert lmloom.init(tmp_path) == []


def test_init_joins_a_repository_and_overwrites_nothing(project):
    subprocess.run(["git", "init", "--quiet"], cwd=project.root.parent, check=True)
    (project.root / ".gitignore").write_text("mine")
    params = (project.root / "params.yaml").read_text()
    assert ".git" not in lmloom.init(project.root)
    assert (project.root / ".gitignore").read_text().startswith("mine\n/.env\n")
    with pytest.raises(lmloom.UserError, match="Use a new folder"):
        lmloom.init(project.root, example="offline")
    with pytest.raises(lmloom.UserError, match="Did you mean `offline`"):
        lmloom.init(project.root, example="ofline")
    assert (project.root / "params.yaml").read_text() == params


def test_the_graph_lists_what_the_stages_write():
    stages = parse((CHECKOUT / "dvc.yaml").read_text(), "")["stages"]
    assert tuple(stages) == STAGES
    for name, stage in stages.items():
        assert {*stage.get("outs", ()), *stage.get("metrics", ())} == {f"artifacts/{each}" for each in OUTPUTS[name]}


def test_the_sample_text_repeats_no_paragraph():
    texts = [json.loads(line)["text"] for line in python_reference().splitlines()]
    paragraphs = [" ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")]
    assert len(paragraphs) == len(set(paragraphs)) > 1000
