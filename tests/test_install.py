"""lmloom as its users get it: installed outside the checkout, in an environment that is not activated."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from build import ProjectBuilder, check_dependency
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.projects import CHECKOUT, Project
from tests.servers import unavailable

pytestmark = pytest.mark.slow


def committed_copy(folder):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0")[:-1]:
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    for command in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def files_in(package):
    walk = os.walk(package, followlinks=True)
    paths = (Path(folder, name) for folder, _, names in walk for name in names)
    return {path.relative_to(package) for path in paths if path.suffix != ".pyc"}


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_init_and_run_work_when_installed(tmp_path, origin):
    source, python = committed_copy(tmp_path / "source"), tmp_path / "env" / "bin" / "python"
    requirement = f"git+file://{source}"
    if origin == "wheel":
        # `build` would start setuptools twice more to check this.
        assert not any(
            unmet for each in ProjectBuilder(source).build_system_requires for unmet in check_dependency(each)
        )
        build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
        subprocess.run(build, cwd=source, check=True, capture_output=True)
        (requirement,) = source.glob("dist/*.whl")
    # The dependencies are borrowed. A folder that a .pth file names does not bring our editable install along.
    venv.create(tmp_path / "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    subprocess.run(
        [python, "-m", "pip", "install", *options, requirement], cwd=tmp_path, check=True, capture_output=True
    )
    assert files_in(packages / "lmloom") == files_in(source / "lmloom")
    shutil.rmtree(source)
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"lmloom"}

    lmloom, project = python.with_name("lmloom"), Project(tmp_path / "new")
    Project(tmp_path).call(lmloom, "init", "new", "--example", "offline", PATH="/usr/bin:/bin")
    if origin == "wheel":  # It holds every file, and tests/flows runs those.
        for stage in ("snapshot", "ingest"):
            project.call(lmloom, "stage", stage, PATH="/usr/bin:/bin")
        assert project.metrics("ingest")["train"] > 100
    else:
        assert f"{lmloom} generate" in project.call(lmloom, "run", "--set", "train.max_steps=10", PATH="/usr/bin:/bin")
        run = project.workspace("*")
        assert run.metrics("evaluate")["perplexity"] < run.metrics("tokenize")["vocab_size"] / 2


@pytest.mark.exhaustive
def test_the_default_project_improves_distilgpt2(tmp_path):
    """The README's run, cut to a few steps."""
    project = Project(tmp_path)
    project.call("lmloom", "init")
    project.set({"train.max_steps": 8, "train.global_batch_size": 2, "split.validation": 0})
    project.set({"train.samples": {"max_new_tokens": 4}})
    with project.start("dvc", "repro", HF_HUB_OFFLINE="0") as run:
        output = run.communicate()[0]
    if "cannot be reached" in output:
        unavailable("distilgpt2 cannot be downloaded.")
    assert run.returncode == 0, output
    assert project.metrics("evaluate")["perplexity"] < project.metrics("evaluate")["base"]["perplexity"] < 100
    assert project.metrics("publish")["promoted"]

    folder = tmp_path / "registry" / "python-reference" / "versions" / "1" / "model"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.config.activation_function == "gelu_new"
    assert model.generate(**tokenizer("A class is", return_tensors="pt"), max_new_tokens=2).shape == (1, 5)
