"""The copies in a registry: the records that each version was made from, its system prompt, and its report's texts.

A version keeps its weights, its figures, the hashes of what it has seen and its other records. It verifies at each
step, since a new file is stored before the manifest names it, and an old one is removed after.
"""

import hashlib
import io
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_file
from lmloom.catalog.prompting import shared_system_prompt
from lmloom.data.record_keys import forgotten_ids, forgotten_in, names_any, read_keys, remove_from
from lmloom.operations.forgetting import Copy
from lmloom.registry.versions import Damaged, Versions
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.registry import MANIFEST, Manifest

_RECORDS = re.compile(r"artifacts/records/(\w+)/.*\.parquet")
_REPORT = "report.html"
# All that a report shows of records and of what models wrote. The page escapes those texts, so none has a tag in it.
_QUOTES = re.compile(rb'(?:<article>.*?</article>\s*|<table id="confusions">.*?</table>)+', re.DOTALL)
_IN_PLACE_OF_QUOTES = b'<p class="note">The texts were removed when records were forgotten.</p>\n'


class StoredModel:
    """One model of a registry. If it is not the project's own, the same id may mean another record there."""

    def __init__(self, versions: Versions, *, is_own: bool) -> None:
        self.versions, self.is_own = versions, is_own
        self.manifests: dict[int, Manifest] = {}
        for number in versions.numbers():
            with suppress(Damaged, UserError):  # Its records then count as those of no version.
                self.manifests[number] = versions.manifest(number)
        inputs = [pair for manifest in self.manifests.values() for pair in manifest["inputs"].items()]
        used = {blob for _, blob in inputs}
        records = {blob for name, blob in inputs if _RECORDS.fullmatch(name)}
        stored = versions.stored_blobs()
        found = {blob: read_keys(self.read(blob)) for blob in sorted(stored - (used - records))}
        self.keys: dict[str, pa.Table] = {blob: keys for blob, keys in found.items() if keys is not None}
        self._unreadable = (records & stored) - self.keys.keys()

    def read(self, blob: str) -> bytes:
        """Returns a stored file if it is Parquet, and does not fetch the rest of any other."""
        blocks = self.versions.store.blocks(self.versions.blob_key(blob))
        start = next(blocks, b"")
        return b"".join([start, *blocks]) if start.startswith(b"PAR1") else b""

    def splits_with(self, number: int, forgotten: Forgotten) -> set[str]:
        """Returns the splits in which a version's stored records have any of these."""
        files = self._records(number).items()
        return {name.split("/")[2] for name, blob in files if len(forgotten_in(self.keys[blob], forgotten))}

    def damaged(self) -> list[int]:
        """Returns the versions of which something cannot be read, and so not be searched."""
        manifests = self.manifests.items()
        unread = {number for number, each in manifests if self._unreadable.intersection(each["inputs"].values())}
        return sorted(unread | set(self.versions.numbers()) - self.manifests.keys())

    def copies(self, forgotten: Forgotten, affected: Collection[int]) -> Iterator[Copy]:
        """`affected` are the versions that have learnt from the records, and whose samples may repeat them."""
        versions, ids = self.versions, forgotten_ids(self.keys.values(), forgotten)
        holding = [blob for blob, keys in self.keys.items() if len(forgotten_in(keys, forgotten))]
        naming = [blob for blob, keys in self.keys.items() if names_any(keys, ids) and blob not in holding]
        for number, manifest in self.manifests.items():
            splits = self.splits_with(number, forgotten)
            is_unknown = self.is_own and not manifest["inputs"] and manifest["params"]["publish"].get("report_text")
            if (splits or is_unknown or number in affected) and self._has_quotes(number):
                yield Copy("report", versions.uri(number, _REPORT), partial(self._remove_quotes, number))
            if number in affected and self._loses_system_prompt(number, forgotten):
                remove = partial(versions.amend, number, lambda manifest: manifest.pop("system_prompt", None))
                yield Copy("system prompt", versions.uri(number, MANIFEST), remove)
            if splits:
                names = [name for name, blob in self._records(number).items() if blob in (*holding, *naming)]
                place = f"{versions.uri(number)}: {', '.join(sorted(splits))}"
                yield Copy("registry's inputs", place, partial(self._replace, number, names, splits, forgotten, ids))
        if blobs := [*naming, *holding]:  # In this order, since only the second kind says which ids are meant.
            place = f"{versions.store.uri(versions.blob_key(''))}: {len(blobs):,} of its files"
            yield Copy("registry's inputs", place, partial(self._remove_unused, blobs))
        if self.is_own and (folder := versions.store.path(versions.name)):
            for path in (*folder.glob("blobs/.*"), *folder.glob(".staging")):
                yield Copy("left by a killed process", str(path), partial(atomic.remove, path))

    def _records(self, number: int) -> dict[str, str]:
        return {name: blob for name, blob in self.manifests[number]["inputs"].items() if blob in self.keys}

    def _loses_system_prompt(self, number: int, forgotten: Forgotten) -> bool:
        """A version's system prompt stays if its params name it, or its other train records still share it."""
        manifest = self.manifests[number]
        named = [source.get("system") for source in manifest["params"]["sources"].values()]
        if manifest.get("system_prompt") in (None, *named):
            return False
        blobs = (blob for name, blob in self._records(number).items() if name.split("/")[2] == "train")
        shared = shared_system_prompt((io.BytesIO(self.read(blob)) for blob in blobs), forgotten)
        return shared != manifest["system_prompt"]

    def _replace(self, number: int, names: list[str], splits: set[str], forgotten: Forgotten, ids: set[str]) -> None:
        replaced = {}
        with tempfile.TemporaryDirectory(prefix="lmloom-") as folder:
            for name in names:
                (path := Path(folder, "records")).write_bytes(self.read(self.manifests[number]["inputs"][name]))
                remove_from(path, forgotten, ids)
                replaced[name] = hash_file(path)
                self.versions.store.upload(self.versions.blob_key(replaced[name]), path)

        def change(manifest: Manifest) -> None:
            manifest["inputs"].update(replaced)
            manifest["forgotten_from"] = sorted({*manifest.get("forgotten_from", ()), *splits})

        self.versions.amend(number, change)

    def _remove_unused(self, blobs: list[str]) -> None:
        used = {blob for number in self.manifests for blob in self.versions.manifest(number)["inputs"].values()}
        self.versions.remove_blobs(blob for blob in blobs if blob not in used)

    def _has_quotes(self, number: int) -> bool:
        """Also if their removal was cut short."""
        found = self.versions.store.read(self.versions.file_key(number, _REPORT))
        has_text = found and any(b"<pre>" in each or b"<table" in each for each in _QUOTES.findall(found[0]))
        return bool(has_text or (found and _REPORT not in self.manifests[number]["files"]))

    def _remove_quotes(self, number: int) -> None:
        """While the report changes, the manifest does not list it."""
        versions, key = self.versions, self.versions.file_key(number, _REPORT)
        page = _QUOTES.sub(_IN_PLACE_OF_QUOTES, b"".join(versions.store.blocks(key)))
        versions.amend(number, lambda manifest: manifest["files"].pop(_REPORT, None))
        versions.store.write(key, page)
        versions.amend(number, lambda manifest: manifest["files"].update({_REPORT: hashlib.sha256(page).hexdigest()}))
