"""Loads or creates the model, and adds LoRA."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config
from transformers.pytorch_utils import Conv1D

from lmloom.base.errors import UserError, did_you_mean, first_line
from lmloom.trainer.settings import SCRATCH_SIZES, Job, LoraSettings
from lmloom.trainer.shards import Tokens
from lmloom.trainer.vocabulary import fit_vocabulary


def load_pretrained(folder: Path, dropout: float | None = None, dtype: Any = torch.float32) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=_with_dropout(config, dropout),
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each file format and architecture raises its own kind.
        raise UserError(
            f"{folder} does not load as a causal language model: {first_line(error)} "
            "Use a whole model that AutoModelForCausalLM loads, such as distilbert/distilgpt2."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{folder} has no weights for {missing[0]} ({len(missing)} missing in all), so they would be "
            "random. Use a complete causal language model."
        )
    return model


def build(job: Job, tokens: Tokens, *, for_export: bool = False) -> tuple[Any, Any]:
    """The model in fp32, the same on every rank, and PEFT's handle on it if it has an adapter.

    An export keeps the base's own dropout rates in its config.
    """
    torch.manual_seed(job.seed)
    dropout = None if for_export else job.model.dropout
    if job.base_folder is not None:
        model = load_pretrained(job.base_folder, dropout)
    else:
        model = AutoModelForCausalLM.from_config(_with_dropout(_scratch_config(job, tokens), dropout))
    new_ids = fit_vocabulary(model, tokens)
    return model, _add_lora(model, job.model.lora, new_ids) if job.model.lora else None


def _scratch_config(job: Job, tokens: Tokens) -> Any:
    layers, heads, width = SCRATCH_SIZES[str(job.model.scratch)]
    return GPT2Config(
        vocab_size=tokens.vocab_size,
        n_positions=tokens.max_length,
        n_layer=layers,
        n_head=heads,
        n_embd=width,
        bos_token_id=tokens.stop_ids[0],
        eos_token_id=tokens.stop_ids[0],
    )


def _with_dropout(config: Any, rate: float | None) -> Any:
    if rate is not None:
        text = config.get_text_config()
        for name, value in text.to_dict().items():
            if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float):
                setattr(text, name, rate)
    return config


def adaptable_layers(model: Any, lora: LoraSettings) -> dict[str, Any]:
    """The inner linear layers. Raises if a target module is none of them."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    for wanted in lora.target_modules or ():
        if not any(name == wanted or name.endswith(f".{wanted}") for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise UserError(
                f"model.lora.target_modules: no inner layer is named `{wanted}`. {did_you_mean(wanted, known)}"
            )
    return layers


def skeleton(folder: Path) -> Any:
    """The model's layers without any weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))


def _add_lora(model: Any, lora: LoraSettings, new_ids: list[int]) -> Any:
    """Changes `model` in place. The embeddings of new tokens are trained beside the adapter."""
    from peft import LoraConfig, get_peft_model

    head, layers = model.get_output_embeddings(), adaptable_layers(model, lora)
    embedding = model.get_input_embeddings()
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    new_rows = {name: new_ids for name, module in model.named_modules() if module in ends and new_ids}
    config = LoraConfig(
        trainable_token_indices=new_rows or None,
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
    )
    return get_peft_model(model, config)


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assign(model: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """Sets every trainable weight."""
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            parameter.copy_(weights[name])
