"""Continues prompts: with an exported model, or with one that is being trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    InfNanRemoveLogitsProcessor,
    LogitsProcessorList,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.streamers import BaseStreamer

from lmloom.stored.checkpoints import Sample
from lmloom.trainer.data.shards import Tokens
from lmloom.trainer.inference.placing import has_room_for, placed
from lmloom.trainer.launch import devices, heartbeat
from lmloom.trainer.launch.world import local_device
from lmloom.trainer.model.loading import load_pretrained, stops_of
from lmloom.trainer.settings import SampleSettings
from lmloom.trainer.strategies import Strategy

Watch = Callable[[list[int]], object]
"""Gets all the new tokens so far, after each one."""


class Sampler:
    def __init__(self, model: Any) -> None:
        self.model, self.stops = model, stops_of(model)

    def __call__(
        self, ids: list[int], count: int, temperature: float, seed: int, watch: Watch | None = None, **limits: float
    ) -> list[int]:
        """Gives a prompt's new tokens. A temperature of 0 always takes the likeliest one."""
        torch.manual_seed(seed)
        options = _options(ids, self.model.device, count, temperature, **limits)
        streaming = {"streamer": _Streamer(len(ids), watch), "num_beams": 1} if watch else {}
        return self.model.generate(**options, **streaming)[0, len(ids) :].tolist()


class Draws:
    """Draws the next tokens of a batch. Each row has its own random numbers, the same that `Sampler` would give it."""

    def __init__(self, settings: SampleSettings, seed: int) -> None:
        self._seed, self._is_greedy, self._generators = seed, not settings.temperature, list[torch.Generator]()
        self._warp = LogitsProcessorList([InfNanRemoveLogitsProcessor()])
        if settings.temperature:
            self._warp += [TemperatureLogitsWarper(float(settings.temperature))]
            self._warp += [TopKLogitsWarper(settings.top_k)] if settings.top_k else []
            self._warp += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []

    def __call__(self, ids: Any, logits: Any) -> Tensor:
        logits = self._warp(ids, logits)
        if self._is_greedy:
            return logits
        self._generators = self._generators or [torch.Generator(ids.device).manual_seed(self._seed) for _ in ids]
        rows = zip(logits.softmax(1), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(chances, 1, generator=own) for chances, own in rows])
        return torch.zeros_like(logits).scatter(1, drawn, 1)


class _Streamer(BaseStreamer):
    def __init__(self, prompt_length: int, watch: Watch) -> None:
        self._prompt_length, self._watch, self._ids = prompt_length, watch, list[int]()

    def put(self, value: torch.Tensor) -> None:
        self._ids += value.flatten().tolist()
        self._watch(self._ids[self._prompt_length :])

    def end(self) -> None:
        pass


@contextmanager
def sampling(folder: Path) -> Iterator[Sampler]:
    """Holds the folder's model for the block: on a free GPU, or else on the CPU."""
    with nullcontext(str(local_device())) if heartbeat.is_rank() else devices.free_device() as name:
        model, device = load_pretrained(folder), torch.device(name)
        is_widened = device.type == "cpu" and has_room_for(model, device, torch.float32)
        with placed(model, device, torch.float32 if is_widened else model.dtype):
            yield Sampler(model)


def samples_of(strategy: Strategy, tokens: Tokens, step: int) -> Iterator[Sample]:
    """Continues the job's prompts. Every rank draws the same samples, since a forward pass may gather from all."""
    job, settings, world = strategy.job, strategy.settings.samples, strategy.world
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tokens.tokenizer_folder / "tokenizer.json"))
    stops: Any = {"eos_token_id": tokens.stop_ids, "pad_token_id": tokens.stop_ids[0]}
    for prompt, ids in zip(settings.prompts, job.prompt_ids, strict=True):
        count = min(settings.max_new_tokens, tokens.max_length - len(ids))
        options = _options(ids, world.device, count, settings.temperature, top_k=settings.top_k, top_p=settings.top_p)
        torch.manual_seed(job.start.seed)  # The same draws each time, so that samples differ by what was learnt.
        with torch.no_grad():
            output = strategy.run(**stops, **options, synced_gpus=strategy.is_sharded and world.size > 1)
        heartbeat.beat()
        yield Sample(step=step, prompt=prompt, text=tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True))


def _options(ids: list[int], device: torch.device, count: int, temperature: float, **limits: float) -> dict[str, Any]:
    inputs = torch.tensor([ids], device=device)
    drawing = {"do_sample": True, "temperature": temperature, **limits} if temperature else {"do_sample": False}
    # A wrecked model's logits overflow, and drawing from those is an error.
    drawing["remove_invalid_values"] = True
    return {"input_ids": inputs, "attention_mask": torch.ones_like(inputs), "max_new_tokens": count, **drawing}
