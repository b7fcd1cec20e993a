"""The model as the strategies see it: a batch goes in, and its loss comes out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmloom.trainer.data.batches import Batch
from lmloom.trainer.data.dividing import BatchLayout
from lmloom.trainer.kernels import balancing, cpu, loss, trimming
from lmloom.trainer.kernels.documents import AttentionKind, Documents
from lmloom.trainer.kernels.mixers import mixers_of


@dataclass(frozen=True)
class FastPaths:
    """Which ways of computing the loss suit a model. `auxiliary` and the fields that do not compare are no paths."""

    forms: bool = False
    """Its layers run in their quicker forms."""
    chunked: bool = False
    """Its output layer is a matmul, and at most a scale and a soft cap follow."""
    packed: bool = False
    """Documents can share a row."""
    flat: bool = False
    """It takes our attention, so a batch is one sequence with no padding."""
    shared: bool = False
    """That sequence can be a tree, in which documents share their beginnings."""
    trimmed: bool = False
    """Its last block computes an output only where there is a target."""
    balanced: bool = False
    """It is a mixture of experts, and trains with the balancing loss."""
    auxiliary: bool = False
    """Its own loss has a further term, which only the model can compute."""
    one_kernel: bool = False
    tree_kernel: bool = False
    """A GPU attends to a whole batch in one call: of documents, and of trees."""
    compiled: bool = False
    lean: bool = field(default=False, compare=False)
    """As `Rules.lean_kernels`."""
    curve: loss.Curve = field(default=loss.STRAIGHT, compare=False)
    attention: frozenset[AttentionKind] = field(default=frozenset(), compare=False)
    """What its layers asked of the attention during the proof."""
    left_out: dict[str, str] = field(default_factory=dict, compare=False)
    """For each path that was tried and is not used, a sentence that says why."""

    @property
    def layout(self) -> BatchLayout:
        return BatchLayout(self.flat, self.shared, whole=self.balanced)

    def used(self) -> list[str]:
        names = (each.name for each in fields(self) if each.compare and each.name != "auxiliary")
        return [name for name in names if getattr(self, name)]

    def without(self, name: str, reason: str) -> "FastPaths":
        changes: dict[str, Any] = {name: False, "left_out": self.left_out | {name: reason}}
        return replace(self, **changes)


class LossModel(nn.Module):
    """Wraps a causal language model, so that the loss is computed inside whatever wraps this.

    Outside that wrapper, DDP would skip its gradient sync in silence and ZeRO-3 would not gather the
    output layer.
    """

    def __init__(self, model: Any, paths: FastPaths) -> None:
        super().__init__()
        self.model, self.config, self.paths = model, model.config, paths
        self.documents: Documents | None = None  # Those of the last flat batch.
        self.to_gradient: Any = None  # The compiled form of `loss.to_gradient`, if there is one.
        self._own_attention, self._mixers = model.config._attn_implementation, mixers_of(model)
        self._last_layers, self._trimming = trimming.layers_of(model), ExitStack()

    def forward(self, batch: Batch | None = None, *, in_place: bool = False, **sampling: Any) -> Any:
        """The weighted sum of the targets' losses or, where gradients are off, the loss of each.

        With it comes, for each target, whether it was the likeliest token. `summed_loss` explains `in_place`.
        A batch with `loss_of` gives that loss, and each target's own.
        With no batch it is the model's `generate`, since only `forward` gathers sharded weights.
        """
        self._lay_out(batch)
        if batch is None:
            with attending(self.model, self._own_attention) if self.paths.flat else nullcontext():
                return self.model.generate(**sampling)
        # With a cache or an attention mask, packed documents would see each other.
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "position_ids": batch.position_ids, "use_cache": False}
        if self.paths.flat:
            inputs["documents"] = self.documents
        if self.paths.balanced:
            inputs["output_router_logits"] = torch.is_grad_enabled()
        once = batch.distinct()
        output, total, hits = (
            self._in_chunks(once, in_place, inputs) if self.paths.chunked else self._from_logits(once, inputs)
        )
        if batch.tree:
            total, hits = total[batch.tree.copies] if total.ndim else total, hits[batch.tree.copies]
        if torch.is_grad_enabled() and (term := self._further_term(batch, output)) is not None:
            total = total + (term - term.detach())  # It steers the gradient, and stays out of the reported loss.
        return total, hits

    def let_go(self) -> None:
        """Leaves the model whole again, for a caller that runs it directly."""
        self._trimming.close()

    def _lay_out(self, batch: Batch | None) -> None:
        """The layers keep this until the next batch, since gradient checkpointing runs them again."""
        self.documents, paths = None, self.paths
        self.let_go()
        if batch is not None and paths.flat:
            one_kernel = paths.tree_kernel if any(batch.depths or ()) else paths.one_kernel
            device, length = batch.input_ids.device, batch.input_ids.shape[1]
            self.documents = Documents(batch.lengths, device, batch.depths, one_kernel=one_kernel, lean=paths.lean)
            if paths.trimmed and batch.outputs is not None and 0 < len(batch.outputs) < trimming.MOST_OUTPUTS * length:
                self._trimming = trimming.install(self._last_layers, batch.outputs, length)
        for mixer in self._mixers:
            mixer.documents = self.documents

    def _in_chunks(self, batch: Batch, in_place: bool, inputs: dict[str, Any]) -> tuple[Any, Tensor, Tensor]:
        output, head = self.model.base_model(**inputs), self.model.get_output_embeddings()
        hidden = output.last_hidden_state.flatten(0, 1).index_select(0, batch.target_positions)
        kernel = partial(self.to_gradient or loss.to_gradient, curve=self.paths.curve)
        if torch.is_grad_enabled():
            options: dict[str, Any] = {"in_place": in_place, "multiply": cpu.quickest if self.paths.lean else None}
            shares = batch.loss_of or batch.target_weights
            return output, *loss.summed_loss(hidden, head, batch.target_ids, shares, kernel, **options)
        return output, *loss.each_loss(hidden, head, batch.target_ids, kernel)

    def _from_logits(self, batch: Batch, inputs: dict[str, Any]) -> tuple[Any, Tensor, Tensor]:
        labels = {"labels": batch.input_ids} if self.paths.auxiliary and torch.is_grad_enabled() else {}
        output = self.model(**inputs, **labels)
        logits, ids = output.logits.flatten(0, 1)[batch.target_positions], batch.target_ids
        losses, hits = functional.cross_entropy(logits.float(), ids, reduction="none"), logits.argmax(1) == ids
        if batch.loss_of:
            return output, batch.loss_of(losses), losses.detach()
        return output, (losses * batch.target_weights).sum() if torch.is_grad_enabled() else losses, hits

    def _further_term(self, batch: Batch, output: Any) -> Tensor | None:
        if self.paths.balanced:
            chosen = balancing.experts_per_token(self.config)
            return balancing.coefficient(self.config) * balancing.summed(output.router_logits, batch, chosen)
        if self.paths.auxiliary:  # Its formula and its weight are unknown, so it is taken as what the model adds.
            logits, labels = output.logits[:, :-1].flatten(0, 1).float(), batch.input_ids[:, 1:].flatten()
            return (output.loss - functional.cross_entropy(logits, labels)) * batch.target_weights.sum()
        return None


@contextmanager
def attending(model: Any, implementation: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.config._attn_implementation = implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before
