"""Quicker forms of the loss, attention and layers, and the check that a model may use each."""
