"""Turns a pin into a folder that transformers loads, and into the start of a run.

A checkpoint, an adapter or a state dict is made into a whole model once, under `.lmloom/models/`.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lmloom.base.errors import UnusableTokenizer, UserError
from lmloom.base.hashing import hash_folder
from lmloom.catalog.models import Catalog, Unavailable
from lmloom.data.pins import unchanged
from lmloom.params.validate import validate
from lmloom.stored import adapters
from lmloom.stored.checkpoints import Checkpoint, Origin
from lmloom.stored.pins import ModelPin, StateDictPin
from lmloom.stored.rules import Rules
from lmloom.trainer.job import Start
from lmloom.trainer.settings import ModelSettings


def fetch(pinned: ModelPin, catalog: Catalog, key: str = "model.base", *, weights: bool = True) -> Path:
    """A local folder with the whole model. Without `weights`, those may be missing."""
    if "weights" in pinned:
        return catalog.made(pinned, lambda folder: _from_state_dict(pinned, catalog, folder)) / "model"
    return whole(_exported(pinned, catalog, key, weights), catalog)


def whole(folder: Path, catalog: Catalog) -> Path:
    """The folder itself or, if it holds just an adapter, the model with that merged in."""
    if not adapters.is_adapter(folder):
        return folder

    def make(target: Path) -> None:
        from lmloom.trainer.export.writing import merge

        merge(_earlier_base(adapters.read_note(folder)["base"], folder, catalog), folder, target / "model")

    return catalog.made(hash_folder(folder), make) / "model"


def adapter_of(pinned: ModelPin, catalog: Catalog) -> Path | None:
    """The adapter that this model was made with, if it was exported with one."""
    if "weights" in pinned or "revision" in pinned:
        return None
    return adapters.beside(_exported(pinned, catalog, "model.base", True))


def start_of(origin: Origin, rules: Rules, catalog: Catalog) -> Start:
    """The model before its first step, with its files at hand."""
    base, adapter = origin["base"], None
    if base and origin["adapter"]:
        adapter = adapter_of(base, catalog)
        if adapter is None or hash_folder(adapter) != origin["adapter"]:
            raise UserError(f"model.base: the adapter of {base['reference']} has changed. Restore it, or start anew.")
        base = adapters.read_note(adapter)["base"]
    return Start(
        seed=origin["seed"],
        model=validate(ModelSettings, origin["model"]),
        base_folder=(_earlier_base(base, adapter, catalog) if adapter else fetch(base, catalog)) if base else None,
        base_pin=base,
        architecture=origin["architecture"],
        adapter=adapter,
        rules=rules,
    )


def export_checkpoint(checkpoint: Checkpoint, catalog: Catalog, folder: Path, *, ships: bool = True) -> None:
    """Writes `model/` and `adapter/` into the folder, in a type that keeps what was learnt.

    A copy that does not ship follows the checkpoint's own rules, since one pin must always give the same weights.
    """
    from lmloom.trainer.export.writing import export

    origin = checkpoint.index["origin"]
    if origin["base"]:
        _earlier_base(origin["base"], checkpoint.folder, catalog)
    rules = replace(checkpoint.rules, widen_export=True) if ships else checkpoint.rules
    export(start_of(origin, rules, catalog), checkpoint, folder, ships=ships)


def _exported(pinned: ModelPin, catalog: Catalog, key: str, weights: bool) -> Path:
    def make(folder: Path) -> None:
        export_checkpoint(Checkpoint.named(catalog.locate(pinned, key), key), catalog, folder, ships=False)

    if "checkpoint" in pinned:
        return catalog.made(pinned["checkpoint"], make) / "model"
    return catalog.locate(pinned, key, weights=weights)


def _earlier_base(pinned: ModelPin, needed_by: Path, catalog: Catalog) -> Path:
    try:
        return fetch(pinned, catalog, "the base that it was trained on")
    except Unavailable as error:
        raise UserError(
            f"{needed_by} needs the base that it was trained on, {pinned['reference']}, which has changed or cannot "
            f"be found from {catalog.workspace.project}. Restore it, or work in the project that trained it."
        ) from error


def _from_state_dict(pinned: StateDictPin, catalog: Catalog, folder: Path) -> None:
    from lmloom.tokenization.tokenizer import load_tokenizer
    from lmloom.trainer.export.portable import respell_config
    from lmloom.trainer.model.loading import load_config, new_config
    from lmloom.trainer.model.state_dicts import save_as_model

    base = fetch(pinned["in"], catalog, weights=False) if "reference" in pinned["in"] else None
    config = load_config(base) if base else new_config(pinned["in"])
    base_size = config.get_text_config().vocab_size
    # Weights of another size were trained with another tokenizer, which the user must then name.
    if save_as_model(unchanged(pinned["weights"], catalog.workspace), config, folder / "model") == base_size and base:
        with suppress(UnusableTokenizer):
            load_tokenizer(base).save_pretrained(folder / "model")
    respell_config(folder / "model", base, pinned["in"])
