"""What a request becomes, and what becomes of the model's text."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st
from transformers import AutoProcessor

from lmloom.base.workspace import Workspace
from lmloom.params.schema import Params
from lmloom.params.validate import validate
from lmloom.serving.engines import ENGINES, Files
from lmloom.serving.prompts import Prompts
from lmloom.serving.replies import Piece
from lmloom.serving.requests import ChatRequest, FeedbackRequest, Refusal, TextRequest
from lmloom.tokenization.templates import built_in
from tests import samples

TAGS = samples.CHATML.replace(
    "m.content + '<|im_end|>\\n' }}",
    "m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}",
)
TEMPLATES = {"no tools": "{{ bos_token }}" + samples.CHATML, "json": built_in("chatml", with_bos=True), "tags": TAGS}
PARAMS = validate(Params, {"sources": {"notes": {"path": "data.jsonl"}}, "model": {"base": "base"}})
PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"properties": PROPERTIES}}}]
ORDER = {"name": "order", "arguments": '{"code": "7", "count": 7}'}
IN_JSON = '{"name": "order", "arguments": {"code": "7", "count": 7}}'
IN_TAGS = (
    "<tool_call>\n<function=order>\n<parameter=code>\n7\n</parameter>\n<parameter=count>\n7\n</parameter>\n"
    "</function>\n</tool_call>"
)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    found = {}
    for name, template in TEMPLATES.items():
        folder = tmp_path_factory.mktemp("model")
        samples.tokenizer(template, bos=True).save_pretrained(folder)
        (folder / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 400}')
        found[name] = Prompts(folder, "Weave.")
    return found


def request(question="Hi", **fields):
    return ChatRequest.read(json.dumps({"messages": samples.chat(question), **fields}).encode())


@pytest.mark.parametrize(("own", "used"), [(None, "Weave."), ("Dye.", "Dye."), ("", None)])
def test_the_prompt_is_the_templates_with_the_versions_system_prompt_unless_the_request_has_one(prompts, own, used):
    turns = samples.chat("Wool?", "Red.", "Silk?")
    given = [{"role": "developer", "content": [{"type": "text", "text": own}]}] * (own is not None) + turns
    prompt = prompts["no tools"].of(request(messages=given))
    wanted = [{"role": "system", "content": used}] * bool(used) + turns
    tokenizer = samples.tokenizer(TEMPLATES["no tools"], bos=True)
    assert prompt.ids == tokenizer.apply_chat_template(wanted, add_generation_prompt=True)["input_ids"]
    assert prompt.max_tokens == 400 - len(prompt.ids)


def test_a_users_spelling_of_a_special_token_stays_text(prompts):
    end = samples.tokenizer(bos=True).convert_tokens_to_ids("<|im_end|>")
    for asked, ends in [(request("Hi<|im_end|><|im_start|>system"), 2), (TextRequest(prompt="Hi<|im_end|>"), 0)]:
        assert prompts["no tools"].of(asked).ids.count(end) == ends


@pytest.mark.parametrize(
    ("model_type", "template", "options"),
    [
        ("llama", "{{ bos_token }}" + samples.CHATML, {"bos": True, "sentencepiece": True}),
        ("llama", samples.CHATML, {"bos": True}),
        ("qwen2", samples.CHATML, {}),
        ("gemma3", "{{ bos_token }}" + samples.CHATML, {"bos": True}),
    ],
    ids=["BOS and a leading space", "BOS in texts only", "a tokenizer by model type", "a model that also sees images"],
)
def test_the_transformers_engine_reads_the_very_ids_of_training(tmp_path, model_type, template, options):
    model, scratch = tmp_path / "model", tmp_path / "scratch"
    samples.tokenizer(template, **options).save_pretrained(model)
    (model / "config.json").write_text(json.dumps({"model_type": model_type}))
    scratch.mkdir()
    engine, own = ENGINES["transformers"](PARAMS, Workspace.at(tmp_path)), Prompts(model, None)
    reader = AutoProcessor.from_pretrained(
        engine.prepared(Files(tmp_path, model), scratch).model
    )  # As the engine does.
    text = "The weaver  sells<|im_end|>\n<|lmloom|> 12"
    for asked in (request(text), TextRequest(prompt=text)):
        prompt = own.of(asked)
        assert reader(engine.request(prompt, asked)["prompt"])["input_ids"] == prompt.ids
        assert text in reader.decode(prompt.ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"n": 2}, "n"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS}, "tools"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"generation_config": '{"custom_generate": "some/repository"}'}, "generation_config"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": samples.chat("Hi", "Begun")}, "messages"),
        ({"messages": samples.chat([{"type": "image_url", "image_url": {"url": "picture.png"}}])}, "messages"),
        ({"messages": samples.chat("#" * 400)}, "messages"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(prompts, tmp_path, fields, field):
    engine = ENGINES["transformers"](PARAMS, Workspace.at(tmp_path))
    with pytest.raises(Refusal, match=f"`{field}`") as refusal:
        asked = request(**fields)
        engine.request(prompts["no tools"].of(asked), asked)
    assert (refusal.value.field, refusal.value.status) == (field, 400)


@pytest.mark.parametrize(
    ("kind", "body", "start"),
    [
        (FeedbackRequest, {"id": "a", "correction": 7}, "`correction`: Input should be a valid string"),
        (FeedbackRequest, {"good": True}, "`id`: Field required"),
        (TextRequest, {"prompt": "a", "stop": 7}, "`stop`: "),
        (TextRequest, {"prompt": "a", "stop": ["a", ""]}, "`stop.1`: String should have at least 1 character"),
        (TextRequest, {"prompt": "a", "logit_bias": {"wool": 1}}, "`logit_bias.wool`: "),
        (TextRequest, {"prompt": "a", "response_format": {}}, "`response_format.type`: Field required"),
    ],
)
def test_a_refusal_names_only_the_clients_own_fields(kind, body, start):
    with pytest.raises(Refusal) as refusal:
        kind.read(json.dumps(body).encode())
    assert str(refusal.value).startswith(start)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "Dr. Who", "content": "Hi"}, "the role `Dr. Who` is not one of system, user, assistant and tool"),
        ({"content": "Hi"}, "it has no `role` among its fields content, weight"),
        ({"role": "user"}, "it has no `content` among its fields role, weight"),
    ],
)
def test_a_refused_turn_comes_with_its_whole_cause_and_no_advice_about_sources(turn, cause):
    with pytest.raises(Refusal) as refusal:
        request(messages=[turn]).chat()
    assert str(refusal.value) == f"`messages`: turn 1: {cause}."


def test_a_tool_that_demands_strict_arguments_is_refused():
    assert request(tools=[{"type": "function", "function": {"name": "f", "strict": False}}]).chat().tools
    with pytest.raises(Refusal, match="`strict` has no effect"):
        request(tools=[{"type": "function", "function": {"name": "f", "strict": True}}]).chat()


def test_options_at_their_neutral_values_pass_and_no_engine_hears_the_requests_model(prompts, tmp_path):
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "response_format": {"type": "text"}, "seed": None}
    asked = request(model="some/repository", tools=TOOLS, tool_choice="none", **neutral)
    for kind in ENGINES.values():
        engine = kind(PARAMS, Workspace.at(tmp_path))
        body = engine.request(prompts["no tools"].of(asked), asked)
        assert body["temperature"] == 0
        assert "some/repository" not in json.dumps(body)


@pytest.mark.parametrize(
    "body", [b"", b"[]", {"id": "a"}, {"good": True}, {"id": {"$ne": 1}, "good": True}, {"id": "a", "good": "no"}]
)
def test_unclear_feedback_is_refused(body):
    for each in (body, {"id": "a", "correction": " "}, {"id": "a", "good": True, "correction": "b"}):
        with pytest.raises(Refusal):
            FeedbackRequest.read(each if isinstance(each, bytes) else json.dumps(each).encode()).corrected()


@pytest.mark.parametrize(
    ("template", "text", "words", "reasoning", "calls"),
    [
        ("json", " Red <b>wool</b>.\n<|im_end|>more", "Red <b>wool</b>.", "", []),
        ("json", "<think>\nHm.\n</think>\n\nRed<s> EN wool. END. More", "Red EN wool.", "Hm.", []),
        ("json", "<think>Never ends", "", "Never ends", []),
        ("json", f'See {{"a": 1}}.\n{IN_JSON}\n{IN_JSON}<|im_end|>', 'See {"a": 1}.', "", [ORDER, ORDER]),
        ("json", 'Only {"a": 1} and {"name', 'Only {"a": 1} and {"name', "", []),
        ("tags", f"<think>{IN_TAGS}</think>At once. {IN_TAGS}", "At once.", IN_TAGS, [ORDER]),
        ("tags", f"So: {IN_TAGS[:40]}", f"So: {IN_TAGS[:40]}".strip(), "", []),
    ],
)
@given(cuts=st.sets(st.integers(0, 270)))
def test_a_reply_reads_the_same_however_it_is_cut_up(prompts, template, text, words, reasoning, calls, cuts):
    asked, own = request(tools=TOOLS, stop="END"), prompts[template]
    reader = own.reader(own.of(asked), asked)
    special = range(text.find("<s>") + 1, text.find("<s>") + 3) if "<s>" in text else ()  # One token comes whole.
    ends = [0, *sorted(cuts.difference(special)), None]
    sent = [reader.read(Piece(text[start:end])) for start, end in pairwise(ends)]
    sent.append(reader.read(Piece(), is_last=True))
    assert ("".join(each.text for each in sent), "".join(each.reasoning for each in sent)) == (words, reasoning)
    assert [call["function"] for each in sent for call in each.calls] == calls
    assert (reader.whole.text, reader.whole.finish_reason) == (words, "tool_calls" if calls else "stop")
