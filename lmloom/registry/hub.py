"""Uploads a version to the Hugging Face Hub: its model, its adapter and its card, and nothing else."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmloom.base.errors import LmloomError, TransientError, UserError, first_line, is_transient
from lmloom.base.events import Events
from lmloom.base.secrets import read_secret
from lmloom.params.schema import HubSettings, PublishSettings
from lmloom.registry import pointer
from lmloom.registry.versions import Versions

CARD = "README.md"
_KEY = "publish.hub"
_LOADED = re.compile(
    r"(adapter/)?(model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|base\.json"
    r"|((adapter|generation|tokenizer)_)?config\.json|tokenizer\.(json|model)|special_tokens_map\.json"
    r"|added_tokens\.json|vocab\.(json|txt)|merges\.txt|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja)"
)
"""The files that a loader takes for a part of the model, whichever upload left them."""


def check(settings: HubSettings) -> str:
    """Raises if an upload would be refused, and changes nothing. Returns the name of the token's account."""
    from huggingface_hub.errors import RepositoryNotFoundError

    failure = f"nothing can be uploaded to {settings.repo}"
    with _client(settings, failure) as api:
        account = api.whoami()
        token = account.get("auth", {}).get("accessToken", {})
        fix = f"Put a token with write access to the repository in {settings.token_env}."
        if token.get("role") == "read":
            raise UserError(f"{_KEY}: {failure}, since the token is read-only. {fix}")
        try:
            api.auth_check(settings.repo, write=True)
            _require_private(api.model_info(settings.repo), settings, failure)
        except RepositoryNotFoundError:
            if settings.repo.partition("/")[0].lower() not in _owners(account, token):
                raise UserError(f"{_KEY}: {failure}, which the token can neither find nor create. {fix}") from None
        return account["name"]


def upload_production(versions: Versions, settings: PublishSettings, events: Events) -> None:
    """Sends the Hub what is in production, whatever a run has done, which makes up for an upload that failed."""
    try:
        with suppress(pointer.Lost):
            number = pointer.version_of(pointer.production(versions)) if settings.hub else None
            if settings.hub and number and upload(versions, number, settings.hub):
                events.info(f"uploaded version {number} to {settings.hub.repo}")
    except LmloomError as error:
        if settings.promote != "never":
            raise
        events.warn(str(error))  # Production is not an experiment's business.


def upload(versions: Versions, version: int, settings: HubSettings) -> bool:
    """Uploads the version as one commit, unless the repository has it already. Returns whether it did."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    if (last := versions.index()["uploaded"].get(settings.repo)) == version:
        return False
    failure = f"version {version} is in production, but was not uploaded to {settings.repo}"
    with tempfile.TemporaryDirectory(prefix="lmloom-hub-") as folder, _client(settings, failure) as api:
        api.create_repo(settings.repo, private=settings.private, exist_ok=True)
        _require_private(found := api.model_info(settings.repo), settings, failure)
        versions.pull(version, Path(folder), _is_public)
        files = _files_of(versions, version)
        earlier = _files_of(versions, last) if last and versions.has(last) else {}
        others = (each.rfilename for each in found.siblings or () if each.rfilename not in files)
        operations = [
            *(CommitOperationAdd(name, Path(folder, own)) for name, own in files.items()),
            *(CommitOperationDelete(name) for name in others if name in earlier or _LOADED.fullmatch(name)),
        ]
        api.create_commit(settings.repo, operations, commit_message=f"{versions.name} version {version}")
    versions.change_index(lambda index: index["uploaded"].update({settings.repo: version}))
    return True


def _owners(account: dict[str, Any], token: dict[str, Any]) -> set[str]:
    """Returns the users and organizations for which the token can create a repository."""
    names = [account["name"], *(each["name"] for each in account.get("orgs", ()) if each.get("roleInOrg") != "read")]
    if "fineGrained" in token:
        scopes = token["fineGrained"].get("scoped", ())
        names = [each["entity"].get("name", "") for each in scopes if "repo.write" in each["permissions"]]
    return {name.lower() for name in names}


def _require_private(repository: Any, settings: HubSettings, failure: str) -> None:
    if settings.private and not repository.private:
        raise UserError(
            f"{_KEY}: {failure}, which is public. Make the repository private, or set {_KEY}.private to false."
        )


def _files_of(versions: Versions, version: int) -> dict[str, str]:
    """Maps each file's name on the Hub to its name in the version."""
    return {name.removeprefix("model/"): name for name in versions.manifest(version)["files"] if _is_public(name)}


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
        passes = is_transient(status) or isinstance(error, httpx.TransportError)
        fix = (
            "Run again later"
            if passes
            else f"Check the repository's name, and put a token with write access in {settings.token_env}"
        )
        raise (TransientError if passes else UserError)(f"{_KEY}: {failure}: {first_line(error)} {fix}.") from None
