"""A plain PyTorch loop to hold the trainer against. It shares only the order of the rows with it."""

from typing import NamedTuple

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmloom.trainer.data.order import StepOrder
from lmloom.trainer.data.packing import Rows, cut
from lmloom.trainer.data.shards import Tokens
from tests import samples

STEPS, PROMPT = 12, "The weaver"
SETTINGS = {
    "train.max_steps": STEPS,
    "train.global_batch_size": 5,
    "train.learning_rate": 0.003,
    "train.warmup_steps": 3,
    "train.betas": [0.8, 0.95],
    "train.epsilon": 1e-6,
    "train.weight_decay": 0.1,
    "train.max_grad_norm": 0.5,
    "train.samples": {"prompts": [PROMPT], "steps": 9, "max_new_tokens": 5, "top_k": 3},
}


class Reference(NamedTuple):
    model: torch.nn.Module
    figures: list[float]
    """Each step's loss and gradient norm."""
    accuracies: list[float]
    validation: tuple[float, float]
    samples: list[dict]


def use_sixteen_rows(project, rows):
    """Trims the data until an epoch is three steps of five rows and a step of one, which is fewer than the ranks.

    Each trim tokenizes again, so give about as many records as will stay.
    """
    count = len(rows)
    while count > 0:
        samples.write_jsonl(project.root / "data.jsonl", rows[:count])
        tokens = Tokens.open(project.stages("tokenize").artifacts / "tokens")
        packed = len(Rows(cut(tokens.split("train"), tokens.max_length), tokens.max_length, packed=True))
        if packed == 16:
            return
        count -= max(1, packed - 16)
    raise AssertionError("no part of the data packs into sixteen rows")


def padded(rows):
    """Fills them up with zeros at their ends, which no token before the end can see."""
    return pad_sequence([torch.tensor(np.array(row, int)) for row in rows], batch_first=True)


def reference_run(project, base, lora):
    """Each document in a row of its own, with the model's own loss."""
    model = AutoModelForCausalLM.from_pretrained(base).eval()
    if lora:
        torch.manual_seed(42)
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    weights = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in weights if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, tokens = (
        torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-6),
        Tokens.open(project.artifacts / "tokens"),
    )

    def means(shards, pieces):
        spans = [(shards[shard], slice(start, start + length)) for shard, _, start, length, _ in pieces.tolist()]
        ids = padded(shard.tokens[span] for shard, span in spans)
        mask = padded(shard.mask[span] for shard, span in spans)
        loss = hits = targets = 0
        for flag, weight in {1: 1.0, 2: tokens.prompt_weight}.items():
            if share := weight * (mask[:, 1:] == flag).sum():
                output = model(input_ids=ids, labels=ids.masked_fill(mask != flag, -100))
                loss += output.loss * share
                hits += weight * (output.logits[:, :-1].argmax(2) == ids[:, 1:])[mask[:, 1:] == flag].sum()
                targets += share
        return loss / targets, (hits / targets).item()

    def sample(step):
        tokenizer = AutoTokenizer.from_pretrained(base)
        inputs = tokenizer(PROMPT, return_tensors="pt")
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(
                samples.chat(PROMPT), add_generation_prompt=True, return_tensors="pt"
            )
        torch.manual_seed(42)
        drawing = {"do_sample": True, "temperature": 0.7, "top_k": 3}
        ids = model.generate(**inputs, **drawing, max_new_tokens=5, eos_token_id=tokens.stop_ids, pad_token_id=0)
        text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return {"step": step, "prompt": PROMPT, "text": text}

    shards, figures, accuracies, drawn = tokens.split("train"), [], [], [sample(0)]
    order = StepOrder(Rows(cut(shards, tokens.max_length), tokens.max_length, packed=True, seed=42), 5, 42)
    for step in range(STEPS):
        loss, accuracy = means(shards, np.concatenate(order.rows(step + 1)))
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, 0.5).item()]
        accuracies.append(accuracy)
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * min((step + 1) / 4, (STEPS - step) / (STEPS - 3))
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 in (9, STEPS):
            drawn.append(sample(step + 1))
    held_out = tokens.split("validation")
    loss, accuracy = means(held_out, cut(held_out, tokens.max_length))
    return Reference(model, figures, accuracies, (loss.item(), accuracy), drawn)
