"""A registry that is raced, damaged, moved or committed, on a folder and on a real S3 server."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from lmloom import UserError
from lmloom.registry import pointer
from lmloom.registry.versions import Damaged, Versions
from lmloom.storage.folder_store import FolderStore
from tests.registry.test_registry import S3_IF_EXHAUSTIVE, location, on_s3_once, opened, publish, stand_ins  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3"), pytest.mark.preloaded]
ON_A_FOLDER = pytest.mark.parametrize("location", ["folder"], indirect=True)


@pytest.fixture(scope="module")
def three_versions(tmp_path_factory):
    folder, inputs = str(tmp_path_factory.mktemp("registry")), tmp_path_factory.mktemp("inputs")
    for content in ("first", "second", "third"):
        publish(folder, inputs, content)
    return opened(folder).store


@pytest.fixture
def registry(location, three_versions):  # noqa: F811
    """Three versions, each promoted in its turn. They are copied in, since publishing takes far more requests."""
    registry = opened(location)
    for key in three_versions.keys("loom"):
        assert registry.store.swap(f"loom/{key}", three_versions.read(f"loom/{key}")[0], None)
    pointer.refresh(Versions(registry.store, "loom"))
    return registry


def spoil(registry, key, content=b""):
    """With None, the file is deleted."""
    found = registry.store.read(key := f"loom/{key}")
    if content is None:
        registry.store.remove(key)
    else:
        assert registry.store.swap(key, content, found and found[1])


def served(registry):
    return json.loads(registry.store.read("loom/production.json")[0])


def as_of_format_1(registry):
    """That index had no history and no copy."""
    index = json.loads(registry.store.read("loom/index.json")[0])
    old = {"format_version": 1, **{name: index[name] for name in ("numbers", "deleted", "pinned", "uploaded")}}
    spoil(registry, "index.json", json.dumps(old).encode())
    spoil(registry, "index.copy.json", None)


@on_s3_once("order", "promote delete", "delete promote", "pin delete")
def test_of_a_deletion_and_a_promotion_or_pin_at_once_one_is_refused(registry, monkeypatch, order):
    swap, (first, second) = registry.store.swap, order.split()

    def overtaken(*arguments):
        monkeypatch.setattr(registry.store, "swap", swap)
        getattr(opened(registry.location), second)(1)
        return swap(*arguments)

    monkeypatch.setattr(registry.store, "swap", overtaken)
    with pytest.raises(UserError, match=r"been deleted|is in production"):
        getattr(registry, first)(1)
    assert served(registry)["version"] == (1 if second == "promote" else 3)
    assert not any(registry.verify().values())


@S3_IF_EXHAUSTIVE
def test_runs_wait_from_a_rollback_until_a_person_promotes(registry):
    versions, waits = registry.find(1)[0], []
    for step in (registry.show, registry.rollback, *(lambda n=n: registry.promote(n) for n in (2, 1, 3))):
        step()
        waits.append(pointer.awaits_person(pointer.production(versions)))
    assert waits == [False, True, False, True, False]
    assert [(each["action"], each["version"]) for each in served(registry)["history"]][3:5] == [
        ("rollback", 2),
        ("promote", 2),
    ]


@on_s3_once("content", None, b"")
def test_a_lost_pointer_or_index_is_mended_from_the_other_records(registry, tmp_path, content):
    registry.delete(publish(registry.location, tmp_path, "declined", verdict={"promoted": False}))
    registry.pin(1)
    registry.rollback()
    before = registry.versions(), served(registry)
    for files in (["production.json"], ["index.json"], ["index.copy.json", "production.json"], ["index.json"]):
        for file in files:
            spoil(registry, file, content)
        assert registry.versions() == before[0]
        assert not any(registry.verify().values())
        assert served(registry) == before[1]
    assert publish(registry.location, tmp_path, "fifth") == 5


@S3_IF_EXHAUSTIVE
@pytest.mark.parametrize("content", [b"", None])
def test_a_lost_pointer_with_no_second_record_waits_for_a_person(registry, tmp_path, content):
    registry.rollback()
    as_of_format_1(registry)
    spoil(registry, "production.json", content)
    for action in (
        lambda: publish(registry.location, tmp_path, "fourth"),
        registry.rollback,
        lambda: registry.delete(2),
    ):
        with pytest.raises(UserError, match="lmloom models promote loom@VERSION"):
            action()
    assert "missing or damaged" in registry.verify()["loom@production"][0]
    assert [row["production"] for row in registry.versions()] == [False] * 4
    assert registry.promote(2) == served(registry)["version"] == 2
    assert [row["rolled_back"] for row in registry.versions()][:3] == [False, False, True]
    assert registry.rollback() == 1


@S3_IF_EXHAUSTIVE
def test_a_lost_index_with_no_second_record_frees_no_pin_and_no_number(registry, tmp_path):
    registry.delete(publish(registry.location, tmp_path, "declined", verdict={"promoted": False}))
    registry.pin(1)
    as_of_format_1(registry)
    spoil(registry, "index.json", None)
    assert publish(registry.location, tmp_path, "another") > 4
    with pytest.raises(UserError, match="is pinned"):
        registry.delete(1)


@ON_A_FOLDER
def test_a_registry_of_format_1_opens_unchanged_and_gains_its_copy_with_the_first_write(registry, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in Path(registry.location).rglob("*") if path.is_file()}

    registry.pin(1)
    registry.rollback()
    rows = registry.versions()
    as_of_format_1(registry)
    before = contents()
    assert (registry.versions(), any(registry.verify().values()), contents()) == (rows, False, before)
    publish(registry.location, tmp_path, "fourth", verdict={"promoted": False})
    for file in ("index.json", "production.json"):
        spoil(registry, file, None)
    assert registry.versions()[:3] == rows


@on_s3_once("lost", "", "manifest.json", "model/weights")
def test_a_rollback_works_whatever_production_has_lost(registry, lost):
    for name in [lost] if lost else registry.store.keys("loom/versions/3"):
        spoil(registry, f"versions/3/{name}", None)
    assert "is missing" in registry.verify()["loom@3"][0]
    assert registry.rollback() == served(registry)["version"] == 2
    assert "is missing" in registry.verify()["loom@3"][0]
    registry.delete(3)
    assert registry.verify() == {"loom@1": [], "loom@2": []}


def test_damage_never_reaches_production_and_is_mended_from_the_same_files(registry, tmp_path):
    versions, blobs = registry.find(1)[0], registry.show(1)["inputs"]
    spoil(registry, f"blobs/{blobs['records']}")
    spoil(registry, "versions/2/manifest.json", None)
    spoil(registry, "versions/2/model/weights", b"sec")
    spoil(registry, "verdicts/3.json")
    assert publish(registry.location, tmp_path, "second") == 2
    assert not any(registry.verify().values())
    assert registry.show(3)["verdict"]["reason"] == "because"

    spoil(registry, "versions/1/model/weights", b"fir")
    spoil(registry, f"blobs/{blobs['own']}", None)
    with pytest.raises(Damaged, match="weights differs from its checksum"):
        publish(registry.location, tmp_path, "first")
    assert versions.repair(1, *stand_ins(tmp_path, "other files"), {}, {}) == []
    assert len(versions.repair(1, *stand_ins(tmp_path, "first"), {}, {})) == 2
    assert (served(registry)["version"], any(registry.verify().values())) == (2, False)
    versions.pull_inputs(1, tmp_path / "inputs", "own".__eq__)
    assert [path.read_text() for path in (tmp_path / "inputs").iterdir()] == ["first's"]


@ON_A_FOLDER
def test_links_are_followed_and_one_that_leads_nowhere_is_named(registry, tmp_path):
    folder = Path(registry.location, "loom", "versions", "1")
    shutil.move(folder, tmp_path / "disk")
    folder.symlink_to(tmp_path / "disk")
    assert registry.verify()["loom@1"] == []
    (tmp_path / "disk" / "model" / "weights").write_text("")
    assert "differs" in registry.verify()["loom@1"][0]
    shutil.rmtree(tmp_path / "disk")
    assert "is missing" in registry.verify()["loom@1"][0]


def test_a_registry_behind_a_dead_link_does_not_look_empty(project, tmp_path):
    (project.root / "registry").symlink_to(tmp_path / "unmounted")
    assert "unmounted, which is missing" in project.call("lmloom", "models", "verify", status=2)
    with pytest.raises(UserError, match="unmounted, which is missing"):
        publish(str(project.root / "registry"), tmp_path, "first")


@ON_A_FOLDER
def test_the_pointer_of_a_copied_registry_is_refreshed_or_named(registry, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    copy = opened(str(shutil.copytree(registry.location, tmp_path / "copy")))
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "swap", refuse)
        assert "does not point to the version in production" in copy.verify().get("loom@production", [""])[0]
    assert not any(copy.verify().values())
    assert served(copy) == served(registry) | {"model_uri": str(tmp_path / "copy/loom/versions/3/model")}


def test_git_sees_the_users_files_and_none_of_a_registrys_or_a_pulled_versions(tmp_path):
    repository, mine = tmp_path / "repository", ["models/loom/notes.md", "models/readme.md"]
    (repository / "models" / "loom").mkdir(parents=True)
    for name in mine:
        (repository / name).touch()
    publish(str(repository / "models"), tmp_path, "first")
    opened(str(repository / "models")).pull(1, repository / "pulled")
    subprocess.run(["git", "init", "--quiet"], cwd=repository, check=True)
    assert (
        subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=repository, text=True).split()
        == mine
    )
