"""Writes a project. It adds what is missing, overwrites nothing of the user's, and keeps their data out of Git."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmloom.api import own_data, sample_data
from lmloom.api.own_data.columns import Ask
from lmloom.api.own_data.draft import ParamsDraft
from lmloom.api.own_data.recipe import CHAT_MODEL
from lmloom.base import atomic
from lmloom.base.errors import UserError, did_you_mean
from lmloom.base.events import Sink
from lmloom.base.git import add_ignore_lines, git, names_from
from lmloom.base.hashing import files_among, matching
from lmloom.base.workspace import Workspace
from lmloom.flows.dvc import commands as dvc
from lmloom.flows.workspace import require_own_files
from lmloom.params.load import read_leniently
from lmloom.params.reference import SCHEMA_FILE, SCHEMA_LINE, json_schema
from lmloom.storage.s3 import is_s3

_HERE = Path(__file__).parent
_DEFAULT_EXAMPLE = "quickstart"


def init(
    folder: str | Path = ".",
    *,
    example: str | None = None,
    data: str | Path | None = None,
    model: str | None = None,
    prompt: str | Sequence[str] | None = None,
    completion: str | None = None,
    system: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    ask: Ask | None = None,
    on_event: Sink | None = None,
) -> list[str]:
    """Makes the folder a project, as `lmloom init` does, and returns the names of the files that it wrote.

    With `data`, the function reads that file, folder, glob or `s3://` URL, and writes params that suit the data.
    `prompt` is the name of the column that the model reads. It can also be a list of columns, or a template.
    `completion` names the column with the answer. `overrides` sets other keys, such as `{"train.epochs": 2}`.

    If the columns are unclear, the function calls `ask`. Without `ask`, it raises a `UserError` that lists the columns.
    `on_event` is told what was found, and how long a run will take. To estimate that time, the function downloads the
    model's tokenizer from the Hub.
    """
    folder, records = Path(folder).resolve(), None
    prompts = [prompt] if isinstance(prompt, str) else list(prompt or ())
    if example is not None and (data, model) != (None, None):
        raise UserError("--example brings its own data and model. Give either --example, or --data and --model.")
    if "" in (data, model, completion, system, *prompts):
        raise UserError("An option of `lmloom init` is empty. Give it a value, or leave the option out.")
    if data is None and (prompts or completion or system or overrides):
        raise UserError(
            "--prompt, --completion, --system and --set describe your own data. Name your data with --data."
        )

    is_new = not (folder / "params.yaml").exists()
    if data is None and model is None:
        files = _example_files(_DEFAULT_EXAMPLE if example is None else example)
        for name, text in files.items() if example is not None else ():
            if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
                raise _taken(folder / name)
    else:
        _require_room(folder)
        draft = _first_draft(folder, data, model, system, overrides or {})
        if not is_new and not draft.agrees_with(read_leniently(folder / "params.yaml"), prompts, completion):
            raise _taken(folder / "params.yaml")
        if is_new and data is not None:
            records = own_data.complete(draft, folder, prompts, completion, ask, on_event or (lambda event: None))
        files = {"params.yaml": SCHEMA_LINE + draft.text()}

    is_local = data is not None and not is_s3(str(data))
    written = set_up(folder, files, Path(str(data)).expanduser().resolve() if is_local else None)
    atomic.write_text(folder / SCHEMA_FILE, json_schema())
    if is_new and data is not None and on_event:
        from lmloom.api.own_data.forecast import forecast

        forecast(folder, records, on_event)
    return written


def set_up(folder: Path, files: dict[str, str], data: Path | None = None) -> list[str]:
    """Writes those of the files that are missing, the sample data that they name, and what every project has."""
    _require_room(folder)
    files = {**files, "dvc.yaml": _template("dvc.yaml"), "prefect.yaml": _template("prefect.yaml")}
    written = [name for name in files if not (folder / name).exists()]
    for name in written:
        atomic.write_text(folder / name, files[name])
    for name, make in sample_data.FILES.items():
        if not (folder / name).exists() and any(name.encode() in (folder / each).read_bytes() for each in files):
            atomic.write_text(folder / name, make())
            written.append(name)
    for name in (".gitignore", ".dvcignore"):
        if add_ignore_lines(folder / name, _template(name[1:]).splitlines()):
            written.append(name)
    return list(dict.fromkeys(written + _set_up_version_control(folder, list(files), data)))


def _require_room(folder: Path) -> None:
    if not shutil.which("git"):
        raise UserError("Git is not installed, and DVC needs it. Install Git.")
    if (folder / "dvc.yaml").exists() and b"lmloom stage" not in (folder / "dvc.yaml").read_bytes():
        raise UserError(f"{folder / 'dvc.yaml'} describes another pipeline. Use a new folder: `lmloom init DIR`.")
    if not (folder / "dvc.yaml").exists():
        require_own_files(Workspace.home(folder))


def _taken(path: Path) -> UserError:
    return UserError(f"{path} already exists, and init overwrites nothing. Use a new folder: `lmloom init DIR ...`.")


def _example_files(example: str) -> dict[str, str]:
    known = {path.name: path for path in sorted((_HERE / "examples").iterdir()) if path.is_dir()}
    if example not in known:
        raise UserError(f"--example: there is no example `{example}`. {did_you_mean(example, known)}")
    files = {path.name: path.read_text(encoding="utf-8") for path in sorted(known[example].glob("[!.]*.*"))}
    return {name: SCHEMA_LINE + text if name.endswith(".yaml") else text for name, text in files.items()}


def _first_draft(
    folder: Path, data: str | Path | None, model: str | None, system: str | None, overrides: Mapping[str, Any]
) -> ParamsDraft:
    """Returns what the options alone decide."""
    if data is not None and not is_s3(str(data)):
        path = Path(data).expanduser()
        if not (path.exists() or matching(str(path), Path())):
            raise UserError(f"--data: there is no {path.absolute()}. Give a file, a folder or a glob.")
        if folder.is_relative_to(path.resolve()):
            raise UserError(
                f"--data: {path.resolve()} would hold the project itself. Name only the files or the folder of your "
                "data."
            )
    draft = ParamsDraft(overrides)
    draft.choose("name", re.sub(r"[^\w.-]+", "-", folder.name).strip(".-")[:100] or "model")
    draft.choose("path", next(iter(sample_data.FILES)) if data is None else _as_seen_from(folder, str(data)))
    if system:
        draft.choose("system", system, "the system prompt of each conversation that has none")
    new_by = next((key for key in ("model.scratch", "model.config") if draft.value(key)), None)
    if model and new_by:
        raise UserError(f"--model names a model to tune, and --set {new_by} asks for a new model. Give only one.")
    if model:
        draft.choose("model.base", _as_seen_from(folder, model) if Path(model).expanduser().is_dir() else model)
    elif not new_by:
        draft.choose("model.base", CHAT_MODEL, "small enough for a CPU; a larger model answers better")
    return draft


def _as_seen_from(folder: Path, path: str) -> str:
    """A path from the command line. In params, a relative one means the project's folder."""
    whole = Path(path).expanduser().resolve()
    return path if is_s3(path) else str(whole.relative_to(folder) if whole.is_relative_to(folder) else whole)


def _template(name: str) -> str:
    return (_HERE / "templates" / f"{name}.in").read_text(encoding="utf-8")


def _set_up_version_control(folder: Path, files: list[str], data: Path | None) -> list[str]:
    """Joins the repository that the folder is in. A new one gets a first commit, which `dvc exp` needs."""
    written = []
    new = not git(folder, "rev-parse", "--show-toplevel") or git(folder, "check-ignore", "params.yaml")
    if new and not (folder / ".git").exists():
        branch = git(folder, "config", "init.defaultBranch") or "main"  # As GitHub and GitLab name it.
        if git(folder, "-c", f"init.defaultBranch={branch}", "init", "--quiet") is None:
            raise UserError(f"`git init` failed in {folder}. Run that command in the folder to see why.")
        written.append(".git")
    if not (folder / ".dvc").is_dir():
        dvc.initialize(folder, *([] if (folder / ".git").exists() else ["--subdir"]))
        written.append(".dvc")
    if data and (changed := ignore_data(folder, data, files)):
        written.append(os.path.relpath(changed, folder))
    if ".git" in written:
        git(folder, "add", *files, ".gitignore", ".dvcignore", ".dvc")
        git(folder, "commit", "--quiet", "--message", "Start an lmloom project")  # Fails if Git knows no author.
    return written


def ignore_data(project: Path, data: Path, own: list[str]) -> Path | None:
    """Has Git ignore a file, a folder or a glob, and returns the `.gitignore` if it has changed.

    One pattern covers tomorrow's files too. Where it would also cover tracked files, `.dvc` files or the project's
    `own`, each other file gets a line instead.
    """
    top = Path(git(project, "rev-parse", "--show-toplevel") or project).resolve()
    shared = Path(os.path.commonpath([project, data]))  # This part is no pattern, whatever characters it holds.
    files = files_among([data] if data.exists() else matching(str(data.relative_to(shared)), shared))
    inside = {path for path in files if path.is_relative_to(top)}
    kept = {top / name for name in names_from(top, "ls-files", "-z")} | {project / name for name in own}
    kept |= {path for path in inside if path.suffix == ".dvc"}
    if not data.is_relative_to(top) and not inside:
        return None
    home = Path(os.path.commonpath([project, data if data.is_relative_to(top) else top]))
    if inside & kept or not data.is_relative_to(top):
        lines = [_pattern(path.relative_to(home), literal=True) for path in sorted(inside - kept)]
    else:
        lines = [_pattern(data.relative_to(home), literal=data.exists())]
    return home / ".gitignore" if add_ignore_lines(home / ".gitignore", lines) else None


def _pattern(path: Path, *, literal: bool) -> str:
    """The leading slash also keeps a first `#` or `!` from meaning something. No line can hold a line break."""
    escaped = re.sub(r"[\\ *?\[]" if literal else r"[\\ ]", r"\\\g<0>", path.as_posix())
    return "/" + re.sub(r"[\r\n]", "?", escaped)
