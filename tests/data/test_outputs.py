import shutil
import tarfile
from pathlib import Path

import pytest

from lmloom.base.errors import UserError
from lmloom.base.workspace import Workspace
from lmloom.data.reading import Reading
from lmloom.data.sources import files
from lmloom.params.sources import SourceSettings

OWN = ["chats.jsonl", "data/index.json", "data/versions/a.json", "lora.yaml", "losses.json", "store/loom/mine.json"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A real project, with copies of its outputs under other names and the user's files among them."""
    folder = tmp_path_factory.mktemp("outputs")
    with tarfile.open(Path(__file__).parents[1] / "released" / "723adbc.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    root = folder / "project"
    copies = {
        "store": "registry",
        "data/pulled": "registry/loom/versions/2",
        "data/exported/model": "artifacts/model",
        "data/exported/adapter": "registry/loom/versions/2/adapter",
        "data/saved": ".lmloom/checkpoints",
        "data/remote": ".dvc/cache",
        "runs/night/artifacts": "artifacts",
    }
    for target, source in copies.items():
        shutil.copytree(root / source, root / target)
    others = ["dvc_plots/a.json", "bare.git/HEAD", "bare.git/objects/a.json", "bare.git/refs/a"]
    for name in [*OWN, *others, "newer/loom/index.copy.json", "newer/loom/verdicts/1.json"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def found(root, path):
    reading = Reading("notes", SourceSettings(path={"train": path}), Workspace.at(root), 1, pytest.fail, sample=1)
    return sorted(file["path"] for file in files.pin(reading)["train"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("**/*.json", [name for name in OWN if name.endswith(".json")]),
        ("**/*.yaml", ["lora.yaml"]),
        ("*", [*(name for name in OWN if name != "lora.yaml"), "tools.jsonl"]),
        ("data", ["data/index.json", "data/versions/a.json"]),
        ("store", ["store/loom/mine.json"]),
    ],
)
def test_no_output_is_read_as_data_under_any_name(root, path, expected):
    assert found(root, path) == found(root, str(root / path)) == expected


@pytest.mark.parametrize("path", ["**/*.parquet", "**/train/*.parquet", "registry", ".*/**/*.json"])
def test_a_path_that_matches_only_outputs_says_so(root, path):
    with pytest.raises(UserError, match=r"output of lmloom.*name it in `path`"):
        found(root, path)


@pytest.mark.parametrize(
    "path",
    ["artifacts/records/test", "runs/n*/artifacts/records/test/*", "store/loom/index.json", "data/pulled/README.md"],
)
def test_an_output_that_is_named_is_read(root, path):
    assert len(found(root, path)) == 1
