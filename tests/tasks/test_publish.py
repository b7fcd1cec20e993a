"""From a trained model to production and back."""

import base64
import hashlib
import json
import shutil

import pymongo
import pytest

import lmloom
from lmloom import UserError
from lmloom.base.errors import TransientError
from lmloom.base.hashing import hash_files
from lmloom.base.workspace import Workspace
from lmloom.catalog.production import pin_production_again
from lmloom.evaluation import gate
from lmloom.trainer.inference.score import Scorer
from tests import samples
from tests.evaluation.nights import DEFAULT_GATE, copied, promoted, save_one_layer_gpt2
from tests.projects import Project
from tests.servers import serving

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_one_layer_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(autouse=True)
def default_gate(project):
    project.set(DEFAULT_GATE)


@pytest.fixture(scope="module")
def first_night(tmp_path_factory, gpt2):
    """Version 1 has had 4 steps, and is in production."""
    return promoted(Project.create(tmp_path_factory.mktemp("first"), gpt2), 4)


def publish(project, steps, rate=0.003):
    verdict = project.set({"train.max_steps": steps, "train.learning_rate": rate}).stages().metrics("publish")
    return verdict["version"], verdict["promoted"]


def publish_under(project, policy):
    """Only the policy changes, so DVC too would run no other stage."""
    verdict = project.set({"publish.promote": policy}).stages("snapshot").stages(start="publish").metrics("publish")
    return verdict["version"], verdict["promoted"]


def production(project):
    return json.loads((project.root / "registry" / "loom" / "production.json").read_text())


def test_only_a_better_model_reaches_production_and_a_rollback_holds(project, monkeypatch):
    registry = lmloom.Registry(project.root)
    assert publish(project, 3, rate=5.0) == (1, False)
    assert "does not beat its base" in registry.show(1)["verdict"]["reason"]
    assert publish(project, 4) == (2, True)
    scored, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda *arguments: scored.append(1) or score(*arguments))
    assert publish(project, 12) == (3, True)
    assert len(scored) == 1, "the base and production were scored on these records before"
    assert (
        project.metrics("publish")["production"]["perplexity"] == registry.show(2)["metrics"]["evaluate"]["perplexity"]
    )

    assert registry.rollback() == production(project)["version"] == 2
    assert [row["rolled_back"] for row in registry.versions()] == [False, False, True]
    assert publish(project, 12) == (3, False)
    assert "rolled back" in project.metrics("publish")["reason"]
    assert publish_under(project, "always") == (3, False)
    assert "rolled back" in project.metrics("publish")["reason"]
    publish_under(project, "never")
    assert "rolled back" in registry.show(3)["verdict"]["reason"]
    assert registry.promote(3) == 3
    assert registry.versions()[2]["reason"] == "promoted by hand"
    project.set({"publish.promote": "always"})
    assert publish(project, 2) == (4, True)
    assert publish(project.set({"publish.promote": "never"}), 8) == (5, False)
    assert project.metrics("publish")["gate"]["outcome"] == "passed"
    assert production(project)["model_uri"] == str(project.root / "registry/loom/versions/4/model")
    assert [(each["action"], each["version"]) for each in registry.show()["history"]] == [
        *(("publish", 2), ("publish", 3), ("rollback", 2), ("promote", 3), ("publish", 4))
    ]
    assert (registry.rollback(), registry.rollback()) == (3, 2)
    with pytest.raises(UserError, match="no earlier version"):
        registry.rollback()
    model, tokenizer = lmloom.load(project=project.root, dtype="bf16")
    assert model.name_or_path == tokenizer.name_or_path == production(project)["model_uri"]


def test_a_version_has_its_manifest_and_publishing_again_changes_nothing(project, gpt2):
    base = shutil.copytree(gpt2, project.root / "base")
    for name in ("tokenizer.json", "tokenizer_config.json"):  # As another release of transformers would spell them.
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()), indent=1))
    publish(project.set({"model.base": "base"}), 5)
    version = project.root / "registry" / "loom" / "versions" / "1"
    manifest = json.loads((version / "manifest.json").read_text())
    assert manifest["files"]["model/model.safetensors"] == hashlib.sha256(project.weights()).hexdigest()
    assert manifest["files"].keys() >= {"README.md", "report.html", "model/generation_config.json"}
    assert manifest["params"]["train"]["betas"] == [0.9, 0.999]
    assert manifest["metrics"]["evaluate"] == project.metrics("evaluate")
    assert f"{project.metrics('evaluate')['bits_per_byte']:.4f}" in (version / "README.md").read_text()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (version / "model" / name).read_bytes() == (base / name).read_bytes()
    before = hash_files(project.root / "registry"), project.metrics("publish")
    project.stages(start="publish")
    assert (hash_files(project.root / "registry"), project.metrics("publish")) == before

    pinned = project.set({"model.base": "registry:loom"}).stages("tokenize").artifacts / "snapshot" / "train.json"
    assert json.loads(pinned.read_text())["base"]["reference"] == "registry:loom@1"
    with pytest.raises(UserError, match="no version 9"):
        project.set({"model.base": "registry:loom@9"}).stages("snapshot")


def test_an_adapter_alone_is_whole_only_with_its_base(first_night, tmp_path):
    project = copied(first_night, tmp_path).set({"publish.promote": "always"})
    publish(project.set({"model.base": "registry:loom", "model.lora.export": "adapter"}), 1)
    registry = lmloom.Registry(project.root)
    with pytest.raises(UserError, match="base model that the adapter of loom@2"):
        registry.delete(1)
    (project.root / "registry/loom/versions/1/model/model.safetensors").unlink()
    assert "The base model of its adapter has a problem" in registry.verify(2)["loom@2"][0]


def test_without_a_test_split_the_model_is_stored_and_not_promoted(project):
    assert publish(project.set({"split.test": 0}), 5) == (1, False)
    assert project.metrics("evaluate")["perplexity"] is None
    assert project.metrics("publish")["gate"]["outcome"] == "inconclusive"
    assert "test split is empty" in project.warnings()
    last, reason = project.events("finished")[-1], project.metrics("publish")["reason"]
    assert (last["headline"], last["message"]) == ("version 1, not promoted", f"version 1, not promoted: {reason}")


def test_a_first_model_from_scratch_must_beat_a_uniform_guess(project):
    project.set({"model.base": None, "model.scratch": "tiny", "tokenize.vocab_size": 300})
    assert [publish(project, 3, rate) for rate in (5.0, 0.003)] == [(1, False), (2, True)]
    assert "beats a uniform guess" in project.metrics("publish")["reason"]


def test_what_production_or_an_ancestor_trained_on_is_left_out(project):
    def run(train, test, **settings):
        for name, numbers in {"train": train, "test": test}.items():
            rows = [{"key": n % 100, **samples.texts(1, start=n)[0]} for n in numbers]
            samples.write_jsonl(project.root / f"{name}.jsonl", rows)
        return project.set(settings).stages().metrics("publish")["gate"]["left_out"]["trained_on"]

    source = {"path": {"train": "train.jsonl", "test": "test.jsonl"}, "fields": {"id": "key"}}
    project.set({"sources.notes": source, "publish.promote": "always", "split.validation": 0, "train.max_steps": 1})
    assert run(range(10), range(100, 110)) == 0, "ids that both splits have identify nothing"
    assert run(range(10, 20), [1, 2, 103, 50, 51], **{"model.base": "registry:loom"}) == 3, "103 is record 3, edited"
    lmloom.Registry(project.root).pull(2, project.root / "copy")
    lmloom.Registry(project.root).delete(1, force=True)
    assert run(range(20, 30), [1, 11, 50], **{"model.base": "copy/model", "name": "other"}) == 2


def test_a_model_must_beat_the_one_that_got_into_production_while_it_was_being_judged(
    first_night, tmp_path, monkeypatch
):
    project = copied(first_night, tmp_path)
    assert publish(project.set({"publish.promote": "never"}), 20) == (2, False)
    decide, registry = gate.decide, lmloom.Registry(project.root)

    def overtaken(*arguments, **options):
        registry.promote(2)
        return decide(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(gate, "decide", overtaken)
        assert publish(project.set({"publish.promote": "gate"}), 8) == (3, False)
    assert (production(project)["version"], project.metrics("publish")["outdated"]) == (2, True)
    assert "has not scored version 2, which is in production now. Run again" in registry.show(3)["verdict"]["reason"]
    assert not project.events("declined")
    pin_production_again(registry.find(2)[0], Workspace.at(project.root))
    assert "does not beat version 2" in project.stages(start="evaluate").metrics("publish")["reason"]


def test_evaluate_is_due_again_only_if_another_version_must_be_scored(project):
    def pin():
        return json.loads((project.stages("snapshot").artifacts / "snapshot/evaluate.json").read_text())["production"]

    assert (pin(), publish(project, 2), pin()) == (None, (1, True), None), "its own promotion is no change"
    assert publish(project, 12) == (2, True)
    assert (before := pin())["version"] == 1
    assert project.set({"train.max_steps": 13}) and pin()["version"] == 2

    # The same snapshot can give other weights, as on a GPU. Those must beat the version that it gave before.
    project.set({"train.max_steps": 12, "train.micro_batch_size": 1})
    assert (pin(), project.stages().metrics("publish").get("outdated"), pin()["version"]) == (before, True, 2)
    assert project.stages(start="evaluate").metrics("publish")["gate"]["rival"] == "version 2"


def test_publish_runs_no_model(first_night, tmp_path, monkeypatch):
    project = copied(first_night, tmp_path)
    shutil.rmtree(project.root / ".lmloom" / "scores")
    project.set({"train.max_steps": 12}).stages("evaluate")
    monkeypatch.delattr("lmloom.trainer.launch.local.launch")
    assert project.stages(start="publish").metrics("publish")["gate"]["rival"] == "version 1"


@pytest.mark.slow
def test_a_version_is_reproduced_after_its_data_and_files_have_gone(project, gpt2, mongo_uri, monkeypatch, tmp_path):
    monkeypatch.setenv("MONGO_URI", mongo_uri)
    base = shutil.copytree(gpt2, tmp_path / "base")
    (project.root / "chat.jinja").write_text(samples.CHATML)
    project.set({"sources.notes": {"mongo": {"database": "again", "collection": "chats"}}, "model.base": "../base"})
    project.set({"model.dropout": 0.1, "model.lora": {}, "tokenize.template": "chat.jinja", "model.max_length": 64})
    project.set({"split.validation": 0.15, "evaluate.answers.max_new_tokens": 2})
    registry = lmloom.Registry(project.set({"publish.tolerances": {"chrf": 1}}).root)
    with pymongo.MongoClient(mongo_uri) as client:
        client.again.chats.insert_many([{"_id": n, **row} for n, row in enumerate(samples.chats(60))])
        publish(project, 4)
        blobs = set(hash_files(project.root / "registry/loom/blobs"))
        publish(project.set({"model.base": "registry:loom@1"}), 3)
        assert len(set(hash_files(project.root / "registry/loom/blobs")) - blobs) == 4, "params and three snapshots"
        publish(project.set({"publish.keep_inputs": False, "publish.promote": "never"}), 2)
        client.again.chats.update_many({}, {"$set": {"messages.1.content": "Changed."}})
    for path in (base, project.artifacts, project.root / ".lmloom"):
        shutil.rmtree(path)
    (project.root / "chat.jinja").unlink()

    for version in (1, 2):
        result = lmloom.reproduce(version, project=project.root)
        assert (result["identical"], result["same_tokens"], result["libraries"], result["set_up"]) == (
            True,
            True,
            {},
            {},
        )
    monkeypatch.setattr("lmloom.base.installed.version", lambda name: "99")
    result = lmloom.reproduce(1, project=project.root, overrides={"train.micro_batch_size": 1})
    assert not result["identical"]
    assert 0 < result["largest_difference"] < 0.1
    assert (result["libraries"]["torch"][1], result["set_up"]) == ("99", {"micro_batch_size": [5, 1]})
    with pytest.raises(UserError, match="set only operational keys"):
        lmloom.reproduce(1, project=project.root, overrides={"seed": 1})
    with pytest.raises(UserError, match="stored without its records"):
        lmloom.reproduce(3, project=project.root)

    with pytest.raises(UserError, match="is in production"):
        registry.delete(production(project)["version"])
    registry.promote(3)
    registry.delete(2, force=True)
    assert set(hash_files(project.root / "registry/loom/blobs")) == blobs
    registry.delete(1, force=True)
    assert not hash_files(project.root / "registry/loom/blobs")


def test_a_promoted_version_is_uploaded_once_in_private_and_without_record_text(project, monkeypatch):
    from huggingface_hub import constants

    repo, commits, state = {}, [], {"status": 200}

    def respond(path, body):
        path = path.partition("?")[0]
        if path == "/api/repos/create":
            repo.setdefault("private", b"private" in body and b"false" not in body)
            return state["status"], {"url": f"http://127.0.0.1:{port}/team/loom"}
        if path.endswith("/preupload/main"):
            files = [
                {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            return 200, {"files": files}
        if path.endswith("/commit/main"):
            commits.append([json.loads(line) for line in body.splitlines()])
            return 200, {"commitUrl": f"http://127.0.0.1:{port}/team/loom/commit/{'a' * 40}", "commitOid": "a" * 40}
        siblings = [{"rfilename": name} for name in ("LICENSE", "model-00001-of-00002.safetensors")]
        return 200, {"id": "team/loom", "private": repo.get("private"), "siblings": siblings}

    with serving(respond) as port:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
        monkeypatch.setenv("HF_TOKEN", "hf_spindle_secret")
        project.set({"publish.hub.repo": "team/loom", "publish.report_text": True})
        assert (publish(project, 3, rate=5.0), commits) == ((1, False), [])
        state["status"] = 503
        with pytest.raises(TransientError, match="in production, but was not uploaded"):
            publish(project, 5)
        project.set({"publish.promote": "never"}).stages(start="publish").set({"publish.promote": "gate"})
        assert "version 2 is in production, but was not uploaded" in project.warnings()
        state["status"] = 200
        weights = project.weights()
        assert publish(project, 3, rate=5.0) == (1, False), "a declined model's run makes up for the upload"
        assert (len(commits), project.messages("info").count("uploaded version 2 to team/loom")) == (1, 1)
        project.stages(start="publish")
        repo["private"] = False
        with pytest.raises(UserError, match="which is public"):
            lmloom.Registry(project.root).promote(1)
    (commit,) = commits
    sent = {
        each["value"]["path"]: base64.b64decode(each["value"]["content"]) for each in commit if each["key"] == "file"
    }
    assert sent.keys() == {"README.md", *hash_files(project.artifacts / "model")}
    assert sent["model.safetensors"] == weights
    assert [each["value"]["path"] for each in commit if each["key"] == "deletedFile"] == [
        "model-00001-of-00002.safetensors"
    ]
    assert not [record for record in project.all_records() if record["text"][:20].encode() in b"".join(sent.values())]
    assert str(project.root.parent.parent).encode() not in sent["README.md"]


def test_promote_never_gives_its_own_reason_and_the_gates_verdict(project):
    project.set({"publish.promote": "never"})
    for rate, verdict in {0.003: "promoted it: it beats its base", 5.0: "declined it: it does not beat"}.items():
        assert not publish(project, 4, rate)[1]
        summary = str(lmloom.RunResult.of(Workspace.home(project.root), "loom", "publish"))
        assert f"publish.promote is `never` for this run. The gate would have {verdict}" in summary
        assert "experiment" not in summary
