"""`lmloom compare` on versions and folders. tests/flows/test_team.py has Git revisions in fresh clones."""

import json
import math
import shutil
import subprocess
from unittest import mock

import pytest
from typer.testing import CliRunner

import lmloom
from lmloom.api.compare import compare
from lmloom.base.hashing import hash_files
from lmloom.catalog.revisions import find_revision
from lmloom.cli import app
from lmloom.flows.dvc import commands
from lmloom.params.load import dump, load
from tests import samples
from tests.projects import Project
from tests.trainer.ranks import launching_in_process

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


@pytest.fixture(scope="module")
def published(tmp_path_factory, gpt2):
    """Version 1 is trained briefly and is in production. Version 2 is trained for longer."""
    project = Project.create(tmp_path_factory.mktemp("published"), gpt2)
    samples.write_jsonl(project.root / "data.jsonl", samples.texts(150))
    with launching_in_process():
        return project.stages().set({"train.max_steps": 30, "publish.promote": "never"}).stages()


@pytest.fixture
def versions(published, tmp_path, in_process, monkeypatch):
    project = Project(shutil.copytree(published.root, tmp_path / "project"))
    monkeypatch.chdir(project.root)
    return project


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False)


def test_it_agrees_with_the_gate_and_changes_nothing(versions):
    before = [hash_files(versions.root / each) for each in ("registry", "artifacts")]
    gate, found = versions.metrics("publish")["gate"], compare("registry:loom@2", "registry:loom")
    figure = found["figures"]["bits_per_byte"]
    assert (found["outcome"], figure["interval"], figure["records"]) == ("better", gate["interval"], gate["documents"])
    scores = versions.metrics("evaluate")
    assert figure["model"] == pytest.approx(scores["bits_per_byte"], rel=0.05)

    worse = command("registry:loom", "--against", "artifacts/model", "--json")
    assert (worse.exit_code, json.loads(worse.stdout)["outcome"]) == (3, "worse")
    same = command("registry/loom/versions/2/model", "--against", "artifacts/model")
    assert (same.exit_code, "same model" in same.stdout) == (0, True)
    failed = command("registry:loom@9", "--against", "artifacts/model")
    assert (failed.exit_code, failed.stdout, "has no version 9" in failed.stderr) == (2, "", True)
    assert "Did you mean `model`?" in command("artifacts/modle", "--against", "registry:loom").stderr
    assert before == [hash_files(versions.root / each) for each in ("registry", "artifacts")]


def test_records_that_either_model_was_trained_on_are_left_out(versions, gpt2):
    held_out = len(versions.records("test"))
    for pair in (("registry:loom@2", gpt2), (gpt2, "registry:loom@2")):
        found = compare(*pair, overrides={"split.test": 0.6})
        assert found["left_out"] > 30
        assert (
            held_out <= found["figures"]["bits_per_byte"]["records"] <= held_out + len(versions.records("validation"))
        )
        assert f"does not know what {gpt2} was trained on" in found["notes"][0]
    assert compare("registry:loom@2", "registry:loom", overrides={"publish.min_documents": 99})["outcome"] == "unclear"


def test_a_model_that_has_learnt_broken_data_is_worse_though_it_wins_on_that_data(versions):
    pages = [{"text": f"Error 503, request {n * 7919}: {math.sqrt(n):.9f}"} for n in range(150)]
    samples.write_jsonl(versions.root / "data.jsonl", pages)
    versions.set({"ingest.near_duplicates": False}).stages("train")
    found = compare("artifacts/model", "registry:loom@2")
    assert found["figures"]["bits_per_byte"]["interval"][0] > 0
    assert (found["outcome"], "the source `notes` has changed" in found["reason"]) == ("worse", True)


def test_markdown_has_the_answers_figures_and_keeps_names_as_text(project, llama, in_process, monkeypatch):
    samples.write_jsonl(project.root / "data.jsonl", samples.chats(80))
    answers = {"max_new_tokens": 3, "metrics": ["chrf"]}
    project.set({"model.base": str(llama), "model.max_length": 64, "tokenize.template": "chatml"})
    project.set({"evaluate.answers": answers, "train.max_steps": 2}).stages("train")
    shutil.copytree(project.artifacts / "model", project.root / "@team|<b>#1")
    project.set({"seed": 1}).stages("train")
    monkeypatch.chdir(project.root)
    header, _, *rows = (
        command("artifacts/model", "--against", "@team|<b>#1", "--markdown").stdout.split("\n\n")[1].split("\n")
    )
    assert header.startswith(r"| Metric | artifacts/model | @&#8203;team\|\<b\>#&#8203;1 |")
    assert [row.split(" | ")[0] for row in rows][:2] == ["| Bits per byte", "| chrF"]


def test_a_revision_whose_lock_is_of_other_params_or_of_half_a_run_is_refused(project):
    def commit(stages):
        (project.root / "dvc.lock").write_text(dump({"stages": stages}))
        subprocess.run("git init -q && git add -A && git commit -qm change", shell=True, cwd=project.root, check=True)
        return find_revision("git:HEAD", project.root, "MODEL")

    tokens = {"path": "artifacts/tokens", "md5": "a"}
    stages = {"snapshot": {"params": {"params.yaml": load(project.root / "params.yaml")[1]}}, "ingest": {}}
    with pytest.raises(lmloom.UserError, match="HEAD has no trained model"):
        commit(stages)
    stages |= {"tokenize": {"outs": [tokens]}, "train": {"deps": [tokens | {"md5": "b"}]}}
    with pytest.raises(lmloom.UserError, match="stopped before train"):
        commit(stages)
    stages["train"] = {"deps": [tokens.copy()]}
    project.set({"train.processes_per_node": 2, "evaluate.stride": 4})
    assert commit(stages).name == "HEAD"
    project.set({"train.max_steps": 7})
    with pytest.raises(lmloom.UserError, match=r"params\.yaml has changed since the last run"):
        commit(stages)
    with pytest.raises(lmloom.UserError, match="write git:HEAD"):
        compare("HEAD", "git:HEAD", project=project.root)
    for name in ("nothing", "--all", ""):
        with pytest.raises(lmloom.UserError, match="Git knows no revision"):
            find_revision(f"git:{name}", project.root, "MODEL")


def test_a_revisions_records_are_fetched_only_if_its_model_is_another(project, gpt2, in_process, monkeypatch):
    lmloom.init(project.set({"train.max_steps": 1}).root)
    project.call("dvc", "repro", "train")
    subprocess.run("git add -A && git commit -qm train", shell=True, cwd=project.root, check=True)
    monkeypatch.setattr(commands, "fetch", fetch := mock.Mock(wraps=commands.fetch))

    def fetches_of_records():
        return sum("artifacts/records" in each.args[2] for each in fetch.call_args_list)

    assert compare("artifacts/model", "git:HEAD", project=project.root)["reason"] == "they are the same model"
    assert fetches_of_records() == 0
    assert compare(gpt2, "git:HEAD", project=project.root, overrides={"split.test": 0.6})["left_out"] > 10
    assert fetches_of_records() == 1
