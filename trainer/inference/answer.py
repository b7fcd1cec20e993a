"""Greedy answers to many prompts. Every rank calls this, and answers its share.

The answers are those of `generate(do_sample=False)` under the model's own generation config, one prompt at a time.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList

from lmloom.base.events import Events
from lmloom.trainer.inference.placing import Shrinking, placed
from lmloom.trainer.kernels import layers
from lmloom.trainer.launch import heartbeat
from lmloom.trainer.launch.devices import is_out_of_memory
from lmloom.trainer.launch.world import World
from lmloom.trainer.model.loading import DTYPES, load_pretrained, stops_of

_BATCH_TOKENS = 16_384  # Of prompts and answers, which bounds the cache.
_BATCH_ROWS = {"cpu": 64, "cuda": 256}
_STEP_TOKENS = {"cpu": 16, "cuda": 1024}  # A step takes as long as this many tokens of a prompt do.
_OPENING, _OPENING_ROWS = 16, 8  # Prompts go into one batch if enough of them share this many first tokens.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.05}  # Of the logits, relative. Rounding stays below, and a wrong mask far above.


class Request(NamedTuple):
    prompt: list[int]
    limit: int
    """The most new tokens."""


class Reply(NamedTuple):
    tokens: list[int]
    """Without the token that ended it."""
    has_stopped: bool


Chooser = Callable[[Tensor, Tensor], Tensor]
"""Gets a batch's tokens so far and its next logits. The highest of the values that it returns for a row wins."""


def answer(
    folder: Path, requests: list[Request], longest: int, precision: str, batch_size: int | str, events: Events
) -> list[Reply]:
    """Gives every rank all the replies, in the order of the requests. The model reads up to `longest` tokens."""
    world, model = World(), load_pretrained(folder)
    mine, replies = _order(requests)[world.rank :: world.size], dict[int, Reply]()
    with placed(model, world.device, DTYPES[precision]):
        for batch in Batcher(model, longest, batch_size, events).replies({at: requests[at] for at in mine}):
            replies |= batch
            events.emit("progress", f"answer {len(replies):,}/{len(mine):,}", done=len(replies), total=len(mine))
    shares = world.gather(replies)
    heartbeat.beat(heartbeat.UNWATCHED)
    return [reply for _, reply in sorted(pair for share in shares for pair in share.items())]


class Batcher:
    """Answers with a loaded model, in the quickest way that changes none of that model's answers."""

    def __init__(self, model: Any, longest: int, batch_size: int | str, events: Events) -> None:
        self._model, self._longest, self._events = model, longest, events
        self._may_shrink = batch_size == "auto"
        self._rows = batch_size if isinstance(batch_size, int) else _BATCH_ROWS[model.device.type]
        self._window = min(getattr(model.config.get_text_config(), name, None) or longest for name in _WINDOWS)

    def replies(
        self, requests: dict[int, Request], new_chooser: Callable[[], Chooser | None] = lambda: None
    ) -> Iterator[dict[int, Reply]]:
        """Yields the replies batch by batch, each under its request's key. Each batch gets a chooser of its own."""
        model, keys = self._model, list(requests)
        keys = [keys[at] for at in _order(list(requests.values()))]
        with layers.install(layers.answering_forms(model)):
            rows, is_quick = self._way if self._rows > 1 and len(keys) > 1 else (1, False)
            waiting, step_tokens, opening = iter(keys), _STEP_TOKENS[model.device.type], _Opening(model)

            def generate(batch: list[Request]) -> list[Reply]:
                may_hurry = is_quick and _span(batch) <= self._window
                return _generate(model, batch, opening if may_hurry else None, new_chooser())

            replies_to = Shrinking(generate, may_shrink=self._may_shrink)
            for batch in _batches([requests[key] for key in keys], rows, self._longest, step_tokens):
                yield {next(waiting): reply for reply in replies_to(batch)}

    @cached_property
    def _way(self) -> tuple[int, bool]:
        """The rows of a batch, and whether `_decode` may stand in for the model's own loop."""
        tolerance = _TOLERANCES["fp32" if self._model.dtype == torch.float32 else "bf16"]
        if _is_right(self._model, tolerance, is_quick=True):
            return self._rows, True
        rows = self._rows if _is_right(self._model, tolerance, is_quick=False) else 1
        way = "in plain batches" if rows > 1 else "one prompt at a time"
        self._events.info(f"This model answers {way}, since the quicker way would change its answers.")
        return rows, False


class _Opening:
    """Keeps the cache of what batch after batch begins with, such as a system prompt."""

    def __init__(self, model: Any) -> None:
        self._model, self._tokens, self._cache = model, list[int](), DynamicCache(config=model.config)

    def cache_of(self, tokens: list[int]) -> Any:
        """A cache of these tokens, which the caller may change."""
        common = _in_common([self._tokens, tokens])
        if 2 * len(common) < len(tokens):
            self._hold(tokens)
        elif common != self._tokens:  # Not every kind of cache can be cut back.
            self._hold(common)
        return self._extended(copy.deepcopy(self._cache), tokens[len(self._tokens) :])

    def _hold(self, tokens: list[int]) -> None:
        self._tokens, self._cache = tokens, self._extended(DynamicCache(config=self._model.config), tokens)

    def _extended(self, cache: Any, tokens: list[int]) -> Any:
        if tokens:
            self._model(
                torch.tensor([tokens], device=self._model.device), cache=cache, use_cache=True, logits_to_keep=1
            )
        return cache


def _in_common(prompts: list[list[int]]) -> list[int]:
    return list(commonprefix(prompts))  # noqa: RUF071 (these are no paths)


def _order(requests: list[Request]) -> list[int]:
    """By a common opening, such as a system prompt, and then by length."""
    openings = [tuple(each.prompt[:_OPENING]) for each in requests]
    counts = Counter(openings)
    common = [each if counts[each] >= _OPENING_ROWS else () for each in openings]
    return sorted(range(len(requests)), key=lambda at: (common[at], len(requests[at].prompt)))


def _batches(requests: list[Request], rows: int, longest: int, step_tokens: int) -> Iterator[list[Request]]:
    """A batch ends where its padding would cost more than another batch's steps. Few answers near their limit."""
    batch: list[Request] = []
    for request in requests:
        span, lengths = _span([*batch, request]), [len(each.prompt) for each in (*batch, request)]
        is_wasteful = max(lengths) * len(lengths) - sum(lengths) > step_tokens * request.limit / 6
        if batch and (len(batch) == rows or span > longest or span * len(lengths) > _BATCH_TOKENS or is_wasteful):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def _span(batch: list[Request]) -> int:
    return max(len(each.prompt) for each in batch) + max(each.limit for each in batch)


def _generate(model: Any, batch: list[Request], opening: _Opening | None, choose: Chooser | None) -> list[Reply]:
    """Goes through `generate`, so that the model's own stop tokens, penalties and banned tokens apply.

    With an `opening`, `_decode` stands in for the model's own loop.
    """

    def beat(ids: Tensor, logits: Tensor) -> Tensor:
        heartbeat.beat()
        return choose(ids, logits) if choose else logits

    stops = stops_of(model)
    ids, mask = _padded([each.prompt for each in batch], model.device)
    options = {"do_sample": False, "num_beams": 1, "stop_strings": None, "return_dict_in_generate": False}
    output = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max(each.limit for each in batch),
        logits_processor=LogitsProcessorList([beat]),
        custom_generate=partial(_decode, batch, stops, opening) if opening else None,
        **options,
    )
    replies = []
    for request, tokens in zip(batch, output[:, ids.shape[1] :].tolist(), strict=True):
        end = next((at for at, token in enumerate(tokens[: request.limit]) if token in stops), request.limit)
        replies.append(Reply(tokens[:end], end < request.limit))
    return replies


def _padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pads each prompt on the left with its own first token, which a repetition penalty has counted already."""
    width = max(map(len, prompts))
    ids = torch.tensor([each[:1] * (width - len(each)) + each for each in prompts], device=device)
    starts = torch.tensor([width - len(each) for each in prompts], device=device)
    return ids, (torch.arange(width, device=device) >= starts[:, None]).long()


def _decode(
    batch: list[Request],
    stops: list[int],
    opening: _Opening,
    model: Any,
    so_far: Tensor,
    logits_processor: Any,
    **_: Any,
) -> Tensor:
    """Stands in for `generate`'s loop. What all prompts begin with is computed once, and a row leaves when it ends."""
    prompts, device = [each.prompt for each in batch], so_far.device
    common = _in_common([each[:-1] for each in prompts])
    cache, shared = opening.cache_of(common), len(common)
    forward = partial(model, cache=cache, use_cache=True, logits_to_keep=1)
    if shared:
        cache.batch_repeat_interleave(len(batch))
    ids, mask = _padded([each[shared:] for each in prompts], device)
    mask = torch.cat([mask.new_ones(len(batch), shared), mask], 1)
    rows, ends = torch.arange(len(batch), device=device), so_far.new_tensor(stops)
    lengths = so_far.new_tensor([so_far.shape[1] + each.limit for each in batch])
    while len(rows):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits = forward(ids, attention_mask=mask, position_ids=positions).logits[:, -1].float()
        # A processor may keep a state for each row, so it goes on seeing them all.
        logits = logits.new_zeros(len(batch), logits.shape[1]).index_copy_(0, rows, logits)
        for processor in logits_processor:  # Calling the list would inspect each one's signature for every token.
            logits = processor(so_far, logits)
        so_far = torch.cat([so_far, logits.argmax(1, keepdim=True)], 1)
        ids, mask = so_far[rows, -1:], torch.cat([mask, mask.new_ones(len(rows), 1)], 1)
        going = torch.nonzero(~torch.isin(ids[:, 0], ends) & (lengths[rows] > so_far.shape[1]))[:, 0]
        if len(going) < len(rows):
            rows, ids, mask = rows[going], ids[going], mask[going]
            cache.batch_select_indices(going)
    return so_far


def _is_right(model: Any, tolerance: float, *, is_quick: bool) -> bool:
    """Whether two prompts of different lengths get, in one batch, the logits that each gets alone."""
    batch = [Request([5, 6, 7], 1), Request([5, 8, 9, 10, 11, 12], 2)]

    def logits_of(batches: list[list[Request]], is_quick: bool) -> dict[tuple[int, ...], Tensor]:
        seen: dict[tuple[int, ...], Tensor] = {}

        def watch(ids: Tensor, logits: Tensor) -> Tensor:
            seen.update(zip(map(tuple, ids[:, -2:].tolist()), logits.nan_to_num(0, 0, 0), strict=True))
            return torch.zeros_like(logits).index_fill(1, ids.new_tensor([13]), 1)  # So that no rounding chooses.

        for each in batches:
            _generate(model, each, _Opening(model) if is_quick else None, watch)
        return seen

    alone = logits_of([[each] for each in batch], False)
    try:
        together = logits_of([batch], is_quick)
        return all((together[key] - each).norm() <= tolerance * each.norm() for key, each in alone.items())
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:  # Each misfit in its own way.
        if is_out_of_memory(error):
            raise
        return False
