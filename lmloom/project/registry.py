"""The registry as its users see it: `lmloom models`, and the same from Python."""

import os
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.processes import quiet_libraries
from lmloom.base.workspace import Workspace
from lmloom.params.load import load, load_environment
from lmloom.params.schema import Params, check_registry_name
from lmloom.params.sources import S3Settings
from lmloom.registry import hub, open_store, pointer
from lmloom.registry.versions import Damaged, Versions
from lmloom.s3 import is_s3
from lmloom.tasks.models import version_in

Version = int | str | None


class Registry:
    """A version is a number, `latest`, `NAME` or `NAME@` one of those. None is the project's model in production.

    With `location`, a folder or `s3://BUCKET/PREFIX`, no project is needed.
    """

    def __init__(self, project: str | Path = ".", location: str | Path | None = None) -> None:
        quiet_libraries()
        self.workspace = Workspace.at(Path(project))
        load_environment(self.workspace.project)
        self.params: Params | None = None
        if location is None or self.workspace.params_file.exists():
            self.params = load(self.workspace.params_file)[0]
        self.location = os.fspath(location) if location else self.params.registry if self.params else ""
        try:
            check_registry_name(self.location)
        except ValueError as error:
            raise UserError(f"--registry: {error.args[0]}.") from None
        self._is_own = self.params is not None and self.location == self.params.registry
        self.s3 = self.params.registry_s3 if self.params else S3Settings()
        self.store = open_store(self.location, self.s3, self.workspace)

    def find(self, version: Version) -> tuple[Versions, int]:
        return version_in(self.store, self._spelt_out(version), "VERSION")

    def versions(self, name: str | None = None) -> list[dict[str, Any]]:
        """Of this model, or of all, the oldest first."""
        rows = []
        for versions in self._models(name):
            current, pinned = (pointer.production(versions) or {}).get("version"), versions.index()["pinned"]
            for number in versions.numbers():
                row = {"name": versions.name, "version": number, "production": number == current}
                rows.append({**row, "pinned": number in pinned, **_facts(versions, number)})
        return rows

    def show(self, version: Version = None) -> dict[str, Any]:
        """The manifest, with the latest verdict and what has happened to the version since."""
        versions, number = self.find(version)
        manifest, current = versions.manifest(number), pointer.production(versions) or {}
        return {
            **manifest,
            "verdict": versions.verdict(number) or manifest.get("verdict"),
            "uri": versions.uri(number),
            "production": current.get("version") == number,
            "pinned": number in versions.index()["pinned"],
            "history": current.get("history", []),
        }

    def pull(self, version: Version, folder: str | Path) -> Path:
        """Copies a version into a new folder, checks each file, and returns the path of its `model/`."""
        (versions, number), target = self.find(version), Path(folder).resolve()
        with atomic.building(atomic.require_new(target, "DIR")) as partial:
            versions.pull(number, partial)
        return target / "model"

    def promote(self, version: Version, reason: str = "promoted by hand") -> int:
        """Without the gate, and only if its files are whole."""
        versions, number = self.find(version)
        _require_whole(versions, number)
        return self._uploaded(versions, pointer.promote(versions, number, reason)["version"])

    def rollback(self, name: str | None = None, reason: str = "rolled back") -> int:
        """Returns the version that is in production again."""
        if name and (name.isdecimal() or "@" in name):
            raise UserError(f"NAME: a rollback goes to the version before. For this one: lmloom models promote {name}")
        versions, _ = self.find(name)
        if earlier := pointer.predecessor(versions, pointer.production(versions)):
            _require_whole(versions, earlier)
        return self._uploaded(versions, pointer.rollback(versions, reason)["version"])

    def pin(self, version: Version, pinned: bool = True) -> int:
        """A pinned version cannot be deleted."""
        versions, number = self.find(version)
        wanted = {number} if pinned else set()
        versions.change_index(lambda index: index.update(pinned=sorted(set(index["pinned"]) - {number} | wanted)))
        return number

    def delete(self, version: Version) -> int:
        """With the records and files that no other version has. Its number is never used again."""
        name, _, wanted = self._spelt_out(version).partition("@")
        if wanted.isdecimal() and int(wanted) in Versions(self.store, name).index()["deleted"]:
            Versions(self.store, name).remove(int(wanted))  # An earlier attempt may have been cut short.
            return int(wanted)
        versions, number = self.find(version)
        label = f"Version {number} of `{name}`"
        for other in self.versions():
            if other.get("adapter_base") == f"registry:{name}@{number}":
                raise UserError(
                    f"{label} is the base of the adapter of {other['name']}@{other['version']}. Delete that first."
                )

        def mark(index: dict[str, Any]) -> None:
            if (pointer.production(versions) or {}).get("version") == number:
                raise UserError(f"{label} is in production. Promote another, or roll back, first.")
            if number in index["pinned"]:
                raise UserError(f"{label} is pinned. First run: lmloom models pin {name}@{number} --remove")
            index["deleted"] = sorted({*index["deleted"], number})

        versions.change_index(mark)
        versions.remove(number)
        return number

    def verify(self, version: Version = None) -> dict[str, list[str]]:
        """Reads every file of a version, or by default of all. For each `NAME@VERSION`, what is wrong with it."""
        known: dict[str, str] = {}
        if version is not None:
            chosen = [self.find(version)]
        else:
            chosen = []
            for versions in self._models(None):
                current = pointer.production(versions)
                chosen += [
                    (versions, each)
                    for each in sorted({*versions.numbers(), *([current["version"]] if current else [])})
                ]
        return {f"{versions.name}@{number}": list(versions.faults(number, known)) for versions, number in chosen}

    def _spelt_out(self, version: Version) -> str:
        text = str("" if version is None else version).removeprefix("registry:")
        if text and not text.isdecimal() and text not in ("latest", "production"):
            return text
        if self.params and self._is_own:
            return f"{self.params.name}@{text}"
        if len(names := self.store.names()) != 1:
            raise UserError(
                f"VERSION: say which model, as NAME@VERSION. {self.store.uri()} has: {', '.join(names) or 'none'}."
            )
        return f"{names[0]}@{text}"

    def _models(self, name: str | None) -> list[Versions]:
        if name:
            return [self.find(f"{name}@latest")[0]]
        if not self._is_own and not is_s3(self.location) and not Path(self.store.uri()).is_dir():
            raise UserError(f"--registry: there is no folder {self.store.uri()}. Check the path.")
        return [Versions(self.store, each) for each in self.store.names()]

    def _uploaded(self, versions: Versions, number: int) -> int:
        if self.params and self._is_own and self.params.publish.hub and versions.name == self.params.name:
            hub.upload(versions, number, self.params.publish.hub)
        return number


def _facts(versions: Versions, number: int) -> dict[str, Any]:
    try:
        manifest = versions.manifest(number)
    except (Damaged, UserError) as error:
        return {"reason": str(error)}
    scores, verdict = manifest["metrics"]["evaluate"], versions.verdict(number) or manifest.get("verdict", {})
    return {
        "created": manifest["created"],
        **{name: scores[name] for name in ("perplexity", "bits_per_byte")},
        "reason": verdict.get("reason", ""),
        "adapter_base": manifest.get("adapter_base"),
    }


def _require_whole(versions: Versions, number: int) -> None:
    if fault := next(versions.faults(number, {}, with_inputs=False), None):
        raise Damaged(f"{fault} Restore version {number} from a backup, or promote another.")
