"""What a snapshot makes of Git: which runs may be promoted, and the lineage of their versions."""

import subprocess

import pytest
from hypothesis import given, strategies as st

import lmloom
from lmloom.base.branches import off_main_branch
from lmloom.base.hashing import hash_file
from lmloom.base.workspace import Workspace
from lmloom.catalog.checkout import _lineage, differences
from lmloom.flows.dvc import commands, tracked
from lmloom.flows.workspace import check_run
from lmloom.params.load import apply, flatten
from lmloom.stored import checkout, run_state
from tests import samples

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
START = "git init -qb {} . && git add -A && git commit -q --allow-empty -m start"
REMOTE = "git remote add origin nowhere && git update-ref refs/remotes/origin/{} HEAD"


def shell(folder, script):
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True).strip()


@pytest.mark.parametrize(
    ("first", "then", "wanted", "cause"),
    [
        ("main", "", None, None),
        ("master", "git checkout -qb idea", None, "the branch is `idea`, not `master`"),
        ("trunk", "", None, None),
        ("main", "git checkout -q --detach", None, None),
        ("main", "git checkout -q --detach && git commit -q --allow-empty -m more", None, "not the last commit"),
        ("idea", REMOTE.format("idea"), None, "no branch called main or master"),  # As CI fetches one branch.
        ("idea", f"{REMOTE.format('main')} && git checkout -q --detach && git branch -qD idea", None, None),
        ("dev", f"{REMOTE.format('dev')} && git remote set-head origin dev", None, None),
        ("main", f"git checkout -qb idea && {REMOTE.format('idea')} && git remote set-head origin idea", None, "idea"),
        ("main", "git checkout -qb release/1", "release/*", None),
        ("main", "", "release/*", "the branch is `main`"),
        ("main", "git checkout -qb idea", "*", None),
        ("main", "rm -r .git/objects", None, "Git cannot read"),
        ("main", "rm -rf .git", None, None),
        ("main", "rm -rf .git && git init -qb first", None, None),
    ],
)
def test_only_the_main_branch_may_promote(tmp_path, first, then, wanted, cause):
    shell(tmp_path, f"{START.format(first)}\n{then}")
    found = off_main_branch(tmp_path, wanted)
    assert found is None if cause is None else cause in found


_KEYS = st.sampled_from(["a", "b", "c.d"])
_VALUES = st.recursive(st.integers(0, 2) | st.lists(st.integers(0, 1)), lambda inner: st.dictionaries(_KEYS, inner))
_PARAMS = st.fixed_dictionaries({"sources": st.dictionaries(st.sampled_from("xy"), _VALUES, min_size=1)})


@given(_PARAMS, _PARAMS)
def test_the_overrides_turn_the_committed_params_into_the_runs(before, after):
    apply(before, flatten(dict(differences(before, after))))
    assert before == after


def test_params_may_name_the_projects_own_folder(tmp_path):
    shell(tmp_path, f"{START.format('main')} && touch new.jsonl")
    assert _lineage(tmp_path, ["."], {}, [])["changed_files"] == ["new.jsonl"]


def test_a_version_names_the_commit_and_branch_that_its_run_started_on(project, in_process):
    (project.root / ".gitignore").write_text("/artifacts/\n")
    shell(project.root, f"{START.format('main')} && git checkout -qb idea && git commit -q --allow-empty -m idea")
    started = shell(project.root, "git rev-parse HEAD")
    samples.write_jsonl(project.root / "new.jsonl", samples.texts(5, 100))
    project.set({"publish.promote": "always", "sources.new": {"path": "new.jsonl"}}).stages("evaluate")
    shell(project.root, "git checkout -q main")
    verdict = project.stages(start="publish").metrics("publish")
    assert (verdict["promoted"], "the branch is `idea`" in verdict["reason"]) == (False, True)
    made = lmloom.Registry(project.root).show(1)
    assert (made["git_commit"], made["git_branch"], made["git_changed"]) == (started, "idea", True)
    assert made["overrides"] == {"publish.promote": "always", "sources.new": {"path": "new.jsonl"}}
    assert made["changed_files"] == ["new.jsonl"]


def test_a_deployment_and_a_run_that_asks_for_it_promote_from_any_branch(project):
    lmloom.init(project.root)
    shell(project.root, "git branch -M main && git checkout -qb idea")
    assert checkout.read(Workspace.home(project.stages("snapshot").root))["experiment"]

    with (asked := check_run(project.root, overrides={"publish.promote": "gate"})).opened():
        type(project)(asked.workspace.root).stages("snapshot")
    with (deployed := check_run(project.root, name="night")).opened():
        run_state.write(deployed.workspace, run_state.RunState("run", 1, "deployment", None, ""))
        type(project)(deployed.workspace.root).stages("snapshot")
    assert [checkout.read(each.workspace)["experiment"] for each in (asked, deployed)] == [None, None]


def test_tracked_data_is_brought_up_to_date_and_an_edit_is_kept(project, tmp_path):
    shell(project.root.parent, "git init -q")  # The project is a subfolder of the repository.
    lmloom.init(project.root)
    home, said, first = Workspace.home(project.root), [], project.root / "data" / "a [1].jsonl"
    old = samples.write_jsonl(first, samples.texts(2)).read_text()
    project.call("dvc", "add", "data")
    marker = (project.root / "data.dvc").read_text()
    samples.write_jsonl(project.root / "data" / "b.jsonl", samples.texts(3))
    project.call("dvc", "add", "data")
    (project.root / "data" / "b.jsonl").unlink()  # By hand, which makes the folder equal to its first version.
    assert tracked.provide(home, ["data"], said.append) == ["data"]
    samples.write_jsonl(project.root / "data" / "b.jsonl", samples.texts(3))
    (project.root / "data.dvc").write_text(marker)  # As `git checkout` would.
    assert tracked.provide(home, ["data/*.jsonl"], said.append) == []
    assert ([*first.parent.iterdir()], first.read_text(), len(said)) == ([first], old, 1)

    first.rename(moved := first.with_name("moved.jsonl"))
    assert (tracked.provide(home, ["data"], said.append), moved.exists()) == (["data"], True)

    shell(project.root, "git add -A && git commit -qm data")
    commands.fetch(project.root, "HEAD", ["data"], tmp_path / "fetched")
    assert (tmp_path / "fetched" / "data" / first.name).read_text() == old
    found = commands.checksums_at(project.root, "HEAD", ["data.jsonl", "absent.jsonl"])
    assert found == {"data.jsonl": hash_file(project.root / "data.jsonl")}

    shell(project.root, "rm -rf data .dvc/cache")
    with pytest.raises(lmloom.UserError, match=r"data: DVC tracks this data.*has no DVC remote"):
        tracked.provide(home, ["data"], said.append)


def test_a_clone_is_told_that_git_ignores_its_missing_data(project):
    (project.root / ".gitignore").write_text("/data.jsonl\n")
    subprocess.run(START.format("main"), shell=True, cwd=project.root, check=True)
    (project.root / "data.jsonl").unlink()
    with pytest.raises(lmloom.UserError, match=r"no file matches `data.jsonl`.*Git ignores this path"):
        project.stages("snapshot")
