"""Turns on each fast path that gives this model's own result, and says which ones do not."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lmloom.base.events import Say
from lmloom.stored.checkpoints import Rules
from lmloom.trainer.data.batches import Batch, collate_tree
from lmloom.trainer.data.packing import cut
from lmloom.trainer.data.prefixes import Trie
from lmloom.trainer.data.shards import TARGET, Shard
from lmloom.trainer.kernels import attention, balancing, layers, mixers, probing, trimming
from lmloom.trainer.kernels.loss import STRAIGHT, Curve
from lmloom.trainer.launch.devices import is_out_of_memory
from lmloom.trainer.launch.world import local_device
from lmloom.trainer.model.loss_model import FastPaths, LossModel, attending

_PROBE_LENGTH, _PROBE_PREFIX = 5, 2
_TODAY = Rules()
_CPU = torch.device("cpu")
_WITHOUT = {
    "forms": "The quicker forms of this model's layers give another result, so it keeps its own.",
    "chunked": "The model, or LoRA, makes the output layer more than a matmul, so the loss uses its full logits.",
    "flat": "The model has its own kind of attention, so it attends through a mask.",
    "shared": "This model cannot read documents as a tree, so a beginning that they share is computed for each.",
    "packed": "Documents packed in one row would see each other in this model, so each gets its own row.",
    "balanced": "This mixture of experts trains with no balancing loss, since its config asks for none that is known.",
}
_AUXILIARY = "The model has an auxiliary loss, which is trained too, so the loss uses its full logits."
_AS_IT_BEGAN = "This run began under an earlier release, and goes on without the {}."
_LATER = {"chunked": "chunked loss", "flat": "attention for each document", "balanced": "balancing loss"}


def tune(
    model: Any,
    max_length: int,
    log: Say,
    once: Callable[[Callable[[], Any]], Any] = lambda probe: probe(),
    *,
    plain_weights: bool = True,
    rules: Rules = _TODAY,
) -> LossModel:
    """Wraps the model with its loss and the fast paths that pass their checks. `once` can leave those to one rank."""
    forms = layers.quicker_forms(model, plain_weights=plain_weights, lean=rules.lean_kernels)
    by_document = mixers.forms(model) if rules.every_family else {}
    paths = _explained(once(_Proof(model.eval(), max_length, rules, forms, by_document).run), model.config, rules)
    for reason in dict.fromkeys(paths.left_out.values()):
        log(reason)
    wrapped = LossModel(model, paths)
    if paths.forms:
        layers.install(forms)
    if paths.flat:
        layers.install(by_document)
        model.config._attn_implementation = attention.NAME
    return wrapped


def expected(model: Any, max_length: int, rules: Rules = _TODAY) -> FastPaths:
    """The paths that are worth a proof, judged by the config and the layers' types. It needs no weights."""
    config = model.config.get_text_config()

    def is_short(window: str) -> bool:
        return (getattr(config, window, None) or max_length) < max_length

    flat = config._attn_implementation == "sdpa"
    if rules.every_family:  # A model that needs eager attention for any other reason may do more than ours does.
        has_sinks = any(hasattr(each, "sinks") for each in model.modules())
        flat = flat or has_sinks or _caps_attention(model) or bool(mixers.mixers_of(model))
    elif is_short("sliding_window"):
        flat = False
    # Llama 4 scales each query by its place in the batch, and only from token 8,191 on, which no proof reaches.
    flat = flat and not is_short("attention_chunk_size") and not getattr(config, "attn_temperature_tuning", False)
    is_balanced = balancing.experts_per_token(config) and balancing.coefficient(config)
    has_plain_head = type(model.get_output_embeddings()) is nn.Linear and model.base_model is not model
    cap = getattr(config, "final_logit_softcapping", None)
    shared = flat and rules.share_prefixes and not mixers.mixers_of(model)
    return FastPaths(
        forms=True,
        chunked=has_plain_head and (rules.every_family or not cap),
        curve=Curve(cap=cap),
        packed=flat,
        flat=flat,
        shared=shared,
        trimmed=shared and bool(trimming.layers_of(model)) and not balancing.experts_per_token(config),
        balanced=rules.balance_experts and bool(is_balanced),
        lean=rules.lean_kernels,
    )


def probe_batch(documents: Tensor, rows: int) -> Batch:
    """Documents of one length, laid out in this many rows."""
    count, length = documents.shape
    positions = torch.arange(length).repeat(count)
    targets = positions.nonzero().squeeze(1)
    of_targets = targets - 1, documents.flatten()[targets], torch.ones(len(targets))
    # No views, as in a step's batch. Compiled code tells the two apart.
    return Batch(documents.view(rows, -1).clone(), positions.view(rows, -1).clone(), *of_targets, [length] * count)


def probe_documents(model: Any, length: int = _PROBE_LENGTH) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.get_text_config().vocab_size, (2, length), generator=generator)


class _Proof:
    """Holds the paths against the model's own losses. That takes two passes of a few tokens, unless a path fails."""

    def __init__(
        self, model: Any, max_length: int, rules: Rules, forms: layers.Forms, by_document: layers.Forms
    ) -> None:
        self._model, self._max_length, self._rules = model, max_length, rules
        self._forms, self._by_document = forms, by_document
        one, other = probe_documents(model)  # The third document begins as the first does.
        self._documents = torch.stack([one, other, torch.cat([one[:_PROBE_PREFIX], other[_PROBE_PREFIX:]])])

    def run(self) -> FastPaths:
        if (device := local_device()) != _CPU:
            with suppress(Exception):  # A block does not fit there, or a library's GPU kernel refuses fp32.
                return self._on(device)
        return self._on(_CPU)

    @torch.no_grad()
    def _on(self, device: torch.device) -> FastPaths:
        model, self._device = self._model, device
        with (
            probing.with_adapters_at_work(model),
            probing.with_short_windows(model, self._max_length),
            probing.in_fp32(model, device),
        ):
            hoped = expected(model, self._max_length, self._rules)
            paths = self._most_of(self._ask_the_model(hoped))
            if not (paths.flat or self._by_document):
                paths = self._proven(replace(paths, packed=True)) or paths
            return paths

    def _most_of(self, hoped: FastPaths) -> FastPaths:
        """Tries all paths at once, then fewer and fewer of those for the attention, and then each in turn."""
        untrimmed = replace(hoped, trimmed=False)
        apart = replace(untrimmed, shared=False)
        masked = replace(apart, flat=False, packed=False)
        for each in dict.fromkeys([hoped, untrimmed, apart, masked]):
            if paths := self._proven(each):
                return paths
        paths = replace(masked, forms=False, chunked=False)
        paths = self._proven(replace(paths, forms=True)) or paths
        if hoped.chunked:
            paths = self._proven(replace(paths, chunked=True)) or paths
        if hoped.flat:
            paths = self._proven(replace(paths, flat=True, packed=True)) or paths
        if hoped.shared and paths.flat:
            paths = self._proven(replace(paths, shared=True)) or paths
        return paths

    def _ask_the_model(self, hoped: FastPaths) -> FastPaths:
        """Takes the losses of the documents alone, and drops the paths that this pass rules out."""
        model, ids = self._model, self._documents.to(self._device)
        routing = {"output_router_logits": True} if hoped.balanced else {}
        # In transformers 5.17, `sdpa` leaves the cap out in silence.
        is_eager = self._rules.every_family and _caps_attention(model)
        with probing.with_test_logits(model), attending(model, "eager") if is_eager else nullcontext():
            own = model(input_ids=ids, use_cache=False, **routing)
        logits = own.logits[:, :-1].flatten(0, 1).float()
        self._alone = functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")

        has_term = torch.is_tensor(getattr(own, "aux_loss", None))
        balanced = hoped.balanced and has_term and self._is_balancing(own)
        is_asked_for = not routing or getattr(model.config.get_text_config(), "output_router_logits", False)
        auxiliary = has_term and not balanced and bool(is_asked_for)
        curve = probing.curve_of(own.logits) if hoped.chunked and not auxiliary else None
        chunked = curve is not None and (self._rules.every_family or curve == STRAIGHT)
        if auxiliary:
            hoped = replace(hoped, shared=False, trimmed=False)
        return replace(hoped, chunked=chunked, curve=curve or STRAIGHT, balanced=balanced, auxiliary=auxiliary)

    def _is_balancing(self, own: Any) -> bool:
        """Whether our balancing loss, with all the tokens as one document, is the model's auxiliary loss."""
        batch = probe_batch(self._documents.view(1, -1), 1).to(self._device)
        try:
            ours = balancing.summed(own.router_logits, batch, balancing.experts_per_token(self._model.config))
        except (TypeError, LookupError, AttributeError, RuntimeError):
            return False
        return torch.allclose(ours / batch.target_weights.sum(), own.aux_loss.float(), rtol=1e-5)

    def _proven(self, paths: FastPaths) -> FastPaths | None:
        """Returns the paths if the documents get the losses on them that they have alone."""
        wrapped = LossModel(self._model, paths)
        batch, alone = self._as_tree() if paths.shared else self._as_rows(paths)
        try:
            with (
                layers.install((self._forms if paths.forms else {}) | (self._by_document if paths.flat else {})),
                attending(self._model, attention.NAME) if paths.flat else nullcontext(),
            ):
                losses, _ = wrapped(batch.to(self._device))
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:  # Each misfit has its own.
            if is_out_of_memory(error):
                raise
            return None
        finally:
            wrapped.let_go()
        kinds = frozenset(wrapped.documents.kinds if wrapped.documents else ())
        is_right = torch.allclose(losses, alone, rtol=2e-5, atol=2e-5)
        return replace(paths, attention=kinds) if is_right else None

    def _as_rows(self, paths: FastPaths) -> tuple[Batch, Tensor]:
        return probe_batch(self._documents, 1 if paths.packed else len(self._documents)), self._alone

    def _as_tree(self) -> tuple[Batch, Tensor]:
        """The shared beginning is a prompt, so the last block can leave its first position out."""
        count, length = self._documents.shape
        mask = np.tile(TARGET * (np.arange(length) >= _PROBE_PREFIX), count)
        shards = [Shard(self._documents.flatten().numpy(), mask, np.arange(count + 1) * length, np.arange(count))]
        batch = collate_tree(shards, Trie.of(shards, cut(shards, length)))
        return batch, self._alone.view(count, -1)[batch.pieces["document"].tolist(), _PROBE_PREFIX - 1 :].flatten()


def _caps_attention(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def _explained(paths: FastPaths, config: Any, rules: Rules) -> FastPaths:
    """Adds the reason for each path that the model goes without."""
    reasons = dict(_WITHOUT)
    for name, words in _LATER.items():
        if not (rules.balance_experts if name == "balanced" else rules.every_family):
            reasons[name] = _AS_IT_BEGAN.format(words)
    if paths.auxiliary:
        reasons["chunked"] = _AUXILIARY
    if not rules.share_prefixes:
        del reasons["shared"]
    if not paths.packed:
        reasons["flat"] = reasons["packed"]
    if paths.auxiliary or not balancing.experts_per_token(config):
        del reasons["balanced"]
    return replace(paths, left_out={name: reason for name, reason in reasons.items() if not getattr(paths, name)})
