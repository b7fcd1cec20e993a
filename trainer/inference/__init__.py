"""Runs a model without training it: scores for documents, and continuations of prompts."""
