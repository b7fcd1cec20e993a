"""The DVC remote in `cluster.storage`. It is in no config file, and holds only the results of lmloom's stages."""

from contextlib import suppress

from lmloom.base.errors import UserError
from lmloom.flows.dvc.cache import files_in
from lmloom.params.cluster import ClusterSettings
from lmloom.params.load import parse
from lmloom.storage.store import Store

Remote = dict[str, str]
"""The remote's section of DVC's config. The keys come from the environment."""
_FOLDER = "stage-cache"


def remote_of(cluster: ClusterSettings) -> Remote | None:
    if not cluster.storage:
        return None
    options = {"endpointurl": cluster.s3.endpoint_url, "profile": cluster.s3.profile}
    return {"url": f"{cluster.storage.rstrip('/')}/{_FOLDER}", **{key: each for key, each in options.items() if each}}


def unused(store: Store, outputs: set[str]) -> list[str]:
    """Returns the keys of all that does not belong to these outputs, in the order in which to remove them.

    DVC takes an entry or a folder's listing as proof that the files are there, so those go first.
    """
    keys = [f"{_FOLDER}/{key}" for key in store.keys(_FOLDER)]
    objects = {"".join(key.split("/")[-2:]): key for key in keys if key.startswith(f"{_FOLDER}/files/")}
    listings = (objects[name] for name in outputs & objects.keys() if name.endswith(".dir"))
    used = outputs | {name for key in listings for name in files_in(_text(store, key)).values()}
    entries = [key for key in keys if key.startswith(f"{_FOLDER}/runs/") and not _is_among(outputs, store, key)]
    going = sorted(objects.keys() - used, key=lambda name: (not name.endswith(".dir"), name))
    return [*entries, *(objects[name] for name in going)]


def _is_among(outputs: set[str], store: Store, entry: str) -> bool:
    """A damaged entry is of no use. One that the store refuses to give may still be needed, so that error is raised."""
    text = _text(store, entry)
    with suppress(UserError, LookupError, TypeError):
        return {each["md5"] for each in parse(text, entry)["outs"]} <= outputs
    return False


def _text(store: Store, key: str) -> str:
    return (store.read(key) or (b"",))[0].decode(errors="replace")
