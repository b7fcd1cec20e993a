"""Continues a prompt."""

from pathlib import Path

import torch

from lmloom.trainer.model import load_pretrained


def sample(folder: Path, prompt_ids: list[int], max_new_tokens: int, temperature: float, seed: int) -> list[int]:
    """The new tokens. A temperature of 0 always takes the likeliest one."""
    gpu = torch.cuda.is_available()
    model = load_pretrained(folder, dtype="auto" if gpu else torch.float32).to("cuda" if gpu else "cpu")
    torch.manual_seed(seed)
    inputs = torch.tensor([prompt_ids], device=model.device)
    options = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens, **options)
    return output[0, len(prompt_ids) :].tolist()
