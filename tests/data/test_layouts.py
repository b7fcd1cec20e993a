"""The logs of model APIs and tracing tools are read whole, or rejected with the reason."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

import lmloom
from lmloom.data.conversations import as_context
from lmloom.data.records import BadRecord, Chat, Filtered
from tests import samples
from tests.data import writers
from tests.data.test_formats import GOOD, HELLO, shapes

EXPORTS = Path(__file__).with_name("exports")
FILES = sorted(path for path in EXPORTS.iterdir() if ".expected" not in path.name)
FLY = {"name": "fly", "description": "Takes off", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FLY}]
TEXTS = st.text(st.sampled_from([*"ab é猫\n\"'\\{}[]:<|"]), max_size=12).map(lambda text: f"A{text}z")
OBJECTS = st.dictionaries(TEXTS, TEXTS | st.integers(-9, 9) | st.booleans() | st.lists(TEXTS, max_size=2), max_size=2)


@st.composite
def conversations(draw, tools=True, reasoning=True):
    def answer(**own):
        thought = {"reasoning_content": draw(TEXTS)} if reasoning and draw(st.booleans()) else {}
        return {"role": "assistant", "content": draw(TEXTS), **thought, **own}

    turns = []
    for _ in range(draw(st.integers(1, 3))):
        turns.append({"role": "user", "content": draw(TEXTS)})
        if ids := [f"c{len(turns)}{n}" for n in range(draw(st.integers(0, 3 * tools)))]:
            calls = [
                {"id": i, "type": "function", "function": {"name": "fly", "arguments": draw(OBJECTS)}} for i in ids
            ]
            turns.append(answer(tool_calls=calls, content=draw(TEXTS | st.just(""))))
            results = (json.dumps(draw(OBJECTS), ensure_ascii=False) for _ in ids)
            turns += [
                {"role": "tool", "content": each, "tool_call_id": i} for i, each in zip(ids, results, strict=True)
            ]
        turns.append(answer())
    last = draw(st.sampled_from([at for at, turn in enumerate(turns) if turn["role"] == "assistant"]))
    return draw(TEXTS | st.just("")), turns[: last + 1], [FLY] * (tools and draw(st.booleans()))


def expected(system, turns, functions, *, only_last=False):
    turns = as_context(turns[:-1]) + turns[-1:] if only_last else turns
    return Chat([{"role": "system", "content": system}] * bool(system) + turns, TOOLS if functions else None)


def records(project, **source):
    project.set({"sources.notes": source, "split": {"test": 0, "validation": 0}}).stages("ingest")
    found = [
        {name: json.loads(each[name]) for name in ("messages", "tools") if each[name]}
        for each in project.records("train")
    ]
    return found


def rejections(project):
    return [
        json.loads(line)["reason"] for line in (project.artifacts / "records/rejected.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_export_gives_its_records_with_no_settings(project, path):
    assert records(project, path=str(path)) == json.loads(path.with_suffix(".expected.json").read_text())


@pytest.mark.slow
def test_preview_shows_the_answers_of_every_export_as_its_targets(project):
    template = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.reasoning_content or '' }}{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (project.root / "chat.jinja").write_text(template)
    samples.tokenizer().save_pretrained(project.root / "tokenizer")
    project.set({"sources": {path.stem: {"path": str(path)} for path in FILES}, "split": {"test": 0, "validation": 0}})
    project.set(
        {
            "model": {"base": "scratch:tiny", "max_length": 1024},
            "ingest.workers": 1,
            "tokenize": {"template": "chat.jinja", "tokenizer": "tokenizer", "workers": 1},
        }
    )
    shown = lmloom.preview(project.root, count=100)
    for path in FILES:
        wanted = []
        for record in json.loads(path.with_suffix(".expected.json").read_text()):
            for turn in (each for each in record["messages"] if each["role"] == "assistant" and "weight" not in each):
                calls = "".join(
                    c["function"]["name"] + json.dumps(c["function"]["arguments"]) for c in turn.get("tool_calls", ())
                )
                wanted.append(f"{turn.get('reasoning_content', '')}{turn['content']}{calls}<|im_end|>")
        assert [text for each in shown if each.source == path.stem for text, weight in each.runs if weight] == wanted


@settings(max_examples=15)
@given(conversations())
def test_a_random_call_is_read_back_from_every_api_in_every_wrapping(conversation):
    reader, wanted = shapes(), expected(*conversation, only_last=True)
    for api in writers.APIS:
        request, reply = api(*conversation)
        for name, wrap in writers.WRAPPINGS.items():
            if "model" in request or name != "openai batch":
                assert reader.content(wrap(request, reply)) == wanted, (api.__name__, name)
        if api is not writers.langchain:
            assert (
                reader.content(request | reply if api is not writers.anthropic else request | {"response": reply})
                == wanted
            ), api.__name__
        assert (
            shapes(prompt="log.asked", completion="log.got").content({"log": {"asked": request, "got": reply}})
            == wanted
        )


@settings(max_examples=15)
@given(conversations())
def test_a_random_conversation_is_read_back_from_each_makers_tuning_file(conversation):
    system, turns, functions = conversation
    for api in (writers.openai, writers.anthropic, writers.gemini, writers.bedrock):
        request, _ = api(system, [*turns, {"role": "user", "content": "Unused."}], functions)
        assert shapes().content(request) == expected(*conversation), api.__name__


@settings(max_examples=15)
@given(conversations(reasoning=False))
def test_a_random_conversation_is_read_back_from_ms_swift(conversation):
    without_ids = json.loads(
        json.dumps(conversation),
        object_hook=lambda each: {k: v for k, v in each.items() if k not in ("id", "tool_call_id")},
    )
    assert shapes().content(writers.swift(*conversation)) == expected(*without_ids)


@settings(max_examples=15)
@given(conversations(tools=False))
def test_a_random_conversation_is_read_back_from_chatgpt_and_from_templated_text(conversation):
    assert shapes().content(writers.chatgpt(*conversation[:2])) == expected(*conversation)
    turns = [{"role": each["role"], "content": each["content"]} for each in expected(*conversation).messages]
    for start, form in writers.TEMPLATES.values():
        assert shapes().content({"text": start + "".join(form.format(**each) for each in turns)}) == Chat(turns)


BRIEF = {"role": "system", "content": "Be brief."}
THOUGHT = [HELLO[0], GOOD | {"reasoning_content": "A greeting."}]
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "fly", "arguments": {"to": 1}}}] * 2,
}
FLIGHT = '{"name": "fly", "arguments": {"to": 1}}'
NUMPY = """[{'role': 'user', 'content': 'Hi', 'tool_calls': None}
 {'role': 'assistant', 'content': None, 'tool_calls': array([{'name': 'fly', 'arguments': {'to': 1}},
        {'name': 'fly', 'arguments': {'to': 1}}], dtype=object)}]"""
ECHO = {"object": "response", "output": [{"type": "message", **GOOD}]}
bedrock_log = writers.WRAPPINGS["bedrock log"]
SDK_PART = dict.fromkeys(("inline_data", "function_call", "thought"))


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"messages": HELLO[:1], "completion": GOOD}, HELLO),
        ({"Messages": json.dumps(HELLO[:1]), "Output": "Hello"}, HELLO),
        ({"messages": HELLO, "response": "Hello", "prompt": "Hi"}, HELLO),
        ({"messages": HELLO, "response": {"choices": [{"message": GOOD}]}}, HELLO),
        (
            {
                "request": {"messages": samples.chat("Hi", "Hel")},
                "response": {"content": [{"type": "text", "text": "lo"}], "stop_reason": "end_turn"},
            },
            HELLO,
        ),
        ({"system": "Be brief.", "messages": HELLO}, [BRIEF, *HELLO]),
        ({"system": '[{"text": "Be brief."}]', "messages": HELLO}, [BRIEF, *HELLO]),
        (
            {"system": [{"text": "Be"}, {"text": "brief."}], "messages": HELLO},
            [BRIEF | {"content": "Be\nbrief."}, *HELLO],
        ),
        (
            {
                "system_instruction": "Be brief.",
                "contents": [{"parts": [{"text": "Hi"}]}, {"role": "model", "parts": ["Hello"]}],
            },
            [BRIEF, *HELLO],
        ),
        (
            {
                "contents": [
                    {"role": role, "parts": [SDK_PART | {"text": text}]}
                    for role, text in (("user", "Hi"), ("model", "Hello"))
                ]
            },
            HELLO,
        ),
        (
            {
                "request": {"model": "m", "contents": "Hi", "config": {"system_instruction": "Be brief."}},
                "response": "Hello",
            },
            [BRIEF, *HELLO],
        ),
        (
            {"instructions": "Be", "input": [{"role": "developer", "content": "brief."}, HELLO[0]], "output": "Hello"},
            [BRIEF | {"content": "Be\n\nbrief."}, *HELLO],
        ),
        ({"messages": [HELLO[0], GOOD | {"reasoning": "A greeting."}]}, THOUGHT),
        (
            {"messages": [HELLO[0], GOOD | {"reasoning_details": [{"type": "reasoning.text", "text": "A greeting."}]}]},
            THOUGHT,
        ),
        ({"question": "Hi", "Reasoning": "A greeting.", "answer": "Hello"}, THOUGHT),
        ({"messages": HELLO, "chain of thought": ["A greeting."]}, THOUGHT),
        ({"messages": HELLO, "reasoning": "on"}, HELLO),
        ({"messages": [HELLO[0], {"role": "assistant", "content": None, "refusal": "Hello"}]}, HELLO),
        ({"type": "GENERATION", "input": '"Hi"', "output": '"Hello"'}, HELLO),
        ({"input": {"args": [], "kwargs": {"messages": HELLO[:1]}}, "expectedOutput": "Hello"}, HELLO),
        ({"inputs": {"question": "Hi"}, "outputs": {"answer": "Hello"}}, HELLO),
        ({"inputs": {"messages": [["human", "Hi"]]}, "outputs": {"output": ["assistant", "Hello"]}}, HELLO),
        (
            {
                "inputs": {"messages": HELLO[:1]},
                "outputs": {"messages": [{"type": "human", "content": "Hi"}, {"type": "ai", "content": ["Hello"]}]},
            },
            HELLO,
        ),
        (
            {
                "inputs": {"input": [{"type": "human", "data": {"content": "Hi"}}]},
                "outputs": {"output": {"type": "ai", "data": {"content": "Hello"}}},
            },
            HELLO,
        ),
        ({"system": "Be brief.", "conversation": [{"human": "Hi", "assistant": "Hello"}]}, [BRIEF, *HELLO]),
        (
            {"conversations": [HELLO[0], {"from": "function_call", "value": f"[{FLIGHT}, {FLIGHT}]"}]},
            [HELLO[0], CALLED],
        ),
        ({"messages": [HELLO[0], GOOD, *[{"role": "tool_call", "content": FLIGHT}] * 2]}, [HELLO[0], CALLED | GOOD]),
        (
            {"messages": [HELLO[0], {"role": "assistant", "content": [{"type": "tool_call", "value": FLIGHT}] * 2}]},
            [HELLO[0], CALLED],
        ),
        ({"messages": str(HELLO)}, HELLO),
        (bedrock_log({"inputText": "Hi"}, {"results": [{"outputText": "Hello", "completionReason": "FINISH"}]}), HELLO),
        (bedrock_log({"prompt": "<s>[INST] Hi [/INST]"}, {"generation": "Hello", "stop_reason": "stop"}), HELLO),
        ({"input": {"args": ["Hi"], "kwargs": {}}, "output": "Hello"}, HELLO),
        ({"inputs": {"question": "H", "context": "i"}, "outputs": {"a": "Hello"}}, samples.chat("H\n\ni", "Hello")),
        ({"request": {"input": "Hi"}, "response": ECHO | {"instructions": "Be brief."}}, [BRIEF, *HELLO]),
        (writers.chatgpt("", samples.chat("Hi", '\ue200entity\ue202["word","Hello",0]\ue201')), HELLO),
        ({"messages": NUMPY}, [HELLO[0], CALLED]),
        (
            {"messages": "[{'role': 'user', 'content': '} {array('}\n {'role': 'assistant', 'content': 'Hello'}]"},
            samples.chat("} {array(", "Hello"),
        ),
        ({"text": "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s>"}, [BRIEF, *HELLO]),
        ({"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "completion": "Hello<|im_end|>"}, HELLO),
    ],
)
def test_other_variants(row, turns):
    assert shapes().content(row) == Chat(turns)


def test_the_tools_that_langfuse_lists_among_the_turns_are_tools():
    row = {"type": "GENERATION", "input": [HELLO[0], {"role": "tool", "content": TOOLS[0]}], "output": GOOD}
    assert shapes().content(row) == Chat(HELLO, TOOLS)


def test_a_text_that_only_mentions_a_marker_stays_text():
    assert shapes().content({"text": (text := "ChatML starts a turn with <|im_start|>user\n")}) == text


def with_part(part, role="user"):
    return {"messages": [{"role": role, "content": [{"type": "text", "text": "Hi"}, part]}, GOOD]}


def in_chatgpt(**changes):
    row = writers.chatgpt("", HELLO)
    row["mapping"]["2"]["message"] |= changes
    return row


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (with_part({"type": "image", "source": {}}), "turn 1: it holds a part of type `image`"),
        (with_part({"type": "redacted_thinking", "data": "x"}, "assistant"), "`redacted_thinking`"),
        (with_part({"type": "server_tool_use", "name": "web_search"}, "assistant"), "`server_tool_use`"),
        (with_part({"inlineData": {"data": "x"}}), "`inlineData`"),
        (with_part({"type": "tool_result", "content": [{"type": "image", "source": {}}]}), "`image`"),
        (with_part({"toolResult": {"content": [{"document": {"name": "a"}}]}}), "`document`"),
        ({"messages": [HELLO[0] | {"images": ["x"]}, GOOD]}, "it has `images`"),
        ({"messages": HELLO, "images": ["a.png"]}, "its `images` would be left out"),
        ({"messages": HELLO, "documents": [{"title": "A", "text": "Unsaid"}]}, "its `documents` would be left out"),
        ({"messages": [HELLO[0], GOOD | {"reasoning_content": "A"}], "thinking": "B"}, "its `thinking` would be left"),
        ({"input": "Hi", "output": "Hello", "previous_response_id": "resp_1"}, "stored only on the API's server"),
        (
            {"request": {"contents": HELLO[:1], "cachedContent": "c"}, "response": "Hello"},
            "stored only on the API's server",
        ),
        ({"input": "Hi", "output": [{"type": "web_search_call"}, {"type": "message", **GOOD}]}, "`web_search_call`"),
        ({"input": "Hi", "output": [{"type": "message", "status": "incomplete", **GOOD}]}, "with `incomplete`"),
        ({"messages": HELLO[:1], "choices": [{"message": GOOD, "finish_reason": "length"}]}, "with `length`"),
        ({"prompt": "Hi", "completion": "Hel", "finish_reason": "length"}, "its answer is incomplete"),
        ({"request": "Hi", "response": {"content": [], "stop_reason": "max_tokens"}}, "with `max_tokens`"),
        ({"request": "Hi", "response": {"candidates": [{"finishReason": "SAFETY"}]}}, "with `SAFETY`"),
        ({"request": "Hi", "response": {"status_code": 500, "body": {}}}, "a call that failed"),
        (
            {"request": "Hi", "response": {"error": {"message": "Slow down", "type": "rate_limit"}}},
            "a call that failed",
        ),
        ({"request": "Hi", "response": [{"choices": [{"delta": {"content": "He"}}]}]}, "lmloom does not know"),
        ({"type": "GENERATION", "level": "ERROR", "input": "Hi", "output": "Timeout"}, "a call that failed"),
        ({"input": "Hi", "output": '{"role": "assistant", "content": "Hel'}, "not valid JSON"),
        ({"request": "Hi", "response": {"error": {"code": 429, "message": "Quota"}}}, "a call that failed"),
        ({"request": "Hi", "response": "<html>Bad Gateway</html>", "status_code": 502}, "a call that failed"),
        ({"messages": HELLO[:1], "response": "Timed out", "status": "error"}, "a call that failed"),
        ({"request": "Hi", "response": 'data: {"choices": []}'}, "lmloom does not know"),
        ({"request": "Hi", "response": [{"type": "message_start", "message": {"usage": {}}}]}, "lmloom does not know"),
        (bedrock_log("Hi", {**GOOD, "amazon-bedrock-guardrailAction": "INTERVENED"}), "`guardrail_intervened`"),
        (bedrock_log({"inputText": "Hi"}, {"embedding": [0.1]}), "its reply is in a layout that lmloom does not know"),
        ({"request": "Hi", "response": ECHO | {"previous_response_id": "resp_1"}}, "stored only on the API's server"),
        (
            {"request": {"input": "Hi", "model": "m", "conversation": "conv_1"}, "response": ECHO},
            "only on the API's server",
        ),
        ({"messages": HELLO[:1], "response": "Hello", "tool_calls": [{"name": "f"}]}, "`tool_calls` would be left"),
        ({"input": "See @@@langfuseMedia:id=a@@@", "output": "Hello", "id": 1}, "Langfuse has left out"),
        ({"choices": [{"message": GOOD}]}, "reply without the request"),
        ({"messages": [HELLO[0], {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a'}]}]}, "JSON"),
        ({"messages": [HELLO[0], {"type": "ai", "content": "x", "invalid_tool_calls": [{}]}]}, "could not parse"),
        ({"messages": samples.chat(" ", "Hello")}, "turn 1: the question is empty"),
        ({"prompt": "", "completion": "Hello"}, "the question is empty"),
        ({"text": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHel"}, "no end marker"),
        (in_chatgpt(recipient="python"), "ChatGPT's own tools"),
        (in_chatgpt(metadata={"finish_details": {"type": "interrupted"}}), "with `interrupted`"),
        (in_chatgpt(content={"content_type": "multimodal_text", "parts": [{"content_type": "image"}]}), "`image`"),
        ({"mapping": {"a": {"parent": "a"}}, "current_node": "a"}, "does not lead"),
    ],
)
def test_what_cannot_be_read_whole_is_rejected(row, reason):
    with pytest.raises(BadRecord, match=reason):
        shapes().content(row)


@pytest.mark.parametrize(
    "row", [{"type": "SPAN", "input": "Hi", "output": "x"}, {"run_type": "tool", "inputs": "Hi", "outputs": "x"}]
)
def test_the_steps_of_a_trace_that_are_no_call_of_a_model_are_left_out(row):
    with pytest.raises(Filtered):
        shapes().content(row)


def damaged(value, draw):
    """The value with one part of it, at any depth, exchanged."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 7)):
        at, copy = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
        copy[at] = damaged(value[at], draw)
        return copy
    return draw(st.sampled_from([None, 3, True, "x", "[", [], [None], [[]], ["x"], {}, {"x": []}, [{"type": []}]]))


@settings(max_examples=15)
@given(conversations(), st.data())
def test_a_damaged_log_never_ends_in_a_traceback(conversation, data):
    rows = [wrap(*api(*conversation)) for api in writers.APIS for wrap in list(writers.WRAPPINGS.values())[::6]]
    for row in (*rows, writers.swift(*conversation), writers.chatgpt(*conversation[:2])):
        try:
            assert shapes().content(damaged(row, data.draw))
        except (BadRecord, Filtered) as reason:
            assert str(reason)


@pytest.mark.parametrize("maker", ["openai", "anthropic", "gemini"])
def test_a_batchs_output_file_is_joined_to_its_input_file(project, maker):
    requests, replies = [], []
    for n in range(4):
        request, reply = getattr(writers, maker)("", samples.chat(f"Q{n}", f"A{n}"), [])
        asked, got = {
            "openai": (
                {"url": "/v1", "body": request},
                {"response": {"status_code": 200, "body": reply}, "error": None},
            ),
            "anthropic": ({"params": request}, {"result": {"type": "succeeded", "message": reply}}),
            "gemini": ({"request": request}, {"response": reply}),
        }[maker]
        key = {"key" if maker == "gemini" else "custom_id": f"r{n}"}
        requests, replies = [*requests, key | asked], [key | got, *replies]
    samples.write_jsonl(project.root / "batch/a_output.jsonl", replies[1:])
    samples.write_jsonl(project.root / "batch/b_input.jsonl", requests[1:])
    found = records(project.set({"ingest.max_rejected": 0.5}), path="batch")
    assert found == [{"messages": samples.chat(f"Q{n}", f"A{n}")} for n in (2, 1)]
    assert [each.partition(". ")[2] for each in rejections(project)] == [
        f"Add the batch's {name} file to `path`" for name in ("input", "output")
    ]


def test_secrets_are_replaced_in_every_part_of_every_layout_and_personal_data_is_counted(project):
    text = "postgres://app:hunter2pass@db for ann@example.com"
    call = {"id": "c", "type": "function", "function": {"name": "fly", "arguments": {"to": text}}}
    turns = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "content": json.dumps({"at": text}), "tool_call_id": "c"},
        {"role": "assistant", "content": "Call +44 20 7946 0958."},
    ]
    rows = [writers.WRAPPINGS["langfuse csv"](*api(f"{n} {text}", turns, [FLY])) for n, api in enumerate(writers.APIS)]
    samples.write_jsonl(project.root / "logs.jsonl", rows)
    written, count = json.dumps(records(project, path="logs.jsonl")), len(rows)
    assert (written.count("[PASSWORD]"), "hunter2" in written) == (6 * count, False)
    assert [project.metrics("ingest")[name] for name in ("email_addresses", "phone_numbers")] == [6 * count, count]
    assert "add `{redact: [email, phone]}` to sources.notes.filters" in project.events("info")[-1]["message"]
    assert "ann@" not in json.dumps(records(project, path="logs.jsonl", filters=[{"redact": ["email", "phone"]}]))
    assert project.metrics("ingest")["email_addresses"] == project.metrics("ingest")["phone_numbers"] == 0


def test_a_sources_system_prompt_goes_where_there_is_none_and_moves_no_record(project):
    samples.write_jsonl(project.root / "data.jsonl", [*samples.chats(40), {"messages": [BRIEF, *HELLO]}])

    def held_out():
        return [json.loads(each["messages"])[-2:] for each in project.stages("ingest").records("test")]

    assert held_out() == (project.set({"sources.notes.system": "Be kind."}) and held_out()) != []
    systems = [each["messages"][0]["content"] for each in records(project, path="data.jsonl", system="Be kind.")]
    assert systems == ["Be kind."] * 40 + ["Be brief."]
