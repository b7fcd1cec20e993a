"""Pins a MODEL, and later turns that pin into a folder that transformers loads, or into the start of a run.

A checkpoint, an adapter or a state dict is made into a whole model once, under `.lmloom/models/`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from lmloom.base import atomic, remote_code
from lmloom.base.errors import LmloomError, UnusableTokenizer, UserError, did_you_mean
from lmloom.base.hashing import hash_file, hash_folder, hash_value, visible_files
from lmloom.base.locks import locked
from lmloom.base.workspace import Workspace
from lmloom.catalog.revisions import names_revision
from lmloom.catalog.versions import VersionName, find_version, reference_to, require_loadable, top_checksum
from lmloom.data.hub import reaching_hub
from lmloom.data.pins import changed, unchanged
from lmloom.params.load import load
from lmloom.params.validate import validate
from lmloom.registry.versions import Versions
from lmloom.storage.checkpoints import fetch_if_stored
from lmloom.storage.store import Store
from lmloom.stored import adapters, checkpoints
from lmloom.stored.checkpoints import Checkpoint, Origin, Rules
from lmloom.stored.pins import Architecture, FolderPin, HubPin, ModelPin, StateDictPin, TokenizerPin
from lmloom.trainer.job import Start
from lmloom.trainer.settings import ModelSettings

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")
NO_LIMIT = 1 << 30
"""Stands in for the length limit of a model that has none."""
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
"""The patterns of a model's config and tokenizer."""
TEMPLATES = "additional_chat_templates"


class Unavailable(UserError):
    """A pinned model has changed, or cannot be found."""


class Catalog:
    """The models that a project can name. In each method, `key` says in errors where a name came from."""

    def __init__(self, workspace: Workspace, store: Store | None = None) -> None:
        """Without a store, the registry is that of the workspace's params.yaml."""
        self.workspace, self._store = workspace, store

    def pin(
        self, reference: str, key: str = "model.base", *, tokenizer_only: bool = False, revision: str | None = None
    ) -> ModelPin:
        if revision and (VersionName.in_model(reference) or self.workspace.resolve(reference).exists()):
            raise UserError(f"model.revision: `{reference}` is not on the Hub, and has no revisions. Remove this key.")
        if named := VersionName.in_model(reference):
            versions, number = self._find(named, key)
            return {"reference": reference_to(versions.name, number), "identity": versions.manifest(number)["identity"]}
        if names_revision(reference):
            raise UserError(
                f"{key}: only `compare`, `evaluate` and `generate` take a Git revision. Use registry:NAME@N."
            )
        fetch_if_stored(folder := self.workspace.resolve(reference), self.workspace)
        if (folder / checkpoints.INDEX).exists() or (folder.name.startswith("step-") and not folder.exists()):
            Checkpoint.named(folder, key)
            return {"reference": reference, "checkpoint": hash_folder(folder)}
        if folder.exists():
            return _pin_folder(reference, folder, key, tokenizer_only)
        if re.fullmatch(r"[\w.-]+@\w+", reference):
            meant = reference_to(*VersionName.parse(reference))
            raise UserError(f"{key}: there is no folder `{reference}`. Did you mean `{meant}`?")
        try:
            return _pin_on_hub(reference, revision, key, tokenizer_only=tokenizer_only)
        except LmloomError:
            beside = [each.parent.name for each in folder.parent.glob("*/config.json")]
            if "/" in reference and get_close_matches(folder.name, beside):
                raise UserError(
                    f"{key}: there is no folder `{reference}`. {did_you_mean(folder.name, beside)}"
                ) from None
            raise

    def locate(self, pinned: ModelPin, key: str = "model.base", *, weights: bool = True) -> Path:
        """The local folder of what was pinned. From the Hub, `weights` says whether to fetch those too."""
        reference = pinned["reference"]
        try:
            if "revision" in pinned:
                return _download(pinned, key, weights=weights)
            # A pin of the first release has no `templates`.
            if not pinned.items() <= self.pin(reference, key, tokenizer_only="tokenizer_sha256" in pinned).items():
                raise changed(f"{key}: {reference}")
        except UserError as error:
            raise Unavailable(str(error), public=error.public) from None
        named = VersionName.in_model(reference)
        return self.local_copy(*self._find(named, key)) / "model" if named else self.workspace.resolve(reference)

    def fetch(self, pinned: ModelPin, key: str = "model.base", *, weights: bool = True) -> Path:
        """A local folder with the whole model. Without `weights`, those may be missing."""
        if "weights" in pinned:
            return self.made(pinned, lambda folder: self._from_state_dict(pinned, folder)) / "model"
        return self.whole(self._exported(pinned, key, weights))

    def architecture(self, pinned: ModelPin) -> Architecture:
        """The config of a model that has just been pinned, or of its base. This reads no weights."""
        if "weights" in pinned:
            return self.architecture(pinned["in"]) if "reference" in pinned["in"] else pinned["in"]
        is_folder = "sha256" in pinned or "checkpoint" in pinned  # `locate` would hash its weights again.
        folder = self.workspace.resolve(pinned["reference"]) if is_folder else self.locate(pinned, weights=False)
        if "checkpoint" in pinned:
            origin = Checkpoint.named(folder, "model.base").index["origin"]
            return self.architecture(origin["base"]) if origin["base"] else origin["architecture"] or {}
        if adapters.is_adapter(folder):
            return self.architecture(adapters.read_note(folder)["base"])
        return atomic.read_json(folder / "config.json")

    def folder_of(self, model: str) -> Path:
        """A local folder with the whole model that a command's MODEL names."""
        return self.fetch(self.pin(model, "MODEL"), "MODEL")

    def whole(self, folder: Path) -> Path:
        """The folder itself or, if it holds just an adapter, the model with that merged in."""
        if not adapters.is_adapter(folder):
            return folder

        def make(target: Path) -> None:
            from lmloom.trainer.export.exporters import merge

            merge(self._earlier_base(adapters.read_note(folder)["base"], folder), folder, target / "model")

        return self.made(hash_folder(folder), make) / "model"

    def adapter_of(self, pinned: ModelPin) -> Path | None:
        """The adapter that this model was made with, if it was exported with one."""
        if "weights" in pinned or "revision" in pinned:
            return None
        return adapters.beside(self._exported(pinned, "model.base", True))

    def start_of(self, origin: Origin, rules: Rules) -> Start:
        """The model before its first step, with its files at hand."""
        base, adapter = origin["base"], None
        if base and origin["adapter"]:
            adapter = self.adapter_of(base)
            if adapter is None or hash_folder(adapter) != origin["adapter"]:
                raise UserError(
                    f"model.base: the adapter of {base['reference']} has changed. Restore the adapter, or start a new "
                    "run."
                )
            base = adapters.read_note(adapter)["base"]
        return Start(
            seed=origin["seed"],
            model=validate(ModelSettings, origin["model"]),
            base_folder=(self._earlier_base(base, adapter) if adapter else self.fetch(base)) if base else None,
            base_pin=base,
            architecture=origin["architecture"],
            adapter=adapter,
            rules=rules,
        )

    def export_checkpoint(self, checkpoint: Checkpoint, folder: Path, *, ships: bool = True) -> None:
        """Writes `model/` and `adapter/` into the folder, in a type that keeps what was learnt.

        A copy that does not ship follows the checkpoint's own rules, since one pin must always give the same weights.
        """
        from lmloom.trainer.export.exporters import export

        origin = checkpoint.index["origin"]
        if origin["base"]:
            self._earlier_base(origin["base"], checkpoint.folder)
        rules = replace(checkpoint.rules, widen_export=True) if ships else checkpoint.rules
        export(self.start_of(origin, rules), checkpoint, folder, ships=ships)

    def local_copy(self, versions: Versions, number: int) -> Path:
        """The folder that holds a version's `model/`: the registry's own, or a checked copy of a remote one."""
        return versions.path(number) or self.made(
            versions.manifest(number)["identity"], lambda folder: versions.pull(number, folder)
        )

    def checked_model(self, versions: Versions, number: int) -> Path:
        """A local folder with a version's whole model. A version with damaged files is refused."""
        require_loadable(versions, number)
        return self.whole(self.local_copy(versions, number) / "model")

    def made(self, identity: object, make: Callable[[Path], None]) -> Path:
        """A folder under `.lmloom/models/`, which `make` fills the first time."""
        folder = self.workspace.cached("models", hash_value(identity)[:16])
        with locked(self.workspace.lock(f"model-{folder.name}")):
            if not folder.exists():
                with atomic.building(folder) as partial:
                    make(partial)
        return folder

    def _exported(self, pinned: ModelPin, key: str, weights: bool) -> Path:
        def make(folder: Path) -> None:
            self.export_checkpoint(Checkpoint.named(self.locate(pinned, key), key), folder, ships=False)

        if "checkpoint" in pinned:
            return self.made(pinned["checkpoint"], make) / "model"
        return self.locate(pinned, key, weights=weights)

    def _earlier_base(self, pinned: ModelPin, needed_by: Path) -> Path:
        try:
            return self.fetch(pinned, "the base that it was trained on")
        except Unavailable as error:
            raise UserError(
                f"{needed_by} needs the base that it was trained on, {pinned['reference']}, which has changed or "
                f"cannot be found from {self.workspace.project}. Restore that base model, or work in the project that "
                "did the training."
            ) from error

    def _from_state_dict(self, pinned: StateDictPin, folder: Path) -> None:
        from lmloom.tokenization.tokenizer import load_tokenizer
        from lmloom.trainer.export.portable import respell_config
        from lmloom.trainer.model.loading import load_config, new_config
        from lmloom.trainer.model.state_dicts import save_as_model

        base = self.fetch(pinned["in"], weights=False) if "reference" in pinned["in"] else None
        config = load_config(base) if base else new_config(pinned["in"])
        base_size = config.get_text_config().vocab_size
        # Weights of another size were trained with another tokenizer, which the user must then name.
        if save_as_model(unchanged(pinned["weights"], self.workspace), config, folder / "model") == base_size and base:
            with suppress(UnusableTokenizer):
                load_tokenizer(base).save_pretrained(folder / "model")
        respell_config(folder / "model", base, pinned["in"])

    def _find(self, named: VersionName, key: str) -> tuple[Versions, int]:
        if self._store is None:
            if not self.workspace.params_file.exists():
                raise UserError(f"{key}: `{named.name}` is in a project's registry. Go to that project's folder.")
            self._store = Versions.of(load(self.workspace.params_file)[0], self.workspace).store
        return find_version(self._store, named, key)


def pinned_files(folder: Path, *, tokenizer_only: bool) -> list[Path]:
    """The files of a model's folder that can shape a result."""
    found = [path for pattern in (SMALL_FILES if tokenizer_only else ["[!.]*"]) for path in folder.glob(pattern)]
    return [*filter(Path.is_file, found), *visible_files(folder / TEMPLATES)]


def length_limit(folder: Path) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    return limit_in(atomic.read_json(folder / "config.json"))


def limit_in(config: Architecture) -> int | None:
    config = config.get("text_config") or config
    return next((config[name] for name in _LIMIT_KEYS if isinstance(config.get(name), int) and config[name] > 0), None)


def _pin_folder(reference: str, folder: Path, key: str, tokenizer_only: bool) -> FolderPin | TokenizerPin:
    if folder.is_file():
        raise UserError(
            f"{key}: {folder} is a file. Name a model's folder. A state dict goes in model.weights, together with a "
            "base model. A config file goes in model.config."
        )
    if not (tokenizer_only or (folder / "config.json").is_file() or adapters.is_adapter(folder)):
        wholes = (each for each in (folder / "model", folder.parent / "model") if (each / "config.json").is_file())
        fix = next((f"Did you mean {each}?" for each in wholes), "Name the folder of a whole, merged model.")
        if (folder / "params.yaml").is_file():
            fix = "This folder is a project. Name its model as registry:NAME, or name its artifacts/model folder."
        cause = "is a LoRA adapter" if (folder / "adapter_config.json").is_file() else "has no config.json"
        raise UserError(f"{key}: {folder} {cause}. {fix}")
    files = pinned_files(folder, tokenizer_only=tokenizer_only)
    checksum = top_checksum({path.name: hash_file(path) for path in files if path.parent == folder})
    pinned: FolderPin | TokenizerPin = (
        {"reference": reference, "tokenizer_sha256": checksum}
        if tokenizer_only
        else {"reference": reference, "sha256": checksum}
    )
    if (folder / TEMPLATES).is_dir():
        pinned["templates"] = hash_folder(folder / TEMPLATES)
    return pinned


def _pin_on_hub(reference: str, revision: str | None, key: str, *, tokenizer_only: bool) -> HubPin:
    """With no network, this pins the cached revision."""
    from huggingface_hub import errors, hf_hub_download

    with reaching_hub(key, reference, revision):
        try:
            file = hf_hub_download(reference, "config.json", revision=revision)
        except errors.EntryNotFoundError:
            if not tokenizer_only:
                raise
            file = hf_hub_download(reference, "tokenizer_config.json", revision=revision)
    return HubPin(reference=reference, revision=Path(file).parent.name)


def _download(pinned: HubPin, key: str, *, weights: bool) -> Path:
    from huggingface_hub import get_token, snapshot_download

    def get(patterns: list[str], ignored: str | None = "*/*") -> Path:
        # The library's threads would not see a token in the project's `.env`.
        options = {"allow_patterns": patterns, "ignore_patterns": ignored, "token": get_token()}
        with reaching_hub(key, pinned["reference"]):
            return Path(snapshot_download(pinned["reference"], revision=pinned["revision"], **options))  # type: ignore[call-overload]

    code = ["*.py"] if remote_code.is_trusted() else []
    folder = get(SMALL_FILES + code + (["model*.safetensors"] if weights else []))
    get([f"{TEMPLATES}/*.jinja"], None)
    if weights and not any(folder.glob("model*.safetensors")):
        get(["pytorch_model*.bin"])
    return folder
