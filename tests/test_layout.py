"""Rules about the layout that import-linter cannot state."""

import ast
import re
import subprocess
import sys

import pytest

import lmloom
from tests.projects import CHECKOUT

EXTRAS = {"bitsandbytes", "deepspeed", "mlflow", "wandb"}  # Each is imported only if a setting asks for it.
TRAINER = {"torch", "transformers", "accelerate", "safetensors", "peft", "numpy", *EXTRAS}


@pytest.mark.parametrize(
    ("folder", "allowed"), [("lmloom/base", set()), ("lmloom/stored", set()), ("trainer", TRAINER)]
)
def test_the_lowest_layers_import_only_what_a_bare_node_has(folder, allowed):
    nodes = [node for path in (CHECKOUT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - allowed == {"lmloom"}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["stage", "snapshot"]])
def test_quick_commands_import_nothing_heavy(project, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lmloom", *arguments]
    lines = subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "prefect", "dvc"}


def test_an_editor_sees_every_name_of_the_api_where_it_is_loaded_from():
    nodes = ast.walk(ast.parse((CHECKOUT / "lmloom" / "__init__.py").read_text()))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("lmloom.")]
    typed = {alias.asname: node.module for node in imports for alias in node.names}
    assert typed == {name: getattr(lmloom, name).__module__ for name in lmloom.__all__}


def test_every_file_that_the_architecture_page_names_exists():
    described, _, rest = (CHECKOUT / "docs" / "architecture.md").read_text().partition("## Adding a part")
    text = described + rest.partition("### Anything else")[2]  # The examples between name made-up files.
    named = set(re.findall(r"`((?:lmloom|flows|tasks|trainer|tests)/[\w/.]+)`", text))
    assert len(named) > 100
    assert [each for each in named if not (CHECKOUT / each).exists()] == []
