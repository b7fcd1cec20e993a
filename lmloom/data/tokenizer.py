"""Loads or trains a tokenizer, and encodes records with their loss masks."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lmloom.base.errors import UserError, first_line
from lmloom.data.chat import ChatTemplate, Rendered, plain_template
from lmloom.data.records import BadRecord, Record
from lmloom.trainer.shards import Document

_END_OF_TEXT = "<|endoftext|>"
_BATCH = 512


def load_tokenizer(folder: Path) -> Any:
    fix = "Use a model that is saved with its tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class raises its own kind.
        raise UserError(f"{folder}: the tokenizer does not load: {first_line(error)} {fix}") from error
    # Without its files, transformers makes a tokenizer of special tokens alone, and does not complain.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(f"{folder} holds no tokenizer. {fix}")
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise UserError(
            f"{folder}: the tokenizer must have a tokenizer.json and an end-of-text token. Use another model."
        )
    return tokenizer


def train_tokenizer(records: Iterable[Record], vocab_size: int) -> Any:
    """Byte-level BPE, as GPT-2's is, so that any text can be encoded."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[_END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (
        [record.text] if record.messages is None else [turn["content"] for turn in json.loads(record.messages)]
        for record in records
    )
    backend.train_from_iterator(chain.from_iterable(texts), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END_OF_TEXT)


class Dropped(NamedTuple):
    record: int
    reason: str


class Encoder:
    """A text is BOS (if the tokenizer adds one), its tokens and EOS. A conversation is its template's rendering.

    The spelling of a special token in a user's text stays text.
    """

    def __init__(self, tokenizer: Any, template: str = "auto") -> None:
        self.tokenizer = tokenizer
        self._template = template
        # Copies, since a saved tokenizer may carry truncation or padding, and these need other switches.
        self._marked, self._literal = (Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) for _ in range(2))
        for backend in (self._marked, self._literal):
            backend.no_truncation()
            backend.no_padding()
        self._literal.encode_special_tokens = True
        first = self._marked.encode("a").ids[:1]
        self.start_ids: list[int] = first if first == [tokenizer.bos_token_id] else []

    @cached_property
    def chat(self) -> ChatTemplate:
        """Made on first use. From then on the tokenizer carries the template, and saves it."""
        if self._template == "plain" or not self.tokenizer.chat_template:
            self.tokenizer.chat_template = plain_template(with_bos=bool(self.start_ids))
        return ChatTemplate(self.tokenizer)

    def encode(self, records: Sequence[Record]) -> Iterator[Document | Dropped]:
        """One result for each record, in order."""
        for start in range(0, len(records), _BATCH):
            batch = dict(enumerate(records[start : start + _BATCH], start))
            results = self._texts({at: each.text for at, each in batch.items() if each.text is not None})
            results |= self._chats({at: each for at, each in batch.items() if each.text is None})
            yield from (results[at] for at in batch)

    def _texts(self, texts: dict[int, str]) -> dict[int, Document | Dropped]:
        results: dict[int, Document | Dropped] = {}
        encodings = self._literal.encode_batch_fast(list(texts.values()), add_special_tokens=False)
        for at, encoding in zip(texts, encodings, strict=True):
            ids = np.array([*self.start_ids, *encoding.ids, self.tokenizer.eos_token_id], np.uint32)
            results[at] = _document(at, ids, np.ones(len(ids), bool))
        return results

    def _chats(self, records: dict[int, Record]) -> dict[int, Document | Dropped]:
        results: dict[int, Document | Dropped] = {}
        chats: dict[int, Rendered] = {}
        for at, record in records.items():
            try:
                chats[at] = self.chat.render(json.loads(record.messages or "[]"), json.loads(record.tools or "null"))
            except BadRecord as error:
                results[at] = Dropped(at, str(error))
        encodings = self._marked.encode_batch([chat.text for chat in chats.values()], add_special_tokens=False)
        for (at, chat), encoding in zip(chats.items(), encodings, strict=True):
            ids, ends = encoding.ids, [end for _, end in encoding.offsets]
            if chat.markers is not None:
                ids, ends = self._around_markers(chat)
            # Masks come from the offsets of one encoding: pieces encoded apart would merge differently.
            mask, token_ends = np.zeros(len(ids), bool), np.array(ends)
            for begin, end in chat.answers:
                mask |= (token_ends > begin) & (token_ends <= end)
            results[at] = _document(at, np.array(ids, np.uint32), mask)
        return results

    def _around_markers(self, chat: Rendered) -> tuple[list[int], list[int]]:
        """Ids and end offsets, with special tokens only where the template itself wrote them."""
        ids: list[int] = []
        ends: list[int] = []
        at = 0
        for begin, end in [*(chat.markers or ()), (len(chat.text), len(chat.text))]:
            encoding = self._literal.encode(chat.text[at:begin], add_special_tokens=False)
            ids += encoding.ids
            ends += [at + token_end for _, token_end in encoding.offsets]
            if end > begin:
                ids.append(self.tokenizer.convert_tokens_to_ids(chat.text[begin:end]))
                ends.append(end)
            at = end
        return ids, ends

    def prompt_ids(self, prompt: str, *, as_chat: bool) -> list[int]:
        """What the model saw in training before such an answer or continuation."""
        if not as_chat:
            return self.start_ids + self._literal.encode(prompt, add_special_tokens=False).ids
        chat = self.chat.render([{"role": "user", "content": prompt}], None, for_reply=True)
        return (
            self._marked.encode(chat.text, add_special_tokens=False).ids
            if chat.markers is None
            else self._around_markers(chat)[0]
        )


def _document(record: int, ids: np.ndarray, mask: np.ndarray) -> Document | Dropped:
    mask[:1] = False
    return Document(record, ids, mask) if mask.any() else Dropped(record, "it has no token to learn from")
