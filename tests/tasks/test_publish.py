import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_files
from lmloom.registry.versions import Versions
from tests import samples


def publish(project, steps, rate=0.01):
    """Publishes a model that a plain loop has trained for this many steps."""
    model, tokenizer = samples.model("gpt2"), samples.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for step in range(steps):
        ids = torch.tensor([tokenizer.encode(samples.sentences(step, 20))[:64]])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    project.stages("tokenize")
    for part in (model, tokenizer):
        part.save_pretrained(project.artifacts / "model")
    (project.artifacts / "metrics" / "train.json").write_text("{}")
    verdict = project.stages(start="evaluate").metrics("publish")
    return verdict["version"], verdict["promoted"]


def production(project):
    return json.loads((project.root / "registry" / "loom" / "production.json").read_text())


def test_only_a_better_model_reaches_production(project):
    assert publish(project, 3, rate=5.0) == (1, False)
    assert "does not beat its base" in project.metrics("publish")["reason"]
    assert publish(project, 5) == (2, True)
    assert publish(project, 2) == (3, False)
    assert "does not beat version 2" in project.metrics("publish")["reason"]
    assert publish(project.set({"publish.promote": "never"}), 10) == (4, False)
    assert production(project)["version"] == 2
    assert publish(project.set({"publish.promote": "gate"}), 10) == (4, True)
    assert publish(project.set({"publish.promote": "always"}), 2) == (3, True)
    assert production(project)["model_uri"] == str(project.root / "registry/loom/versions/3/model")


def test_a_version_has_its_manifest_and_publishing_again_changes_nothing(project):
    publish(project, 5)
    version = project.root / "registry" / "loom" / "versions" / "1"
    manifest = json.loads((version / "manifest.json").read_text())
    weights = (version / "model" / "model.safetensors").read_bytes()
    assert manifest["files"]["model/model.safetensors"] == hashlib.sha256(weights).hexdigest()
    assert manifest["params"]["train"]["learning_rate"] == 0.003
    assert manifest["metrics"]["evaluate"] == project.metrics("evaluate")
    before = hash_files(project.root / "registry"), project.metrics("publish")
    project.stages(start="publish")
    assert (hash_files(project.root / "registry"), project.metrics("publish")) == before

    pinned = project.set({"model.base": "registry:loom"}).stages("tokenize").artifacts / "snapshot" / "train.json"
    assert json.loads(pinned.read_text())["base"]["reference"] == "registry:loom@1"
    with pytest.raises(UserError, match="no version 9"):
        project.set({"model.base": "registry:loom@9"}).stages("snapshot")


def test_without_a_test_split_the_model_is_stored_and_not_promoted(project):
    assert publish(project.set({"split.test": 0}), 5) == (1, False)
    assert project.metrics("evaluate")["perplexity"] is None
    assert "test split is empty" in project.warnings()


def test_publishers_at_once_get_a_version_each_and_a_failed_one_leaves_none(tmp_path, monkeypatch):
    versions = Versions(tmp_path / "registry", "loom")

    def add(number):
        samples.write_jsonl(tmp_path / str(number) / "weights", [number])
        with versions.locked():
            return versions.add({"model": tmp_path / str(number)}, {})

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(add, range(12))) == list(range(1, 13))
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: target.touch() or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        add(12)
    assert len(list((versions.root / "versions").iterdir())) == 12
