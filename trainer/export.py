"""Writes `model/`, which plain transformers loads, and for LoRA `adapter/`, which PEFT loads."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig

from lmloom.base import atomic
from lmloom.trainer.model import assign, build
from lmloom.trainer.settings import Job
from lmloom.trainer.shards import Tokens


def export(job: Job, tokens: Tokens, weights: dict[str, torch.Tensor]) -> None:
    """Puts the weights into a fresh model, so that no strategy or fast path leaves a trace in the files."""
    model, adapter = build(job, tokens, for_export=True)
    assign(model, weights)
    with atomic.building(job.output / "adapter") as folder:
        if adapter is None:  # DVC warns at every run about an output that is empty.
            (folder / "README.md").write_text("This run trained every weight, so it has no adapter.\n")
        else:
            _save_adapter(job, adapter, folder)
            model = adapter.merge_and_unload()
    if job.base_folder is not None:
        model.to(AutoConfig.from_pretrained(job.base_folder).dtype or torch.float32)
    model.generation_config = _generation_config(model.generation_config, tokens.stop_ids)
    with atomic.building(job.output / "model") as folder:
        model.save_pretrained(folder)
        shutil.copytree(tokens.tokenizer_folder, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        _make_readable(folder)


def _save_adapter(job: Job, adapter: Any, folder: Path) -> None:
    """The same bytes on any machine: PEFT would write the base's local path, and a set in hash order."""
    adapter.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    config = atomic.read_json(folder / "adapter_config.json")
    config.update(
        base_model_name_or_path=job.model.base,
        revision=job.base_revision,
        target_modules=sorted(config["target_modules"]),
    )
    atomic.write_json(folder / "adapter_config.json", config)
    _make_readable(folder)


def _generation_config(base: Any, stop_ids: list[int]) -> Any:
    """The base's config, which now also stops at every token that ended a trained answer."""
    own = base.eos_token_id if isinstance(base.eos_token_id, list) else [base.eos_token_id]
    stops = list(dict.fromkeys(token for token in (*stop_ids, *own) if token is not None))
    values = {**base.to_diff_dict(), "eos_token_id": stops if len(stops) > 1 else stops[0]}
    values.setdefault("pad_token_id", stops[0])
    values.pop("_from_model_config", None)
    if any(name in values for name in ("temperature", "top_p", "top_k")):
        values.setdefault("do_sample", True)  # transformers loads a config without this, but will not save it.
    return GenerationConfig(**values)


def _make_readable(folder: Path) -> None:
    """safetensors writes for its owner alone, which locks out a model server that runs as another user."""
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)
