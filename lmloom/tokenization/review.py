"""Tells the user what tokenizing has lost, and stops a run that has lost too much."""

from pathlib import Path

from lmloom.base.errors import UserError
from lmloom.base.events import Events
from lmloom.params.schema import TokenizeSettings
from lmloom.tokenization.encoder import Encoder
from lmloom.tokenization.omissions import PARTS
from lmloom.tokenization.writing import DROPPED, Totals

_UNKNOWN_SHARE = 0.01


def review_losses(totals: Totals, settings: TokenizeSettings, encoder: Encoder, folder: Path, events: Events) -> None:
    """Reports the conversations that were cut, and the records that were dropped."""
    train, dropped = totals.counts["train"], totals.in_all("dropped")
    example = f" The first dropped is {totals.first_drop}.{events.listed_in(folder / DROPPED)}" if dropped else ""
    fix = _fix(totals, settings)
    if not train["documents"]:
        message = f"Every train record was dropped. {fix}"
        raise UserError(message + example, public=message)
    lost = train["lost_target_tokens"] / (train["lost_target_tokens"] + train["target_tokens"])
    cut = f"{train['cut']:,} train conversations were cut to {encoder.chat_limit} tokens and " if train["cut"] else ""
    message = f"{cut}{train['dropped']:,} records dropped, which loses {lost:.1%} of the target tokens."
    if lost > settings.max_lost:
        message += f" {fix} You can also filter those records out, or allow the loss with tokenize.max_lost."
        events.refuse(message + example, public=message)
    elif lost or dropped:
        message += f" {fix}" if totals.omitted else ""
        events.warn(message + example, public=message if example else None)


def _fix(totals: Totals, settings: TokenizeSettings) -> str:
    """Names each cause of the losses, with its cure."""
    fixes = []
    if totals.counts["train"]["cut"] or totals.in_all("too_long"):
        fixes.append("Raise model.max_length.")
    if totals.omitted:
        kinds = ", ".join(f"{kind} ({count:,} conversations)" for kind, count in totals.omitted.most_common())
        parts = [PARTS.get(kind) for kind in totals.omitted]
        # The built-in templates show everything but a separate field of reasoning.
        other = "a Jinja file that shows them, such as Qwen3's" if "reasoning" in parts else "chatml or plain"
        fixes.append(f"The chat template leaves out {kinds}. To keep them, set tokenize.template to {other}.")
        if all(parts):
            names = ", ".join(sorted({*settings.may_omit, *map(str, parts)}))
            fixes.append(f"To train without them, set tokenize.may_omit to [{names}].")
    return " ".join(fixes) or "Set tokenize.template to plain."


def review_tokenizer(totals: Totals, settings: TokenizeSettings, encoder: Encoder, events: Events) -> None:
    """Reports a template that ends no answer, and a vocabulary that lacks the data's characters."""
    # With no weight on prompts, EOS is all that such a model learns to write after an answer.
    if totals.in_all("dialogues") and settings.prompt_weight and not encoder.chat().probed.stop:
        events.refuse(
            "tokenize.template: no token ends an answer in this template, so with tokenize.prompt_weight the model "
            "would learn to write the next turn too. Write {{ eos_token }} after each answer, or use `chatml`."
        )
    train = totals.counts["train"]
    if (share := train["unknown_tokens"] / train["tokens"]) > min(_UNKNOWN_SHARE, settings.max_lost):
        message = (
            f"{share:.1%} of the train tokens are the tokenizer's unknown token, so their text is lost. Use a "
            "tokenizer that knows this data's script, or `tokenize.tokenizer: train`"
        )
        if share > settings.max_lost:
            events.refuse(f"{message}, or allow the loss with tokenize.max_lost.")
        else:
            events.warn(f"{message}.")
