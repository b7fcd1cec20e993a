"""Keeps what lmloom, DVC and Git write out of a folder or a glob. Such folders are known by what they hold."""

from collections.abc import Callable
from functools import cache
from pathlib import PurePosixPath

from lmloom.base.errors import UserError
from lmloom.data.reading import Reading

# A folder that holds every name of one of these groups is output as a whole.
_OUTPUT_FOLDERS = [
    ("workspace.json", "params.yaml"),  # A run.
    (".written.json",),  # A run's artifacts.
    ("manifest.json", "trained.npy"),  # A version, also from `lmloom models pull`.
    ("config.json", "model.safetensors"),  # A model, also from `lmloom export`.
    ("config.json", "model.safetensors.index.json"),
    ("adapter_config.json",),
    ("run-id", "workspace"),  # A run's checkpoints.
    ("checkpoint.json", "progress.json"),
    ("files/md5",),  # DVC's cache, or a remote.
    ("HEAD", "objects", "refs"),  # A Git repository.
]
_PROJECT = ("artifacts", "runs", ".lmloom", ".dvc", "dvc_plots", "dvc.lock", "dvc.yaml", "params.yaml", "prefect.yaml")
_REGISTRY = ("blobs", "verdicts", "versions", "index.json", "index.copy.json", "production.json")
# In a project, and in a model's folder of a registry, the user can have files beside the outputs.
_OUTPUTS_BESIDE = {
    ("params.yaml",): _PROJECT,
    ("index.copy.json",): _REGISTRY,
    ("index.json", "blobs", "versions"): _REGISTRY,  # The first release wrote no copy.
}


def without_outputs(paths: list[str], pattern: str, exists: Callable[[str], bool], reading: Reading) -> list[str]:
    """Returns the paths that lie in no output, or in an output whose name `pattern` spells out."""

    @cache
    def holds(folder: PurePosixPath, names: tuple[str, ...]) -> bool:
        return all(exists(str(folder / name)) for name in names)

    def is_beside_marks(path: PurePosixPath) -> bool:
        return any(path.name in names and holds(path.parent, marks) for marks, names in _OUTPUTS_BESIDE.items())

    @cache
    def outputs_along(folder: PurePosixPath) -> list[PurePosixPath]:
        if not folder.name:
            return []
        is_output = is_beside_marks(folder) or any(holds(folder, marks) for marks in _OUTPUT_FOLDERS)
        return outputs_along(folder.parent) + [folder] * is_output

    named, kept, skipped = set(PurePosixPath(pattern).parts), [], set()
    for given in paths:
        path = PurePosixPath(given)
        outputs = outputs_along(path.parent) + [path] * is_beside_marks(path)
        if outputs and not any(each.name in named for each in outputs):
            skipped.add(str(outputs[0]))
        else:
            kept.append(given)
    if skipped:
        some = ", ".join(sorted(skipped)[:10])
        message = f"{reading.key()}: skipped as output of lmloom, DVC or Git: {some}. To read it, name it in `path`."
        if not kept:
            raise UserError(f"{message} Nothing else matches `{pattern}`.")
        reading.info(message)
    return kept
