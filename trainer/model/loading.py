"""Reads models from files, without copying their weights into a process's own memory."""

import copy
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmloom.base import remote_code
from lmloom.base.errors import LmloomError, UserError, first_line
from lmloom.trainer.launch.devices import is_out_of_memory, trim_heap
from lmloom.trainer.model import offloading, pages, weight_files

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WHOLE_MODEL = "Use a whole model that AutoModelForCausalLM loads, such as distilbert/distilgpt2."
# What DDP and torch.compile put into the names of a model's weights.
_WRAPPERS = (r"^module\.", r"_orig_mod\.")


def load_config(folder: Path) -> Any:
    what = f"{folder} does not load as a causal language model"
    with explaining(what, _WHOLE_MODEL):
        values, _ = PreTrainedConfig.get_config_dict(folder)
        is_known = values.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if values.get("auto_map") and not (is_known or remote_code.is_trusted()):
            raise UserError(f"{what}: it comes with Python code of its own. {remote_code.FIX}")
        return AutoConfig.from_pretrained(folder, trust_remote_code=remote_code.is_trusted())


def new_config(architecture: dict[str, Any]) -> Any:
    with explaining("model.config does not describe a model", "Give the config.json of a transformers model."):
        if architecture["model_type"] not in CONFIG_MAPPING:
            raise ValueError(f"transformers knows no model_type `{architecture['model_type']}`")
        return CONFIG_MAPPING[architecture["model_type"]].from_dict({**architecture, "dtype": None})


def load_pretrained(folder: Path, config: Any = None, dtype: Any = "auto", scratch: Path | None = None) -> Any:
    """Loads a whole model. With `auto` the weights keep the files' own type, and are views of the mapped files.

    Accelerate loads a large model. Weights that must be converted, such as experts, are mapped from files in `scratch`.
    """
    weight_files.check_folder(folder, "The model does not load")
    config = config or load_config(folder)
    config.dtype = None  # Or `auto` would believe the config, and round weights that are stored wider.
    method = weight_files.quantization_of(config.to_dict())
    if is_packed := method in weight_files.UNPACKED_ON_LOADING:
        # Packed, these weights take no gradient, and transformers fetches their kernels from the Hub.
        config.quantization_config = {**config.quantization_config, "dequantize": True}
    room = scratch_for(folder, dtype, scratch or Path(tempfile.gettempdir()))
    is_pickled = any(each.suffix != ".safetensors" for each in weight_files.weight_files(folder))
    disk = None if is_pickled or (method and not is_packed) else room  # Accelerate would copy those, or refuse them.
    with (
        explaining(f"{folder} does not load as a causal language model", _WHOLE_MODEL),
        _merged(folder) as source,
        pages.spilling(room),
        _left_on(disk, config) as places,
    ):
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            key_mapping=dict.fromkeys(_WRAPPERS, ""),
            config=config,
            dtype="auto" if room else dtype,
            trust_remote_code=remote_code.is_trusted(),
            weights_only=True,
            use_kernels=False,  # Or transformers fetches code from the Hub, and undoes our own quicker layers.
            output_loading_info=True,
            **places,
        )
        if places:
            offloading.map_back(model)
    require_every_weight(report["missing_keys"], folder, "Use a complete causal language model.")
    if room and dtype != "auto":  # Only now, since transformers would keep every page that it has read.
        pages.cast(model, dtype, room)
    # Saving undoes each renaming that is listed here.
    conversions = [] if is_packed else getattr(model, "_weight_conversions", [])
    model._weight_conversions = [each for each in conversions if each.source_patterns[0] not in _WRAPPERS]
    return model


def scratch_for(folder: Path, dtype: Any, scratch: Path) -> Path | None:
    """Returns `scratch` if the model in `folder` should spill its weights there."""
    size = sum(path.stat().st_size for path in weight_files.weight_files(folder))
    return pages.spill_folder(scratch, size * (2 if dtype == torch.float32 else 1))


def keep_stored_head(model: Any) -> None:
    """Corrects a config that says `tie_word_embeddings` of an output layer which differs from the embeddings.

    transformers loads such a model untied, and then ties it when it is resized, which throws the output layer away.
    """
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False


def stops_of(model: Any) -> list[int]:
    given = model.generation_config.eos_token_id
    return given if isinstance(given, list) else [] if given is None else [given]


def unload(model: torch.nn.Module) -> None:
    """Gives the weights' memory back now, whatever still refers to the model."""
    model.to("meta")
    torch.cuda.empty_cache()
    trim_heap()


def _left_on(disk: Path | None, config: Any) -> AbstractContextManager[dict[str, Any]]:
    if disk is None:
        return nullcontext({})
    return offloading.to_disk(skeleton(copy.deepcopy(config)), disk)


@contextmanager
def _merged(folder: Path) -> Iterator[Path]:
    """The folder without an adapter that was saved beside the merged weights, which transformers would apply again."""
    if not (folder / weight_files.ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path.resolve())
        yield Path(links)


def save_pretrained(model: Any, folder: Path) -> None:
    """A large model is of no further use afterwards."""
    # Our models have no wrapper. To look for it, transformers imports DeepSpeed, which is slow and prints.
    with patch("transformers.modeling_utils.unwrap_model", lambda model, **_: model, create=True):
        if pages.size_of(model) > pages.LARGE_MODEL:
            offloading.save_in_shards(model, folder)
        else:
            model.save_pretrained(folder)


def require_every_weight(missing_keys: Iterable[str], place: object, fix: str) -> None:
    if missing := sorted(missing_keys):
        raise UserError(
            f"{place} has no weights for {missing[0]} ({len(missing)} missing in all), so they would be random. {fix}"
        )


def from_config(config: Any) -> Any:
    with explaining("The model cannot be built from its config", "Give the config of a causal language model."):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=remote_code.is_trusted())


def skeleton(config: Any) -> Any:
    """The model's layers without any weights."""
    with torch.device("meta"):
        return from_config(config)


@contextmanager
def explaining(what: str, fix: str) -> Iterator[None]:
    """Turns a library's complaint about a file into a UserError. Faults of memory or disk pass through."""
    try:
        yield
    except LmloomError:
        raise
    except Exception as error:  # Each file format and architecture raises its own kind.
        if is_out_of_memory(error) or getattr(error, "errno", None):
            raise
        cause = first_line(error)
        if isinstance(error, pickle.UnpicklingError):
            cause, fix = (
                "its weights hold pickled objects, which could run code.",
                "Save a file that holds only the tensors.",
            )
        raise UserError(f"{what}: {cause} {fix}") from error
