"""Continues prompts: with an exported model, or with one that is being trained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from lmloom.trainer import pulse
from lmloom.trainer.job import Job
from lmloom.trainer.loading import load_pretrained
from lmloom.trainer.shards import Tokens
from lmloom.trainer.strategies import Strategy


def sample(folder: Path, prompt_ids: list[int], max_new_tokens: int, temperature: float, seed: int) -> list[int]:
    """The new tokens. A temperature of 0 always takes the likeliest one."""
    gpu = torch.cuda.is_available()
    model = load_pretrained(folder, dtype="auto" if gpu else torch.float32).to("cuda" if gpu else "cpu")
    torch.manual_seed(seed)
    output = model.generate(**_options(prompt_ids, model.device, max_new_tokens, temperature))
    return output[0, len(prompt_ids) :].tolist()


def samples_of(strategy: Strategy, job: Job, tokens: Tokens) -> Iterator[dict[str, str]]:
    """Every rank draws the same samples in step, since each forward pass may gather weights from all."""
    settings, world = job.train.samples, strategy.world
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tokens.tokenizer_folder / "tokenizer.json"))
    for prompt, ids in zip(settings.prompts, job.prompt_ids, strict=True):
        count = min(settings.max_new_tokens, tokens.max_length - len(ids))
        options = _options(ids, world.device, count, settings.temperature, top_k=settings.top_k, top_p=settings.top_p)
        torch.manual_seed(job.start.seed)  # The same draws each time, so that samples differ by what was learnt.
        with torch.no_grad():
            output = strategy.run(
                generate=True,
                eos_token_id=tokens.stop_ids,
                pad_token_id=tokens.stop_ids[0],
                synced_gpus=strategy.is_sharded and world.size > 1,
                **options,
            )
        pulse.beat()
        yield {"prompt": prompt, "text": tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)}


def _options(ids: list[int], device: torch.device, count: int, temperature: float, **limits: float) -> dict[str, Any]:
    inputs = torch.tensor([ids], device=device)
    drawing = {"do_sample": True, "temperature": temperature, **limits} if temperature else {"do_sample": False}
    return {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "max_new_tokens": count, **drawing}
