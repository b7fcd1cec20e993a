"""What a newcomer is likely to get wrong. Each ends with a short message that holds the fix."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from lmloom.base.processes import free_port
from lmloom.base.workspace import STAGES
from lmloom.cli import app

PIPELINE = [["stage", name] for name in STAGES[:4]]
MONGO = {"sources.notes": {"mongo": {"database": "app", "collection": "notes"}}}


@pytest.mark.parametrize("group", [[], ["models"]])
def test_the_help_lists_each_command_with_a_whole_sentence_and_explains_each_option(group):
    listing = CliRunner().invoke(app, [*group, "--help"], terminal_width=78).output.partition("Commands:\n")[2]
    commands = (get_command(app).commands[group[0]] if group else get_command(app)).commands
    assert [line.split()[0] for line in listing.splitlines()] == [
        name for name in commands if not commands[name].hidden
    ]
    assert [line for line in listing.splitlines() if line.endswith("...")] == []
    options = [(name, each) for name, command in commands.items() for each in command.params if not each.hidden]
    assert [(name, each.name) for name, each in options if not each.help] == []


def assert_short(output, *wanted):
    message = output[output.index("error: ") :]
    print(message)
    assert (len(message.splitlines()), "Traceback" in output) == (1, False)
    assert len(message) < 600
    assert all(each in message for each in wanted)


def fails(project, monkeypatch, commands):
    monkeypatch.chdir(project.root)
    for command in commands:
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        if result.exit_code:
            assert result.exit_code == 2
            return result.output
    raise AssertionError("nothing failed")


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("run --set train.lerning_rate=1e-4", ["train.lerning_rate", "Did you mean `learning_rate`"]),
        ("run --set train.batch_size=4", ["`global_batch_size` or `micro_batch_size`"]),
        ("run --set train.epochs=three", ["train.epochs", "a number"]),
        ("run --set train.strategy=zero2", ["train.strategy", "deepspeed"]),
        ("run --set train.epochs", ["expected KEY=VALUE"]),
        ("run --set model.scratch=tiny", ["exactly one of `base`, `scratch` and `config`"]),
        ("run --params param.yaml", ["param.yaml: no such file", "Did you mean `params.yaml`"]),
        ("run --set train.lr=1e-4", ["train.lr", "Did you mean `learning_rate`"]),
        ("run --set epochs=3", ["epochs", "This key belongs under `train`"]),
        ("run --set sources=chats.jsonl", ["Write sources: {NAME: {path: ...}}"]),
        ("generate . Hello", ["This folder is a project", "registry:NAME"]),
        ("run --until tokenise", ["Did you mean `tokenize`"]),
        ("run", ["not set up for DVC", "Run `lmloom init`"]),
        ("stage train", ["Run `lmloom stage snapshot` first"]),
        ("init new --example wiki-text", ["Did you mean `wikitext`"]),
        ("init new --data chat.jsonl", ["--data: there is no", "chat.jsonl", "Give a file"]),
        ("generate registry:loom Hello", ["has no model `loom`", "There are none"]),
    ],
)
def test_a_wrong_command(project, monkeypatch, command, wanted):
    assert_short(fails(project, monkeypatch, [command.split()]), *wanted)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"sources.notes.path": "date.jsonl"}, ["sources.notes", "date.jsonl", "data.jsonl"]),
        ({"sources.notes.fields": {"text": "body"}}, ["body", "fields"]),
        (MONGO, ["MONGO_URI", ".env"]),
        ({"model.base": "./models/mine"}, ["model.base", "Check the path"]),
        ({"model.base": "distilbert/distilgpt3"}, ["cannot be reached", "HF_HUB_OFFLINE", "local folder"]),
        ({"model.max_length": 4096}, ["model.max_length", "64"]),
        ({"model.lora": {"target_modules": ["q_proj"]}}, ["target_modules", "Did you mean `c_proj`"]),
        ({"train.trackers": ["wandb"]}, ["wandb is not installed", "pip install wandb"]),
        ({"train.strategy": "deepspeed"}, ["deepspeed is not installed", "`deepspeed` extra"]),
        ({"train.deepspeed.config": "ds.json"}, ["train.deepspeed.config", "ds.json"]),
    ],
    ids=json.dumps,
)
def test_wrong_params(project, monkeypatch, request, settings, wanted):
    if "is not installed" in wanted[0]:
        monkeypatch.setattr("lmloom.base.installed.find_spec", lambda name: None)
    if "model.lora" in settings:
        request.getfixturevalue("in_process")
    assert_short(fails(project.set(settings), monkeypatch, PIPELINE), *wanted)


def test_a_folder_that_is_no_project(project, monkeypatch):
    (project.root / "params.yaml").unlink()
    assert_short(fails(project, monkeypatch, [["run"]]), "params.yaml: no such file", "lmloom init")


def test_tabs_in_params(project, monkeypatch):
    (project.root / "params.yaml").write_text("model:\n\tbase: gpt2\n")
    assert_short(fails(project, monkeypatch, [["run"]]), "params.yaml:2", "indent with spaces")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "wanted"),
    [("GatedRepo", ["is gated", "set HF_TOKEN in .env"]), ("RepoNotFound", ["Check the spelling", "HF_TOKEN"])],
)
def test_a_model_that_the_hub_refuses(project, tmp_path, code, wanted):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            assert_short(from_the_hub(project, tmp_path, server.server_port, 2), *wanted)
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_no_network(project, tmp_path):
    assert_short(from_the_hub(project, tmp_path, free_port(), 1), "cannot be reached", "--example offline")


def from_the_hub(project, tmp_path, port, status):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub")}
    return project.set({"model.base": "some-team/some-model"}).call("lmloom", "stage", "snapshot", status=status, **hub)
