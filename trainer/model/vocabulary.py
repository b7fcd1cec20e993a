"""Fits a model's embeddings and config to a tokenizer that is not the one it was trained with."""

from typing import Any

import torch

from lmloom.trainer.data.shards import Tokens


def keep_stored_head(model: Any) -> None:
    """Corrects a config that says `tie_word_embeddings` of an output layer which differs from the embeddings.

    transformers loads such a model untied, and then ties it when it is resized, which throws the output layer away.
    """
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False


@torch.no_grad()
def fit_vocabulary(model: Any, tokens: Tokens) -> list[int]:
    """Gives the model an embedding for each token of the tokenizer, and returns the ids of the new ones.

    Each starts as the mean of the base's tokens that spell it, which is far nearer its goal than noise.
    """
    origins, size = tokens.origins(), model.get_input_embeddings().weight.shape[0]
    new_ids = sorted({*origins, *range(size, tokens.vocab_size)})
    if not new_ids:
        return []
    means = []
    for matrix in _by_token(model):
        overall = matrix.mean(0, dtype=torch.float32)
        spellings = ([each for each in origins.get(at, ()) if each < size] for at in new_ids)
        means.append(torch.stack([matrix[spelling].float().mean(0) if spelling else overall for spelling in spellings]))

    # A model must not keep rows that the new tokenizer cannot decode. One that only adds tokens may use spare rows.
    is_replaced = len(new_ids) < tokens.vocab_size - new_ids[0] or 2 * len(new_ids) > tokens.vocab_size
    if is_replaced or tokens.vocab_size > size:
        model.resize_token_embeddings(tokens.vocab_size, mean_resizing=False)
    for matrix, rows in zip(_by_token(model), means, strict=True):
        matrix[new_ids] = rows.to(matrix.dtype)
    for config in (model.config.get_text_config(), model.generation_config):
        for name, value in tokens.special_ids.items():
            if is_replaced or value in new_ids:
                setattr(config, name, value)
    if is_replaced and getattr(model.get_input_embeddings(), "padding_idx", None) is not None:
        model.get_input_embeddings().padding_idx = None  # That row gets no gradient, and is now some other token's.
    return new_ids


def _by_token(model: Any) -> list[torch.Tensor]:
    head = model.get_output_embeddings()
    return [each for each in (model.get_input_embeddings().weight, head.weight, head.bias) if each is not None]
