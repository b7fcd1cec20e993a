"""The steps that `prefect.yaml` runs: one at deploy time, and one on the worker before each run."""

import pkgutil
import sys
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lmloom.base.errors import UserError
from lmloom.base.git import git
from lmloom.base.secrets import read_secret
from lmloom.params.load import load, read_leniently, value_at
from lmloom.params.operations import RetrainSettings
from lmloom.params.schema import Params

FETCH_STEP = f"{__name__}.fetch_project"
_TOKEN = "LMLOOM_GIT_TOKEN"


class ProjectLocation(TypedDict):
    """Where a worker finds the project. Prefect stores it, so it holds no secret."""

    directory: str
    """An absolute path, or a folder of the repository."""
    repository: NotRequired[str]
    branch: NotRequired[str]


def describe_project(project: Path = Path()) -> dict[str, Any]:
    """Returns the model's name, its schedule, and where a worker finds the project."""
    params = load(project / "params.yaml")[0]
    check_schedule(retrain := params.retrain)
    _require_own_module_names(project)
    # prefect.yaml cannot leave a schedule out by a template, and can only pause it.
    schedule = {"cron": retrain.cron or "0 3 * * *", "timezone": retrain.timezone, "active": bool(retrain.cron)}
    source = _source_of(params, project)
    path = "." if "repository" in source else source["directory"]
    return {"path": path, "source": source, "name": params.name, **schedule}


async def fetch_project(source: ProjectLocation) -> dict[str, str]:
    """Clones the project if it is in Git, and enters its folder."""
    from prefect.deployments.steps.pull import agit_clone, set_working_directory

    if not (repository := source.get("repository")):
        return set_working_directory(source["directory"])
    user, _, token = read_secret(_TOKEN).rpartition(":")
    credentials: Any = {"username": user, "access_token": token} if token else None
    clone = await agit_clone(repository, source.get("branch"), include_submodules=True, credentials=credentials)
    if not (file := Path(clone["directory"], source["directory"], "params.yaml").absolute()).is_file():
        raise UserError(f"cluster.repository: {repository} has no {source['directory']}params.yaml. Push the project.")
    if pushed := read_leniently(file):  # The flow reports a file that cannot be read.
        _require_lasting(pushed.get("registry"), value_at(pushed, "cluster.storage"), "Commit and push that change.")
    return set_working_directory(str(file.parent))


def check_schedule(settings: RetrainSettings) -> None:
    """Refuses a schedule that Prefect cannot read."""
    from prefect.client.schemas.schedules import CronSchedule

    try:
        CronSchedule(cron=settings.cron or "@daily", timezone=settings.timezone)
    except ValueError:
        raise UserError(
            f"retrain.cron: Prefect cannot read `{settings.cron}` in the time zone {settings.timezone}. Give minute, "
            'hour, day, month and weekday, such as "0 3 * * *".'
        ) from None


def _require_own_module_names(project: Path) -> None:
    """A worker puts the project first on Python's path, so a `random.py` there crashes Prefect before lmloom starts.

    This process has imported Prefect too, so its modules show which names matter.
    """
    for _, name, is_folder in pkgutil.iter_modules([project]):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if name in sys.stdlib_module_names and spec and spec.has_location:  # Nothing can hide a built-in module.
            raise UserError(
                f"{project.absolute() / (name if is_folder else f'{name}.py')} would hide Python's own `{name}` "
                "module from a Prefect worker, and each run would crash. Rename it, or move it into a subfolder."
            )


def _source_of(params: Params, project: Path) -> ProjectLocation:
    if not params.cluster.repository:
        return ProjectLocation(directory=str(project.absolute()))
    _require_lasting(params.registry, params.cluster.storage, "Then deploy again.")
    if (file := project / "prefect.yaml").exists() and FETCH_STEP.encode() not in file.read_bytes():
        raise UserError(
            f"cluster.repository: {file.absolute()} has no step that clones the project. Delete the file, and run "
            "`lmloom init` to write it again."
        )
    source = ProjectLocation(
        directory=git(project, "rev-parse", "--show-prefix") or "", repository=params.cluster.repository
    )
    # Never the branch that is checked out here, since a deployment promotes from whatever it clones.
    if (branch := params.publish.branch) and not set(branch) & set("*?["):
        source["branch"] = branch
    return source


def _require_lasting(registry: object, storage: object, then: str) -> None:
    """A clone is deleted after its run, with all that the run has stored in it."""
    if not str(registry).startswith(("s3://", "/")):
        raise UserError(
            f"registry: a worker deletes its clone after each run, and the models would go with it. Set registry to "
            f"s3://BUCKET/PREFIX. {then}"
        )
    if not storage:
        raise UserError(
            "cluster.storage: a worker deletes its clone after each run, and the cache and the checkpoints would go "
            f"with it. Set cluster.storage to s3://BUCKET/PREFIX. {then}"
        )
