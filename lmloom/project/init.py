"""Writes a project. It adds what is missing, and overwrites nothing."""

import shutil
import subprocess
from pathlib import Path

from lmloom.base import atomic
from lmloom.base.errors import UserError, did_you_mean
from lmloom.flows import dvc
from lmloom.project import sample_text

_HERE = Path(__file__).parent
_DEFAULT_EXAMPLE = "quickstart"


def init(folder: str | Path = ".", *, example: str | None = None) -> list[str]:
    """Makes the folder a project, as `lmloom init` does. Returns the names of what it wrote."""
    folder = Path(folder).resolve()
    params = _example_params(example or _DEFAULT_EXAMPLE)
    params_file = folder / "params.yaml"
    if example and params_file.exists() and params_file.read_bytes() != params.encode():
        raise UserError(
            f"{params_file} already holds other params. Use a new folder: `lmloom init DIR --example {example}`."
        )
    if not shutil.which("git"):
        raise UserError("Git is not installed, and DVC needs it. Install Git.")
    written = []

    def add(name: str, text: str) -> None:
        if not (folder / name).exists():
            atomic.write_text(folder / name, text)
            written.append(name)

    if (folder / "dvc.yaml").exists() and b"lmloom stage" not in (folder / "dvc.yaml").read_bytes():
        raise UserError(f"{folder / 'dvc.yaml'} describes another pipeline. Use a new folder: `lmloom init DIR`.")
    add("params.yaml", params)
    add("dvc.yaml", _template("dvc.yaml"))
    add("prefect.yaml", _template("prefect.yaml"))
    if sample_text.PATH.encode() in params_file.read_bytes() and not (folder / sample_text.PATH).exists():
        add(sample_text.PATH, sample_text.python_reference())
    written += [name for name in (".gitignore", ".dvcignore") if _extend(folder / name, _template(name[1:]))]
    return written + _set_up_version_control(folder)


def _example_params(example: str) -> str:
    known = {path.parent.name: path for path in sorted(_HERE.glob("examples/*/params.yaml"))}
    if example not in known:
        raise UserError(f"--example: there is no example `{example}`. {did_you_mean(example, known)}")
    return known[example].read_text(encoding="utf-8")


def _template(name: str) -> str:
    return (_HERE / "templates" / f"{name}.in").read_text(encoding="utf-8")


def _extend(path: Path, wanted: str) -> bool:
    """Appends the lines that the file lacks."""
    old = path.read_bytes() if path.exists() else b""
    missing = [line for line in wanted.encode().splitlines() if line not in old.splitlines()]
    if missing:
        with path.open("ab") as file:
            file.write(b"\n".join([b""] * (old[-1:] not in (b"", b"\n")) + missing) + b"\n")
    return bool(missing)


def _set_up_version_control(folder: Path) -> list[str]:
    """Joins the repository that the folder is in. A new one gets a first commit, which `dvc exp` needs."""
    written = []
    new = not _git(folder, "rev-parse", "--show-toplevel") or _git(folder, "check-ignore", "--quiet", "params.yaml")
    if new and not (folder / ".git").exists():
        if not _git(folder, "init", "--quiet"):
            raise UserError(f"`git init` failed in {folder}. Run it there to see why.")
        written.append(".git")
    if not (folder / ".dvc").is_dir():
        dvc.initialize(folder, *([] if (folder / ".git").exists() else ["--subdir"]))
        written.append(".dvc")
    if ".git" in written:
        _git(folder, "add", "params.yaml", "dvc.yaml", "prefect.yaml", ".gitignore", ".dvcignore", ".dvc")
        _git(folder, "commit", "--quiet", "--message", "Start an lmloom project")  # Fails if Git knows no author.
    return written


def _git(folder: Path, *arguments: str) -> bool:
    return (
        subprocess.run(["git", *arguments], cwd=folder, capture_output=True, stdin=subprocess.DEVNULL).returncode == 0
    )
