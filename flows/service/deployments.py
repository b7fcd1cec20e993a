"""Keeps the deployments of `lmloom up` apart from those of other projects on the same Prefect server.

A path cannot tell whose a deployment is, since projects move, and two machines can have the same path. So
`.lmloom/deployed/` has an empty file for each deployment that this project has registered, named by its id.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.workspace import Workspace
from lmloom.flows.deploy import FETCH_STEP, ProjectLocation
from lmloom.params.load import parse
from lmloom.stored import run_state

Described = dict[str, Any]
"""What `describe_project` returns."""
_SHARED_QUEUES = (None, "default")
_WRITE_AGAIN = "Delete the file if it exists, and run `lmloom init` to write it again."


def work_pool_of(project: Path) -> str:
    with suppress(OSError, LookupError, TypeError):
        return str(_listed(project)[-1]["work_pool"]["name"])
    raise UserError(f"{project / 'prefect.yaml'} is missing or names no work pool. {_WRITE_AGAIN}")


def require_own_name(client: Any, home: Workspace, described: Described) -> None:
    """Deploying would replace another project's deployments, and this worker would then get that project's runs."""
    named = _named(client, home.project, described)
    was_ours = _known_ids(home) & {str(each.id) for each in named}
    for each in (each for each in named if not _is_from(each, home.project, described)):
        source = _source_of(each)
        is_copy = "repository" not in source and Path(source["directory"], "params.yaml").exists()
        if is_copy or not was_ours:
            raise UserError(
                f"name: the Prefect server's deployment lmloom/{each.name} belongs to the project in "
                f"{source.get('repository', source['directory'])}. Give this project another name. If this project "
                "replaces that project, delete the old deployments with `prefect deployment delete`."
            )


def own_queues(client: Any, home: Workspace, pool: str, described: Described) -> set[str]:
    """Returns the work queues of the project's deployments. Those in the pool's shared queue get the model's name."""
    from prefect.client.schemas.actions import DeploymentUpdate

    queues = set()
    for each in (each for each in _named(client, home.project, described) if each.work_pool_name == pool):
        if not (note := home.state / "deployed" / str(each.id)).exists():
            atomic.write_text(note, "")
        if (queue := each.work_queue_name) in _SHARED_QUEUES:
            queue = described["name"]
            client.update_deployment(each.id, DeploymentUpdate(work_pool_name=pool, work_queue_name=queue))
        queues.add(queue)
    if not queues:
        raise UserError(f"The work pool `{pool}` has no deployment from {home.project}/prefect.yaml. {_WRITE_AGAIN}")
    return queues


def pause_former_names(client: Any, home: Workspace, described: Described, say: Say) -> None:
    """After `name` has changed, the old deployment would go on retraining the project on its old schedule."""
    from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterName

    retrainings, known = DeploymentFilter(name=DeploymentFilterName(like_="-retrain")), _known_ids(home)
    for each in client.read_deployments(deployment_filter=retrainings):
        name = each.name.removesuffix("-retrain")
        was_ours = each.work_queue_name in _SHARED_QUEUES or str(each.id) in known
        is_plain = each.parameters.keys() == {"project", "retrain"} and name not in (each.name, described["name"])
        if was_ours and is_plain and _is_from(each, home.project, described):
            for schedule in (schedule for schedule in each.schedules if schedule.active):
                client.update_deployment_schedule(each.id, schedule.id, active=False)
                say(f"Paused the schedule of lmloom/{each.name}, since the model is now `{described['name']}`.")


def _known_ids(home: Workspace) -> set[str | None]:
    """The deployments that this project has registered, or has done a run for."""
    registered = (path.name for path in home.state.glob("deployed/*"))
    return {*registered, *(entry.deployment for _, entry in run_state.entries(home.project))}


def _listed(project: Path) -> list[dict[str, Any]]:
    path = project / "prefect.yaml"
    return parse(path.read_text(encoding="utf-8"), str(path))["deployments"]


def _named(client: Any, project: Path, described: Described) -> list[Any]:
    """The server's deployments that have a name and an entry point from the project's prefect.yaml."""
    from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterName
    from prefect.utilities.templating import apply_values

    listed = apply_values(_listed(project), {"project": described})
    wanted = {(each["name"], each.get("entrypoint")) for each in listed if each.get("name")}
    names = DeploymentFilter(name=DeploymentFilterName(any_=[name for name, _ in wanted]))
    return [each for each in client.read_deployments(deployment_filter=names) if (each.name, each.entrypoint) in wanted]


def _source_of(deployment: Any) -> ProjectLocation:
    """A deployment that does not say where its project is counts as being in `.`."""
    sources = (step[FETCH_STEP]["source"] for step in deployment.pull_steps or () if FETCH_STEP in step)
    return next(sources, ProjectLocation(directory=deployment.parameters.get("project", ".")))


def _is_from(deployment: Any, project: Path, described: Described) -> bool:
    source, own = _source_of(deployment), described["source"]
    if "repository" in source:
        return (source["repository"], source["directory"]) == (own.get("repository"), own["directory"])
    return (project / source["directory"]).resolve() == project.resolve()
