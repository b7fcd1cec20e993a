"""The manual builds, its links lead somewhere, its generated pages are current and its commands run."""

import csv
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import lmloom
from lmloom.base.workspace import Workspace
from lmloom.cli import app
from lmloom.cli.options import parse_overrides
from lmloom.evaluation.summary import RunResult
from lmloom.params.load import apply, flatten, validated
from scripts.pages import generated
from tests import samples
from tests.manual import DOCS, PAGES, blocks, commands, name_of, snippets, whole_params
from tests.projects import BIN, CHECKOUT, Project

pytestmark = pytest.mark.preloaded
# Why this test cannot run a command.
ELSEWHERE = {
    r"scripts/|\.ci/run|pip install|pre-commit|source \.venv": "it installs, and CI itself starts with these",
    r"selftest": "it takes minutes, and CI runs it beside the tests",
    r"benchmarks[/.]|wiki\.test\.raw": "it needs public data or models",
    r"\bray |docker|vllm|SLURM|SBATCH|nodes|lmloom join|srun|s3://": "it needs Docker, a GPU, a cluster or a bucket",
    r"api\.example\.com": "it needs a paid API; tests/evaluation starts a stand-in",
    r"prefect |lmloom up|tail -f|mkdocs serve": "it runs until stopped, or needs what does; tests/flows starts these",
    r"git:|@7": "it needs a history; tests/flows/test_team.py has one",
    r"models (approve|reject)": "it needs a version that waits; tests/registry/test_approval.py has one",
    r"^(git clone|conda|llama-server|ollama) ": "it needs llama.cpp or Ollama; tests/exports runs both",
    r"lmloom sweep": "it needs values to try; tests/sweep runs whole sweeps",
    r"lmloom serve": "it runs until stopped; tests/serving starts it",
    r"^#": "it is no command",
}
QUOTE_THE_TUTORIAL = [CHECKOUT / "README.md", DOCS / "how-to" / "spreadsheet.md"]
# tests/test_examples.py follows the examples' pages.
HAVE_THEIR_OWN_TEST = {DOCS / "tutorial.md", *QUOTE_THE_TUTORIAL, *CHECKOUT.glob("examples/*/README.md")}
HAVE_THEIR_OWN_TEST |= {DOCS / "how-to" / "machines.md"}  # tests/workers/test_slurm.py submits its script.
IS_SLOW = r"lmloom run\b|dvc "
LMLOOM = get_command(app)


@pytest.mark.slow
def test_the_site_builds_without_a_warning_and_loads_nothing_from_another_host(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    pages = list(tmp_path.rglob("*.html"))
    assert len(pages) > 40
    for page in pages:
        assert not re.search(r"<(script|link|img)\b[^>]*(src|href)=\"(https?:)?//", page.read_text()), page


def test_the_generated_pages_are_current():
    for path, text in generated().items():
        assert path.read_text() == text, f"{path.name} is out of date. Run scripts/reference."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_params_and_options(page):
    """The links are followed as GitHub would follow them."""
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor

    prose = re.sub(r"^Write `.*?`", "", page.read_text(), flags=re.M)  # Those files are the reader's to write.
    for path in re.findall(r"`((?:lmloom|flows|tasks|trainer|tests|benchmarks|scripts)/[a-z_/]*(?:\.py)?)`", prose):
        assert (CHECKOUT / path).exists(), path

    for part in snippets(page):
        assert validated(whole_params(part), lambda key: page.name)

    for line in commands(page):
        if found := re.search(r"(?:^|/|exec |srun .*?)lmloom (?!--help)([^&|>]*)", line):
            words = shlex.split(found[1].replace("$SLURM_NNODES", "2").replace("$resume", "--resume"))
            command = LMLOOM
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            options = command.make_context(line, words).params
            if command.name == "run":
                raw = whole_params({})
                apply(raw, flatten(parse_overrides(options["assignments"] or [])))
                assert validated(raw, lambda key: page.name)


def test_the_manuals_expiry_rules_spare_the_users_data_and_the_registry():
    dvc, registry = (DOCS / "how-to" / name for name in ("dvc.md", "share-registry.md"))
    (of_remote,), (of_registry,) = (json.loads(blocks(page, "json")[0])["Rules"] for page in (dvc, registry))
    assert of_remote["Filter"] == {"Prefix": re.search(r"s3://[^/]+/(\S+)", dvc.read_text())[1] + "/"}
    assert of_registry.keys() == {"ID", "Status", "Filter", "NoncurrentVersionExpiration"}


def invoke(line):
    program, *words = shlex.split(line)
    result = CliRunner().invoke(app, words, input="A piped prompt.", catch_exceptions=False)
    assert (program, result.exit_code) == ("lmloom", 0), f"{line}\n{result.output}"
    return result.output


@pytest.mark.slow
@pytest.mark.parametrize("slow_too", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_commands_run_in_a_project(tmp_path, llama, in_process, monkeypatch, slow_too):
    project = Project.create(tmp_path / "project", llama).set({"name": "support-bot", "publish.promote": "always"})
    lmloom.init(project.root)
    notes = [{**each, "customer": "acme" if n == 7 else f"c{n}"} for n, each in enumerate(samples.texts(60))]
    samples.write_jsonl(project.root / "data.jsonl", notes)
    samples.write_jsonl(project.root / "data" / "new-chats.jsonl", samples.chats(5))
    (project.root / "reviews.csv").write_text("stars,body\n5,The weaver spins red wool.\n")
    (project.root / "data" / "test.csv").write_text("text,category\nThe weaver spins.,wool\n")
    project.set({"sources.notes.fields": {"group": "customer"}}).stages().set({"train.max_steps": 8}).stages()
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)
    checkpoint = project.checkpoints()[8]
    kept = shutil.copytree(checkpoint, tmp_path / checkpoint.name)
    stand_ins = {"CHECKPOINT": kept, "=2000": "=10", "~/": f"{tmp_path}/", "registry:bank": "registry:support-bot"}
    stand_ins |= dict.fromkeys(["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"], llama)
    # After `lmloom forget`, the versions can no longer be reproduced.
    pages = sorted(set(PAGES) - HAVE_THEIR_OWN_TEST, key=lambda page: (page.name == "forget.md", page))
    has_run = 0
    for line in (line for page in pages for line in commands(page)):
        for shown, stand_in in stand_ins.items():
            line = line.replace(shown, str(stand_in))
        if any(re.search(pattern, line) for pattern in ELSEWHERE) or (re.search(IS_SLOW, line) and not slow_too):
            continue
        if re.search(IS_SLOW, line):
            project.call(BIN / shlex.split(line)[0], *shlex.split(line)[1:])
        else:
            invoke(line + " --yes" * line.startswith("lmloom forget --group"))
        has_run += 1
    assert has_run >= 25


def test_other_pages_quote_the_tutorials_commands():
    quoted = {line for page in QUOTE_THE_TUTORIAL for line in commands(page) if line.startswith("lmloom")}
    # tests/serving/test_loop.py goes round the README's loop, with a deployment for the retraining.
    loop = {"lmloom serve", "lmloom run --retrain", "lmloom models approve 2"}
    assert quoted and quoted - loop <= set(commands(DOCS / "tutorial.md"))


@pytest.mark.slow
@pytest.mark.parametrize("as_flow", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_tutorial_ends_with_a_promoted_model_that_sorts_tickets(tmp_path, llama, in_process, monkeypatch, as_flow):
    """In CI, the stages of `lmloom run` run in this process, without Prefect and DVC."""

    def run_here(**options):
        return RunResult.of(Workspace.at(Project(Path.cwd()).stages().root), "router", "publish")

    if not as_flow:
        monkeypatch.setattr(lmloom, "run", run_here, raising=False)
    monkeypatch.setattr("lmloom.api.estimate._MEASURING_SECONDS", 0.01)
    monkeypatch.chdir(tmp_path)
    for_a_random_model = f" --model {llama} --set model.lora=null --set train.learning_rate=0.01"
    for_a_random_model += " --set train.samples.max_new_tokens=2"
    topics = {"request_refund": "red wool", "card_arrival": "fine linen"}
    rows = [f"{n} {text},{category}\n" for n in range(60) for category, text in topics.items()]
    printed = {}
    for line in commands(DOCS / "tutorial.md"):
        program, *words = shlex.split(line)
        if program == "curl":
            Path("train.csv").write_text("text,category\n" + "".join(rows))
        elif program == "cd":
            monkeypatch.chdir(*words)
        elif program == "python" or (as_flow and line == "lmloom run"):
            printed[line] = Project(Path.cwd()).call(program, *words)
        else:
            printed[line] = invoke(line + for_a_random_model * ("--data" in words))
    assert re.search(r"Accuracy +0% base -> (9\d|100)% new", printed["lmloom run"])
    assert "router@1, in production" in printed["lmloom run"]
    with Path("answers.csv").open(encoding="utf-8-sig") as file:
        tickets = list(csv.DictReader(file))
    assert len(tickets) == len(rows)
    assert sum(each["answer"] == each["Category"] for each in tickets) > 0.9 * len(rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_python_pages_code_runs(tmp_path, gpt2):
    code = "\n".join(blocks(DOCS / "how-to" / "python.md", "python")).replace("distilbert/distilgpt2", str(gpt2))
    (tmp_path / "page.py").write_text(code)
    assert "Test perplexity" in Project(tmp_path).call("python", "page.py")
