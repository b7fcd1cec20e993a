"""lmloom turns a team's data into a measured, versioned language model."""

from importlib import import_module
from typing import TYPE_CHECKING

# Loaded on first use, so that `import lmloom` costs nothing and the trainer runs without Prefect.
_HOMES = {
    "run": "api.running",
    "RunResult": "operations.results",
    "generate": "api.models",
    "init": "api.init",
    "check": "api.check",
    "preview": "api.preview",
    "checkpoints": "api.training",
    "export": "api.training",
    "evaluate": "api.evaluating",
    "load": "api.models",
    "Registry": "api.registry",
    "reproduce": "api.reproduce",
    "runs": "api.runs",
    "clean": "api.cleaning",
    "LmloomError": "base.errors",
    "UserError": "base.errors",
}

if TYPE_CHECKING:  # For editors and type checkers.
    from lmloom.api.check import check as check
    from lmloom.api.cleaning import clean as clean
    from lmloom.api.evaluating import evaluate as evaluate
    from lmloom.api.init import init as init
    from lmloom.api.models import generate as generate
    from lmloom.api.models import load as load
    from lmloom.api.preview import preview as preview
    from lmloom.api.registry import Registry as Registry
    from lmloom.api.reproduce import reproduce as reproduce
    from lmloom.api.running import run as run
    from lmloom.api.runs import runs as runs
    from lmloom.api.training import checkpoints as checkpoints
    from lmloom.api.training import export as export
    from lmloom.base.errors import LmloomError as LmloomError
    from lmloom.base.errors import UserError as UserError
    from lmloom.operations.results import RunResult as RunResult
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'lmloom' has no attribute {name!r}")
        return getattr(import_module(f"lmloom.{_HOMES[name]}"), name)
