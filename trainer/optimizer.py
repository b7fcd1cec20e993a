"""Fused AdamW, and the learning rate as a function of the step."""

import math

import torch

from lmloom.trainer.settings import TrainSettings


def build_optimizer(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [each for each in parameters if each.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], fused=True)


def learning_rate(settings: TrainSettings, step: int, total_steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last is wasted at a rate of zero."""
    assert settings.learning_rate is not None, "the params schema fills this in"
    warmup = round(settings.warmup_ratio * total_steps)
    if step <= warmup:
        return settings.learning_rate * step / (warmup + 1)
    done = (step - 1 - warmup) / (total_steps - warmup)
    decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
    return settings.learning_rate * decay[settings.schedule]
