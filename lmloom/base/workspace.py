"""Where things are. A workspace is a folder with `params.yaml`, `dvc.yaml` and `artifacts/`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lmloom.base.atomic import read_json, write_json
from lmloom.base.events import Events, append
from lmloom.base.git import ignore_all_in

STAGES = ("snapshot", "ingest", "tokenize", "train", "evaluate", "publish")
SPLITS = ("train", "validation", "test")
MARKER = "workspace.json"
MARKER_VERSION = 1


@dataclass(frozen=True)
class Workspace:
    root: Path
    project: Path
    """What relative paths and `.env` refer to."""
    restored: Path | None = None
    """In a reproduction: the folder of the stored files that stand in for those that params name."""
    is_copy: bool = False
    """Whether `root` is the temporary copy of a commit in which `dvc exp run --temp` or DVC's queue works."""

    @classmethod
    def at(cls, root: Path) -> "Workspace":
        """Returns the workspace in this folder, and finds its project."""
        root = root.resolve()
        if (root / MARKER).exists() and root.parent.name == "runs":
            return cls(root, (root / read_json(root / MARKER, MARKER_VERSION)["project"]).resolve())
        if experiment_baseline() and "DVC_ROOT" in os.environ:
            project = Path(os.environ["DVC_ROOT"]).resolve()
            return cls(root, project, is_copy=root != project)
        return cls(root, root)

    @classmethod
    def home(cls, project: Path) -> "Workspace":
        """Returns the workspace that is the project's folder itself."""
        return cls(project, project)

    @classmethod
    def named(cls, project: Path, name: str) -> "Workspace":
        """Returns the workspace of this name under `runs/`, which need not exist."""
        return cls(project / "runs" / name, project)

    @classmethod
    def all_of(cls, project: Path) -> list["Workspace"]:
        """Returns the project's folder itself, and then the workspaces under `runs/`."""
        roots = [project, *(path.parent for path in sorted(project.glob(f"runs/*/{MARKER}")))]
        return [cls(root, project) for root in roots]

    def mark(self) -> None:
        """Makes a folder under `runs/` a workspace of the project."""
        marker = {"format_version": MARKER_VERSION, "project": os.path.relpath(self.project, self.root)}
        write_json(self.root / MARKER, marker)

    def resolve(self, path: str) -> Path:
        """Returns where a path from params.yaml leads."""
        if self.restored and (stand_in := self.restored / stored_name(path)).exists():
            return stand_in
        path = os.path.expanduser(path)  # noqa: PTH111 (Path's raises on an unknown user)
        return self.checkout / path if self.is_copy and (self.checkout / path).exists() else self.project / path

    @property
    def run_name(self) -> str | None:
        """The name of its folder, or None if that is the project's folder itself."""
        return None if self.root == self.project else self.root.name

    @property
    def checkout(self) -> Path:
        """The folder that has the files of the run's commit."""
        return self.root if self.is_copy else self.project

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def state(self) -> Path:
        """Checkpoints, locks and cached scores: shared by the project's runs, and unknown to DVC."""
        return (self.root if self.restored else self.project) / ".lmloom"

    @property
    def events_file(self) -> Path:
        return self.artifacts / "events.jsonl"

    @property
    def activity(self) -> Path:
        """A lock that is held while a run or a stage works here."""
        return self.artifacts / ".active"

    @property
    def run_lock(self) -> Path:
        """Held by the one flow run that has this workspace."""
        return self.artifacts / ".lock"

    @property
    def in_use(self) -> Path:
        """A lock that every run and stage of the project shares, and that cleaning takes for itself."""
        return self.lock("in-use")

    def events(self, stage: str) -> Events:
        return Events(stage, partial(append, self.events_file))

    def lock(self, name: str) -> Path:
        """Returns the file of a lock that holds for the whole project."""
        return self.state / "locks" / name

    def cached(self, kind: str, name: str) -> Path:
        """Returns a place for what can be made again. Its time says when it was last wanted, for cleaning."""
        path = self.state / kind / name
        with suppress(OSError):
            ignore_all_in(self.state)  # `generate` and `evaluate` also work in a folder that is no project.
            os.utime(path)
        return path

    def pinned(self, stage: str) -> Path:
        """Returns the snapshot's file of everything that shapes this stage's result."""
        return self.artifacts / "snapshot" / f"{stage}.json"

    def metrics(self, stage: str) -> Path:
        return self.artifacts / "metrics" / f"{stage}.json"

    def log(self, name: str) -> Path:
        return self.artifacts / "logs" / f"{name}.log"


def stored_name(path: str) -> str:
    """Turns a path that may be absolute or start with `..` into a relative path that leaves no folder."""
    parts = Path(os.path.normpath(os.path.expanduser(path))).parts  # noqa: PTH111
    return "/".join({"/": "_root", "..": "_up"}.get(part, part) for part in parts)


def nearby(path: Path) -> str:
    """Returns the path as a message shows it: relative to the current folder, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def experiment_baseline() -> str | None:
    """Returns the commit that the experiment starts from, under `dvc exp run`."""
    return os.environ.get("DVC_EXP_BASELINE_REV")
