"""Chooses and prepares the workspace of a run."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.branches import off_main_branch
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_value
from lmloom.base.locks import locked, required, shared
from lmloom.base.workspace import MARKER, STAGES, Workspace
from lmloom.flows import handover
from lmloom.flows.dvc import commands as dvc
from lmloom.operations.own_files import refusal, require_own
from lmloom.params import environment
from lmloom.params.load import dump, flatten, load, read_leniently, value_at
from lmloom.params.schema import NAME, Params
from lmloom.registry import forgotten as registry_list
from lmloom.registry.versions import Versions
from lmloom.stored import forgotten, run_state, sweep
from lmloom.stored.stages import has_finished
from lmloom.tasks.stage import check_name


@dataclass(frozen=True)
class CheckedRun:
    """A run that has been checked, and has written nothing yet."""

    workspace: Workspace
    params: Params
    raw_params: dict[str, Any]
    stages: tuple[str, ...]

    def lock(self) -> AbstractContextManager[None]:
        """Holds the workspace's lock, or refuses if another run has it."""
        busy = f"Another run is using {self.workspace.root}. Wait for that run to end, or give this run its own --name."
        return required(self.workspace.run_lock, busy)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the workspace for this run. One under `runs/` gets this run's params and the project's cache."""
        workspace, root, project = self.workspace, self.workspace.root, self.workspace.project
        waiting = partial(workspace.events("run").info, "Waiting for a stage that is still running in this workspace.")
        with shared(workspace.in_use), self.lock(), ExitStack() as stack:
            with locked(workspace.activity, waiting):  # That of a dead run may be saving its checkpoint.
                pass
            stack.enter_context(shared(workspace.activity))
            if workspace.run_name:
                sweep.loan_in(workspace).unlink(missing_ok=True)  # A sweep that was killed may have left it.
                workspace.mark()
                atomic.write_text(workspace.params_file, dump(self.raw_params))
                atomic.write_text(root / "dvc.yaml", (project / "dvc.yaml").read_text(encoding="utf-8"))
                dvc.share_cache(workspace)
            yield


def check_run(
    project: Path,
    *,
    name: str | None = None,
    params_file: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    until: str = "publish",
    resume: bool = False,
) -> CheckedRun:
    """Chooses the workspace and loads the params, or raises what is wrong with the arguments or the project."""
    check_name(until)
    here, overrides = Workspace.at(project), flatten(overrides)
    if here.run_name:
        raise UserError(f"{here.root} is a run's workspace. Run from {here.project}, with --name {here.run_name}.")
    project = here.project
    if name is None and (overrides or params_file):
        name = _name_for(project, params_file, overrides)
    if name is not None and not NAME.fullmatch(name):
        raise UserError(f"--name: `{name}` may hold only letters, digits, `_`, `.` and `-`.")
    workspace = Workspace.named(project, name) if name else here

    source = project / (params_file or "params.yaml")
    if resume:
        if name and not has_finished(workspace, "snapshot"):
            require_own_files(workspace)
            handover.bring_snapshot(load(source, overrides)[0], workspace)
        if not has_finished(workspace, "snapshot"):
            raise UserError(
                f"--resume: {workspace.root} has no snapshot to resume from. Check --name, or run without --resume."
            )
        source = workspace.params_file
    if overrides and not overrides.get("publish.promote"):
        overrides["publish.promote"] = "never"
    elif overrides and off_main_branch(project, value_at(read_leniently(source), "publish.branch")):
        overrides.setdefault("publish.branch", "*")  # Whoever sets publish.promote for one run means it.
    params, raw = load(source, overrides)
    require_dvc(project)
    environment.read(project)  # A damaged one is refused now.
    require_own_files(workspace)
    if resume:  # Another clone may have added to the list.
        forgotten.add_to_project(workspace, registry_list.read(Versions.of(params, workspace)))
        forgotten.require_pinned(workspace, forgotten.in_project(workspace))
    return CheckedRun(workspace, params, raw, STAGES[int(resume) : STAGES.index(until) + 1])


def require_own_files(workspace: Workspace) -> None:
    """Stops if a flow run here would replace a file that lmloom did not write."""
    is_marked = (marker := workspace.root / MARKER).is_file() and b'"format_version"' in marker.read_bytes()
    if workspace.run_name and not is_marked:
        names = (MARKER, "params.yaml", "dvc.yaml", "dvc.lock", ".dvc")
        if found := next((name for name in names if (workspace.root / name).exists()), None):
            raise UserError(
                f"--name: {workspace.root} is not an lmloom workspace, and a run would replace its {found}. Choose "
                "another name, or move that folder."
            )
    if run_state.is_foreign(workspace):
        raise refusal([run_state.file_of(workspace)])
    require_own(workspace)


def require_dvc(project: Path) -> None:
    if not ((project / "dvc.yaml").is_file() and (project / ".dvc").is_dir()):
        raise UserError(f"{project} is not set up for DVC. Run `lmloom init` in that folder. Your params.yaml is kept.")


def _name_for(project: Path, params_file: Path | None, overrides: Mapping[str, Any]) -> str:
    """The same arguments give the same workspace, so repeating a command adds no folder and `--resume` finds it."""
    file = os.path.relpath(project / params_file, project) if params_file else None
    words = [key.rpartition(".")[2] for key in sorted(overrides)]
    if file:
        words.insert(0, Path(file).parent.name if Path(file).stem == "params" else Path(file).stem)
    label = re.sub(r"\W+", "-", " ".join(words))[:40].strip("-") or "run"
    return f"{label}-{hash_value([file, repr(sorted(overrides.items()))])[:6]}"
