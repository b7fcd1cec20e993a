"""Loads or builds the model that a run starts from, with its LoRA adapter and its vocabulary."""
