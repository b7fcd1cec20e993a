import pytest

import lmloom
from lmloom.base.processes import free_port
from lmloom.cli.display import print_findings
from tests import samples
from tests.servers import serving

pytestmark = pytest.mark.preloaded


@pytest.fixture(autouse=True)
def _short_measuring(monkeypatch):
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)


def failures(project, **overrides):
    return {each.subject: each.message for each in lmloom.check(project.root, overrides=overrides) if each.error}


@pytest.mark.slow
def test_a_sound_project_passes_and_is_left_untouched(project, webhook):
    before = set(project.root.iterdir())
    output = project.call("lmloom", "check", "--set", "train.trackers=[tensorboard, wandb]", LMLOOM_NOTIFY=webhook.url)
    subjects = ["params", "sources.notes", "model", "data", "train", "registry", "wandb", "notify", "estimate"]
    assert [line.split()[:2] for line in output.splitlines()] == [["ok", subject] for subject in subjects]
    assert "all 60 records" in output
    assert (set(project.root.iterdir()), webhook.messages) == (before, [])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_fault_is_listed_and_the_status_says_who_must_act(project):
    uri = f"mongodb://loom:s3cret@127.0.0.1:{free_port()}/?serverSelectionTimeoutMS=100"
    project.set({"sources.db.mongo": {"database": "app", "collection": "chats"}})
    assert "FAIL sources.db" in project.call("lmloom", "check", status=1, MONGO_URI=uri)
    project.set({"sources.notes.path": "data.json", "model.base": "./none", "registry": "data.jsonl/models"})
    output = project.call("lmloom", "check", status=2, MONGO_URI=uri, LMLOOM_NOTIFY="nonsense://s3cret-token")
    failed = [line.split()[1] for line in output.splitlines() if line.startswith("FAIL")]
    assert failed == ["sources.notes", "sources.db", "model", "registry", "notify"]
    assert "s3cret" not in output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_tracker_that_refuses_the_key_fails(project):
    with serving(lambda path, body: (401, {"errors": [{"message": "user is not logged in"}]})) as port:
        wandb = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": f"http://127.0.0.1:{port}",
            "WANDB_API_KEY": "5ec7e7" * 6 + "abcd",
        }
        output = project.set({"train.trackers": ["wandb"]}).call(
            "lmloom", "check", status=2, HOME=str(project.root), **wandb
        )
    assert "FAIL wandb" in output
    assert "5ec7e7" not in output


def test_the_estimate_follows_the_work_and_warns_of_too_little_memory(project, monkeypatch, capsys):
    monkeypatch.setattr("lmloom.api.estimate.matmul_speed", lambda *_: 1e6)

    def estimate(**overrides):
        events = []
        findings = lmloom.check(project.root, overrides=overrides, on_event=events.append)
        print_findings(findings)
        return findings[-1].message, "".join(each["message"] for each in events)

    # Two blocks of 12 x 32 x 32 weights, the head and attention make 0.24 MFLOP for a token.
    assert estimate()[0].endswith("of 5 and no gradient checkpointing; about 3 tokens/s, and 5 minutes of training")
    assert estimate(**{"train.max_steps": 600})[0].endswith("8 hours of training")
    monkeypatch.setattr("lmloom.trainer.launch.devices.memory", lambda: 1e8)
    message, warnings = estimate()
    assert message.startswith("may not fit on cpu")
    statuses = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.split()[1] == "estimate"]
    assert statuses == ["ok", "ok", "warn"]
    assert "may not fit in memory. With strategy single, micro-batches of 1 and gradient checkpointing" in warnings


@pytest.mark.parametrize(("least", "promote", "warns"), [(50, None, True), (2, None, False), (50, "always", False)])
def test_too_few_test_documents_for_the_gate_are_a_warning(project, least, promote, warns):
    events, overrides = [], {"publish.min_documents": least, "publish.promote": promote}
    lmloom.check(project.root, overrides=overrides, on_event=events.append)
    assert any("raise split.test" in each["message"] for each in events) == warns


def test_data_that_would_stop_a_run_fails(project):
    samples.write_jsonl(project.root / "data.jsonl", [*samples.texts(20), *[{"body": "x"}] * 9])
    assert "9 of 29 records were rejected" in failures(project)["data"]
    assert failures(project, **{"ingest.max_rejected": 0.5}) == {}


def test_a_model_that_cannot_be_trained_as_asked_fails(project):
    assert "Did you mean `c_proj`" in failures(project, **{"model.lora.target_modules": ["q_proj"]})["model"]
    (project.root / "t5").mkdir()
    (project.root / "t5" / "config.json").write_text('{"model_type": "t5"}')
    assert "not a causal language model" in failures(project, **{"model.base": "t5"})["model"]


def test_a_misspelt_field_that_filters_every_record_out_is_named(project):
    findings = lmloom.check(project.set({"sources.notes.filters": [{"field": "txet", "equals": "a"}]}).root)
    assert ["no record has a field `txet`" in each.message for each in findings if each.error] == [True]


@pytest.mark.slow
def test_preview_brings_back_data_that_dvc_tracks(project):
    lmloom.init(project.root)
    project.call("dvc", "add", "data.jsonl")
    (project.root / "data.jsonl").unlink()
    assert len(lmloom.preview(project.root, count=2)) == 2
