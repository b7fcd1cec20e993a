"""Uses a model: `lmloom generate`, and loading a version in one's own program."""

from pathlib import Path
from typing import Any

from lmloom.api.calls import in_project
from lmloom.api.registry import Registry, Version
from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.catalog.models import Catalog
from lmloom.catalog.prompting import Prompting, prompting_of
from lmloom.data.records import Message
from lmloom.evaluation.samples import SamplePrompt, Writer
from lmloom.flows.dvc.revisions import local_model
from lmloom.params.validate import as_option, validate
from lmloom.trainer.settings import SampleSettings

LONG_REPLY = 256
"""The default of `max_new_tokens` in a chat and for a file."""


def generate(
    model: str | Path,
    prompt: str,
    *,
    system: str | None = None,
    max_new_tokens: int = 80,
    temperature: float = 0.7,
    seed: int = 0,
    raw: bool = False,
    project: str | Path = ".",
    trust_remote_code: bool = False,
) -> str:
    """Returns the model's reply. With `raw`, or without a chat template, returns the prompt with its continuation.

    `system` replaces the system prompt that the model was trained with, and `system=""` gives none.
    """
    settings = sampling_options(max_new_tokens, temperature)
    with in_project(project, trust_remote_code) as workspace:
        folder, trained = find_model(model, workspace)
        with Writer(folder) as writer:
            before = opening(system, trained, writer, raw=raw)
            sample = writer.write(SamplePrompt(prompt, as_chat=not raw), settings, seed, before)
    return sample.text if sample.is_reply else prompt + sample.text


def find_model(model: str | Path, workspace: Workspace) -> tuple[Path, Prompting]:
    """The folder that a MODEL names, and how that model was asked in training."""
    catalog, reference = Catalog(workspace), local_model(str(model), workspace)
    return catalog.folder_of(reference), prompting_of(reference, catalog)


def sampling_options(max_new_tokens: int = LONG_REPLY, temperature: float = 0.7, raw: bool = False) -> SampleSettings:
    options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "raw": raw}
    return validate(SampleSettings, options, name=as_option)


def opening(system: str | None, trained: Prompting, writer: Writer, *, raw: bool = False) -> list[Message]:
    """The system turn, if there is one: the user's, or else the one that the model was trained with."""
    if raw or not writer.can_chat:
        if system:
            cause = "--raw continues a text" if raw else "This model has no chat template"
            raise UserError(
                f"--system: {cause}, so a system prompt cannot be used. Put the instructions into the prompt itself."
            )
        return []
    text = trained.system if system is None else system
    if text and text.encode(errors="ignore").decode() != text:
        raise UserError("--system is not UTF-8. Set your terminal to UTF-8, or type the text again.")
    return [{"role": "system", "content": text}] if text and text.strip() else []


def load(
    version: Version = None, *, project: str | Path = ".", registry: str | Path | None = None, **options: Any
) -> tuple[Any, Any]:
    """Returns a version's model and tokenizer, as transformers loads them. The default is the version in production.

    `options` go to `from_pretrained`.
    """
    opened = Registry(project, registry)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from lmloom.trainer.model.loading import DTYPES

    trusted = options.setdefault("trust_remote_code", False)
    if options.get("dtype") in DTYPES:  # As params.yaml spells it.
        options["dtype"] = DTYPES[options["dtype"]]
    catalog = Catalog(opened.workspace, opened.store)  # An adapter's base may be a version of this very registry.
    with in_project(project, trusted):
        folder = catalog.whole(catalog.local_copy(*opened.find(version)) / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    return AutoModelForCausalLM.from_pretrained(folder, **options), tokenizer
