"""What keeps a model out of production when nobody is watching."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, normalizers

import lmloom
from lmloom import UserError
from lmloom.trainer.model.loading import save_pretrained
from tests import samples
from tests.evaluation.nights import DEFAULT_GATE, copied, promoted, save_one_layer_gpt2
from tests.projects import Project
from tests.variants import variants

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


@pytest.fixture(scope="module")
def second_night(tmp_path_factory, first_night):
    """Version 2 has had 12 steps, and has replaced version 1."""
    return promoted(copied(first_night, tmp_path_factory.mktemp("second")), 12)


def night(project, steps, **files):
    """Trains on these files, and returns the verdict."""
    for name, rows in files.items():
        samples.write_jsonl(project.root / f"{name}.jsonl", rows)
    return project.set({"train.max_steps": steps}).stages().metrics("publish")


def garbage(count):
    return [{"text": f"<html>502 Bad Gateway, request {n}</html>"} for n in range(count)]


def numbers(count):
    return [{"text": " ".join(f"{n % 7}{k}+{n}" for k in range(4))} for n in range(count)]


def test_a_model_that_has_learnt_a_broken_export_waits_until_a_person_accepts_it(first_night, tmp_path):
    project = copied(first_night, tmp_path)
    verdict = night(project, 10, data=garbage(60))
    assert (verdict["promoted"], verdict["held"], verdict["gate"]["outcome"]) == (False, True, "passed")
    assert "the source `notes` has changed, and the new model is" in project.messages("held")
    blob = lmloom.Registry(project.root).show(1)["inputs"]["artifacts/records/test/notes-00000.parquet"]
    file = shutil.copy(project.root / "registry/loom/blobs" / blob, project.root / "earlier.parquet")
    alone = [lmloom.evaluate(f"registry:loom@{n}", file, project=project.root, max_length=32) for n in (2, 1)]
    earlier = verdict["gate"]["earlier_records"]["notes"]
    assert [earlier["bits_per_byte"], earlier["rival_bits_per_byte"]] == pytest.approx(
        [each["bits_per_byte"] for each in alone], rel=1e-4
    )
    lmloom.Registry(project.root).promote(2)
    assert night(project, 20)["promoted"]


def test_a_source_that_comes_back_empty_or_much_smaller_holds_the_model_back(project):
    project.set({"sources.sums": {"path": "sums.jsonl"}, "publish.keep_inputs": False})
    assert night(project, 4, sums=numbers(40))["promoted"]
    for rows, count in (([], 0), (numbers(10), 10)):
        verdict = night(project, 14, sums=rows)
        assert not verdict["promoted"]
        assert verdict["reason"] == f"the source `sums` has {count} records, but had 40 for version 1"
    assert night(project, 14, sums=numbers(35))["promoted"]
    assert len(project.events("held")) == 2


def test_small_losses_on_a_guard_cannot_add_up(project, tmp_path):
    """The steps and the limit are fitted to this model and this split."""
    project.set({"model.base": str(samples.save_model("gpt2", tmp_path / "base")), "split.validation": 0.15})
    project.set({"sources.greek": {"path": "greek.jsonl", "evaluate_only": True}, "publish.promote": "always"})
    night(project, 13, greek=[{"text": "λ" * n + "δ" * 5} for n in range(1, 13)])
    project.set({"publish": {"promote": "gate", "max_regression": 0.017}})
    verdicts = [night(project, steps) for steps in (17, 21)]
    assert [each["promoted"] for each in verdicts] == [True, False]
    assert all(0 < -each["gate"]["sources"]["greek"]["saving"] < 0.017 for each in verdicts)
    assert "worse than the best version so far" in project.messages("held")


@pytest.mark.parametrize("policy", ["always", *variants("gate")])
def test_after_a_rollback_no_run_promotes_until_a_person_has(second_night, tmp_path, policy):
    project = copied(second_night, tmp_path).set({"publish.promote": policy})
    (registry := lmloom.Registry(project.root)).rollback()
    verdict = night(project, 12, data=samples.texts(61, start=1))
    assert (verdict["version"], verdict["promoted"], verdict["gate"]["outcome"]) == (3, False, "passed")
    assert "lmloom models promote loom@3" in project.messages("held")
    registry.promote(3)
    assert night(project, 24)["promoted"]


def test_the_verdict_on_an_unchanged_model_is_about_todays_production(second_night, tmp_path):
    project = copied(second_night, tmp_path)
    again = night(project, 4)
    assert (again["version"], again["promoted"], again["gate"]["rival"]) == (1, False, "version 2")
    (registry := lmloom.Registry(project.root)).rollback()
    assert registry.show()["verdict"]["reason"] == "restored in place of version 2: rolled back"
    for verdict in (registry.show()["verdict"], night(project, 4)):
        assert (verdict["promoted"], verdict["gate"], verdict["production"]) == (True, None, None)


def test_a_tokenizer_that_lowers_the_case_wins_nothing_by_it(project, gpt2):
    rows = [{"text": row["text"].upper()} for row in samples.texts(60)]
    assert night(project, 4, data=rows)["promoted"]
    lossy = shutil.copytree(gpt2, project.root / "lossy")
    backend = Tokenizer.from_file(str(lossy / "tokenizer.json"))
    backend.normalizer = normalizers.Lowercase()
    backend.save(str(lossy / "tokenizer.json"))
    verdict = night(project.set({"model.base": "lossy"}), 5)
    assert project.metrics("evaluate")["bits_per_byte"] < 0.8 * verdict["production"]["bits_per_byte"]
    assert (verdict["promoted"], verdict["gate"]["outcome"]) == (False, "failed")


def test_a_first_model_whose_base_cannot_be_scored_waits_for_a_person(project, gpt2):
    save_pretrained(samples.model("gpt2"), project.root / "bare")
    verdict = night(project.set({"model.base": "bare", "tokenize.tokenizer": str(gpt2)}), 8)
    assert (verdict["promoted"], verdict["gate"]["outcome"]) == (False, "passed")
    assert "its base cannot be scored" in project.messages("held")


def test_a_guard_that_is_too_small_stops_the_run_before_training(project):
    samples.write_jsonl(project.root / "few.jsonl", samples.chats(3))
    project.set({"sources.few": {"path": "few.jsonl", "evaluate_only": True}})
    with pytest.raises(UserError, match=r"the guard `few` needs 5 usable documents, and has 3.*publish.ignore_sources"):
        project.stages("tokenize")
    assert night(project.set({"publish.ignore_sources": ["few"]}), 6)["promoted"]


def test_a_guard_that_production_was_trained_on_holds_the_model_back(project):
    project.set({"sources.sums": {"path": {"train": "sums.jsonl", "validation": "one.jsonl", "test": "one.jsonl"}}})
    assert night(project, 4, sums=numbers(12), one=numbers(13)[12:])["promoted"]
    verdict = night(project.set({"sources.sums": {"path": "sums.jsonl", "evaluate_only": True}}), 12)
    assert not verdict["promoted"]
    assert "the guard `sums` needs 5 usable documents, and has 0" in project.messages("held")


def test_damage_is_mended_or_named_and_never_reaches_production(project):
    stored = project.root / "registry/loom/versions"
    assert not night(project.set({"publish.promote": "never"}), 4)["promoted"]
    for path in (
        *project.root.glob(".lmloom/scores/*"),
        stored / "1/model/model.safetensors",
        *stored.parent.glob("blobs/*"),
    ):
        path.write_bytes(b"")
    assert night(project.set({"publish.promote": "always"}), 4)["promoted"]
    assert (stored / "1/model/model.safetensors").read_bytes() == project.weights()

    project.set({"train.max_steps": 12}).stages("evaluate")
    weights = project.weights()
    (project.artifacts / "model/model.safetensors").write_bytes(weights[:-100])
    with pytest.raises(UserError, match=r"The trained model: .*model.safetensors is damaged"):
        project.stages(start="publish")

    whole = (stored / "1/model/model.safetensors").rename(project.root / "aside")
    shutil.rmtree(project.root / ".lmloom/scores")
    verdict = night(project.set({"publish.promote": "gate"}), 12)
    assert (verdict["version"], verdict["promoted"]) == (2, False)
    assert "1/model/model.safetensors is missing" in project.messages("held")
    cached = (project.artifacts / "snapshot/evaluate.json").read_bytes()
    whole.rename(stored / "1/model/model.safetensors")
    assert night(project, 12)["promoted"]
    assert (project.artifacts / "snapshot/evaluate.json").read_bytes() != cached, "or DVC would keep the failure"


def test_a_run_refreshes_the_pointer_of_a_project_that_has_moved(project):
    night(project, 4)
    project.__init__(project.root.rename(project.root.with_name("moved")))
    project.stages(start="publish")
    pointer = json.loads((project.root / "registry/loom/production.json").read_text())
    assert pointer["model_uri"] == str(project.root / "registry/loom/versions/1/model")


def test_a_record_that_is_now_read_differently_still_counts_as_seen(project, llama):
    rows = [{"question": f"Is {n} odd?", "answer": samples.sentences(n, 1), "doc": f"{n}."} for n in range(80)]
    project.set({"model": {"base": str(llama), "max_length": 64}, "evaluate.answers.max_records": 0})
    assert night(project, 6, data=rows)["promoted"]
    trained = {json.loads(each["messages"])[0]["content"] for each in project.records("train")}
    verdict = night(project.set({"sources.notes.fields.context": ["doc"]}), 6)
    asked = [json.loads(each["messages"])[0]["content"].partition("\n")[0] for each in project.records("test")]
    assert 0 < verdict["gate"]["left_out"]["trained_on"] == len(trained.intersection(asked)) < len(asked)


def test_a_first_model_from_scratch_must_be_more_accurate_than_a_constant_answer(project):
    rows = [{"messages": samples.chat(f"{n}", "no" if n % 4 else "yes")} for n in range(80)]
    project.set({"model": {"base": "scratch:tiny", "max_length": 32}, "tokenize.tokenizer": "tokenizer"})
    samples.tokenizer(samples.CHATML).save_pretrained(project.root / "tokenizer")
    verdict = night(project.set({"publish.decide_by": "exact_match"}), 25, data=rows)
    references = [json.loads(each["messages"])[1]["content"] for each in project.records("test")]
    assert (verdict["promoted"], verdict["gate"]["rival"]) == (False, "a constant answer")
    assert verdict["gate"]["answers"]["exact_match"]["rival"] == pytest.approx(references.count("no") / len(references))
    assert "no more accurate than always giving the commonest label" in project.warnings()
