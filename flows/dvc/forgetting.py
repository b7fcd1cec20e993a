"""The copies of forgotten records in DVC's cache and remotes.

An output is a listing of objects, and a stage's entry in the run cache or in dvc.lock says what it was made from.
Records are read. Tokens and scores go unless they were made from records that are shown to be clean.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from lmloom.base.errors import LmloomError, first_line
from lmloom.base.git import git, names_from
from lmloom.base.plurals import plural
from lmloom.base.workspace import Workspace, nearby
from lmloom.catalog.checkout import committed
from lmloom.data.record_keys import forgotten_in, read_keys
from lmloom.flows.dvc.bucket import Remote
from lmloom.flows.dvc.cache import CacheFolder, config_of, files_in, is_ours
from lmloom.operations.forgetting import Copy
from lmloom.operations.own_files import locked_stages
from lmloom.params.load import parse_leniently, read_leniently
from lmloom.stored.forgotten import Forgotten

Stage = dict[str, Any]
_SHAPES = {
    "records": {"rejected.jsonl"},
    "tokens": {"dropped.jsonl", "index.json"},
    "scores": {"model.parquet", "samples.json"},
}


class _Place:
    """The cache, or a remote. `files` is one of DVC's file systems."""

    def __init__(self, kind: str, name: str, files: Any, root: str) -> None:
        self.kind, self.name, self.files = kind, name, files
        with suppress(AttributeError):
            files.fs.invalidate_cache()
        tops = (files.join(root, each) for each in ("files", "runs"))
        objects, entries = (list(files.find(top)) if files.exists(top) else [] for top in tops)
        self.objects: dict[str, str] = {"".join(files.parts(path)[-2:]): path for path in objects}
        self.entries = {path: parse_leniently(files.cat_file(path).decode(errors="replace")) for path in entries}

    def remove(self, paths: list[str]) -> None:
        with _explained(f"{self.kind} {self.name}"):
            for path in paths:
                self.files.rm_file(path)


class DvcOutputs:
    def __init__(self, project: Path, buckets: Iterable[Remote] = ()) -> None:
        self.faults: list[LmloomError] = []
        """Of the remotes that cannot be reached."""
        self._local = list(_cache(project))
        self._places = [*self._remotes(project, buckets), *self._local]  # The cache's listings go last.
        stages = [*_locks(project), *(each for place in self._places for each in place.entries.values())]
        self._stages = list(filter(is_ours, stages))
        self._users = _hashes([*(each for each in stages if not is_ours(each)), *_users_files(project)], "outs")
        names = {name for place in self._places for name in place.objects if name.endswith(".dir")}
        self._listings = {name: files_in(self.read(name)) for name in sorted(names)}
        self._shaped = {
            kind: {name for name, files in self._listings.items() if shape <= files.keys()} - self._users
            for kind, shape in _SHAPES.items()
        }
        self.keys = self._tables(self._shaped["records"])

    def is_local(self, name: str) -> bool:
        return any(name in place.objects for place in self._local)

    def read(self, name: str) -> bytes:
        """Returns an object, from the cache if it is there, or nothing if it is nowhere."""
        for place in reversed(self._places):
            if name in place.objects:
                with _explained(f"{place.kind} {place.name}"):
                    return bytes(place.files.cat_file(place.objects[name]))
        return b""

    def copies(self, forgotten: Forgotten, sources: Collection[str]) -> Iterator[Copy]:
        """Each kind goes before the one that it was made from, which is needed to find it again after a kill."""
        going = self._going(forgotten, sources)
        staying = self._listings.keys() - set().union(*going.values())
        spared = self._users | {each for name in staying for each in self._listings[name].values()}
        for kind, outputs in going.items():
            objects = {each for name in outputs for each in self._listings.get(name, {}).values()} - spared
            spared |= objects  # Or another kind would remove them again.
            for place in self._places:
                paths = [place.objects[name] for name in (*sorted(objects), *sorted(outputs)) if name in place.objects]
                paths += [path for path, each in place.entries.items() if _hashes([each], "outs") & outputs]
                if paths:
                    where = f"{place.name}: {kind}, in {plural(len(paths), 'file')}"
                    yield Copy(place.kind, where, partial(place.remove, paths))

    def _going(self, forgotten: Forgotten, sources: Collection[str]) -> dict[str, set[str]]:
        records, tables = self._shaped["records"], self.keys | self._tables(self._shaped["scores"])
        holds = {name: bool(len(forgotten_in(keys, forgotten))) for name, keys in tables.items()}

        def states(output: str, splits: tuple[str, ...] = ("",)) -> set[bool | None]:
            """Whether each of the output's tables holds the records, or None for one that cannot be read."""
            files = self._listings[output].items()
            return {holds.get(name) for path, name in files if path.endswith(".parquet") and path.startswith(splits)}

        trained = {name: states(name, ("train", "validation")) for name in records}
        clean = {name for name in records if states(name) <= {False}}
        tokens = self._made("tokenize", [name for name in records if True in trained[name]])
        clean_tokens = self._made("tokenize", [name for name in records if trained[name] <= {False}])
        clean_scores = {
            name for name in self._made("evaluate", clean) & self._shaped["scores"] if states(name) <= {False}
        }
        models = [
            each for each in self._stages if each["cmd"].endswith(" train") and not _hashes([each], "deps") & tokens
        ]
        return {
            "models": self._made("train", tokens) - _hashes(models, "outs") - self._users,
            "scores and answers": self._shaped["scores"] - clean_scores,
            "tokens": self._shaped["tokens"] - clean_tokens,
            "records": {name for name in records if name not in clean or self._has_rejections(name, sources)},
        }

    def _made(self, stage: str, inputs: Collection[str]) -> set[str]:
        """The folders that this stage has made from any of the inputs."""
        runs = (each for each in self._stages if each["cmd"].endswith(f" {stage}"))
        outputs = _hashes((each for each in runs if not _hashes([each], "deps").isdisjoint(inputs)), "outs")
        return {name for name in outputs if name.endswith(".dir")}

    def _has_rejections(self, records: str, sources: Collection[str]) -> bool:
        """A rejection may quote its record, and does not say whose that is."""
        listing = self.read(self._listings[records]["rejected.jsonl"])
        return any(f'"source": {json.dumps(name)}'.encode() in listing for name in sources)

    def _tables(self, outputs: set[str]) -> dict[str, pa.Table]:
        names = {name for each in outputs for path, name in self._listings[each].items() if path.endswith(".parquet")}
        return {name: keys for name in sorted(names) if (keys := read_keys(self.read(name))) is not None}

    def _remotes(self, project: Path, buckets: Iterable[Remote]) -> Iterator[_Place]:
        by_url = {each["url"]: each for each in buckets}
        for name in (*config_of(project)["remote"], *by_url) if (project / ".dvc").is_dir() else ():
            from dvc.repo import Repo

            key, config = (name.lower(), {"remote": {name.lower(): by_url[name]}}) if name in by_url else (name, {})
            try:
                with _explained(f"DVC's remote {name}"), Repo(str(project), config=config) as repo:
                    remote = repo.cloud.get_remote_odb(key, hash_name="md5-dos2unix")  # Its path is the remote's top.
                    if remote.fs.protocol == "local" and not remote.fs.exists(remote.path):
                        raise OSError(
                            f"{remote.path} does not exist. Mount this folder. If nothing has been pushed yet, create "
                            "the folder."
                        )
                    place = _Place("DVC's remote", name, remote.fs, remote.path)
            except LmloomError as error:
                self.faults.append(error)
            else:
                yield place


def _cache(project: Path) -> Iterator[_Place]:
    if (project / ".dvc").is_dir():
        from dvc.fs import localfs

        root = CacheFolder(project).root
        yield _Place("DVC's cache", nearby(root), localfs, str(root))


def _locks(project: Path) -> Iterator[Stage]:
    """The stages of each workspace's dvc.lock, and of each that was committed, since a push may leave entries out."""
    for workspace in Workspace.all_of(project):
        yield from locked_stages(workspace)
    for commit in (git(project, "rev-list", "--all", "--", "dvc.lock") or "").split():
        yield from committed(project, commit, "dvc.lock").get("stages", {}).values()


def _users_files(project: Path) -> Iterator[Stage]:
    names = names_from(project, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.dvc")
    return (read_leniently(project / name) for name in names)


def _hashes(stages: Iterable[Stage], side: str) -> set[str]:
    return {each["md5"] for stage in stages for each in stage.get(side, ()) if each.get("md5")}


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each kind of remote raises its own.
        raise LmloomError(f"{place}: {first_line(error)} Check the remote's address, and the credentials.") from None
