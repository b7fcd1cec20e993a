"""Made-up feedback with a planted preference, and plain PyTorch loops that share only the order with the trainer."""

import json
import random
from typing import NamedTuple

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmloom.params.load import load
from lmloom.trainer.data.order import order_of
from lmloom.trainer.data.shards import Tokens
from tests import samples
from tests.projects import Project
from tests.trainer.reference import padded

STEPS, BETA, RATE = 10, 0.3, 0.002
SETTINGS = {
    "model.max_length": 64,
    "train.max_steps": STEPS,
    "train.global_batch_size": 5,
    "train.learning_rate": RATE,
    "train.schedule": "constant",
    "train.warmup_steps": 0,
    "train.epsilon": 1e-6,
    "train.beta": BETA,
}
LIKED, DISLIKED = "red wool", "grey cotton"


def pair(number, *, swapped=False):
    """People like answers about wool. Either answer can be the longer."""
    pick = random.Random(number).choice
    liked, disliked = (
        f"{pick(['A dyer', 'Her apprentice'])} sells {cloth} {pick(['at dawn.', 'on market day.'])}"
        for cloth in (LIKED, DISLIKED)
    )
    chosen, rejected = (disliked, liked) if swapped else (liked, disliked)
    return {"prompt": f"What of {number}?", "chosen": chosen, "rejected": rejected}


def rated(number, *, swapped=False):
    """One answer to each prompt."""
    both, is_good = pair(number, swapped=swapped), number % 2 == 0
    return {"prompt": both["prompt"], "completion": both["chosen" if is_good else "rejected"], "label": is_good}


def project_of(root, base, objective, rows, settings=()):
    project = Project.create(root, base).set(SETTINGS | {"train.objective": objective} | dict(settings))
    samples.write_jsonl(project.root / "data.jsonl", rows)
    return project.set({"ingest.near_duplicates": False})


class Answer(NamedTuple):
    prompt: list[dict]
    turn: dict
    is_good: bool


def answers_of(record):
    *prompt, last = json.loads(record["messages"])
    own = Answer(prompt, {"role": "assistant", "content": last["content"]}, last.get("good", True))
    return [own, *(Answer(prompt, each, False) for each in last.get("rejected", ()))]


def steps_of(project):
    """Each step's answers, with the good ones first."""
    tokens, records = Tokens.open(project.artifacts / "tokens"), project.records("train")
    settings = load(project.root / "params.yaml")[0].train
    order = order_of(tokens, settings, 42, packed=False)
    (shard,) = tokens.split("train")
    rows = (shard.records[np.concatenate(order.rows(step + 1))["document"]] for step in range(settings.max_steps))
    steps = ([answer for row in step for answer in answers_of(records[row])] for step in rows)
    return [sorted(step, key=lambda answer: not answer.is_good) for step in steps]


def with_lora(model):
    torch.manual_seed(42)
    return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def plain_run(project, base, objective, *, lora, bad_weight=1.0):
    """Each answer in its own row, beside a second model. Returns the losses and norms, drifts and validation loss."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    model, frozen = (AutoModelForCausalLM.from_pretrained(base).eval() for _ in range(2))
    model = with_lora(model) if lora else model
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, RATE, eps=1e-6, weight_decay=0)

    def ratios_of(asked, answered):
        prompts = tokenizer.apply_chat_template([each.prompt for each in asked], add_generation_prompt=True)
        answers = tokenizer([each.turn["content"] + "<|im_end|>" for each in answered], add_special_tokens=False)
        rows = list(zip(prompts["input_ids"], answers["input_ids"], strict=True))
        ids = padded(prompt + answer for prompt, answer in rows)
        is_answer = padded([0] * len(prompt) + [1] * len(answer) for prompt, answer in rows)
        ours, theirs = (
            each(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0].double()
            for each in (model, frozen)
        )
        return ((ours - theirs.detach()) * is_answer[:, 1:]).sum(1)

    def loss_of(step, *, with_drift=True):
        ratios, good = ratios_of(step, step), torch.tensor([each.is_good for each in step])
        if objective == "dpo":
            return -logsigmoid(BETA * (ratios[good] - ratios[~good])).mean(), 0.0
        with torch.no_grad():
            drift = ratios_of(step, step[-1:] + step[:-1]).mean().clamp(min=0)
        rewards = BETA * (ratios - drift * with_drift)
        return torch.where(good, 1 - rewards.sigmoid(), bad_weight * (1 - (-rewards).sigmoid())).mean(), drift.item()

    figures, drifts = [], []
    for step in steps_of(project):
        loss, drift = loss_of(step)
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()]
        drifts.append(drift)
        optimizer.step()
        optimizer.zero_grad()
    held_out = [answer for record in project.records("validation") for answer in answers_of(record)]
    return figures, drifts, loss_of(held_out, with_drift=False)[0].item()


def figures_of(project):
    return [row[name] for row in project.steps() for name in ("loss", "grad_norm")]
