"""`production.json`: all that a model server needs in order to find the current model."""

from typing import Any

from lmloom.base import atomic
from lmloom.registry.versions import Versions

FORMAT_VERSION = 1


def production(versions: Versions) -> dict[str, Any] | None:
    path = versions.root / "production.json"
    return atomic.read_json(path, FORMAT_VERSION) if path.exists() else None


def promote(versions: Versions, version: int, reason: str) -> None:
    folder = versions.folder(version).resolve()
    pointer = {
        "format_version": FORMAT_VERSION,
        "version": version,
        "model_uri": str(folder / "model"),
        "adapter_uri": str(folder / "adapter") if (folder / "adapter").is_dir() else None,
        "reason": reason,
    }
    atomic.write_json(versions.root / "production.json", pointer)
