"""Loads a version for use in one's own program."""

from pathlib import Path
from typing import Any

from lmloom.api.registry import Registry, Version
from lmloom.api.scratch import scratch_workspace
from lmloom.base.remote_code import trusting
from lmloom.catalog import models, starts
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
    # An adapter may name its base as `registry:`, which must then mean this registry.
    params: dict[str, Any] = {"sources": {"none": {"path": "none"}}, "model": {"scratch": "tiny"}}
    params |= {"registry": opened.location, "registry_s3": vars(opened.s3)}
    root = opened.workspace.project
    with environment.of(root), trusting(trusted), scratch_workspace(root, params) as workspace:
        folder = starts.whole(models.local_copy(*opened.find(version), workspace) / "model", workspace)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    return AutoModelForCausalLM.from_pretrained(folder, **options), tokenizer
