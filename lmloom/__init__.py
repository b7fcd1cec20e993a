"""lmloom turns a team's data into a measured, versioned language model."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that `import lmloom` costs nothing and the trainer runs without Prefect.
_HOMES = {
    "run": "lmloom.api",
    "RunResult": "lmloom.tasks.summary",
    "generate": "lmloom.api",
    "init": "lmloom.project.init",
    "check": "lmloom.project.check",
    "preview": "lmloom.project.preview",
    "checkpoints": "lmloom.project.training",
    "export": "lmloom.project.training",
    "evaluate": "lmloom.project.scoring",
    "load": "lmloom.project.serving",
    "Registry": "lmloom.project.registry",
    "reproduce": "lmloom.project.reproduce",
    "runs": "lmloom.project.runs",
    "clean": "lmloom.flows.retention",
    "LmloomError": "lmloom.base.errors",
    "UserError": "lmloom.base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lmloom' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
