"""Two projects in one Python process, each with its own .env."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import lmloom
from tests.projects import Project
from tests.servers import serving

FILTER = "import os\n\ndef sign(record):\n    return {'text': os.environ['LMLOOM_TEAM'] + ' ' + record['text']}\n"


@pytest.fixture
def teams(tmp_path, gpt2):
    projects = {name: Project.create(tmp_path / name, gpt2) for name in ("red", "blue")}
    for name, project in projects.items():
        (project.root / ".env").write_text(f"LMLOOM_TEAM={name}\n")
    return projects


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_filter_sees_its_own_projects_variables(teams, workers):
    for name, project in teams.items():
        (project.root / "sign.py").write_text(FILTER)
        project.set({"sources.notes.filters": [{"python": "sign.py:sign"}], "ingest.workers": workers})
        assert {record["text"].split()[0] for record in project.stages("ingest").all_records()} == {name}
        assert "LMLOOM_TEAM" not in os.environ


def test_a_variable_of_the_process_wins(teams, monkeypatch):
    monkeypatch.setenv("LMLOOM_TEAM", "green")
    (teams["red"].root / "sign.py").write_text(FILTER)
    teams["red"].set({"sources.notes.filters": [{"python": "sign.py:sign"}], "ingest.workers": 1})
    assert teams["red"].stages("ingest").records("train")[0]["text"].startswith("green")


def test_two_threads_reach_their_own_buckets_at_once(teams, tmp_path, monkeypatch):
    together, asked, seen_elsewhere = threading.Barrier(2, timeout=60), set(), []

    def respond(path, _body):
        if not any(each.split("/")[1] == path.split("/")[1] for each in list(asked)):
            asked.add(path.partition("?")[0])
            seen_elsewhere.append(os.environ.get("AWS_ENDPOINT_URL"))
            together.wait()
        return 403, b""

    def ingest(name):
        with pytest.raises(lmloom.UserError, match="S3 refused"):
            teams[name].stages("snapshot")

    with serving(respond) as port, ThreadPoolExecutor(2) as threads:
        for name, project in teams.items():
            variables = {
                "ENDPOINT_URL": f"http://127.0.0.1:{port}/{name}",
                "ACCESS_KEY_ID": name,
                "SECRET_ACCESS_KEY": "x",
            }
            (project.root / ".env").write_text("".join(f"AWS_{key}={value}\n" for key, value in variables.items()))
            project.set({"sources.notes.path": f"s3://bucket-{name}/data.jsonl"})
        # Should .env be missed, this keeps the client on loopback.
        (tmp_path / "aws-config").write_text(f"[default]\nendpoint_url = http://127.0.0.1:{port}/neither\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
        list(threads.map(ingest, teams))
    assert {tuple(path.split("/")[1:3]) for path in asked} == {("red", "bucket-red"), ("blue", "bucket-blue")}
    assert seen_elsewhere == [None, None]


def test_a_registry_reaches_the_server_in_its_projects_variables(project, tmp_path, monkeypatch):
    asked = []
    with serving(lambda path, _body: (403, asked.append(path) or b"")) as port:
        variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}/own", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "x"}
        (project.root / ".env").write_text("".join(f"AWS_{key}={value}\n" for key, value in variables.items()))
        (tmp_path / "aws-config").write_text(f"[default]\nendpoint_url = http://127.0.0.1:{port}/other\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
        with pytest.raises(lmloom.UserError, match="S3 refused"):
            lmloom.Registry(project.root, "s3://models/team").versions()
    assert {path.split("/")[1] for path in asked} == {"own"}
