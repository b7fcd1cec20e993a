"""The step that `prefect.yaml` runs at deploy time."""

from pathlib import Path

from lmloom.params.load import load


def describe_project() -> dict[str, str]:
    """The model's name, and the absolute path that a worker needs, since it starts runs in a temporary folder."""
    return {"path": str(Path.cwd()), "name": load(Path("params.yaml"))[0].name}
