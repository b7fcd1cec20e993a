"""What sets the engines apart, and the faults that only a stand-in for an engine can be made to have."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import uuid
from pathlib import Path

import aiohttp
import openai
import pymongo
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmloom.base.errors import LmloomError
from lmloom.base.processes import free_port
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import require_loadable
from lmloom.exports import llama_cpp
from lmloom.params.load import load
from lmloom.registry import pointer
from lmloom.serving import deployment, server as serving
from lmloom.serving.engines import ENGINES
from lmloom.stored.stages import GGUF_FILE
from lmloom.trainer.model.loading import save_pretrained
from tests import samples
from tests.exports import engines
from tests.projects import wait_until
from tests.servers import running_mongod
from tests.serving import stand_in
from tests.serving.running import calling, put_into_production, serve

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


@pytest.fixture
def version(project, llama, tmp_path):
    """The folder of a version to store, in a project whose engine is the stand-in."""
    program = project.root / "bin" / "vllm"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable} -I\n{Path(stand_in.__file__).read_text()}")
    program.chmod(0o755)
    project.set({"serve": {"engine": "vllm", "vllm": "bin/vllm", "arguments": ["--host", "localhost"]}})
    return shutil.copytree(llama, tmp_path / "version" / "model").parent


def heard(project):
    return list(map(json.loads, (project.root / "engine.jsonl").read_text().splitlines()))


def test_a_server_that_cannot_start_says_why(project, version):
    def refusal(**settings):
        params = load(project.root / "params.yaml", {"serve": {"port": 0, **settings}})[0]
        with pytest.raises(LmloomError) as error:
            serving.serve(params, Workspace.at(project.root), lambda line: None)
        return str(error.value)

    assert "no version in production" in refusal()
    put_into_production(project, version)
    assert "a key is needed. Add LMLOOM_SERVE_KEY" in refusal(host="0.0.0.0")  # It is refused before any socket opens.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use. Choose another" in refusal(port=taken.getsockname()[1])
    assert "there is no program `gone/vllm`" in refusal(vllm="gone/vllm")
    assert "needs a GGUF file" in refusal(engine="llama-server")
    assert "MONGO_URI is not set" in refusal(record={"mongo": {"database": "a", "collection": "b"}})
    (version / "model" / "hangs").touch()
    put_into_production(project, version)
    assert "loom@2 does not start. The engine `vllm` is not ready after" in refusal(start_minutes=0.01)


def test_a_key_dying_engines_versions_that_fail_or_are_damaged_and_a_gentle_stop(project, version, webhook):
    (project.root / ".env").write_text(f"LMLOOM_SERVE_KEY=loom-key-1234\nLMLOOM_NOTIFY={webhook.url}\n")
    versions = put_into_production(project, version)
    with serve(project) as server:
        assert server.post("/v1/models", None, Authorization="Bearer loom-key-123")[0] == 401
        assert server.post("/health", None, Authorization="")[0] == 200
        assert server.ask("Hi", model="../elsewhere", presence_penalty=1).choices[0].message.content == "Version 1"
        command, _, request = heard(project)
        assert (command[:2], command[-4:-2]) == (["serve", versions.uri(1, "model")], ["--host", "127.0.0.1"])
        tokenizer = AutoTokenizer.from_pretrained(version / "model")
        assert (
            request["prompt"] == tokenizer.apply_chat_template(samples.chat("Hi"), add_generation_prompt=True).input_ids
        )
        assert (request["model"], request["presence_penalty"]) == ("production", 1)
        assert "set serve.record" in server.post("/v1/feedback", {"id": "a", "good": True})[1]
        assert not (project.root / "served").exists()

        with pytest.raises(openai.InternalServerError, match="failed on this request"):
            server.ask("Hi", seed=stand_in.FAILS)
        assert server.ask("Hi", seed=stand_in.DIES_ONCE).choices[0].message.content == "Version 1"
        with pytest.raises(openai.APIError, match="has died during this request"):
            list(server.ask("Hi", seed=stand_in.DIES_MIDWAY, stream=True))
        assert server.ask("Hi").model == "loom@1"

        with calling(server, "Hi") as clients:
            (version / "model" / "note").write_text("Another version.")
            put_into_production(project, version)
            clients.wait_for("loom@2")
            pointer.rollback(versions, "a test", require_loadable)
            clients.wait_for("loom@1")
            (version / "model" / "is-too-large").touch()
            put_into_production(project, version)
            server.wait_for("loom@3 does not start, so loom@1 stays. The engine `vllm` has ended with status 1")
            assert "The log ends with: Out of memory." in server.output()
            (versions.path(2) / "model" / "note").write_text("Damage.")
            pointer.promote(versions, 2, "a test", lambda versions, number: None)
            server.wait_for("note differs from its checksum")
            clients.wait_for("loom@1")
        assert set(clients.outcomes) == {("loom@1", "Version 1"), ("loom@2", "Version 2")}

        stream = server.ask("Hi", seed=stand_in.IS_SLOW, stream=True)
        server.process.send_signal(signal.SIGINT)
        assert [(each.model, each.choices[0].delta.content) for each in stream][:2] == [
            ("loom@1", "Version"),
            ("loom@1", " 1"),
        ]
        assert server.process.wait(60) == 0
    assert webhook.titles() == ["serve failed"] * 3
    assert "loom-key" not in server.output()


def test_a_long_log_is_emptied_and_an_engine_that_hangs_counts_as_lost(project, version, monkeypatch):
    versions, workspace = put_into_production(project, version), Workspace.at(project.root)
    params = load(project.root / "params.yaml")[0]

    async def watch():
        async with aiohttp.ClientSession() as session:
            engine = ENGINES["vllm"](params, workspace)
            watched = deployment.Deployment(
                deployment.ServingSetup(params.serve, workspace, versions, engine, session), 1
            )
            try:
                await watched.start()
                os.killpg(watched._process.pid, signal.SIGSTOP)
                watched.log.write_text("Too long.")
                monkeypatch.setattr(deployment, "_HEALTH_SECONDS", 0.2)
                monkeypatch.setattr(deployment, "_MOST_LOG_BYTES", 5)
                await asyncio.wait_for(watched.until_lost(), 120)
                assert watched.is_lost
                assert "Too long." not in watched.log.read_text()
                os.killpg(watched._process.pid, signal.SIGCONT)
            finally:
                await watched.stop()

    asyncio.run(watch())


def save_reciting_qwen(folder, tokenizer, tokens):
    """After each of these tokens, the model writes the next."""
    model, ids = samples.model("qwen2", vocab_size=len(tokenizer)), tokenizer.convert_tokens_to_ids(tokens)
    model.model.embed_tokens.weight.data[ids] = torch.eye(len(ids), 32)
    model.lm_head.weight.data[ids[1:]] = torch.eye(len(ids) - 1, 32)
    model.save_pretrained(folder, max_shard_size="60KB")
    tokenizer.save_pretrained(folder)


def test_transformers_only_continues_the_prompt_of_a_qwen_with_another_template(project, tmp_path):
    """The engine has a parser for Qwen's answers, and would load the processor that the tokenizer names."""
    template = "{{ bos_token }}" + samples.CHATML.replace("<|im_start|>assistant\\n", "<|im_start|>assistant <think>")
    tokenizer, folder = samples.tokenizer(template, bos=True), tmp_path / "version" / "model"
    tokenizer.add_tokens(["<think>", "<tool_call>"])
    tokenizer.add_tokens(["</think>"], special_tokens=True)
    save_reciting_qwen(
        folder, tokenizer, ["<think>", "H", "m", "</think>", "O", "K", "<tool_call>", "{", "<|endoftext|>"]
    )
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"processor_class": "Qwen2VLProcessor"}))
    put_into_production(project, folder.parent, system_prompt="Weave.")
    turns = [{"role": "system", "content": "Weave."}, *samples.chat("Wool?")]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, add_generation_prompt=True).input_ids

    with serve(project.set({"serve.arguments": ["--enable-log-requests"]})) as server:
        message = server.ask("Wool?").choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm", "OK<tool_call>{")
        assert f" {len(ids)} prompt tokens" in (project.root / ".lmloom/engines/loom@1.log").read_text()
        pieces = [each.choices[0].delta.content or "" for each in server.ask("Wool?", stream=True)]
        assert "".join(pieces) == message.content
        stopped = server.ask("Wool?", stop="K")
        assert (stopped.choices[0].message.content, stopped.usage.completion_tokens) == ("O", 5)
        biased = server.ask("Wool?", max_tokens=3, logit_bias={str(tokenizer.convert_tokens_to_ids("z")): 100})
        assert biased.choices[0].message.reasoning_content == "zzz"
    assert not any(project.root.glob(".lmloom/engines/model-*"))


@pytest.mark.exhaustive
def test_llama_server_gives_the_models_own_answers_and_follows_a_schema(project, tmp_path):
    engines.require()
    folder, gguf = engines.save_model(tmp_path / "version" / "model"), tmp_path / "version" / GGUF_FILE
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    stray_bytes = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(128, 256)])
    model.lm_head.weight.data[stray_bytes] = 0  # llama-server fails on an answer that is not UTF-8.
    save_pretrained(model, folder)
    gguf.parent.mkdir()
    llama_cpp.convert(folder, gguf, ["--outtype", "f32"], None)
    put_into_production(project.set({"serve.engine": "llama-server"}), folder.parent, system_prompt="Weave.")
    turns = [{"role": "system", "content": "Weave."}, *samples.chat("Wool?")]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").input_ids
    letters = [[each] for each in tokenizer.convert_tokens_to_ids(list("abcdefgh"))]
    with torch.no_grad():
        new = model.generate(ids, max_new_tokens=6, do_sample=False, sequence_bias=[[each, 50.0] for each in letters])
    options = {"max_tokens": 6, "logit_bias": {str(each): 50 for (each,) in letters}}
    with serve(project, LLAMA_API_KEY="meant-for-another-server") as server:
        reply = server.ask("Wool?", **options)
        assert (reply.model, reply.usage.total_tokens) == ("loom@1", new.shape[1])
        assert reply.choices[0].message.content == tokenizer.decode(new[0, ids.shape[1] :])
        pieces = [each.choices[0].delta.content or "" for each in server.ask("Wool?", stream=True, **options)]
        assert "".join(pieces) == reply.choices[0].message.content
        ended = server.ask("Wool?", logit_bias={str(tokenizer.convert_tokens_to_ids("<|done|>")): 100})
        assert (ended.choices[0].message.content, ended.usage.completion_tokens) == ("", 1)
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["wool", "silk"]}}}
        assert server.ask("Wool?", response_format=schema).choices[0].message.content in ('"wool"', '"silk"')

        with calling(server, "Wool?") as clients:
            clients.wait_for("loom@1")
            (folder / "note").write_text("Another version.")
            put_into_production(project, folder.parent)
            clients.wait_for("loom@2")
        assert {each[0] for each in clients.outcomes} == {"loom@1", "loom@2"}


@pytest.mark.exhaustive
def test_chats_go_on_while_the_bucket_and_mongodb_are_down(project, version, s3_server, tmp_path, monkeypatch):
    s3_server.client().mkdir(bucket := f"loom-{uuid.uuid4().hex[:8]}")
    port, record = free_port(), {"mongo": {"database": "shop", "collection": "served"}}
    keys = {"AWS_ACCESS_KEY_ID": s3_server.KEY, "AWS_SECRET_ACCESS_KEY": s3_server.SECRET}
    for name, value in (keys | {"MONGO_URI": f"mongodb://127.0.0.1:{port}/?serverSelectionTimeoutMS=2000"}).items():
        monkeypatch.setenv(name, value)
    registry = {"registry": f"s3://{bucket}/models", "registry_s3": {"endpoint_url": s3_server.url}}
    put_into_production(project.set(registry | {"registry_s3.reconnect_seconds": 0, "serve.record": record}), version)
    (tmp_path / "db").mkdir()
    with running_mongod(tmp_path / "db", port) as mongod, serve(project) as server:
        (version / "model" / "note").write_text("Another version.")
        put_into_production(project, version)
        reply = wait_until(lambda: (each := server.ask("Hi")).model == "loom@2" and each, pause=0.5)
        assert server.post("/v1/feedback", {"id": reply.id, "correction": "Hello."})[0] == 200
        mongod.kill()
        s3_server.kill()
        assert server.ask("Hi").model == "loom@2"
        assert server.post("/v1/feedback", {"id": reply.id, "good": True})[0] == 503
        server.wait_for("was not recorded")
        server.wait_for("The registry cannot be read, so loom@2 stays")
        with running_mongod(tmp_path / "db", port), pymongo.MongoClient("127.0.0.1", port) as client:
            assert client.shop.served.find_one(reply.id)["correction"]["content"] == "Hello."
