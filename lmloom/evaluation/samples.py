"""What a model writes for a few prompts: the samples of the report."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_value
from lmloom.base.workspace import Workspace
from lmloom.catalog.models import length_limit
from lmloom.data.records import BadRecord, Record, read_file, record_files, row_groups
from lmloom.stored.stages import STAGE_VERSIONS
from lmloom.trainer.settings import SampleSettings

FORMAT_VERSION = 1
_FILE = "samples.json"
_COUNT, _WORDS, _CHARACTERS = 3, 8, 300


class Prompt(NamedTuple):
    text: str
    as_chat: bool
    """If the model can chat."""
    is_record: bool


def prompts_for(settings: SampleSettings, workspace: Workspace) -> list[Prompt]:
    """The user's own, or else the openings of a few test records, from each source in turn."""
    if settings.prompts:
        return [Prompt(text, not settings.raw, False) for text in settings.prompts]
    files = (path for path in record_files(workspace.artifacts / "records" / "test") if row_groups(path))
    by_file = [list(islice(_openings(read_file(path, 0)), _COUNT)) for path in islice(files, 20)]
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_file))), _COUNT))


def draw(folder: Path, prompts: list[Prompt], settings: SampleSettings) -> list[str | None]:
    """None for a prompt that the model cannot read."""
    from lmloom.tokenization.encoder import Encoder
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.inference.sample import sampling

    tokenizer, limit, texts = load_tokenizer(folder), length_limit(folder) or 1 << 30, list[str | None]()
    encoder = Encoder(tokenizer)
    with sampling(folder) as sample:
        for prompt in prompts:
            # A base without a template gets a record's question as `plain`, as it does when it is scored.
            as_chat = prompt.as_chat and (prompt.is_record or bool(tokenizer.chat_template))
            try:
                ids = encoder.prompt_ids(prompt.text, as_chat=as_chat)
            except BadRecord:
                ids = []
            count = min(settings.max_new_tokens, limit - len(ids)) if ids else 0
            limits = {"top_k": settings.top_k, "top_p": settings.top_p}
            new = sample(ids, count, settings.temperature, 0, **limits) if count > 0 else []
            texts.append(tokenizer.decode(new, skip_special_tokens=True) if new else None)
    return texts


def draw_once(
    identity: Any, find: Callable[[], Path], prompts: list[Prompt], settings: SampleSettings, workspace: Workspace
) -> list[str | None]:
    key = hash_value([identity, prompts, vars(settings), STAGE_VERSIONS["evaluate"]])
    path = workspace.cached("scores", f"{key[:32]}.json")
    with suppress(OSError, UserError):  # A damaged file counts as missing.
        return atomic.read_json(path)
    atomic.write_json(path, texts := draw(find(), prompts, settings))
    return texts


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
