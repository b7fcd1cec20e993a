"""A conversation with a model, which keeps as much of its history as the model can read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmloom.api.calls import in_project
from lmloom.api.models import find_model, opening
from lmloom.base.events import Say
from lmloom.data.records import Message
from lmloom.evaluation.samples import SamplePrompt, Writer
from lmloom.trainer.settings import SampleSettings


class Conversation:
    """Without `is_chat`, each text is continued on its own, and there is no history."""

    def __init__(self, writer: Writer, start: list[Message], settings: SampleSettings, seed: int) -> None:
        self._writer, self._settings, self._seed = writer, settings, seed
        self.start, self.history = start, list[Message]()
        self.is_chat = writer.can_chat and not settings.raw

    def reply(self, text: str, show: Say, note: Say) -> None:
        """`show` gets the reply piece by piece, and `note` what the user should know. An error changes no history."""
        writer, history = self._writer, self.history
        room = writer.limit - min(self._settings.max_new_tokens, writer.limit // 4)
        while history and len(writer.ids_of(text, [*self.start, *history])) > room:
            history = history[2:]
        reply = writer.write(
            SamplePrompt(text, self.is_chat), self._settings, self._seed, [*self.start, *history], show
        )
        show("\n")
        if dropped := (len(self.history) - len(history)) // 2:
            oldest = f"{dropped} oldest exchanges" if dropped > 1 else "oldest exchange"
            note(f"The model reads {writer.limit:,} tokens at once, so it no longer sees the {oldest}.")
        if self.is_chat:
            self.history = [*history, {"role": "user", "content": text}, {"role": "assistant", "content": reply.text}]
            if reply.cut_off:
                note(f"The reply is {reply.cut_off}.")


@contextmanager
def conversation(
    model: str, system: str | None, settings: SampleSettings, seed: int, *, trust_remote_code: bool = False
) -> Iterator[Conversation]:
    """Loads the model once, for the whole block."""
    with in_project(Path(), trust_remote_code) as workspace:
        folder, trained = find_model(model, workspace)
        with Writer(folder) as writer:
            start = opening(system, trained, writer, raw=settings.raw)
            writer.load()
            yield Conversation(writer, start, settings, seed)
