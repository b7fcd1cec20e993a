"""lmloom turns a team's data into a measured, versioned language model."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that `import lmloom` costs nothing and the trainer runs without Prefect.
_HOMES = {
    "run": "lmloom.api.running",
    "RunResult": "lmloom.operations.results",
    "generate": "lmloom.api.running",
    "init": "lmloom.api.init",
    "check": "lmloom.api.check",
    "preview": "lmloom.api.preview",
    "checkpoints": "lmloom.api.training",
    "export": "lmloom.api.training",
    "evaluate": "lmloom.api.scoring",
    "load": "lmloom.api.loading",
    "Registry": "lmloom.api.registry",
    "reproduce": "lmloom.api.reproduce",
    "runs": "lmloom.api.runs",
    "clean": "lmloom.flows.retention",
    "LmloomError": "lmloom.base.errors",
    "UserError": "lmloom.base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lmloom' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
