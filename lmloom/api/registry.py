"""The registry as its users see it: `lmloom models`, and the same from Python."""

import getpass
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.git import ignore_all_in
from lmloom.base.processes import quiet_libraries
from lmloom.base.workspace import Workspace
from lmloom.catalog.versions import VersionName, faults, find_version, require_loadable
from lmloom.evaluation.ancestry import is_affected
from lmloom.operations import deletion
from lmloom.operations.notify import Audience, Notifier
from lmloom.operations.references import References
from lmloom.params import environment
from lmloom.params.load import load
from lmloom.params.operations import Notice
from lmloom.params.schema import NAME, check_registry_name
from lmloom.params.sources import S3Settings
from lmloom.registry import approval, forgotten, hub, pointer
from lmloom.registry.versions import Damaged, Versions
from lmloom.storage import open_store
from lmloom.stored.registry import Manifest, Pointer, RegistryIndex, is_only_adapter, rejection_of

Version = int | str | None
_log = logging.getLogger(__name__)


class Registry:
    """The stored versions of your models. The methods do the same as the `lmloom models` commands.

    Name a version by its number, or as `latest`. For another model than the project's model, write `NAME@3` or
    `NAME@latest`. `NAME` alone means that model's production version, and None means the project's production version.

    To open a registry without a project, give a folder or `s3://BUCKET/PREFIX` as `location`.
    """

    def __init__(self, project: str | Path = ".", location: str | Path | None = None) -> None:
        quiet_libraries()
        self.workspace = Workspace.at(Path(project))
        params = load(self.workspace.params_file)[0] if self.workspace.params_file.exists() else None
        if location is None and params is None:
            raise UserError(
                f"{self.workspace.root} has no params.yaml. Go to your project's folder, or name a registry with "
                "--registry (`registry=` in Python)."
            )
        self.location = os.fspath(location) if location else params.registry if params else ""
        try:
            check_registry_name(self.location)
        except ValueError as error:
            raise UserError(f"--registry: {error}") from None
        self._own = params if params and self.location == params.registry else None
        """The project's params, unless this is another registry than theirs."""
        self.s3 = params.registry_s3 if params else S3Settings()
        self.store = open_store(self.location, self.s3, self.workspace)

    def find(self, version: Version) -> tuple[Versions, int]:
        """Returns the model's versions, and this version's number."""
        return find_version(self.store, self._named(version), "VERSION")

    def versions(self, name: str | None = None) -> list[dict[str, Any]]:
        """Lists the versions of the model `name`, or of all models. The oldest version comes first."""
        rows = []
        for versions in self._models(name):
            self._refresh_if_own(versions)
            current, pinned = _production(versions), versions.index()["pinned"]
            for number in versions.numbers():
                row = {"name": versions.name, "version": number, "pinned": number in pinned}
                rows.append({**row, **_facts(versions, number, current)})
        return rows

    def show(self, version: Version = None) -> dict[str, Any]:
        """Returns the version's manifest, together with its latest verdict and its history."""
        versions, number = self.find(version)
        self._refresh_if_own(versions)
        manifest, current = versions.manifest(number), _production(versions)
        return {
            **manifest,
            **_standing(versions, manifest, current),
            "uri": versions.uri(number),
            "pinned": number in versions.index()["pinned"],
            "history": pointer.history_of(current),
        }

    def pull(self, version: Version, folder: str | Path) -> Path:
        """Copies a version into a new folder, checks each file, and returns the path of its `model/`."""
        (versions, number), target = self.find(version), Path(folder).resolve()
        with atomic.building(atomic.require_new(target, "DIR")) as partial:
            versions.pull(number, partial)
            ignore_all_in(partial)
        if is_only_adapter(manifest := versions.manifest(number)):
            base = manifest["adapter_base"]
            _log.warning("warning: this version is only an adapter. It needs its base, %s, which is not copied.", base)
        return target / "model"

    def promote(self, version: Version, reason: str = "promoted by hand") -> int:
        """Puts a version into production without asking the gate. A version with damaged files is refused.

        A version that was rolled back or rejected must be named by its number, and not as `latest`.
        """
        versions, number = self.find(version)
        if self._named(version).version == "latest" and (fate := _turned_down(versions, number)):
            raise UserError(
                f"VERSION: the latest version of `{versions.name}` is version {number}, which was {fate}. To promote "
                f"that version anyway, give its number: lmloom models promote {versions.name}@{number}"
            )
        pointer.promote(versions, number, reason, require_loadable)
        self._announce(versions, number)
        return number

    def approve(self, version: Version, reason: str = "", by: str | None = None) -> int:
        """Puts a version that has passed the gate and waits for approval into production.

        The approval is refused if production has changed since the gate's comparison. `by` is the name to record, and
        its default is your login name.
        """
        versions, number = self.find(version)
        recorded = approval.approve(versions, number, by or _login_name(), reason, _require_approvable)
        self._announce(versions, number, ("promoted", f"Version {number} is in production: {recorded}."))
        return number

    def reject(self, version: Version, reason: str = "", by: str | None = None) -> int:
        """Turns down a version that waits for a person. No run promotes or holds the same model again."""
        versions, number = self.find(version)
        approval.reject(versions, number, by or _login_name(), reason)
        return number

    def rollback(self, name: str | None = None, reason: str = "rolled back") -> int:
        """Puts the previous production version back into production, and returns its number."""
        if name and (name.isdecimal() or "@" in name):
            raise UserError(
                "NAME: a rollback takes a model's name, and always returns to the previous production version. To "
                f"choose a version, run `lmloom models promote {name}`."
            )
        versions, _ = self.find(f"{self._named(name).name}@latest")  # Production may be missing.
        before, after = pointer.rollback(versions, reason, require_loadable)
        self._announce(
            versions, after, ("rolled_back", f"From version {before} to {after}: {reason}\n{waiting(after)}")
        )
        return after

    def pin(self, version: Version, pinned: bool = True) -> int:
        """Protects a version from deletion. With `pinned=False`, removes that protection."""
        versions, number = self.find(version) if pinned else self._find_even_if_gone(version)

        def change(index: RegistryIndex) -> None:
            if pinned and number in index["deleted"]:
                raise UserError(f"Version {number} of `{versions.name}` has just been deleted. Choose another version.")
            index["pinned"] = sorted(set(index["pinned"]) - {number} | ({number} if pinned else set()))

        versions.change_index(change)
        return number

    def delete(self, version: Version, force: bool = False) -> int:
        """Deletes a version, along with the records and files that no other version uses.

        `force` also deletes a version that the params name, or that is needed only to reproduce another version.
        """
        versions, number = self._find_even_if_gone(version)
        if number not in versions.index()["deleted"]:
            deletion.require_unneeded(versions, number, force=force)
            references = References.of(self.workspace.project)
            if self._own and not force and (place := references.to_version(versions, number)):
                raise UserError(
                    f"Version {number} of `{versions.name}` is named in {place}. Name another version there, or "
                    "delete this version anyway with --force."
                )
        deletion.delete(versions, number)
        return number

    def verify(self, version: Version = None) -> dict[str, list[str]]:
        """Checks the files of a version, or of all versions. Returns a list of problems for each `NAME@VERSION`.

        The method first repairs `production.json` and the index, if it has write access.
        """
        if version is None:
            chosen = [(each, each.expected()) for each in self._models(None)]
        else:
            versions, number = self._find_even_if_gone(version)
            if number in versions.index()["deleted"]:
                raise UserError(
                    f"VERSION: version {number} of `{versions.name}` has been deleted. Choose another version."
                )
            chosen = [(versions, [number])]
        known: dict[str, str] = {}
        found: dict[str, list[str]] = {}
        for versions, numbers in chosen:
            found |= {f"{versions.name}@{number}": list(faults(versions, number, known)) for number in numbers}
            _refresh(versions)
            if fault := pointer.fault(versions):
                found[f"{versions.name}@production"] = [fault]
        return found

    def _find_even_if_gone(self, version: Version) -> tuple[Versions, int]:
        """Also finds a version whose files are missing, or whose deletion was cut short."""
        name, wanted = self._named(version)
        versions = Versions(self.store, name)
        is_plain = wanted.isdecimal() and NAME.fullmatch(name)
        if is_plain and int(wanted) in (*versions.expected(), *versions.index()["deleted"]):
            return versions, int(wanted)
        return self.find(version)

    def _named(self, version: Version) -> VersionName:
        named = VersionName.parse(str("" if version is None else version))
        if named.version or not (named.name.isdecimal() or named.name in ("", "latest", "production")):
            return named
        if self._own:
            return VersionName(self._own.name, named.name)
        if len(names := self.store.names()) != 1:
            raise UserError(
                f"VERSION: say which model, as NAME@VERSION. The models in {self.store.uri()} are: "
                f"{', '.join(names) or 'none'}."
            )
        return VersionName(names[0], named.name)

    def _models(self, name: str | None) -> list[Versions]:
        if name:
            return [find_version(self.store, VersionName(VersionName.parse(name).name, "latest"), "NAME")[0]]
        if (folder := self.store.path()) and (folder / "index.json").exists():
            raise UserError(f"--registry: {self.store.uri()} is one model's folder. Give the folder above it.")
        if folder and not self._own and not folder.is_dir():
            raise UserError(f"--registry: there is no folder {self.store.uri()}. Check the path.")
        if self._own:
            Versions(self.store, self._own.name).index()  # It names a link that leads nowhere.
        return [Versions(self.store, each) for each in self.store.names()]

    def _refresh_if_own(self, versions: Versions) -> None:
        """Through --registry, the folder may be mounted under another path than the model server's."""
        if self._own:
            _refresh(versions)

    def _announce(self, versions: Versions, number: int, news: tuple[Notice, str] | None = None) -> None:
        """If this is the project's own model: sends the news, and uploads the version to the Hub."""
        if _is_affected(versions, number):
            _log.warning("warning: version %d has learnt from records that have since been forgotten.", number)
        if not (self._own and versions.name == self._own.name):
            return
        with environment.of(self.workspace.project):
            if news:
                with Notifier(Audience.of(self._own), None, versions.uri(number), _log.warning) as notifier:
                    notifier.send(*news)
            if self._own.publish.hub:
                hub.upload(versions, number, self._own.publish.hub)


def waiting(arguments: object) -> str:
    """Says what a rollback means for later runs. The arguments name the version that is in production again."""
    return (
        "Runs now promote nothing, and hold each version that passes the gate. To end this pause and keep this "
        f"version, run `lmloom models promote {arguments}`."
    )


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def _require_approvable(versions: Versions, number: int) -> None:
    require_loadable(versions, number)
    if is_affected(versions, number, forgotten.read(versions)):
        raise UserError(
            f"Version {number} of `{versions.name}` cannot be approved. It has learnt from records that have since "
            "been forgotten. Run the pipeline again to train a model without them. To put this version into "
            f"production anyway, run: lmloom models promote {versions.name}@{number}"
        )


def _turned_down(versions: Versions, number: int) -> str | None:
    """What a person has done to keep this version out of production, if anything."""
    if rejection_of(versions.index(), number):
        return "rejected"
    is_withdrawn = versions.has(number) and pointer.was_withdrawn(
        _production(versions), versions.manifest(number)["identity"]
    )
    return "rolled back" if is_withdrawn else None


def _production(versions: Versions) -> Pointer | None:
    """A person must be able to look at the versions in order to choose one, when the pointer is lost."""
    try:
        return pointer.production(versions)
    except pointer.Lost as error:
        _log.warning("warning: %s", error)
        return None


def _refresh(versions: Versions) -> None:
    with suppress(OSError, UserError):  # The registry may be one that can only be read.
        pointer.refresh(versions)


def _standing(versions: Versions, manifest: Manifest, current: Pointer | None) -> dict[str, Any]:
    """Where a person has overruled the last run, the reason is theirs."""
    known, stored = versions.index(), versions.verdict(manifest["version"])
    verdict: dict[str, Any] = dict(stored or manifest.get("verdict") or {})
    saw_forgotten = _is_affected(versions, manifest["version"])
    is_awaited = approval.is_awaited(known, manifest["version"], stored) and not saw_forgotten
    if rejection := rejection_of(known, manifest["version"]):
        verdict |= {"held": False, "reason": approval.in_words(rejection)}
    is_current = bool(current and current["version"] == manifest["version"])
    is_overtaken = any(entry["version"] >= manifest["version"] for entry in pointer.history_of(current))
    if current and is_current:
        verdict |= {"promoted": True, "held": False, "reason": current["reason"]}
        if not pointer.is_by_verdict(current):  # The run's comparison is not why it is there.
            verdict |= {"gate": None, "production": None}
        if current["history"][-1]["action"] == pointer.ROLLBACK:
            verdict["reason"] = f"restored in place of version {current['history'][-2]['version']}: {current['reason']}"
    return {
        "verdict": verdict,
        "production": is_current,
        "rolled_back": pointer.was_withdrawn(current, manifest["identity"]),
        "held": is_awaited or (bool(verdict.get("held")) and not is_overtaken),
        **({"awaits_approval": True} if is_awaited else {}),
        **({"rejected": rejection} if rejection else {}),
        **({"saw_forgotten_records": True} if saw_forgotten else {}),
    }


def _is_affected(versions: Versions, number: int) -> bool:
    with suppress(Damaged, UserError):  # A person must be able to look and to roll back, whatever is damaged.
        return is_affected(versions, number, forgotten.read(versions))
    return False


def _facts(versions: Versions, number: int, current: Pointer | None) -> dict[str, Any]:
    try:
        manifest = versions.manifest(number)
    except (Damaged, UserError) as error:
        return {"production": pointer.version_of(current) == number, "rolled_back": False, "reason": str(error)}
    scores, standing = manifest["metrics"]["evaluate"], _standing(versions, manifest, current)
    return {
        "reason": standing.pop("verdict").get("reason", ""),
        **standing,
        "created": manifest["created"],
        **{name: scores.get(name) for name in ("perplexity", "bits_per_byte")},
        **{name: value for name, value in scores.items() if name in ("answers", "preference")},
    }
