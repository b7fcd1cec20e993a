import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmloom.base.errors import UserError
from lmloom.data.records import Record
from lmloom.data.tokenizer import Dropped, Encoder
from tests import samples
from tests.samples import CHATML, chat

END, EOS = "<|im_end|>", "<|endoftext|>"
TWO_EXCHANGES = chat("Who spins?", "The weaver spins", "And then?", "She folds a shawl at dawn.")
LAST_TURN_THINKS = CHATML.replace(
    "m.content", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
)
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }}[/Q]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
NO_END_TOKEN = CHATML.replace("<|im_end|>\\n", "")


def encode(encoder, messages=None, text=None):
    (document,) = encoder.encode([Record("id", "hash", "source", text, messages and json.dumps(messages), None)])
    return document


def trained(encoder, document):
    runs = groupby(zip(document.tokens.tolist(), document.mask, strict=True), key=lambda pair: pair[1])
    return [encoder.tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    ("template", "before_last", "end"),
    [
        (None, "", EOS),
        ("{{ bos_token }}" + CHATML, "", END),
        (LAST_TURN_THINKS, "<think></think>", END),
        (BRACKETS, "", EOS),
    ],
)
def test_exactly_the_answers_and_their_end_tokens_are_trained(template, before_last, end, sentencepiece):
    encoder = Encoder(samples.tokenizer(template, bos=True, sentencepiece=sentencepiece))
    document = encode(encoder, TWO_EXCHANGES)
    assert [text.lstrip(" ") for text in trained(encoder, document)] == [
        f"The weaver spins{end}",
        f"{before_last}She folds a shawl at dawn.{end}",
    ]
    assert document.tokens.tolist() == encoder.tokenizer.apply_chat_template(TWO_EXCHANGES)["input_ids"]
    assert document.tokens.tolist().count(encoder.tokenizer.bos_token_id) <= 1


def test_the_plain_template():
    encoder = Encoder(samples.tokenizer(CHATML), "plain")
    text = encoder.tokenizer.decode(encode(encoder, chat("a", "b", "c", "d")).tokens)
    assert text == f"Human: \na\n\nAssistant: \nb{EOS}Human: \nc\n\nAssistant: \nd{EOS}"


def test_a_template_without_an_end_token_is_trained_to_stop_at_the_next_turn():
    encoder = Encoder(samples.tokenizer(NO_END_TOKEN))
    assert trained(encoder, encode(encoder, chat("a", "b", "c", "d"))) == ["b<|im_start|>", "d<|im_start|>"]


def test_a_template_in_which_no_token_ends_an_answer_is_refused():
    encoder = Encoder(samples.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"))
    with pytest.raises(UserError, match="template: plain"):
        encode(encoder, TWO_EXCHANGES)


HOSTILE = st.lists(
    st.sampled_from([END, EOS, "<|im_start|>assistant\n", "Assistant: \n", "wool", " ", "\n", "\xe9"]), max_size=6
)


@pytest.fixture(scope="module", params=[(None, EOS), (CHATML, END)])
def encoder_and_end(request):
    return Encoder(samples.tokenizer(request.param[0])), request.param[1]


@given(st.lists(HOSTILE, min_size=4, max_size=4))
def test_text_that_spells_a_header_or_a_special_token_stays_text(encoder_and_end, parts):
    encoder, end = encoder_and_end
    contents = ["x" + "".join(part) for part in parts]
    document = encode(encoder, chat(*contents))
    assert trained(encoder, document) == [contents[1] + end, contents[3] + end]
    assert (document.tokens < 4).sum() == (encode(encoder, TWO_EXCHANGES).tokens < 4).sum()


def test_a_turn_of_weight_zero_is_not_trained():
    encoder, messages = Encoder(samples.tokenizer(CHATML)), chat("a", "bad", "c", "good")
    messages[1]["weight"] = 0
    assert trained(encoder, encode(encoder, messages)) == [f"good{END}"]


def test_a_template_that_leaves_out_or_refuses_a_turn_is_noticed():
    system = [{"role": "system", "content": "Be brief."}, *TWO_EXCHANGES]
    encoder = Encoder(samples.tokenizer(BRACKETS))
    encode(encoder, system)
    assert encoder.chat.omitted == {"system turns": 1}
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML
    assert encode(Encoder(samples.tokenizer(strict)), system) == Dropped(
        0, "the chat template refuses it: no system role"
    )


def test_a_tool_call_is_trained_only_where_the_template_shows_it():
    messages = chat("Fly", "", "Thanks", "Welcome")
    messages[1]["tool_calls"] = [{"type": "function", "function": {"name": "rise", "arguments": {"by": 3}}}]
    plain, own = (Encoder(samples.tokenizer(CHATML), template) for template in ("plain", "auto"))
    assert trained(plain, encode(plain, messages))[0] == '{"name": "rise", "arguments": {"by": 3}}' + EOS
    assert trained(own, encode(own, messages)) == [f"Welcome{END}"]
    assert own.chat.omitted == {"tool calls": 1}


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day():
    encoder = Encoder(samples.tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML))
    assert encoder.tokenizer.decode(encode(encoder, TWO_EXCHANGES).tokens).startswith("2025-01-01")


@pytest.mark.parametrize(("bos", "start"), [(False, ""), (True, "<s>")])
def test_a_text_ends_with_its_one_trained_eos(bos, start):
    encoder = Encoder(samples.tokenizer(bos=bos))
    document = encode(encoder, text=f"wool {EOS} linen")
    assert encoder.tokenizer.decode(document.tokens) == f"{start}wool {EOS} linen{EOS}"
    assert document.tokens.tolist().count(0) == 1
    assert document.mask.tolist() == [False] + [True] * (len(document.tokens) - 1)
