"""Where things are. A workspace is a folder with `params.yaml`, `dvc.yaml` and `artifacts/`."""

import os
from dataclasses import dataclass
from pathlib import Path

from lmloom.base.atomic import read_json

STAGES = ("snapshot", "ingest", "tokenize", "train", "evaluate", "publish")
SPLITS = ("train", "validation", "test")
MARKER = "workspace.json"
MARKER_VERSION = 1


@dataclass(frozen=True)
class Workspace:
    root: Path
    project: Path
    """What relative paths and `.env` refer to."""

    @classmethod
    def at(cls, root: Path) -> "Workspace":
        root = root.resolve()
        if (root / MARKER).exists() and root.parent.name == "runs":
            return cls(root, (root / read_json(root / MARKER, MARKER_VERSION)["project"]).resolve())
        if experiment_baseline() and "DVC_ROOT" in os.environ:
            return cls(root, Path(os.environ["DVC_ROOT"]))  # A queued experiment runs in a temporary copy.
        return cls(root, root)

    def resolve(self, path: str) -> Path:
        """A path as params give it."""
        return self.project / os.path.expanduser(path)  # noqa: PTH111 (Path's raises on an unknown user)

    @property
    def params_file(self) -> Path:
        return self.root / "params.yaml"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def state(self) -> Path:
        """Checkpoints, locks and cached scores: shared by the project's runs, and unknown to DVC."""
        return self.project / ".lmloom"

    @property
    def events_file(self) -> Path:
        return self.artifacts / "events.jsonl"

    def pinned(self, stage: str) -> Path:
        """The snapshot's file of everything that shapes this stage's result."""
        return self.artifacts / "snapshot" / f"{stage}.json"

    def metrics(self, stage: str) -> Path:
        return self.artifacts / "metrics" / f"{stage}.json"

    def log(self, name: str) -> Path:
        return self.artifacts / "logs" / f"{name}.log"


def experiment_baseline() -> str | None:
    """Under `dvc exp run`, the commit that the experiment starts from."""
    return os.environ.get("DVC_EXP_BASELINE_REV")
