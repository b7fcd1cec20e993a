"""Pins a MODEL, and later finds the files of that pin."""

import re
from collections.abc import Callable
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_file, hash_folder, hash_value, visible_files
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.catalog import hub
from lmloom.catalog.versions import VersionName, find_version, reference_to, top_checksum
from lmloom.data.pins import changed
from lmloom.params.load import load
from lmloom.registry.versions import Versions
from lmloom.storage import open_store
from lmloom.storage.store import Store
from lmloom.stored import checkpoints
from lmloom.stored.adapters import is_adapter
from lmloom.stored.pins import Architecture, FolderPin, ModelPin, TokenizerPin

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


class Unavailable(UserError):
    """A pinned model has changed, or cannot be found."""


class Catalog:
    """The models that a project can name. In each method, `key` says in errors where a name came from."""

    def __init__(self, workspace: Workspace, store: Store | None = None) -> None:
        """Without a store, the registry is that of the workspace's params.yaml."""
        self.workspace, self._store = workspace, store

    def pin(self, reference: str, key: str = "model.base", *, tokenizer_only: bool = False) -> ModelPin:
        if named := VersionName.in_model(reference):
            versions, number = self._find(named, key)
            return {"reference": reference_to(versions.name, number), "identity": versions.manifest(number)["identity"]}
        folder = self.workspace.resolve(reference)
        if (folder / checkpoints.INDEX).exists() or (folder.name.startswith("step-") and not folder.exists()):
            checkpoints.Checkpoint.named(folder, key)
            return {"reference": reference, "checkpoint": hash_folder(folder)}
        if folder.exists():
            return _pin_folder(reference, folder, key, tokenizer_only)
        if re.fullmatch(r"[\w.-]+@\w+", reference):
            meant = reference_to(*VersionName.parse(reference))
            raise UserError(f"{key}: there is no folder `{reference}`. Did you mean `{meant}`?")
        return hub.pin(reference, key, tokenizer_only=tokenizer_only)

    def locate(self, pinned: ModelPin, key: str = "model.base", *, weights: bool = True) -> Path:
        """The local folder of what was pinned. From the Hub, `weights` says whether to fetch those too."""
        reference = pinned["reference"]
        try:
            if "revision" in pinned:
                return hub.download(pinned, key, weights=weights)
            # A pin of the first release has no `templates`.
            if not pinned.items() <= self.pin(reference, key, tokenizer_only="tokenizer_sha256" in pinned).items():
                raise changed(f"{key}: {reference}")
        except UserError as error:
            raise Unavailable(str(error), public=error.public) from None
        named = VersionName.in_model(reference)
        return self.local_copy(*self._find(named, key)) / "model" if named else self.workspace.resolve(reference)

    def local_copy(self, versions: Versions, number: int) -> Path:
        """The folder that holds a version's `model/`: the registry's own, or a checked copy of a remote one."""
        return versions.path(number) or self.made(
            versions.manifest(number)["identity"], lambda folder: versions.pull(number, folder)
        )

    def made(self, identity: object, make: Callable[[Path], None]) -> Path:
        """A folder under `.lmloom/models/`, which `make` fills the first time."""
        folder = self.workspace.cached("models", hash_value(identity)[:16])
        with locked(self.workspace.lock(f"model-{folder.name}")):
            if not folder.exists():
                with atomic.building(folder) as partial:
                    make(partial)
        return folder

    def _find(self, named: VersionName, key: str) -> tuple[Versions, int]:
        if self._store is None:
            if not self.workspace.params_file.exists():
                raise UserError(f"{key}: `{named.name}` is in a project's registry. Go to that project's folder.")
            params = load(self.workspace.params_file)[0]
            self._store = open_store(params.registry, params.registry_s3, self.workspace)
        return find_version(self._store, named, key)


def pinned_files(folder: Path, *, tokenizer_only: bool) -> list[Path]:
    """The files of a model's folder that can shape a result."""
    found = [path for pattern in (hub.SMALL_FILES if tokenizer_only else ["[!.]*"]) for path in folder.glob(pattern)]
    return [*filter(Path.is_file, found), *visible_files(folder / hub.TEMPLATES)]


def length_limit(folder: Path) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    return limit_in(atomic.read_json(folder / "config.json"))


def limit_in(config: Architecture) -> int | None:
    config = config.get("text_config") or config
    return next((config[name] for name in _LIMIT_KEYS if isinstance(config.get(name), int) and config[name] > 0), None)


def _pin_folder(reference: str, folder: Path, key: str, tokenizer_only: bool) -> FolderPin | TokenizerPin:
    if folder.is_file():
        raise UserError(
            f"{key}: {folder} is a file. Name a model's folder. A state dict goes in model.weights, beside a "
            "base, and a config file in model.config."
        )
    if not (tokenizer_only or (folder / "config.json").is_file() or is_adapter(folder)):
        wholes = (each for each in (folder / "model", folder.parent / "model") if (each / "config.json").is_file())
        fix = next((f"Did you mean {each}?" for each in wholes), "Name the folder of a whole, merged model.")
        if (folder / "params.yaml").is_file():
            fix = "It is a project: name its model as registry:NAME, or its artifacts/model folder."
        cause = "is a LoRA adapter" if (folder / "adapter_config.json").is_file() else "has no config.json"
        raise UserError(f"{key}: {folder} {cause}. {fix}")
    files = pinned_files(folder, tokenizer_only=tokenizer_only)
    checksum = top_checksum({path.name: hash_file(path) for path in files if path.parent == folder})
    pinned: FolderPin | TokenizerPin = (
        {"reference": reference, "tokenizer_sha256": checksum}
        if tokenizer_only
        else {"reference": reference, "sha256": checksum}
    )
    if (folder / hub.TEMPLATES).is_dir():
        pinned["templates"] = hash_folder(folder / hub.TEMPLATES)
    return pinned
