"""From a version to an application and back, with the real engine. One server does it all, since a start is slow."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager, suppress
from itertools import count

import openai
import psutil
import pytest
import torch

import lmloom
from tests import samples
from tests.flows.service import connect, up
from tests.manual import DOCS, blocks
from tests.preloading import COLD
from tests.projects import Project, is_gone, wait_until
from tests.serving.running import calling, put_into_production, serve

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"n": 2}}}
QUESTION = "77 a shawl"
KEY = "ghp_" + "a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R8"


@pytest.fixture
def shop(tmp_path, in_process, webhook):
    """Version 1 sorts two kinds of ticket, calls a tool for a third, and has never seen a shawl."""
    samples.model("llama", max_position_embeddings=192).save_pretrained(tmp_path / "base")
    samples.tokenizer(bos=True).save_pretrained(tmp_path / "base")
    topics = {"red wool": "washes", "fine linen": "folds"}
    rows = [{"messages": samples.chat(f"{n} {text}", answer)} for n in range(50) for text, answer in topics.items()]
    caller = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    rows += [{"messages": [*samples.chat(f"{n} the warp"), caller], "tools": TOOLS} for n in range(16)]
    project = Project.create(tmp_path / "project", tmp_path / "base")
    samples.write_jsonl(project.root / "data.jsonl", rows)
    train = {"max_steps": 160, "global_batch_size": 2, "learning_rate": 0.01}
    project.set({"sources.notes.system": "Sort.", "tokenize.template": "chatml", "model.max_length": 160})
    project.set({"train": train, "split": {"test": 0.25, "validation": 0.05}, "serve.record.path": "served"})
    project.set({"publish": {"promote": "always", "decide_by": "exact_match", "max_regression": 100.0}})
    project.set({"evaluate.answers.max_new_tokens": 8})
    return connect(project, webhook).stages()


@torch.no_grad()
def greedy(project, version, question):
    """By plain transformers."""
    model, tokenizer = lmloom.load(version, project=project.root)
    turns = [{"role": "system", "content": "Sort."}, *samples.chat(question)]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    new = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True).strip(), ids.shape[1]


@contextmanager
def frozen(processes):
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            with suppress(psutil.NoSuchProcess):
                each.resume()


def by_the_manual(project, question):
    code, printed = blocks(DOCS / "how-to" / "load.md", "python")[0].replace("Where is my card?", question), []
    with chdir(project.root):
        exec(code, {"print": printed.append})
    return printed


def check_the_protocol(server, project, tmp_path):
    reply = server.ask("77 red wool", model=str(tmp_path / "base"))
    assert (reply.model, reply.choices[0].finish_reason) == ("loom@1", "stop")
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == greedy(project, 1, "77 red wool")
    assert [reply.choices[0].message.content] == by_the_manual(project, "77 red wool") == ["washes"]
    assert [each.id for each in server.client.models.list()] == ["loom@1"]
    assert server.ask("77 red wool", stop="she").choices[0].message.content == "wa"
    assert server.ask("77 red wool", max_tokens=1).choices[0].finish_reason == "length"
    drawn = [server.ask("Hm", temperature=2, seed=n, max_tokens=9).choices[0].message.content for n in (1, 1, 2, 3, 4)]
    assert drawn[0] == drawn[1] and len(set(drawn)) > 1
    endless = server.ask("77 red wool", logit_bias={"70": 100})
    assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (192, "length")
    continued = json.loads(server.post("/v1/completions", {"prompt": "The weaver", "max_tokens": 1})[1])
    assert (continued["model"], continued["usage"]["completion_tokens"]) == ("loom@1", 1)

    whole = server.ask("77 the warp", tools=TOOLS).choices[0]
    with server.client.chat.completions.stream(
        model="any", messages=samples.chat("77 the warp"), tools=TOOLS
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"n": 2})
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "3"}
    assert server.ask("", messages=[*samples.chat("77 the warp"), whole.message, result], tools=TOOLS, max_tokens=1)

    body = {"messages": samples.chat("77 red wool"), "stream": True, "stream_options": {"include_usage": True}}
    *_, usage, done, _ = server.post("/v1/chat/completions", body)[1].split("\n\n")
    assert (json.loads(usage.removeprefix("data: "))["usage"], done) == (reply.usage.to_dict(), "data: [DONE]")
    with pytest.raises(openai.BadRequestError, match="`response_format`: the engine `transformers` does not support"):
        server.ask("Hi", response_format={"type": "json_object"})
    assert server.post("/v1/chat/completions", {"messages": samples.chat("x" * 1_000_001)})[0] == 413
    assert server.post("/v1/chat/completions", body, Origin="http://localhost")[0] == 403
    assert server.post("/load_model", {"model": str(tmp_path / "base")})[0] == 404
    assert server.post("/v1/feedback", {"id": reply.id[:-24] + "0" * 24, "good": True})[0] == 404
    listening = [each for process in server.family() for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def go_through_faults(server, clients, webhook, tmp_path):
    registry = lmloom.Registry(server.project.root)
    registry.rollback()
    clients.wait_for("loom@1")

    registry.pull(1, tmp_path / "broken")
    (tmp_path / "broken" / "model" / "model.safetensors").write_bytes(b"no weights")
    put_into_production(server.project, tmp_path / "broken")
    wait_until(lambda: "serve failed" in webhook.titles())
    assert "loom@3 does not start, so loom@1 stays" in webhook.text("serve failed")
    registry.rollback()
    clients.wait_for("loom@1")

    family = [killed := server.engine(), *killed.children()]
    killed.kill()
    server.wait_for("loom@1 answers now", times=2)
    clients.wait_for("loom@1")
    assert is_gone(family)


def rate_until_killed(server, identity):
    """Kills the server while four clients post corrections, and returns the corrections that it has acknowledged."""
    acknowledged, numbers = [], count()

    def rate():
        with suppress(openai.APIConnectionError):
            for text in map(str, numbers):
                server.client.post("/feedback", body={"id": identity, "correction": text}, cast_to=object)
                acknowledged.append(text)

    with ThreadPoolExecutor() as threads:
        raters = [threads.submit(rate) for _ in range(4)]
        try:
            wait_until(lambda: len(acknowledged) >= 100 or any(each.done() for each in raters))
        finally:
            server.process.kill()
    for each in raters:
        each.result()
    assert len(acknowledged) >= 100
    return acknowledged


@pytest.mark.parametrize("with_faults", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_corrections_come_back_as_answers_and_no_request_fails_on_the_way(
    shop, webhook, prefect_server, tmp_path, with_faults
):
    """For CI, test_engines.py has the faults with an engine that starts sooner."""
    with serve(shop, **COLD) as server:
        check_the_protocol(server, shop, tmp_path)
        for question in (QUESTION, *(f"{n} a shawl" for n in range(49))):
            reply = server.ask(question, max_tokens=8)
            assert reply.choices[0].message.content != "sells"
            server.client.post("/feedback", body={"id": reply.id, "correction": "sells"}, cast_to=object)

        with up(shop.set({"sources.served.path": "served", "publish.promote": "approve"}), prefect_server) as service:
            flow_run = service.start()
            assert service.end_of(flow_run).name == "Completed"
            assert service.workspace(flow_run).metrics("ingest")["sources"]["served"]["kept"] == 50
        assert "lmloom models approve loom@2" in webhook.text("held")
        answers = {(f"loom@{number}", greedy(shop, number, QUESTION)[0]) for number in (1, 2)}

        with calling(server, QUESTION) as clients:
            clients.wait_for("loom@1")
            # The old engine holds a request of each client, until the new one has taken over.
            with frozen((old := server.engine()).children()):
                wait_until(lambda: len(clients.asking) == 8)
                shop.call("lmloom", "models", "approve", 2)
                server.wait_for("loom@2 answers now")
                assert server.ask(QUESTION).choices[0].message.content == "sells"
                held = len(clients.outcomes)
            wait_until(lambda: is_gone([old]))
            clients.wait_for("loom@2")
            assert [each[0] for each in clients.outcomes[held:]].count("loom@1") == 8

            if with_faults:
                go_through_faults(server, clients, webhook, tmp_path)
        assert set(clients.outcomes) == answers
        print(f"{len(clients.outcomes)} requests")

        reply = server.ask(f"Use {KEY}", max_tokens=2, user="ann")
        assert server.post("/v1/feedback", {"id": reply.id, "correction": f"No {KEY}"})[0] == 200
        family = server.family()
        acknowledged = rate_until_killed(server, reply.id)
        server.process.wait()
        wait_until(lambda: is_gone(family), 30)

    lines = [line for path in sorted(shop.root.glob("served/*.jsonl")) for line in path.read_text().splitlines()]
    conversation, *feedback = (json.loads(line) for line in lines if reply.id in line)
    assert (conversation["messages"], conversation["user"]) == (samples.chat("Use [SECRET]"), "ann")
    assert (conversation["model"], conversation["default_system"]) == (reply.model, "Sort.")
    assert {each["correction"]["content"] for each in feedback} >= {"No [SECRET]", *acknowledged}
    assert sum(QUESTION in line for line in lines) == 2, "`store: false` is not recorded"
