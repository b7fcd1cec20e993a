"""All that a project has stored of its records: in its workspaces, in its registries, and with DVC."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder, hash_value
from lmloom.base.settings import shaping
from lmloom.base.workspace import Workspace
from lmloom.data.reading import Reading
from lmloom.data.record_keys import among
from lmloom.evaluation.ancestry import NO_KEYS, has_learnt, trained_by
from lmloom.flows.dvc.bucket import remote_of
from lmloom.flows.dvc.forgetting import DvcOutputs
from lmloom.operations.deletion import Key
from lmloom.operations.forgetting import Copy, cluster, state
from lmloom.operations.forgetting.recordings import Recordings
from lmloom.operations.forgetting.versions import StoredModel
from lmloom.operations.forgetting.workspaces import StoredRun
from lmloom.operations.references import References, params_files
from lmloom.params.load import load
from lmloom.params.schema import Params
from lmloom.registry import forgotten as registry_list
from lmloom.registry.versions import Damaged, Versions
from lmloom.stored import forgotten as project_list
from lmloom.stored.forgotten import Forgotten
from lmloom.stored.registry import is_only_adapter


class Holdings:
    """The project's own models and sources are those that any of its params files or workspaces names."""

    def __init__(self, project: Path) -> None:
        self.home = Workspace.home(project)
        self.params = load(self.home.params_file)[0]
        self._all_params = [self.params, *_other_params(project)]
        self.models = list(self._models())
        self.runs = [StoredRun(each) for each in Workspace.all_of(project)]
        self.dvc = DvcOutputs(project, filter(None, (remote_of(each.cluster) for each in self._all_params)))
        named = [(name, each.evaluate_only) for params in self._all_params for name, each in params.sources.items()]
        for manifest in (each for model in self.models if model.is_own for each in model.manifests.values()):
            named += [(name, each.get("evaluate_only")) for name, each in manifest["params"]["sources"].items()]
        self.sources = sorted({name for name, _ in named})
        self.guards = {name for name, is_guard in named if is_guard}
        self._trained = {
            (model, number): _trained(model, number) for model in self.models for number in model.manifests
        }

    def readings(self, scratch: Workspace) -> list[Reading]:
        """Returns each way in which the project reads a source, first those of params.yaml."""
        found: dict[str, Reading] = {}
        for params in self._all_params:
            for name, settings in params.sources.items():
                reading = Reading(name, settings, scratch, params.ingest.max_record_bytes, lambda message: None)
                found.setdefault(hash_value([name, shaping(settings)]), reading)
        return list(found.values())

    def recordings(self, scratch: Workspace) -> Recordings:
        return Recordings(self._all_params, scratch)

    def files(self) -> Iterator[tuple[pa.Table, Callable[[], bytes]]]:
        """Yields the keys of each file of the project's records, with a function that reads the file.

        Other projects may push to the same remote, so there only the project's own sources count.
        """
        for run in self.runs:
            yield from ((keys, path.read_bytes) for path, keys in run.keys.items())
        for model in self.models:
            yield from ((keys, partial(model.read, blob)) for blob, keys in model.keys.items() if model.is_own)
        for name, keys in self.dvc.keys.items():
            if self.dvc.is_local(name) or len(keys.filter(among(keys["source"], self.sources))):
                yield keys, partial(self.dvc.read, name)

    def listed(self) -> Forgotten:
        own = (registry_list.read(model.versions) for model in self.models if model.is_own)
        return project_list.in_project(self.home).union(*own)

    def learners(self, model: StoredModel, marks: Forgotten) -> list[int]:
        """Returns the model's versions that were trained on records with these marks, or whose ancestors were."""
        trained = {number: self._trained[model, number] for number in model.manifests}
        stored = (number for number in trained if "train" in model.splits_with(number, marks))
        return sorted({*stored, *(number for number, keys in trained.items() if has_learnt(keys, marks))})

    def add_to_lists(self, marks: Forgotten, contents: Forgotten) -> None:
        """Another project's model gets only the hashes of the contents, and only if it has any of them."""
        for model in self.models:
            if model.is_own:
                registry_list.add(model.versions, marks)
            elif self.learners(model, contents) or any(model.splits_with(each, contents) for each in model.manifests):
                registry_list.add(model.versions, contents)
        project_list.add_to_project(self.home, marks)

    def copies(self, forgotten: Forgotten, contents: Forgotten) -> Iterator[Copy | str]:
        """Yields the copies in the order in which they go, and a sentence for each that must stay."""
        affected = {each: self.learners(each, forgotten if each.is_own else contents) for each in self.models}
        yield from self._checkpoints(forgotten, affected)
        for run in self.runs:
            yield from run.copies(forgotten)
        for model, numbers in affected.items():
            yield from model.copies(forgotten, numbers)
            for name in (f"{model.versions.name}@{number}" for number in model.damaged() if model.is_own):
                yield (
                    f"{name} is damaged, and may still hold the records. Restore the version and repeat this command, "
                    "or delete the version."
                )
        yield from cluster.copies(self._all_params, self.home.project)
        yield from self.dvc.copies(forgotten, self.sources)

    def _checkpoints(self, forgotten: Forgotten, affected: dict[StoredModel, list[int]]) -> Iterator[Copy | str]:
        """A checkpoint names its tokens by their hash, and a version or a workspace knows what those were made of."""
        tokens, bases, keys = list[tuple[bool, str]](), References(self.home.project), set[Key]()
        for model, numbers in affected.items():
            keys |= {(model.versions.name, number) for number in numbers}
            for number, manifest in model.manifests.items():
                tokens.append((number not in numbers, manifest["data"]["tokens"]))
                if is_only_adapter(manifest):
                    bases.add(manifest["adapter_base"], f"{model.versions.name}@{number}")
        for run in self.runs:
            if "tokenize" in run.current and (folder := run.workspace.artifacts / "tokens").exists():
                tokens.append(("train" not in run.splits_with(forgotten), hash_folder(folder)))
        # Where they disagree the tokens are clean, and a version has its knowledge from an ancestor.
        verdicts = {name: is_clean for is_clean, name in sorted(tokens)}
        buckets = cluster.buckets_of(self._all_params, self.home.project)
        return state.checkpoints_of(self.home, verdicts, keys, bases, buckets)

    def _models(self) -> Iterator[StoredModel]:
        """The model of params.yaml comes first."""
        named = (Versions.of(params, self.home) for params in self._all_params)
        own = {(each.store.uri(), each.name): each for each in named}
        for at, versions in enumerate(own.values()):
            if not at or versions.name in versions.store.names():
                yield StoredModel(versions, is_own=True)
        for uri, store in {uri: versions.store for (uri, _), versions in own.items()}.items():
            others = (name for name in store.names() if (uri, name) not in own)
            yield from (StoredModel(Versions(store, name), is_own=False) for name in others)


def _other_params(project: Path) -> Iterator[Params]:
    for path in (*params_files(project), *(each.params_file for each in Workspace.all_of(project)[1:])):
        with suppress(UserError):  # Not every YAML file holds params.
            yield load(path)[0]


def _trained(model: StoredModel, number: int) -> np.ndarray:
    with suppress(Damaged):
        return trained_by(model.versions, number)
    return NO_KEYS
