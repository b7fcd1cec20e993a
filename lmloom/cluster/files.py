"""Carries folders between machines through `cluster.storage`. A file is named by its hash, and so travels only once.

`files/content/HASH` is a file. `files/uses/HASH.json` says which files were last needed together, and when.
"""

import time
from collections.abc import Mapping
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.hashing import hash_file, hash_value, visible_files
from lmloom.catalog.models import pinned_files
from lmloom.storage.store import Store
from lmloom.storage.transfers import download, for_each

FORMAT_VERSION = 1
Listing = dict[str, str]
"""The SHA-256 of each file, by its relative path."""
_CONTENT, _USES = "files/content", "files/uses"


def files_in(folder: Path) -> dict[str, Path]:
    """By their relative paths. A model's folder may be one in which the user keeps other folders too."""
    paths = pinned_files(folder, tokenizer_only=False) if (folder / "config.json").exists() else visible_files(folder)
    return {path.relative_to(folder).as_posix(): path for path in paths}


def send(store: Store, files: Mapping[str, Path], known: dict[Path, str] | None = None) -> Listing:
    """Uploads those of the files that the store lacks. `known` has the hashes so far, and gets the new ones."""
    hashes = {} if known is None else known
    new = [path for path in files.values() if path not in hashes]
    hashes.update(zip(new, for_each(hash_file, new), strict=True))
    by_hash = {hashes[path]: path for path in files.values()}
    if by_hash:  # First, so that no cleaning takes the files for unused.
        use = {"format_version": FORMAT_VERSION, "time": time.time(), "files": sorted(by_hash)}
        store.write_json(f"{_USES}/{hash_value(use['files'])}.json", use)
        lacking = by_hash.keys() - stored(store)
        for_each(lambda name: store.upload(f"{_CONTENT}/{name}", by_hash[name].resolve()), lacking)
    return {name: hashes[path] for name, path in files.items()}


def fetch(store: Store, wanted: Mapping[Path, str]) -> None:
    """Downloads the file with each hash to its path."""
    for_each(lambda path: download(store, f"{_CONTENT}/{wanted[path]}", path, wanted[path]), wanted)


def receive(store: Store, listing: Listing, folder: Path) -> None:
    """Adds the files to the folder, once all have arrived. A new subfolder appears whole."""
    arriving = atomic.aside(folder / "received")
    atomic.remove(arriving)
    try:
        fetch(store, {arriving / name: checksum for name, checksum in listing.items()})
        if listing:
            _merge(arriving, folder)
    finally:
        atomic.remove(arriving)


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for path in source.iterdir():
            _merge(path, target / path.name)
    else:
        source.replace(target)


def stored(store: Store) -> set[str]:
    """The hashes of the files in the store."""
    return set(store.keys(_CONTENT))


def unused(store: Store, since: float) -> list[str]:
    """The keys of all that no launch has needed since that time."""
    content, old, needed = stored(store), list[str](), set[str]()  # Before the uses, which a launch writes first.
    for key in (f"{_USES}/{name}" for name in store.keys(_USES)):
        if (use := store.read_json(key, FORMAT_VERSION, "time", "files")[0]) and use["time"] >= since:
            needed.update(use["files"])
        else:
            old.append(key)
    return [*(f"{_CONTENT}/{name}" for name in sorted(content - needed)), *old]
