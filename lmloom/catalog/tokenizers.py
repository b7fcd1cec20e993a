"""Pins what `tokenize` names, and later makes the run's tokenizer from that."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.workspace import Workspace
from lmloom.catalog.loading import fetch
from lmloom.catalog.models import Catalog
from lmloom.data.pins import pin_named, unchanged
from lmloom.params.schema import TokenizeSettings
from lmloom.stored.pins import TokenizerPins

_TEMPLATES = ("auto", "plain", "chatml")
_KEY = "tokenize.tokenizer"


def pin_tokenizer(settings: TokenizeSettings, catalog: Catalog) -> TokenizerPins:
    reference, workspace = settings.tokenizer, catalog.workspace
    pinned = TokenizerPins(template=_template(settings.template, workspace))
    if reference in (None, "train"):
        return pinned
    if workspace.resolve(reference).is_file() or reference.endswith((".json", ".txt")):
        pinned["file"] = pin_named(_KEY, reference, workspace)
        merges = settings.merges or str(Path(reference).with_name("merges.txt"))
        if settings.merges or workspace.resolve(merges).is_file():
            pinned["merges"] = pin_named("tokenize.merges", merges, workspace)
    elif settings.merges:
        raise UserError(f"tokenize.merges: this goes with a vocab.json, and {_KEY} names no file. Remove it.")
    else:
        pinned["model"] = catalog.pin(reference, _KEY, tokenizer_only=True)
    return pinned


def _template(setting: str, workspace: Workspace) -> str:
    """A name, or the file's own text."""
    if setting in _TEMPLATES:
        return setting
    path = workspace.resolve(setting)
    if "{%" in setting or not path.is_file():
        hint = "Save it as a file." if "{%" in setting else did_you_mean(setting, _TEMPLATES)
        raise UserError(f"tokenize.template: `{setting[:60]}` is neither a template's name nor a file. {hint}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"tokenize.template: {setting} is not UTF-8. Save it as UTF-8.") from None
    if "messages" not in text or text.lstrip().startswith('{"') or text.startswith("{\n"):
        raise UserError(f"tokenize.template: {setting} is not a Jinja template that goes through `messages`.")
    return text


def starting_tokenizer(
    settings: TokenizeSettings,
    pinned: TokenizerPins,
    base: Path | None,
    catalog: Catalog,
    train: Callable[[], Iterable[Any]],
) -> Any:
    """The tokenizer before tokens and a template are added. `train` gives the records to train a new one on."""
    from lmloom.tokenization.tokenizer import load_tokenizer, tokenizer_from_files, train_tokenizer

    if "file" in pinned:
        merges = unchanged(pinned["merges"], catalog.workspace) if "merges" in pinned else None
        return tokenizer_from_files(unchanged(pinned["file"], catalog.workspace), merges)
    if "model" in pinned:
        return load_tokenizer(fetch(pinned["model"], catalog, _KEY, weights=False), _KEY)
    return train_tokenizer(train(), settings) if settings.tokenizer or base is None else load_tokenizer(base)
