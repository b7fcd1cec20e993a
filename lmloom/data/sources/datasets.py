"""A Hub dataset at a pinned revision, or a folder in the Hub's layout."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder
from lmloom.base.workspace import Workspace
from lmloom.data import prose
from lmloom.data.hub import reaching_hub
from lmloom.data.records import Item
from lmloom.params.schema import SourceSettings

_SPLIT_NAMES = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
}


def pin(name: str, settings: SourceSettings, workspace: Workspace) -> dict[str, str]:
    dataset = str(settings.dataset)
    if workspace.resolve(dataset).is_dir():
        return {"sha256": hash_folder(workspace.resolve(dataset))}
    if workspace.resolve(dataset).is_file():
        raise UserError(f"sources.{name}.dataset: `{dataset}` is a file. Give it as `path`.")
    from huggingface_hub import dataset_info

    with reaching_hub(f"sources.{name}.dataset", dataset):
        return {"revision": str(dataset_info(dataset, timeout=30).sha)}


def read(name: str, settings: SourceSettings, pinned: Any, workspace: Workspace) -> dict[str, Iterable[Item]]:
    import datasets

    key, dataset = f"sources.{name}.dataset", str(settings.dataset)
    where, options = dataset, {"revision": pinned.get("revision")}
    if "sha256" in pinned:
        if pin(name, settings, workspace) != pinned:
            raise UserError(
                f"{key}: {dataset} has changed since the snapshot. Run again without --resume, for a new one."
            )
        # `datasets` keys its cache of a folder by file times, and can serve stale rows. This key is the content.
        where = str(workspace.resolve(dataset))
        options = {"cache_dir": str(workspace.state / "datasets" / pinned["sha256"][:16])}
    datasets.disable_progress_bars()
    try:
        with reaching_hub(key, dataset):
            loaded = datasets.load_dataset(where, settings.subset, **options)
    except (ValueError, FileNotFoundError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).split("\n")[:2])[:500]
        raise UserError(
            f"{key}: `{dataset}` does not load: {cause.rstrip('.')}. Check `dataset` and `subset`."
        ) from None

    parts: dict[str, list[Iterator[Item]]] = {}
    for given, rows in loaded.items():
        split = "train" if len(loaded) == 1 else _SPLIT_NAMES.get(given.partition("_")[0])
        if split is None:
            raise UserError(
                f"{key}: `{dataset}` has a split `{given}`, which is none of train, validation and test. "
                "Save the splits that you want as JSONL, and give them as `path`."
            )
        parts.setdefault(split, []).append(_items(rows, f"{dataset}[{given}]", settings))
    return {split: chain(*items) for split, items in parts.items()}


def _items(rows: Any, place: str, settings: SourceSettings) -> Iterator[Item]:
    """In wikitext a row is only a line, so its rows are joined into articles."""
    items = (Item(f"{place}:{number}", row) for number, row in enumerate(rows, 1))
    column = settings.fields.text or "text"
    if column not in rows.column_names:
        return items
    head = [text for text in rows[:20][column] if isinstance(text, str) and text.strip()]
    if settings.format == "wikitext" or (settings.format == "auto" and prose.is_wikitext(head)):
        return prose.articles(Item(location, str(row[column] or "")) for location, row in items)
    return items
