"""What a model writes for a prompt: the report's samples, and the output of `lmloom generate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Events, Say
from lmloom.base.plurals import plural
from lmloom.catalog.models import NO_LIMIT, length_limit
from lmloom.data.records import BadRecord, Message, Record, in_turn, read_file, record_files, row_groups
from lmloom.trainer.settings import SampleSettings

if TYPE_CHECKING:
    from lmloom.trainer.inference.sample import Sampler

FORMAT_VERSION = 1
_FILE = "samples.json"
_COUNT, _WORDS, _CHARACTERS = 3, 8, 300


class SamplePrompt(NamedTuple):
    text: str
    as_chat: bool
    """Whether it is a question, if the model can chat."""
    is_record: bool = False
    system: str | None = None
    """The system prompt that goes before it, if it is asked as a question."""


class GeneratedText(NamedTuple):
    text: str
    is_reply: bool
    """Otherwise it continues the prompt."""
    cut_off: str | None = None
    """If the model did not end the text itself: where it was cut off, in words."""


def prompts_for(settings: SampleSettings, test_records: Path, system: str | None) -> list[SamplePrompt]:
    """The user's prompts, or else the openings of a few test records, from each source in turn."""
    if settings.prompts:
        return [SamplePrompt(text, not settings.raw, system=system) for text in settings.prompts]
    files = (path for path in record_files(test_records) if row_groups(path))
    by_file = [list(islice(_openings(read_file(path, 0), system), _COUNT)) for path in islice(files, 20)]
    return list(islice(in_turn(by_file), _COUNT))


class Writer(ExitStack):
    """A model's folder as something to talk to. The weights load when first needed, and stay until the block ends."""

    def __init__(self, folder: Path) -> None:
        from lmloom.tokenization.encoder import Encoder
        from lmloom.tokenization.tokenizer import load_tokenizer

        super().__init__()
        self.folder, self.limit = folder, length_limit(folder) or NO_LIMIT
        self.tokenizer = load_tokenizer(folder)
        self.encoder, self.can_chat = Encoder(self.tokenizer), bool(self.tokenizer.chat_template)
        self._sample: Sampler | None = None

    def load(self) -> "Sampler":
        from lmloom.trainer.inference.sample import sampling

        self._sample = self._sample or self.enter_context(sampling(self.folder))
        return self._sample

    def ids_of(self, text: str, before: Sequence[Message] = (), *, as_chat: bool = True) -> list[int]:
        """Encodes the prompt after the turns `before`. With those, the result may be more than the model reads."""
        ids = self.encoder.prompt_ids(text, "PROMPT", as_chat=as_chat and not before, limit=self.limit)
        try:
            return self.encoder.asking([*before, {"role": "user", "content": text}], None) if before else ids
        except BadRecord as error:
            fix = ' If the model takes no system prompt, give --system "".' * (before[0]["role"] == "system")
            raise UserError(f"PROMPT: {str(error).rstrip('.')}.{fix}") from None

    def encode(self, prompt: SamplePrompt, before: Sequence[Message] = ()) -> tuple[list[int], bool]:
        """The prompt's tokens, and whether they ask for a reply. Raises `UserError` if the model cannot read them."""
        # A base without a template gets a record's question as `plain`, as it does when it is scored.
        as_chat = prompt.as_chat and (prompt.is_record or self.can_chat)
        if as_chat and prompt.system:
            before = [{"role": "system", "content": prompt.system}, *before]
        ids = self.ids_of(prompt.text, before, as_chat=as_chat)
        if len(ids) >= self.limit:
            raise UserError(
                f"PROMPT and the system prompt are {len(ids):,} tokens long, but the model reads only {self.limit:,} "
                "at once. Shorten the prompt or the system prompt."
            )
        return ids, as_chat

    def write(
        self,
        prompt: SamplePrompt,
        settings: SampleSettings,
        seed: int,
        before: Sequence[Message] = (),
        show: Say | None = None,
    ) -> GeneratedText:
        """Raises `UserError` if the model cannot read the prompt. `show` gets the text piece by piece."""
        ids, as_chat = self.encode(prompt, before)
        count, sample, shown = min(settings.max_new_tokens, self.limit - len(ids)), self.load(), 0

        def text_of(new: list[int], *, is_whole: bool = False) -> str:
            nonlocal shown
            new = [token for token in new if token not in sample.stops]  # A stop need not be special.
            text = self.text(new) if as_chat else self.continuation(ids, new)
            if show and (is_whole or not text.endswith("\ufffd")):  # A character can take several tokens.
                show(text[shown:])
                shown = len(text)
            return text

        limits = {"top_k": settings.top_k, "top_p": settings.top_p}
        new = sample(ids, count, settings.temperature, seed, text_of if show else None, **limits)
        cut_off = None if new[-1] in sample.stops else self.cut_off(count, settings)
        return GeneratedText(text_of(new, is_whole=True), as_chat, cut_off)

    def continuation(self, ids: list[int], new: list[int]) -> str:
        """Decoded alone, a continuation would lose its first space under some tokenizers."""
        return self.text(ids + new)[len(self.text(ids)) :]

    def cut_off(self, count: int, settings: SampleSettings) -> str:
        if count < settings.max_new_tokens:
            return f"cut off, since the model reads only {self.limit:,} tokens at once"
        return f"cut off after {plural(count, 'token')}. For more, raise --max-new-tokens"

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def draw(folder: Path, prompts: list[SamplePrompt], settings: SampleSettings, events: Events) -> list[str | None]:
    """What the model writes for each prompt, in batches. A prompt that the model cannot read gets None."""
    from lmloom.trainer.inference.answer import Batcher, Request
    from lmloom.trainer.inference.sample import Draws

    texts: list[str | None] = [None] * len(prompts)
    with Writer(folder) as writer:
        requests, is_reply = dict[int, Request](), dict[int, bool]()
        for at, prompt in enumerate(prompts):
            with suppress(UserError):
                ids, is_reply[at] = writer.encode(prompt)
                requests[at] = Request(ids, min(settings.max_new_tokens, writer.limit - len(ids)))
        batcher = Batcher(writer.load().model, writer.limit, "auto", events)
        for batch in batcher.replies(requests, lambda: Draws(settings, seed=0)):
            for at, (new, _) in batch.items():
                texts[at] = writer.text(new) if is_reply[at] else writer.continuation(requests[at].prompt, new)
    return texts


def save(folder: Path, prompts: list[SamplePrompt], by_model: dict[str, list[str | None]]) -> None:
    samples = [
        {"prompt": each.text, "is_record": each.is_record, **{name: texts[at] for name, texts in by_model.items()}}
        for at, each in enumerate(prompts)
    ]
    atomic.write_json(folder / _FILE, {"format_version": FORMAT_VERSION, "samples": samples})


def load(folder: Path) -> list[dict[str, Any]]:
    return atomic.read_json(folder / _FILE, FORMAT_VERSION)["samples"]


def _openings(records: list[Record], system: str | None) -> Iterator[SamplePrompt]:
    for record in records:
        if record.messages is None:
            text = " ".join((record.text or "").split()[:_WORDS])[: _CHARACTERS // 4]
        else:
            text = next((turn["content"] for turn in record.chat().messages if turn["role"] == "user"), "")
        if text and len(text) <= _CHARACTERS:
            yield SamplePrompt(text, record.messages is not None, True, system)
