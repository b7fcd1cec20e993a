"""Which files in a workspace are lmloom's, so that neither a stage nor cleaning deletes a file of the user's.

A stage's outputs are deleted before it runs, by DVC or by the stage. So whatever starts stages first makes sure that
no file of the user's lies there. `.written.json` lists the files that lmloom has made, and `dvc.lock` vouches for
those that DVC has restored or pulled.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import EventReader
from lmloom.base.hashing import visible_files
from lmloom.base.plurals import plural
from lmloom.base.workspace import MARKER, STAGES, Workspace
from lmloom.params.load import parse_leniently
from lmloom.stored.stages import OUTPUTS, has_finished

FORMAT_VERSION = 1
_REPLACED = {**OUTPUTS, "publish": [*OUTPUTS["publish"], "report.html"]}
Written = dict[str, list[str] | None]
"""Each stage's files, or None while it runs and after it was killed: then all that lies there is its own."""
_REMOVING = ".removing"
SAMPLES = "logs/samples.jsonl"
LOGS = ("logs/*.log", "logs/*.log.*", SAMPLES)
# dvc.lock lists the outputs of the stages that finished under DVC. These are the rest, and stand in for that list.
_ARTIFACTS = (
    *(".*", "*/.*", "events.jsonl", "run.json", "report.html", "mlflow/*", "tensorboard/*", "wandb/*"),
    *(*LOGS, "sweep.json", "sweep.svg", "snapshot/dumps/*"),
    *(output for outputs in OUTPUTS.values() for output, files in outputs.items() if not files),
    *(f"{output}/{file}" for outputs in OUTPUTS.values() for output, files in outputs.items() for file in files),
)
_OWN = ("params.yaml", "dvc.yaml", "dvc.lock", ".dvcignore", ".dvc/*", *(f"artifacts/{each}" for each in _ARTIFACTS))


def require_own(workspace: Workspace, stages: Iterable[str] = STAGES) -> None:
    """Stops if running these stages would delete a file that lmloom did not write."""
    written = _written(workspace)
    for stage in stages:
        if (own := written[stage]) is not None and (foreign := sorted({*_files(workspace, stage)} - {*own})):
            raise refusal([workspace.artifacts / each for each in foreign])


def refusal(foreign: list[Path]) -> UserError:
    """Returns the error for files of the user's that a run would replace."""
    others = f" or {plural(len(foreign) - 1, 'other file')} there" if foreign[1:] else ""
    message = (
        f"{foreign[0]}: lmloom did not write this file{others}, and a run would replace it. Move your files "
        "elsewhere, or give lmloom a folder of its own with `lmloom init DIR`. Nothing was deleted."
    )
    return UserError.quoting_nothing(message)


@contextmanager
def replacing(workspace: Workspace, stage: str) -> Iterator[None]:
    """Removes the stage's outputs, and records what the block writes in their place."""
    require_own(workspace, STAGES if stage == STAGES[0] else [stage])  # DVC goes on from the snapshot to the others.
    _record(workspace, {stage: None})
    remove(workspace, stage)
    try:
        yield
    finally:
        with suppress(OSError):  # On a full disk the entry stays open, and the stage's own error counts.
            _record(workspace, {stage: _files(workspace, stage)})


def remove(workspace: Workspace, stage: str) -> None:
    """Removes the stage's outputs."""
    for output in OUTPUTS[stage]:
        atomic.remove(workspace.artifacts / output)


def by_stage(workspace: Workspace) -> dict[str, list[Path]]:
    """Returns the files that lmloom has written among each stage's outputs."""
    names = {stage: _files(workspace, stage) if own is None else own for stage, own in _written(workspace).items()}
    return {stage: list(filter(Path.exists, map(workspace.artifacts.joinpath, own))) for stage, own in names.items()}


def vouch_for_all(workspace: Workspace) -> None:
    """Lists the files that DVC has restored, since dvc.lock no longer vouches for them once one changes or goes."""
    _record(workspace, {})


def _record(workspace: Workspace, changes: Written) -> None:
    stages = _written(workspace) | changes
    atomic.write_json(_listing(workspace), {"format_version": FORMAT_VERSION, "stages": stages})


def _listing(workspace: Workspace) -> Path:
    return workspace.artifacts / ".written.json"


def _written(workspace: Workspace) -> Written:
    if workspace.restored:  # A reproduction's workspace is a temporary folder.
        return dict.fromkeys(STAGES)
    locked = {out.get("path"): out for stage in locked_stages(workspace) for out in stage.get("outs", ())}
    if _listing(workspace).exists():
        written: Written = atomic.read_json(_listing(workspace), FORMAT_VERSION)["stages"]
    else:
        ran = _stages_that_ran(workspace)
        written = {stage: _files(workspace, stage) if stage in ran else [] for stage in STAGES}
    for stage, own in written.items():
        if own is not None:
            restored = [each for each in OUTPUTS[stage] if _matches(workspace, each, locked)]
            written[stage] = sorted({*own, *(name for each in restored for name in _files_at(workspace, each))})
    return written


def _stages_that_ran(workspace: Workspace) -> set[str]:
    """Where there is no listing: in a workspace of the first release, or in a copy of a run's outputs."""
    events = EventReader(workspace.events_file, from_start=True).read()
    ran = {each["stage"] for each in events if each.get("kind") in ("started", "cached") and "stage" in each}
    with suppress(OSError, UserError, TypeError):
        if {"sources", "kept", "duplicate"} <= set(atomic.read_json(workspace.metrics("ingest"))):
            ran |= {stage for stage in STAGES if has_finished(workspace, stage)}
    return ran


def locked_stages(workspace: Workspace) -> Iterable[dict[str, Any]]:
    """Returns the entries of `dvc.lock`. DVC itself says what is wrong with a lock that cannot be read."""
    with suppress(OSError, ValueError):
        return _stages_in((workspace.root / "dvc.lock").read_text(encoding="utf-8-sig"))
    return []


@lru_cache(8)  # A run asks before and after each stage, and the parser is slow.
def _stages_in(lock: str) -> list[dict[str, Any]]:
    stages = parse_leniently(lock).get("stages")
    return [each for each in stages.values() if isinstance(each, dict)] if isinstance(stages, dict) else []


def _matches(workspace: Workspace, output: str, locked: dict[str, Any]) -> bool:
    """By the number and size of its files, since hashing a model would take minutes."""
    if not (entry := locked.get(f"artifacts/{output}")):
        return False
    sizes = [(workspace.artifacts / each).stat().st_size for each in _files_at(workspace, output)]
    return (len(sizes), sum(sizes)) == (entry.get("nfiles", 1), entry.get("size"))


def _files(workspace: Workspace, stage: str) -> list[str]:
    return [name for output in _REPLACED[stage] for name in _files_at(workspace, output)]


def _files_at(workspace: Workspace, output: str) -> list[str]:
    path = workspace.artifacts / output
    found = visible_files(path) if path.is_dir() else [path] if path.exists() else []
    return [each.relative_to(workspace.artifacts).as_posix() for each in found]


def written_in(workspace: Workspace, outputs: set[Path]) -> list[Path]:
    """Returns the files that lmloom wrote, given the `outputs` that DVC knows. It follows no link to a folder."""
    found = []
    for path in workspace.root.rglob("*"):
        is_own = any(fnmatchcase(path.relative_to(workspace.root).as_posix(), each) for each in _OWN)
        if (is_own and path.is_symlink()) or ((is_own or path in outputs) and not path.is_dir()):
            found.append(path)
    return found


def remove_workspace(workspace: Workspace, files: list[Path]) -> None:
    """Removes the files. The marker goes last, so that the next cleaning still finds a half-removed workspace."""
    root = workspace.root
    (root / _REMOVING).touch()
    for path in (*files, root / _REMOVING, root / MARKER):
        path.unlink(missing_ok=True)
    folders = (each for each in root.glob("**") if each.relative_to(root).parts[:1] in [("artifacts",), (".dvc",)])
    atomic.remove_empty(*sorted(folders, reverse=True), root)


def is_half_removed(workspace: Workspace) -> bool:
    """Says whether the workspace's removal was cut short, and it has not been used since."""
    mark, events = workspace.root / _REMOVING, workspace.events_file
    return mark.exists() and not (events.exists() and events.stat().st_mtime > mark.stat().st_mtime)
