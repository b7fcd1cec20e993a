"""Numbered, immutable versions of a model, and the pointer to the one in production."""

from collections.abc import Callable

from lmloom.base.workspace import Workspace
from lmloom.params.sources import S3Settings
from lmloom.storage.s3 import is_s3
from lmloom.storage.store import Bucket, Folder, Store


def open_store(
    registry: str, settings: S3Settings, workspace: Workspace, warn: Callable[[str], None] = lambda message: None
) -> Store:
    return Bucket(registry, settings, warn) if is_s3(registry) else Folder(workspace.resolve(registry))
