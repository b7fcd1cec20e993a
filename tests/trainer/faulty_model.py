"""A model that comes with its own code, and goes wrong as the variable FAULT says.

With FAULT_IN, it goes wrong only in a folder whose path has that text.
"""

import os
import time
from pathlib import Path

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import GPT2Config, GPT2LMHeadModel

from lmloom.trainer.launch import heartbeat


class FaultyConfig(GPT2Config):
    model_type = "faulty"


class FaultyModel(GPT2LMHeadModel):
    config_class = FaultyConfig

    def __init__(self, config):
        super().__init__(config)
        self.passes = 0
        self.transformer.ln_f.register_forward_hook(self.go_wrong)

    def go_wrong(self, module, inputs, hidden):
        fault = os.environ.get("FAULT_IN", "") in str(Path.cwd()) and os.environ.get("FAULT")
        self.passes += self.training
        if self.passes < 4 or int(os.environ.get("RANK", 0)) != int(os.environ.get("WORLD_SIZE", 1)) - 1:
            return None
        if fault == "memory" and hidden.shape[:2].numel() > 32:  # More than one row.
            torch.empty(1 << 60, dtype=torch.uint8)
        if fault == "unsharded" and not isinstance(self.transformer.h[0], FSDPModule):
            torch.empty(1 << 60, dtype=torch.uint8)
        if fault == "wait":  # So that the run cannot end before a signal reaches it.
            heartbeat.stop_requested.wait()
        if fault == "stall":
            wait_for_ever()
        if fault == "slow disk":  # So that the run cannot end before it is caught writing a checkpoint.
            torch.save = save_slowly
        if fault == "error":
            raise ValueError("the loom has jammed")
        if fault == "gradient":
            hidden.register_hook(lambda gradient: gradient * torch.nan)
        return hidden * torch.nan if fault == "loss" else None


def save_slowly(state, file, save=torch.save):
    save(state, file)
    time.sleep(2)


def wait_for_ever():
    time.sleep(10_000)
