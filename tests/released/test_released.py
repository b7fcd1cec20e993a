"""What users stored with an earlier release still opens. `make.py` wrote each archive by running that release."""

import json
import shutil
import subprocess
import tarfile
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

import pytest

import lmloom
from lmloom.base.settings import setting, shaping
from lmloom.base.workspace import SPLITS, STAGES, Workspace
from lmloom.catalog.production import pin_production_again
from lmloom.data.records import read_split
from lmloom.params.load import load, parse
from lmloom.params.schema import Params
from lmloom.params.validate import validate
from lmloom.registry.versions import Versions
from lmloom.stored import snapshot as pinned
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.settings import ModelSettings, TrainSettings
from tests.projects import Project
from tests.released.make import STOPPED_AT

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.preloaded]


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name[:7])
def unpacked(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder / "project"


@pytest.fixture
def released(unpacked, tmp_path):
    return Project(shutil.copytree(unpacked, tmp_path / "project", symlinks=True))


def assert_resumed(released, run, kind):
    """Another CPU rounds otherwise, and sixty steps let that grow."""
    assert run.metrics("train")["resumed_from_step"] == STOPPED_AT[kind]
    losses = json.loads((released.root / "losses.json").read_text())[kind]
    assert [row["loss"] for row in run.steps()] == pytest.approx(losses, abs=2e-3)


def test_the_records_tokens_checkpoints_and_registry_open(released):
    counts, registry = released.metrics("ingest"), lmloom.Registry(released.root)
    for split in SPLITS:
        assert len(list(read_split(released.artifacts / "records" / split))) == counts[split] > 0
    shards = Tokens.open(released.artifacts / "tokens").split("train")
    assert sum(len(shard.tokens) for shard in shards) == released.metrics("tokenize")["train"]["tokens"]
    assert sorted(each.step for each in lmloom.checkpoints(released.root)) == sorted(STOPPED_AT.values())
    for each in lmloom.checkpoints(released.root):
        assert (lmloom.export(each.folder, released.root / f"{each.step}", project=released.root)).is_dir()

    assert [(row["version"], row["production"]) for row in registry.versions()] == [(1, False), (2, True)]
    assert registry.rollback() == 1
    assert registry.verify() == {"loom@1": [], "loom@2": []}
    recorded = registry.show(1)["metrics"]["evaluate"]
    assert released.stages(start="evaluate").metrics("evaluate")["perplexity"] == pytest.approx(
        recorded["perplexity"], rel=1e-4
    )
    assert lmloom.load(2, project=released.root)[0].config.model_type == "llama"


def test_publish_reads_the_scores_that_the_release_left(released):
    assert released.set({"publish.promote": "gate"}).stages(start="publish").metrics("publish")["outdated"]
    pin_production_again(lmloom.Registry(released.root).find(1)[0], Workspace.at(released.root))
    scores = (released.artifacts / "scores" / "model.parquet").read_bytes()
    (released.stages("evaluate", start="evaluate").artifacts / "scores" / "model.parquet").write_bytes(scores)
    verdict = released.stages(start="publish").metrics("publish")
    assert (verdict["version"], verdict["gate"]["rival"], verdict["gate"]["outcome"]) == (1, "version 2", "passed")


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.parametrize("start", ["tokenize", "train"])
def test_a_checkpoint_resumes_under_its_own_snapshot(released, kind, start):
    run = released.workspace("lora") if kind == "lora" else released
    exported = run.metrics("train")["exported_step"]
    assert_resumed(released, run.stages("train", start=start), kind)
    assert run.metrics("train")["exported_step"] == exported


def test_a_checkpoint_resumes_under_a_new_snapshot(released):
    assert_resumed(released, released.stages("train"), "full")


def test_a_checkpoint_that_params_name_resumes(released):
    (checkpoint,) = (each for each in lmloom.checkpoints(released.root) if each.step == STOPPED_AT["full"])
    assert_resumed(released, released.set({"train.resume_from": str(checkpoint.folder)}).stages("train"), "full")


@pytest.mark.parametrize("version", [1, 2])
def test_a_version_is_reproduced_under_the_defaults_that_made_it(released, version):
    result = lmloom.reproduce(version, project=released.root)
    assert result["same_tokens"]
    assert result["validation_loss"][1] == pytest.approx(result["validation_loss"][0], abs=0.02)
    assert result["identical"] or 0 < result["largest_difference"] < 0.05


def test_a_version_whose_params_give_a_filter_without_a_list_is_reproduced(released, monkeypatch):
    """The first release allowed that spelling."""

    def pull_with_a_lone_filter(versions, number, folder):
        pull(versions, number, folder)
        raw = load(folder / "params.yaml")[1]
        next(iter(raw["sources"].values()))["filters"] = {"min_chars": 0}
        (folder / "params.yaml").write_text(json.dumps(raw))

    pull = Versions.pull_inputs
    monkeypatch.setattr(Versions, "pull_inputs", pull_with_a_lone_filter)
    assert lmloom.reproduce(2, project=released.root)["same_tokens"]


def test_no_default_has_changed_without_a_new_snapshot_format(released):
    """A snapshot leaves defaults out, so it would take the new default in silence."""
    workspace = Workspace.at(released.workspace("lora").root)
    recorded = validate(Params, pinned.read(workspace, "publish")["params"])
    assert shaping(recorded) == shaping(validate(Params, load(workspace.params_file)[1]))


@dataclass
class Section:
    size: int = setting(1, "")


def test_a_key_that_a_later_release_adds_changes_no_identity(released, monkeypatch):
    def snapshot():
        return [Workspace.at(released.stages("snapshot").root).pinned(stage).read_bytes() for stage in STAGES[1:-1]]

    before, meta = snapshot(), {"description": "", "operational": False}
    for owner, name, added in [
        (ModelSettings, "made_up", field(default="none", metadata=meta)),
        (TrainSettings, "made_up", field(default_factory=Section, metadata=meta)),
    ]:
        later = make_dataclass("Later", [(name, str, added)], bases=(owner,), kw_only=True)
        monkeypatch.setattr(owner, "__dataclass_fields__", later.__dataclass_fields__)
        monkeypatch.setattr(owner, "__init__", later.__init__)
    assert snapshot() == before
    assert_resumed(released, released.stages("train"), "full")


@pytest.mark.slow
def test_its_dvc_yaml_and_prefect_yaml_still_run(released):
    from prefect.utilities.importtools import import_object

    subprocess.run(["git", "init", "--quiet"], cwd=released.root, check=True)
    assert released.stages_run_by("dvc", "repro", "ingest") == ["snapshot", "ingest"]
    deployed = parse((released.root / "prefect.yaml").read_text(), "prefect.yaml")
    assert callable(import_object(next(iter(deployed["build"][0]))))
    for deployment in deployed["deployments"]:
        flow = import_object(deployment["entrypoint"])
        assert deployment["parameters"].keys() <= flow.parameters.properties.keys()
