"""Loads a version for use in one's own program."""

from pathlib import Path
from typing import Any

from lmloom.api.registry import Registry, Version
from lmloom.base.remote_code import trusting
from lmloom.catalog.loading import whole
from lmloom.catalog.models import Catalog
from lmloom.params import environment


def load(
    version: Version = None, *, project: str | Path = ".", registry: str | Path | None = None, **options: Any
) -> tuple[Any, Any]:
    """The model and its tokenizer: by default the project's, in production. `options` go to `from_pretrained`."""
    opened = Registry(project, registry)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from lmloom.trainer.model.loading import DTYPES

    trusted = options.setdefault("trust_remote_code", False)
    if options.get("dtype") in DTYPES:  # As params.yaml spells it.
        options["dtype"] = DTYPES[options["dtype"]]
    catalog = Catalog(opened.workspace, opened.store)  # An adapter's base may be a version of this very registry.
    with environment.of(opened.workspace.project), trusting(trusted):
        folder = whole(catalog.local_copy(*opened.find(version)) / "model", catalog)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    return AutoModelForCausalLM.from_pretrained(folder, **options), tokenizer
