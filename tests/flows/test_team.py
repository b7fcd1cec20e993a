"""A team on real Git and DVC: a bare repository, a DVC remote, a shared registry, and a fresh clone for each CI job.

The jobs run the commands of the workflow in docs/how-to/team.md. Rows 102 to 106 are faults that teams have met.
"""

import json
import os
import re
import subprocess
from typing import NamedTuple

import pytest

import lmloom
from lmloom.base.workspace import STAGES, Workspace
from lmloom.catalog.lineage import model_files
from lmloom.flows.dvc import tracked
from lmloom.params.load import parse
from lmloom.tasks.stage import run_stage
from tests import samples
from tests.projects import BIN, CHECKOUT, Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("team"), pytest.mark.preloaded]
STEPS, BETTER, WORSE = 10, 40, 1
_PAGE = (CHECKOUT / "docs" / "how-to" / "team.md").read_text()
WORKFLOW = parse(re.search(r"```yaml\n(name: model.*?)```", _PAGE, re.DOTALL)[1], "the workflow")


def git(project, *arguments):
    return subprocess.check_output(["git", *map(str, arguments)], cwd=project.root, text=True).strip()


def commit(project):
    git(project, "add", "--all")
    git(project, "commit", "--quiet", "--message", "Change")
    return git(project, "rev-parse", "HEAD")


def stages_run_in(project):
    return [event["stage"] for event in project.events("started")]


def production(project):
    return [each["version"] for each in lmloom.Registry(project.root).versions() if each["production"]]


class Job(NamedTuple):
    clone: Project
    status: int
    comment: str
    production: list[int]


class Team:
    """The registry is `../registry`, so the clones in one folder share it, and a clone elsewhere lacks it."""

    def __init__(self, folder, base, environment):
        self.folder, self.environment, self.jobs = folder, environment, {}
        self.owner = owner = Project.create(folder / "shared" / "owner", base)
        samples.write_jsonl(owner.root / "data.jsonl", samples.texts(150))
        owner.set({"registry": "../registry", "train.max_steps": STEPS})
        git(owner, "init", "--quiet", "--initial-branch", "main")
        git(owner, "init", "--quiet", "--bare", "--initial-branch", "main", folder / "origin.git")
        git(owner, "remote", "add", "origin", folder / "origin.git")
        lmloom.init(owner.root)
        with (owner.root / ".dvc" / "config").open("a") as config:
            config.write(f"""    remote = store\n['remote "store"']\n    url = {folder / "remote"}\n""")
        owner.call("dvc", "add", "data.jsonl")
        commit(owner)
        owner.call("dvc", "repro")
        owner.call("dvc", "push", "--run-cache")
        commit(owner)
        git(owner, "push", "--quiet", "origin", "main")
        (folder / "bin").mkdir()
        (folder / "bin" / "gh").write_text('#!/bin/sh\ncp "$5" posted.md\n')
        (folder / "bin" / "gh").chmod(0o755)

    def clone(self, place, revision="main"):
        git(self.owner, "clone", "--quiet", self.folder / "origin.git", self.folder / place)
        git(clone := Project(self.folder / place), "checkout", "--quiet", revision)
        return clone

    def propose(self, branch, change):
        git(self.owner, "checkout", "--quiet", "-b", branch, "main")
        change(self.owner)
        commit(self.owner)
        git(self.owner, "push", "--quiet", "origin", branch)
        git(self.owner, "checkout", "--quiet", "main")
        self.run_job(branch, "pull_request", f"origin/{branch}")

    def run_job(self, name, event, revision):
        clone, status = self.clone(f"shared/{name}", revision), 0
        path = os.pathsep.join([str(self.folder / "bin"), str(BIN), os.environ["PATH"]])
        for step in WORKFLOW["jobs"]["model"]["steps"]:
            if f"== '{event}'" in step.get("if", "") and (not status or step["if"].startswith("always()")):
                environment = {**os.environ, **self.environment, "PATH": path, "NUMBER": "7"}
                status = subprocess.call(["bash", "-e", "-c", step["run"]], cwd=clone.root, env=environment) or status
        comment = (clone.root / "posted.md").read_text() if (clone.root / "posted.md").exists() else ""
        self.jobs[name] = Job(clone, status, comment, production(self.owner))


@pytest.fixture(scope="module")
def team(tmp_path_factory, gpt2, prefect_server):
    """After three pull requests, of which the better is merged."""
    team = Team(tmp_path_factory.mktemp("team"), gpt2, prefect_server)
    team.propose("better", lambda project: project.set({"train.max_steps": BETTER}))
    team.propose("worse", lambda project: project.set({"train.max_steps": WORSE}))
    team.propose("readme", lambda project: (project.root / "README.md").write_text("A loom."))

    unmerged = team.jobs["better"].clone
    git(unmerged, "checkout", "--quiet", "better")
    unmerged.call("dvc", "repro")
    team.jobs["unmerged"] = Job(unmerged, 0, "", production(team.owner))

    git(team.owner, "merge", "--quiet", "--no-ff", "--no-edit", "better")
    git(team.owner, "push", "--quiet", "origin", "main")
    team.run_job("merge", "push", "main")
    return team


def test_a_better_branch_passes_a_worse_one_fails_and_a_readme_passes_without_training(team):
    better, worse, readme = (team.jobs[name] for name in ("better", "worse", "readme"))
    assert [job.status for job in (better, worse, readme)] == [0, 3, 0]
    assert [job.comment.split()[1] for job in (better, worse, readme)] == ["Better:", "Worse:", "Unclear:"]
    assert "| Bits per byte |" in worse.comment
    assert stages_run_in(worse.clone) == ["snapshot", "train"]
    assert stages_run_in(readme.clone) == ["snapshot"]
    assert git(readme.clone, "status", "--porcelain", "--untracked-files=no") == ""
    assert [job.production for job in (better, worse, readme)] == [[1]] * 3


def test_the_merge_moves_production_without_training_and_records_its_model(team):
    merge = team.jobs["merge"]
    assert (merge.status, merge.production, stages_run_in(merge.clone)) == (0, [2], ["snapshot", "evaluate", "publish"])
    assert merge.clone.weights() == team.jobs["better"].clone.weights()
    assert git(merge.clone, "log", "-1", "--format=%s", "origin/main") == "Record the model in dvc.lock"


def test_dvc_repro_on_an_unmerged_branch_is_an_experiment(team):
    """Row 102."""
    verdict = team.jobs["unmerged"].clone.metrics("publish")
    assert (verdict["promoted"], team.jobs["unmerged"].production) == (False, [1])
    assert "the branch is `better`, not `main`. The gate would have promoted it" in verdict["reason"]


def test_a_clone_without_the_registry_pulls_its_data_keeps_its_lock_and_promotes_nothing(team):
    """Rows 102, 105 and 106."""
    clone = team.clone("alone/clone")
    assert clone.stages_run_by("dvc", "repro", "--pull") == ["snapshot", "publish"]
    assert (clone.root / "data.jsonl").read_bytes() == (team.owner.root / "data.jsonl").read_bytes()
    assert git(clone, "status", "--porcelain") == ""

    table = clone.call("dvc", "metrics", "show").splitlines()
    assert max(map(len, table)) <= 160
    assert {"perplexity", "bits_per_byte", "val_loss", "train", "test", "steps"} <= set(table[0].split())
    changes = json.loads(clone.call("dvc", "metrics", "diff", "--json", "HEAD~2"))["artifacts/summary.json"]
    assert changes["steps"] == {"old": STEPS, "new": BETTER, "diff": BETTER - STEPS}

    clone.set({"train.max_steps": WORSE}).call("dvc", "repro", "--pull")
    verdict = clone.metrics("publish")
    assert (verdict["version"], verdict["held"], production(clone)) == (2, True, [])
    assert "this clone does not have that registry" in verdict["reason"]


def test_a_temporary_experiment_names_its_commit_and_its_overrides(team):
    """Row 104."""
    clone = team.jobs["worse"].clone
    git(clone, "checkout", "--quiet", "--force", "main")
    clone.call("dvc", "exp", "run", "--temp", "--name", "short", "-S", f"train.max_steps={WORSE}")
    made = lmloom.Registry(clone.root).show("latest")
    assert (made["git_commit"], made["git_changed"]) == (git(clone, "rev-parse", "HEAD"), True)
    assert (made["overrides"], made["changed_files"]) == ({"train.max_steps": WORSE}, [])
    assert (made["verdict"]["promoted"], production(clone)) == (False, [2])
    (experiment,) = json.loads(clone.call("dvc", "exp", "show", "--json"))[1]["experiments"]
    figures = experiment["revs"][0]["data"]["metrics"]["artifacts/summary.json"]["data"]
    assert figures["perplexity"] == pytest.approx(made["metrics"]["evaluate"]["perplexity"], abs=1e-4)


def test_a_queued_experiment_reads_the_data_of_its_own_commit(team):
    """Row 103, for a folder with files that Git tracks, that DVC tracks, and that nothing tracks."""
    clone = team.jobs["merge"].clone
    clone.set({"sources.more": {"path": "more", "filters": [{"python": "keep.py:keep"}]}, "ingest.workers": 1})
    (clone.root / "keep.py").write_text("def keep(record):\n    return True\n")
    for name, start in {"in_git": 200, "ignored": 300}.items():
        samples.write_jsonl(clone.root / "more" / f"{name}.jsonl", samples.texts(3, start))
    (clone.root / "more" / ".gitignore").write_text("/ignored.jsonl\n")
    queued = commit(clone)
    git(clone, "push", "--quiet", "origin", "HEAD:refs/heads/queued")
    clone.call("dvc", "exp", "run", "--queue", "-S", "train.max_steps=2")

    git(clone, "checkout", "--quiet", "-b", "other-data")
    (clone.root / "data.jsonl").unlink()
    (clone.root / "keep.py").write_text("def keep(record):\n    return False\n")
    for name in ("data.jsonl", "more/in_git.jsonl", "more/only_here.jsonl", "more/in_dvc.jsonl"):
        samples.write_jsonl(clone.root / name, samples.texts(40, 100 * len(name)))
    clone.call("dvc", "add", "data.jsonl", "more/in_dvc.jsonl")
    commit(clone)
    clone.call("dvc", "exp", "run", "--run-all")

    made = lmloom.Registry(clone.root).show("latest")
    kept = {name: each["kept"] for name, each in made["metrics"]["ingest"]["sources"].items()}
    assert kept == {"more": 6, "notes": 150}
    assert (made["git_commit"], made["overrides"], made["changed_files"]) == (queued, {"train.max_steps": 2}, [])


def test_every_version_is_made_again_from_the_commit_and_the_overrides_that_it_names(team, in_process):
    clone, checked = team.clone("again/clone"), 0
    samples.write_jsonl(clone.root / "more" / "ignored.jsonl", samples.texts(3, 300))
    for registry in team.folder.glob("*/registry"):
        opened = lmloom.Registry(clone.root, registry)
        for made in map(opened.show, [each["version"] for each in opened.versions()]):
            git(clone, "checkout", "--quiet", "--force", made["git_commit"])
            for stage in STAGES[:4]:
                run_stage(stage, Workspace.at(clone.root), made["overrides"], tracked.FILES)
            assert (model_files(clone.artifacts)[0], made["changed_files"]) == (made["identity"], [])
            checked += 1
    assert checked >= 2
