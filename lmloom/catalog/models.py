"""Pins a MODEL (a folder, a checkpoint, a Hub id or `registry:NAME[@VERSION]`), and later finds its files."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmloom.base import atomic, remote_code
from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.hashing import hash_file, hash_folder, hash_value
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.data.hub import reaching_hub
from lmloom.data.pins import changed
from lmloom.params.load import load
from lmloom.params.schema import NAME
from lmloom.registry import open_store
from lmloom.registry.pointer import production
from lmloom.registry.versions import Versions
from lmloom.storage.s3 import is_s3
from lmloom.storage.store import Store
from lmloom.stored import checkpoints
from lmloom.stored.adapters import is_adapter

Pin = dict[str, Any]
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


def pin(reference: str, workspace: Workspace, key: str = "model.base", *, tokenizer_only: bool = False) -> Pin:
    """Names the exact files. `key` says, in errors, where the reference came from."""
    if reference.startswith("registry:"):
        versions, version = _in_registry(reference, workspace, key)
        return {"reference": f"registry:{versions.name}@{version}", "identity": versions.manifest(version)["identity"]}
    folder = workspace.resolve(reference)
    if (folder / checkpoints.INDEX).exists() or (folder.name.startswith("step-") and not folder.exists()):
        checkpoints.Checkpoint.named(folder, key)
        return {"reference": reference, "checkpoint": hash_folder(folder)}
    if folder.is_dir() and tokenizer_only:
        small = {path.name: hash_file(path) for path in small_files(folder)}
        return {"reference": reference, "tokenizer_sha256": hash_value(small)}
    if folder.is_file():
        raise UserError(
            f"{key}: {folder} is a file. Name a model's folder. A state dict goes in model.weights, beside a "
            "base, and a config file in model.config."
        )
    if folder.exists():
        if not ((folder / "config.json").is_file() or is_adapter(folder)):
            wholes = (each for each in (folder / "model", folder.parent / "model") if (each / "config.json").is_file())
            fix = next((f"Did you mean {each}?" for each in wholes), "Name the folder of a whole, merged model.")
            if (folder / "params.yaml").is_file():
                fix = "It is a project: name its model as registry:NAME, or its artifacts/model folder."
            cause = "is a LoRA adapter" if (folder / "adapter_config.json").is_file() else "has no config.json"
            raise UserError(f"{key}: {folder} {cause}. {fix}")
        files = {path.name: hash_file(path) for path in folder.iterdir() if path.is_file() and path.name[0] != "."}
        return {"reference": reference, "sha256": hash_value(files)}
    if re.fullmatch(r"[\w.-]+@\w+", reference):
        raise UserError(f"{key}: there is no folder `{reference}`. Did you mean `registry:{reference}`?")
    from huggingface_hub import errors, hf_hub_download

    with reaching_hub(key, reference):  # With no network, this gives the cached revision.
        try:
            file = hf_hub_download(reference, "config.json")
        except errors.EntryNotFoundError:
            if not tokenizer_only:
                raise
            file = hf_hub_download(reference, "tokenizer_config.json")
    return {"reference": reference, "revision": Path(file).parent.name}


def locate(pinned: Pin, workspace: Workspace, key: str = "model.base", *, weights: bool = True) -> Path:
    """The local folder of what was pinned. From the Hub, `weights` says whether to fetch those too."""
    reference = pinned["reference"]
    if "revision" in pinned:
        return _download(reference, pinned["revision"], key, weights)
    if pin(reference, workspace, key, tokenizer_only="tokenizer_sha256" in pinned) != pinned:
        raise changed(f"{key}: {reference}")
    if "identity" in pinned:
        versions, version = _in_registry(reference, workspace, key)
        return local_copy(versions, version, workspace) / "model"
    return workspace.resolve(reference)


def small_files(folder: Path) -> list[Path]:
    """Among them are its tokenizer's."""
    return [path for pattern in _SMALL_FILES for path in folder.glob(pattern)]


def length_limit(folder: Path) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    return limit_in(atomic.read_json(folder / "config.json"))


def limit_in(config: dict[str, Any]) -> int | None:
    config = config.get("text_config") or config
    return next((config[name] for name in _LIMIT_KEYS if isinstance(config.get(name), int) and config[name] > 0), None)


def _download(repository: str, revision: str, key: str, weights: bool) -> Path:
    from huggingface_hub import get_token, snapshot_download

    # Its threads would not see a token in the project's `.env`.
    options: dict[str, Any] = {"revision": revision, "ignore_patterns": "*/*", "token": get_token()}

    def download(patterns: list[str]) -> Path:
        with reaching_hub(key, repository):
            return Path(snapshot_download(repository, allow_patterns=patterns, **options))

    code = ["*.py"] if remote_code.is_trusted() else []
    folder = download(_SMALL_FILES + code + (["model*.safetensors"] if weights else []))
    if weights and not any(folder.glob("model*.safetensors")):
        download(["pytorch_model*.bin"])
    return folder


def made(identity: Any, workspace: Workspace, make: Callable[[Path], None]) -> Path:
    """A folder under `.lmloom/models/`, which `make` fills the first time."""
    folder = workspace.cached("models", hash_value(identity)[:16])
    with locked(workspace.lock(f"model-{folder.name}")):
        if not folder.exists():
            if "torch" in sys.modules and sys.modules["torch"] is None:  # `lmloom stage tokenize` hides it.
                del sys.modules["torch"]
            with atomic.building(folder) as partial:
                make(partial)
    return folder


def local_copy(versions: Versions, version: int, workspace: Workspace) -> Path:
    """The folder that holds a version's `model/`: the registry's own, or a checked copy of one on S3."""
    if not is_s3(versions.uri(version)):
        return Path(versions.uri(version))
    return made(versions.manifest(version)["identity"], workspace, lambda folder: versions.pull(version, folder))


def version_in(store: Store, reference: str, key: str) -> tuple[Versions, int]:
    """`reference` is NAME for the version in production, or NAME@VERSION."""
    name, _, wanted = reference.removeprefix("registry:").partition("@")
    versions = Versions(store, name)
    if not (numbers := versions.numbers() if NAME.fullmatch(name) else []):
        raise UserError(
            f"{key}: {store.uri()} has no model `{name}`. {did_you_mean(name, set(store.names()) - {name})}"
        )
    if wanted in ("", "production"):
        wanted = str((production(versions) or {}).get("version", ""))
    elif wanted == "latest":
        wanted = str(numbers[-1])
    if wanted not in map(str, numbers):
        raise UserError(
            f"{key}: `{name}` has no {f'version {wanted}' if wanted else 'version in production'}. "
            f"It has {', '.join(map(str, numbers[-20:]))}. Name one, as {reference.partition('@')[0]}@{numbers[-1]}."
        )
    return versions, int(wanted)


def _in_registry(reference: str, workspace: Workspace, key: str) -> tuple[Versions, int]:
    if not workspace.params_file.exists():
        raise UserError(f"{key}: {reference} is in a project's registry. Go to that project's folder.")
    params, _ = load(workspace.params_file)
    return version_in(open_store(params.registry, params.registry_s3, workspace), reference, key)
