import os

import pytest
from typer.testing import CliRunner

from lmloom.cli import app
from lmloom.flows.dvc import commands as dvc


@pytest.mark.parametrize("has_notes", [False, True])
def test_it_says_when_a_workspaces_folder_stays(project, monkeypatch, has_notes):
    run = project.root / "runs" / "old"
    run.mkdir(parents=True)
    for name in ["workspace.json", "params.yaml", *["notes.md"] * has_notes]:
        (run / name).touch()
    os.utime(run, (0, 0))
    monkeypatch.setattr(dvc, "unused", lambda *arguments: [])
    monkeypatch.chdir(project.root)
    output = CliRunner().invoke(app, ["clean"], catch_exceptions=False).output
    assert "workspace x1" in output
    assert ("The folder runs/old stays" in output) == run.exists() == has_notes
