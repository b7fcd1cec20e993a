"""Numbered, immutable versions of a model, and the pointer to the one in production."""
