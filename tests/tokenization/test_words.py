from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from lmloom.tokenization import words
from tests import samples

PARTS = [
    "a",
    "wool",
    "'s",
    "'",
    "7",
    "42",
    ".",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    "\x85",
    "\u0301",
    "\u4e2d",
    "<sku>",
]
TEXT = st.lists(st.sampled_from(PARTS), max_size=14).map("".join)


@pytest.fixture(
    scope="module", params=["gpt2", "digits", *words.SAFE_PATTERNS], ids=["gpt2", "digits", "llama3", "qwen"]
)
def backend(request):
    """It merges every pair that its pattern allows, so that a wrong cut shows in the ids."""
    backend, byte_level = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = byte_level
    if request.param == "digits":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    elif request.param != "gpt2":
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(request.param), "isolated"), as_bytes]
        )
    trainer = trainers.BpeTrainer(vocab_size=9000, initial_alphabet=byte_level.alphabet(), show_progress=False)
    backend.train_from_iterator([a + b + c for a in PARTS for b in PARTS for c in PARTS], trainer)
    backend.add_tokens([AddedToken("<sku>", lstrip=True)])
    return backend


@settings(max_examples=600)
@given(st.lists(TEXT, min_size=1, max_size=3))
def test_cached_words_give_the_tokenizers_own_ids(backend, texts):
    encoder = words.TextEncoder(backend)
    encoded = encoder.encode(texts * 4)
    assert [array("I", each).tolist() for each in encoded] == [backend.encode(text).ids for text in texts * 4]
    assert encoder._known or not any(texts)


def test_a_full_cache_starts_again(backend, monkeypatch):
    monkeypatch.setattr(words, "_MOST_BYTES", 10)
    encoder = words.TextEncoder(backend)
    for text in ("wool a", "42 wool"):
        assert array("I", encoder.encode([text] * 4)[0]).tolist() == backend.encode(text).ids
    assert set(encoder._known) == {"42", " wool"}


def test_qwens_pattern_is_the_one_in_transformers():
    from transformers import Qwen2Tokenizer

    assert words.splits_before_spaces(Qwen2Tokenizer().backend_tokenizer)


def test_a_tokenizer_that_can_join_words_gets_no_cache():
    plain, phrases, sentencepiece = (samples.tokenizer(sentencepiece=each) for each in (False, False, True))
    phrases.add_tokens(["red wool"])
    assert [words.splits_before_spaces(each.backend_tokenizer) for each in (plain, phrases, sentencepiece)] == [
        True,
        False,
        False,
    ]
