"""Uploads a version to the Hugging Face Hub: its model, its adapter and its card, and nothing else."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lmloom.base.errors import TransientError, UserError, first_line
from lmloom.base.secrets import read_secret
from lmloom.params.schema import HubSettings
from lmloom.registry.versions import Versions

CARD = "README.md"
_KEY = "publish.hub"
_STALE = ("model*.safetensors*", "adapter/*", "adapter_*", "base.json", "config.json", "chat_template.jinja")


def user(settings: HubSettings) -> str:
    """Returns the name of the account that the token belongs to."""
    with _client(settings, "the Hub does not know who you are") as api:
        return api.whoami()["name"]


def upload(versions: Versions, version: int, settings: HubSettings) -> bool:
    """Uploads the version as one commit, unless the repository has it already. Returns whether it did."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    if versions.index()["uploaded"].get(settings.repo) == version:
        return False
    failure = f"version {version} is in production, but was not uploaded to {settings.repo}"
    with tempfile.TemporaryDirectory(prefix="lmloom-hub-") as folder, _client(settings, failure) as api:
        api.create_repo(settings.repo, private=settings.private, exist_ok=True)
        found = api.model_info(settings.repo)
        if settings.private and not found.private:
            raise UserError(f"{_KEY}: {failure}, which is public. Make it private, or set {_KEY}.private to false.")
        versions.pull(version, Path(folder), _is_public)
        names = filter(_is_public, versions.manifest(version)["files"])
        files = {name.removeprefix("model/"): Path(folder) / name for name in names}
        others = (each.rfilename for each in found.siblings or () if each.rfilename not in files)
        operations = [
            *(CommitOperationAdd(name, path) for name, path in files.items()),
            *(CommitOperationDelete(name) for name in others if any(fnmatch(name, each) for each in _STALE)),
        ]
        api.create_commit(settings.repo, operations, commit_message=f"{versions.name} version {version}")
    versions.change_index(lambda index: index["uploaded"].update({settings.repo: version}))
    return True


def _is_public(name: str) -> bool:
    return name == CARD or name.startswith(("model/", "adapter/"))


@contextmanager
def _client(settings: HubSettings, failure: str) -> Iterator[Any]:
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import httpx

    local = errors.OfflineModeIsEnabled, errors.LocalTokenNotFoundError, ValueError
    try:
        yield HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=read_secret(settings.token_env) or None)
    except (errors.HfHubHTTPError, httpx.HTTPError, *local) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        passes = status >= 500 or status == 429 or isinstance(error, httpx.TransportError)
        fix = "Run again later" if passes else f"Check the name, and put a token that may write in {settings.token_env}"
        raise (TransientError if passes else UserError)(f"{_KEY}: {failure}: {first_line(error)} {fix}.") from None
