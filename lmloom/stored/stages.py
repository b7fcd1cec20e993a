"""The version of each stage's result."""

STAGE_VERSIONS = {"ingest": 1, "tokenize": 1, "train": 1, "evaluate": 1}
"""Raise a number when the stage gives another result for the same input. That reruns the stage in every project.

`tests/golden/` holds the result of each version, and fails until the number is raised.
"""
