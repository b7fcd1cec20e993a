"""Versions that wait for a person, and the decisions that no run or slip may undo."""

import getpass
import json
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

import lmloom
from lmloom import UserError
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import require_loadable
from lmloom.cli import app
from lmloom.operations import deletion
from lmloom.registry import approval, pointer
from lmloom.registry.versions import Damaged, Versions
from tests.evaluation.nights import DEFAULT_GATE, save_one_layer_gpt2
from tests.registry.test_registry import opened, publish
from tests.servers import serving


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_one_layer_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def registry(tmp_path):
    (tmp_path / "registry").mkdir()
    return opened(str(tmp_path / "registry"))


@pytest.fixture
def add(registry, tmp_path):
    """Stores a version that is promoted, or else waits for approval."""

    def add(content, *, waits=True):
        standing = approval.standing_of(pointer.production(Versions(registry.store, "loom")))
        waiting = {"promoted": False, "held": True, "gate": {"reason": "it wins"}, "awaits_approval": standing}
        return publish(registry.location, tmp_path, content, verdict=waiting if waits else None)

    return add


def awaited(registry):
    return [each["version"] for each in registry.versions() if each.get("awaits_approval")]


@pytest.mark.usefixtures("in_process")
def test_a_version_that_passes_waits_until_it_is_approved_or_rejected(project, monkeypatch):
    def run(steps, rate=0.003):
        return project.set({"train.max_steps": steps, "train.learning_rate": rate}).stages().metrics("publish")

    def command(line):
        result = CliRunner().invoke(app, line.split()[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    project.set({**DEFAULT_GATE, "publish": {"promote": "approve"}})
    monkeypatch.chdir(project.root)
    registry, file = lmloom.Registry(), project.root / "registry/loom/production.json"
    assert not run(3, rate=5.0)["held"]
    with pytest.raises(UserError, match=r"does not wait for approval\. Its verdict is: it does not beat its base"):
        registry.approve(1)

    verdict = run(4)
    assert (verdict["promoted"], verdict["held"], file.exists()) == (False, True, False)
    summary = str(lmloom.RunResult.of(Workspace.home(project.root), "loom", "publish"))
    for text in (project.messages("held"), summary):
        for part in (verdict["gate"]["reason"], "lmloom models approve loom@2", "lmloom models reject loom@2"):
            assert part in text
    assert "awaits approval" in command("lmloom models list")
    heard = []
    with serving(lambda path, body: heard.append(json.loads(body)) or (200, {})) as port:
        (project.root / ".env").write_text(f"LMLOOM_NOTIFY=json://127.0.0.1:{port}\n")
        command("lmloom models approve loom@2")
    assert [each["title"] for each in heard] == ["lmloom loom: promoted"]
    (entry,) = json.loads(file.read_text())["history"]
    assert (entry["action"], entry["version"], entry["by"]) == ("approve", 2, getpass.getuser())
    assert (datetime.now(UTC) - datetime.fromisoformat(entry["time"])).total_seconds() < 600
    again = project.stages(start="publish").metrics("publish")
    assert (again["promoted"], again["gate"], "awaits_approval" in again) == (True, verdict["gate"], False)

    verdict = run(12)
    assert (verdict["gate"]["rival"], awaited(registry)) == ("version 2", [3])
    assert verdict["carried"], "small drops add up over approvals too"
    command("lmloom models reject 3 --by kim --reason curt")
    assert "by kim" in command("lmloom models show 3")
    for policy in ("approve", "gate", "always"):
        verdict = project.set({"publish.promote": policy}).stages(start="publish").metrics("publish")
        assert (verdict["promoted"], verdict["held"], verdict["reason"]) == (
            False,
            False,
            "it was rejected by kim: curt",
        )
    assert (registry.show()["version"], len(project.events("held"))) == (2, 2)


@pytest.mark.usefixtures("in_process")
def test_a_version_that_has_learnt_from_records_forgotten_since_is_not_approved(project):
    registry = lmloom.Registry(project.set({"split.test": 0.35, "publish.promote": "approve"}).stages().root)
    untrained, trained = (project.records(split)[0]["id"] for split in ("test", "train"))
    lmloom.forget(untrained, project=project.root)
    assert awaited(registry) == [1]
    lmloom.forget(trained, project=project.root)
    with pytest.raises(UserError, match=r"since been forgotten\. Run the pipeline again.*models promote loom@1"):
        registry.approve(1)
    assert (awaited(registry), registry.show(1)["production"]) == ([], False)
    assert registry.promote(1) == 1


def test_an_approval_is_refused_once_production_has_changed(registry, add):
    assert (add("a", waits=False), add("b"), add("c")) == (1, 2, 3)
    registry.promote("production")
    assert awaited(registry) == [2, 3], "the same version is still in production"
    assert registry.approve(2) == 2
    with pytest.raises(UserError, match=r"in production already\.$"):
        registry.approve(2)
    for _ in ("with another version in production", "and after a rollback to the same version"):
        with pytest.raises(
            UserError, match="Production has changed since the gate compared this version with version 1"
        ):
            registry.approve(3)
        assert awaited(registry) == []
        if registry.show()["version"] == 2:
            registry.rollback()
    assert (add("c"), registry.approve(3)) == (3, 3)
    assert not pointer.awaits_person(pointer.production(registry.find(3)[0])), "an approval ends the pause"


@pytest.mark.parametrize(("meanwhile", "message"), [("reject", "It was rejected"), ("promote", "has changed")])
def test_of_two_decisions_at_once_the_later_is_refused(registry, add, meanwhile, message):
    def check(versions, number):
        registry.reject(2) if meanwhile == "reject" else registry.promote(3)

    assert (add("a", waits=False), add("b"), add("c")) == (1, 2, 3)
    versions = registry.find(2)[0]
    seen = pointer.production(versions)
    with pytest.raises(UserError, match=message):
        approval.approve(versions, 2, "kim", "", check)
    assert not pointer.publish(versions, 2, "a run that had decided before", seen, require_loadable)
    assert registry.show()["version"] != 2


def test_only_what_waits_is_rejected_and_only_what_is_whole_is_approved(registry, add, tmp_path):
    assert (add("a", waits=False), add("b", waits=False), add("c")) == (1, 2, 3)
    for number, message in {1: "does not wait", 2: "lmloom models rollback loom"}.items():
        with pytest.raises(UserError, match=message):
            registry.reject(number)
    (tmp_path / "registry/loom/versions/3/model/weights").write_text("damaged")
    with pytest.raises(Damaged):
        registry.approve(3)


def test_no_waiting_version_is_cleaned_away(registry, add):
    def expired():
        return deletion.expired(versions, 1, [], deletion.Ancestors(registry.store))[0]

    assert [add("a", waits=False), *map(add, "bcde")] == [1, 2, 3, 4, 5]
    versions = registry.find(1)[0]
    assert expired() == []
    registry.reject(2)
    assert expired() == [2]
    registry.approve(5)
    assert expired() == [2, 3], "version 4 is the newest that is held"


def test_latest_never_brings_back_what_a_person_has_turned_down(registry, add):
    assert (add("a", waits=False), add("b", waits=False), registry.rollback()) == (1, 2, 1)
    for name in ("latest", "loom@latest"):
        with pytest.raises(UserError, match=r"version 2, which was rolled back.*models promote loom@2"):
            registry.promote(name)
    registry.reject(add("c"))
    with pytest.raises(UserError, match="version 3, which was rejected"):
        registry.promote("latest")
    assert registry.show()["version"] == 1
    assert (registry.promote(3), "rejected" in registry.show(3), registry.promote("latest")) == (3, False, 3)


def test_a_rejected_model_stays_rejected_under_a_new_number(registry, add):
    assert (add("a", waits=False), registry.reject(add("b")), registry.delete(2), add("b")) == (1, 2, 2, 3)
    with pytest.raises(UserError, match="version 3, which was rejected"):
        registry.promote("latest")
    with pytest.raises(UserError, match="It was rejected"):
        registry.approve(3)
    assert "rejected" in registry.show(3)
