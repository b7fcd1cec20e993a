"""The snapshot's files, one for each later stage, and how those of an earlier release are read.

A file leaves out the settings that are at their defaults. So where a default changes, the format's version rises, and
a migration here writes in the old default. `reproduce` and `--resume` then do what was recorded.
"""

from dataclasses import asdict
from typing import Any

from lmloom.base import atomic
from lmloom.base.workspace import Workspace
from lmloom.stored.rules import VERSION_1

FORMAT_VERSION = 2


def write(workspace: Workspace, stage: str, pinned: dict[str, Any]) -> None:
    atomic.write_json(workspace.pinned(stage), {"format_version": FORMAT_VERSION, **pinned})


def read(workspace: Workspace, stage: str) -> dict[str, Any]:
    """Everything outside `artifacts/` that may shape this stage's result."""
    pinned = atomic.read_json(workspace.pinned(stage), FORMAT_VERSION)
    if pinned["format_version"] == 1:
        _from_version_1(stage, pinned)
    return pinned


def _from_version_1(stage: str, pinned: dict[str, Any]) -> None:
    if stage == "train":
        pinned["rules"] = asdict(VERSION_1)
    if stage == "tokenize":
        pinned["tokenize"]["may_omit"] = ["system", "tools", "reasoning"]
