"""What a model writes for a prompt: the report's samples, and the output of `lmloom generate`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.catalog.models import length_limit
from lmloom.data.records import Record, read_file, record_files, row_groups
from lmloom.trainer.settings import SampleSettings

FORMAT_VERSION = 1
_FILE = "samples.json"
_COUNT, _WORDS, _CHARACTERS = 3, 8, 300


class Prompt(NamedTuple):
    text: str
    as_chat: bool
    """Whether it is a question, if the model can chat."""
    is_record: bool = False


class Generation(NamedTuple):
    text: str
    is_reply: bool
    """Otherwise it continues the prompt."""


def prompts_for(settings: SampleSettings, test_records: Path) -> list[Prompt]:
    """The user's prompts, or else the openings of a few test records, from each source in turn."""
    if settings.prompts:
        return [Prompt(text, not settings.raw) for text in settings.prompts]
    files = (path for path in record_files(test_records) if row_groups(path))
    by_file = [list(islice(_openings(read_file(path, 0)), _COUNT)) for path in islice(files, 20)]
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_file))), _COUNT))


def draw(
    folder: Path, prompts: list[Prompt], settings: SampleSettings, seed: int = 0
) -> Iterator[Generation | UserError]:
    """Yields what the model writes for each prompt, or why it cannot read that prompt."""
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.inference.sample import sampling

    tokenizer, limit, sample = load_tokenizer(folder), length_limit(folder) or 1 << 30, None
    encoder = Encoder(tokenizer)

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    with ExitStack() as stack:
        for prompt in prompts:
            # A base without a template gets a record's question as `plain`, as it does when it is scored.
            as_chat = prompt.as_chat and (prompt.is_record or bool(tokenizer.chat_template))
            try:
                ids = encoder.prompt_ids(prompt.text, "PROMPT", as_chat=as_chat, limit=limit)
            except UserError as error:
                yield error
                continue
            sample = sample or stack.enter_context(sampling(folder))
            count = min(settings.max_new_tokens, limit - len(ids))
            new = sample(ids, count, settings.temperature, seed, top_k=settings.top_k, top_p=settings.top_p)
            # Decoded alone, a continuation would lose its first space under some tokenizers.
            yield Generation(decode(new) if as_chat else decode(ids + new)[len(decode(ids)) :], as_chat)


def save(folder: Path, prompts: list[Prompt], by_model: dict[str, list[str | None]]) -> None:
    samples = [
        {"prompt": each.text, "is_record": each.is_record, **{name: texts[at] for name, texts in by_model.items()}}
        for at, each in enumerate(prompts)
    ]
    atomic.write_json(folder / _FILE, {"format_version": FORMAT_VERSION, "samples": samples})


def load(folder: Path) -> list[dict[str, Any]]:
    return atomic.read_json(folder / _FILE, FORMAT_VERSION)["samples"]


def _openings(records: list[Record]) -> Iterator[Prompt]:
    for record in records:
        if record.messages is None:
            text = " ".join((record.text or "").split()[:_WORDS])[: _CHARACTERS // 4]
        else:
            text = next((turn["content"] for turn in json.loads(record.messages) if turn["role"] == "user"), "")
        if text and len(text) <= _CHARACTERS:
            yield Prompt(text, record.messages is not None, True)
