"""Keeps what lmloom writes out of Git, wherever that is."""

from pathlib import Path


def ignore_all_in(folder: Path) -> None:
    """For a folder that holds only lmloom's files. A `.gitignore` that is already there stays as it is."""
    if not (path := folder / ".gitignore").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text("# Written by lmloom: this folder can hold weights and private records.\n*\n", encoding="utf-8")
