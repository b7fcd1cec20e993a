"""What a version was made from: as entries of its manifest, and as the files that `reproduce` needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from lmloom.base import atomic
from lmloom.base.errors import UserError
from lmloom.base.events import Say
from lmloom.base.hashing import hash_files, hash_folder, visible_files
from lmloom.base.installed import installed_versions
from lmloom.base.workspace import SPLITS, Workspace, stored_name
from lmloom.catalog.models import Catalog, pinned_files
from lmloom.catalog.prompting import system_prompt_in
from lmloom.data.pins import unchanged
from lmloom.registry.versions import identity_of
from lmloom.stored import adapters, checkpoints, snapshot
from lmloom.stored.checkout import GitLineage
from lmloom.stored.metrics import StageMetrics
from lmloom.stored.pins import FilePin, ModelPin
from lmloom.stored.registry import Lineage
from lmloom.stored.snapshot import PublishPins, TrainPins
from lmloom.stored.stages import EXPORTS, STAGE_VERSIONS
from lmloom.trainer.model.weight_files import check_file

Files = dict[str, tuple[Path, str]]
"""Each file's name in a version, with its path and its checksum."""
NAMED = "named"
"""The folder, among a version's inputs, of the files that params name."""
_LIBRARIES = ("lmloom", "torch", "transformers", "tokenizers", "peft", "deepspeed", "numpy")


def model_files(artifacts: Path) -> tuple[str, Files]:
    """The identity of a run's model, and the files that make it. None may be damaged."""
    parts = ["model", "adapter"] if adapters.is_adapter(artifacts / "adapter") else ["model"]
    checksums = {f"{part}/{name}": each for part in parts for name, each in hash_files(artifacts / part).items()}
    for name in checksums:
        check_file(
            artifacts / name, "The trained model", "The model is not published. Delete its folder, and run again."
        )
    return identity_of(checksums), {name: (artifacts / name, checksum) for name, checksum in checksums.items()}


def version_files(artifacts: Path) -> tuple[str, Files]:
    """The same for the version, which also has what evaluate has exported."""
    files, scores = model_files(artifacts)[1], artifacts / "scores"
    for part in (each for each in EXPORTS if (scores / each).is_dir()):
        files |= {f"{part}/{name}": (scores / part / name, each) for name, each in hash_files(scores / part).items()}
    return identity_of({name: checksum for name, (_, checksum) in files.items()}), files


def lineage_of(pinned: PublishPins, in_git: GitLineage, workspace: Workspace) -> Lineage:
    artifacts = workspace.artifacts
    adapter = adapters.beside(artifacts / "model")
    return Lineage(
        params=pinned["params"],
        base=pinned["base"],
        sources=pinned["sources"],
        tokenizer=pinned["tokenizer"],
        adapter_base=adapters.read_note(adapter)["base"]["reference"] if adapter else None,
        system_prompt=system_prompt_in(workspace),
        training_hash=pinned["training_hash"],
        data={split: hash_folder(artifacts / "records" / split) for split in SPLITS}
        | {"tokens": hash_folder(artifacts / "tokens")},
        metrics=cast(StageMetrics, {stage: atomic.read_json(workspace.metrics(stage)) for stage in STAGE_VERSIONS}),
        **in_git,
        code={stage: snapshot.read(workspace, stage)["code"] for stage in STAGE_VERSIONS},
        libraries=libraries(),
    )


def libraries() -> dict[str, str | None]:
    """The installed versions. They are recorded, and decide no rerun."""
    return installed_versions(_LIBRARIES)


def inputs_of(pinned: PublishPins, catalog: Catalog, warn: Say) -> dict[str, Path]:
    """The files with which tokenize and train can run again, by their place in a workspace. No source is among them."""
    workspace, params, tokenizer = catalog.workspace, pinned["params"], pinned["tokenizer"]
    paths = [
        workspace.params_file,
        workspace.metrics("ingest"),
        *(workspace.pinned(stage) for stage in ("tokenize", "train", "publish")),
        *workspace.artifacts.glob("records/*/*.parquet"),
    ]
    found = {path.relative_to(workspace.root).as_posix(): path for path in sorted(paths)}
    # What these say is in the snapshot, so a file that has changed since does no harm.
    said = [params["train"]["deepspeed"]["config"], params["model"]["config"], params["tokenize"]["template"]]
    said.append(params["train"].get("accelerate"))
    names = [name for name in said if name and workspace.resolve(name).is_file()]

    train: TrainPins = snapshot.read(workspace, "train")
    models = [train["base"], train["resume_from"], tokenizer.get("model")]
    files = [tokenizer.get("file"), tokenizer.get("merges")]
    files += [file for source in pinned["sources"].values() for file in source["filter_files"]]
    wanted = {pin["reference"]: _files_behind(pin, catalog) for pin in models[::-1] if pin}
    for name, its_files in (wanted | {pin["path"]: _file(pin, workspace) for pin in files if pin}).items():
        try:
            names += its_files
        except UserError:
            warn(
                f"{name} has changed since the snapshot and is not stored, so `lmloom models reproduce` will not have "
                "this file."
            )
    return found | {f"{NAMED}/{stored_name(name)}": workspace.resolve(name) for name in names}


def _file(pin: FilePin, workspace: Workspace) -> Iterator[str]:
    unchanged(pin, workspace)
    yield pin["path"]


def _files_behind(pin: ModelPin | None, catalog: Catalog) -> Iterator[str]:
    """A Hub revision and a registry version stay as they are, and need no copy."""
    if not pin or "revision" in pin:
        return
    if "weights" in pin:
        yield from _file(pin["weights"], catalog.workspace)
        yield from _files_behind(pin["in"] if "reference" in pin["in"] else None, catalog)
        return
    folder, reference = catalog.locate(pin), pin["reference"]
    if "checkpoint" in pin:
        yield from (f"{reference}/{path.relative_to(folder)}" for path in visible_files(folder))
        yield from _files_behind(atomic.read_json(folder / checkpoints.INDEX)["origin"]["base"], catalog)
        return
    adapter = adapters.beside(folder)
    if "identity" not in pin:
        files = pinned_files(folder, tokenizer_only="tokenizer_sha256" in pin)
        yield from (f"{reference}/{path.relative_to(folder)}" for path in files)
        if adapter and adapter != folder:
            yield from (f"{reference}/../adapter/{path.name}" for path in visible_files(adapter))
    if adapter:
        yield from _files_behind(adapters.read_note(adapter)["base"], catalog)
