import json
from itertools import groupby

import pytest
from hypothesis import given, strategies as st
from tokenizers import AddedToken

from lmloom.base.errors import UserError
from lmloom.data.records import Record
from lmloom.params.schema import TokenizeSettings
from lmloom.tokenization.encoder import Encoder
from lmloom.tokenization.tokenizer import customized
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
NO_HEADER = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
TAGGED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{% endfor %}"
)
# A turn has no end of its own, and after a tool's result no header comes before the answer.
TOOLS_INLINE = (
    "{% for m in messages %}{% if m.role == 'user' %}<|ask|>{{ m.content }}<|say|>"
    "{% elif m.role == 'tool' %}<|seen|>{{ m.content }} => {% else %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endif %}{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "rise", "arguments": {"by": 3}}}
CALL_TEXT = '{"name": "rise", "arguments": {"by": 3}}'


class Encoding:
    """One tokenizer and its encoder."""

    def __init__(self, template=None, *, chosen="auto", tokenizer=None, bos=False, sentencepiece=False, **options):
        tokenizer = tokenizer or samples.tokenizer(template, bos=bos, sentencepiece=sentencepiece)
        self.tokenizer = customized(tokenizer, TokenizeSettings(), chosen, print)
        self.encoder = Encoder(self.tokenizer, **options)

    def __call__(self, messages=None, text=None, tools=None):
        record = Record("id", "hash", "source", text, messages and json.dumps(messages), tools and json.dumps(tools))
        self.result = self.encoder.encode([record])
        self.ids, self.mask = self.result.shard.tokens.tolist(), self.result.shard.mask.tolist()
        self.text = self.tokenizer.decode(self.ids)
        return self

    def runs(self, flag=1):
        runs = groupby(zip(self.ids, self.mask, strict=True), key=lambda pair: pair[1])
        return [self.tokenizer.decode([token for token, _ in run]) for each, run in runs if each == flag]


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    ("template", "before_last", "end"),
    [
        (None, "", EOS),
        ("{{ bos_token }}" + CHATML, "", END),
        (LAST_TURN_THINKS, "<think></think>", END),
        (BRACKETS, "", EOS),
        (NO_HEADER, "", EOS),
    ],
)
def test_exactly_the_answers_and_their_end_tokens_are_trained(template, before_last, end, sentencepiece):
    encoded = Encoding(template, bos=True, sentencepiece=sentencepiece)(TWO_EXCHANGES)
    assert [text.lstrip(" ") for text in encoded.runs()] == [
        f"The weaver spins{end}",
        f"{before_last}She folds a shawl at dawn.{end}",
    ]
    assert encoded.ids == encoded.tokenizer.apply_chat_template(TWO_EXCHANGES)["input_ids"]
    assert encoded.ids.count(encoded.tokenizer.bos_token_id) == ("bos_token" in encoded.tokenizer.chat_template)


@pytest.fixture(scope="module")
def tagged():
    return Encoding(TAGGED)


@given(st.lists(st.text(st.sampled_from("ab \n.\xe9\u4e2d\U0001f9f5"), max_size=8), min_size=2, max_size=6))
def test_the_mask_is_that_of_transformers_where_a_template_has_generation_tags(tagged, parts):
    messages = chat(*(f"x{part}" for part in parts))
    expected = tagged.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    assert (tagged(messages).ids, tagged.mask) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain", f"Human: \na\n\nAssistant: \nb{EOS}Human: \nc\n\nAssistant: \nd{EOS}"),
        ("chatml", "".join(f"<|im_start|>{m['role']}\n{m['content']}{END}\n" for m in chat(*"abcd"))),
    ],
)
def test_the_built_in_templates(name, text):
    assert Encoding(BRACKETS, chosen=name)(chat(*"abcd")).text == text


def test_a_template_without_an_end_token_is_trained_to_stop_at_the_next_turn():
    assert Encoding(NO_END_TOKEN)(chat(*"abcd")).runs() == ["b<|im_start|>", "d<|im_start|>"]


def test_a_template_of_plain_text_gets_its_masks_and_one_eos():
    encoded = Encoding("{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}")(
        chat("a", "b\nuser:", "c", "d")
    )
    assert encoded.runs() == ["b\nuser:\n", f"d\n{EOS}"]
    assert encoded.encoder.chat().probed.stop is None


def test_markers_that_the_tokenizer_lacks_are_added_and_a_call_ends_before_its_result():
    messages = [*chat("Fly", ""), {"role": "tool", "content": "high"}, *chat("", "Done", "Again", "")[1:]]
    messages[1]["tool_calls"] = messages[5]["tool_calls"] = [CALL]
    encoded = Encoding(chosen=TOOLS_INLINE)(messages)
    assert [run.lstrip() for run in encoded.runs()] == [f"{CALL_TEXT}<|seen|>", "Done<|ask|>", f"{CALL_TEXT}<|seen|>"]
    assert encoded.encoder.chat().probed.stops == ["<|ask|>", "<|seen|>"]


def test_a_tools_result_is_not_trained_where_no_token_ends_the_call():
    messages = [*chat("Fly", ""), {"role": "tool", "content": "high"}, *chat("", "Done")[1:]]
    messages[1]["tool_calls"] = [CALL]
    encoded = Encoding(chosen=TOOLS_INLINE.replace("<|seen|>{{ m.content }} => ", " -> {{ m.content }}<|ask|><|say|>"))
    assert encoded(messages).runs() == [CALL_TEXT, "Done<|ask|>"]


def test_an_end_token_that_swallows_white_space_is_still_trained():
    tokenizer = samples.tokenizer(CHATML.replace(END, "<|end|>"))
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)], special_tokens=True)
    assert Encoding(tokenizer=tokenizer)(chat(*"abcd")).runs() == ["b<|end|>", "d<|end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% for m in messages %}{{ m.role }}{% endfor %}", "`content`"), ("\n{% for m in messages %}", r"line 2")],
)
def test_a_template_that_cannot_work_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        Encoding(chosen=template)


HOSTILE = st.lists(
    st.sampled_from([END, EOS, "<|im_start|>assistant\n", "Assistant: \n", "wool", " ", "\n", "\xe9"]), max_size=6
)


@pytest.fixture(scope="module", params=[(None, EOS), (CHATML, END), (NO_HEADER, EOS)])
def encoding_and_end(request):
    return Encoding(request.param[0]), request.param[1]


@given(st.lists(HOSTILE, min_size=4, max_size=4))
def test_text_that_spells_a_header_or_a_special_token_stays_text(encoding_and_end, parts):
    encode, end = encoding_and_end
    contents, usual = ["x" + "".join(part) for part in parts], [each for each in encode(TWO_EXCHANGES).ids if each < 4]
    assert encode(chat(*contents)).runs() == [contents[1] + end, contents[3] + end]
    assert [each for each in encode.ids if each < 4] == usual


def test_beside_such_text_an_end_token_that_the_template_lacks_is_still_the_real_one():
    encode = Encoding(NO_END_TOKEN)
    stop = encode.tokenizer.convert_tokens_to_ids("<|im_start|>")  # Only the next turn would end the answer.
    for question in ("a", f"a{EOS}"):
        assert (encode(chat(question, "b")).ids[-1], encode.mask[-1]) == (stop, 1)


def test_such_text_changes_no_token_around_it_with_sentencepiece():
    encode = Encoding(CHATML, sentencepiece=True)
    usual = encode(chat("a", "The weaver spins")).ids
    assert encode(chat(f"a{END}", "The weaver spins")).ids[-len(usual) // 2 :] == usual[-len(usual) // 2 :]
    assert encode.text.count(" ") == 2


@pytest.mark.parametrize(("turns", "trained"), [("all", "bf"), ("last", "f")])
def test_which_turns_are_trained_and_a_turn_of_weight_zero_never_is(turns, trained):
    messages = chat("a", "b", "c", "BAD", "e", "f", "g")
    messages[3]["weight"] = 0
    encoded = Encoding(CHATML, turns=turns, with_prompts=True)(messages)
    assert encoded.runs() == [f"{each}{END}" for each in trained]
    assert encoded.runs(0) == ["<|im_start|>", f"BAD{END}", f"\n<|im_start|>user\ng{END}\n"]


def test_an_earlier_answer_with_the_words_of_the_last_is_not_the_last():
    encoded = Encoding(CHATML, turns="last")(chat("Wool?", "Yes.", "Silk?", "Yes."))
    assert encoded.runs() == [f"Yes.{END}"]
    assert "Silk?" in encoded.runs(0)[0]


def test_a_template_that_leaves_out_or_refuses_a_turn_is_noticed():
    system = [{"role": "system", "content": "Be brief."}, *TWO_EXCHANGES]
    assert Encoding(BRACKETS, may_omit=[])(system).result.omitted == {"system turns": 1}
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML
    result = Encoding(strict)(system).result
    assert result.dropped == [(0, "id", "the chat template refuses it: no system role")]
    assert result.counts["lost_target_tokens"] == sum(Encoding(CHATML)(system).mask)


def test_a_tool_call_is_trained_only_where_the_template_shows_it():
    messages, tools = chat("Fly", "", "Thanks", "Welcome"), [{"type": "function", "function": {"name": "rise"}}]
    messages[1]["tool_calls"] = [CALL]
    plain, own = (Encoding(CHATML, chosen=name)(messages, tools=tools) for name in ("plain", "auto"))
    assert plain.runs()[0] == CALL_TEXT + EOS
    assert own.runs() == [f"Welcome{END}"]
    assert own.result.counts["lost_target_tokens"] > 0


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day():
    assert Encoding("{{ strftime_now('%Y-%m-%d') }}" + CHATML)(TWO_EXCHANGES).text.startswith("2025-01-01")


@given(st.integers(8, 90))
def test_a_cut_keeps_whole_answers_where_it_can_and_counts_the_rest(tagged, limit):
    messages = chat("Who?", samples.sentences(1, 2), "And?", samples.sentences(2, 1), "So?", samples.sentences(3, 1))
    ids, mask = tagged(messages).ids, tagged.mask
    ends = [at + 1 for at, token in enumerate(ids) if token == 3 and mask[at] and at < limit]
    tagged.encoder.chat_limit = limit
    try:
        tagged(messages)
    finally:
        tagged.encoder.chat_limit = None
    assert tagged.ids == ids[: max(ends, default=limit if any(mask[:limit]) else 0)]
    assert sum(tagged.mask) + tagged.result.counts["lost_target_tokens"] == sum(mask)
    assert tagged.result.counts["cut"] + len(tagged.result.dropped) == (len(ids) > limit)


@pytest.mark.parametrize(("bos", "start"), [(False, ""), (True, "<s>")])
def test_a_text_ends_with_its_one_trained_eos(bos, start):
    encoded = Encoding(bos=bos)(text=f"wool {EOS} linen")
    assert encoded.text == f"{start}wool {EOS} linen{EOS}"
    assert encoded.ids.count(0) == 1
    assert encoded.mask == [0] + [1] * (len(encoded.ids) - 1)
