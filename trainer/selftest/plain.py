"""What lmloom is held against: plain transformers, and its Trainer. They share only the rows with lmloom."""

import os
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor

from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.shards import Shard, Tokens
from lmloom.trainer.job import Job
from lmloom.trainer.launch.world import local_device
from lmloom.trainer.model.building import trainable
from lmloom.trainer.model.loading import DTYPES
from lmloom.trainer.model.quantizing import import_bitsandbytes
from lmloom.trainer.selftest.runs import TrainingResult, as_new
from lmloom.trainer.strategies.strategy import resolve_precision

_NO_TARGET = -100
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def steps_of(job: Job) -> list[list[np.ndarray]]:
    """Each step's rows."""
    order = order_of(Tokens.open(job.tokens), job.train, job.start.seed, packed=True)
    return [order.rows(step + 1) for step in range(job.train.max_steps or 0)]


def reference(job: Job, skipped: Sequence[int]) -> TrainingResult:
    """Trains in fp32 on one document at a time, with the model's own loss. The `skipped` steps update nothing."""
    as_new()
    settings, shards = job.train, Tokens.open(job.tokens).split("train")
    model = _load(job, torch.float32, attn_implementation="eager").train()
    weights = trainable(model.get_base_model() if job.start.adapter else model)
    optimizer = torch.optim.AdamW(weights.values(), settings.learning_rate or 0, weight_decay=0)
    losses, norms = list[float](), list[float | None]()
    for step, rows in enumerate(steps_of(job)):
        documents = [_example(shards, [piece]) for piece in np.concatenate(rows)]
        counts = [int((each["labels"] != _NO_TARGET).sum()) for each in documents]
        losses.append(0.0)
        for document, count in zip(documents, counts, strict=True):
            loss = _loss(model, document) * count / sum(counts)
            loss.backward()
            losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), settings.max_grad_norm).item())
        if step not in skipped:
            optimizer.step()
        optimizer.zero_grad()
    return TrainingResult(
        losses, norms, {name: optimizer.state[each]["exp_avg"].cpu() for name, each in weights.items()}
    )


@torch.no_grad()
def scores(folder: Path, shard: Shard) -> list[float]:
    """Each document's mean loss under the model in this folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=local_device())
    pieces = ({"shard": 0, "start": start, "length": end - start} for start, end in pairwise(shard.bounds))
    return [_loss(model, _example([shard], [piece])).item() for piece in pieces]


def with_the_trainer(job: Job, micro_batch_size: int, *, compiled: bool) -> dict[int, float]:
    """Trains with the Trainer at its quickest, and returns when each step ended.

    Each of lmloom's packed rows is one sequence to it. So it has no padding, and need not keep documents apart.
    """
    as_new()
    settings, tokens, is_gpu = job.train, Tokens.open(job.tokens), torch.cuda.is_available()
    shards, precision, ends = tokens.split("train"), resolve_precision(settings.precision), dict[int, float]()
    rows = [_example(shards, row, tokens.max_length) for step in steps_of(job) for row in step]
    fused = {} if job.start.adapter else {"activation_function": "gelu_pytorch_tanh"}
    model = _load(job, DTYPES[precision] if job.start.adapter else torch.float32, **fused)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *others: Any, **named: Any) -> None:
            if is_gpu:
                torch.cuda.synchronize()
            ends[state.global_step] = time.perf_counter()

    with patch.dict(os.environ):
        for name in _OF_A_RANK:  # Or it would wait for other ranks.
            os.environ.pop(name, None)
        arguments = transformers.TrainingArguments(
            str(job.output),
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=settings.global_batch_size // micro_batch_size,
            max_steps=settings.max_steps,
            learning_rate=settings.learning_rate,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            torch_compile=compiled,
            use_cpu=not is_gpu,
            remove_unused_columns=False,
            logging_nan_inf_filter=False,  # It would wait for the GPU after each micro-batch.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return ends


def _load(job: Job, dtype: torch.dtype, **options: Any) -> Any:
    start = job.start
    if start.model.quantize:
        import_bitsandbytes()
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        bits = nf4 if start.model.quantize == "4bit" else {"load_in_8bit": True}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**bits)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        start.base_folder, dtype=dtype, device_map=local_device(), use_cache=False, **options
    )
    if start.adapter:
        from peft import PeftModel

        return PeftModel.from_pretrained(model, start.adapter, is_trainable=True)
    return model


def _loss(model: Any, example: dict[str, Tensor]) -> Tensor:
    return model(**{name: ids[None].to(model.device) for name, ids in example.items()}).loss


def _example(shards: Sequence[Shard], pieces: Any, length: int = 0) -> dict[str, Tensor]:
    """The pieces end to end, filled up to this length."""
    places = [(shards[piece["shard"]], slice(piece["start"], piece["start"] + piece["length"])) for piece in pieces]
    arrays = (np.concatenate([getattr(shard, name)[at] for shard, at in places]) for name in ("tokens", "mask"))
    ids, mask = (torch.from_numpy(np.pad(each, (0, max(0, length - len(each)))).astype(int)) for each in arrays)
    mask[0] = 0  # Nothing predicts the first token.
    return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, _NO_TARGET)}
