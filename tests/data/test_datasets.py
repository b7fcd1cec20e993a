import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmloom.base.errors import UserError
from tests.samples import sentences
from tests.servers import free_port, serving

CARD = """---
configs:
- config_name: raw
  data_files:
  - {split: train, path: raw/train-*}
  - {split: test, path: raw/test-*}
---
"""


def wikitext_lines(numbers):
    return [line for n in numbers for line in ("", f" = Title {n} = \n", "", f" {sentences(n, 3)} \n", "")]


def test_a_dataset_in_the_hubs_layout_gives_the_same_articles_as_its_files(project):
    (project.root / "wiki" / "raw").mkdir(parents=True)
    (project.root / "wiki" / "README.md").write_text(CARD)
    for split, numbers in {"train": range(40), "test": range(40, 45)}.items():
        lines = wikitext_lines(numbers)
        pq.write_table(pa.table({"text": lines}), project.root / "wiki" / "raw" / f"{split}-00000-of-00001.parquet")
        (project.root / f"wiki.{split}.raw").write_text("".join(line or " \n" for line in lines))

    def ingested(source):
        project.set({"sources": {"wiki": source}}).stages("ingest")
        return [project.records(split) for split in ("train", "validation", "test")]

    train, validation, test = ingested({"dataset": "wiki", "subset": "raw"})
    assert (len(train) + len(validation), len(test)) == (40, 5)
    assert validation
    assert ingested({"path": {"train": "wiki.train.raw", "test": "wiki.test.raw"}}) == [train, validation, test]
    with pytest.raises(UserError, match=r"Available: \['raw'\]"):
        ingested({"dataset": "wiki", "subset": "row"})


def test_a_hub_dataset_is_pinned_to_its_revision(project):
    def hub(path, body):
        return (200, {"id": "team/wiki", "sha": "ab" * 20}) if path == "/api/datasets/team/wiki" else (404, {})

    with serving(hub) as port:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0"}
        project.set({"sources.notes": {"dataset": "team/wiki"}}).call("lmloom", "stage", "snapshot", **environment)
        pinned = json.loads((project.artifacts / "snapshot" / "ingest.json").read_text())
        project.set({"sources.notes.dataset": "team/wikki"})
        assert "Check the spelling" in project.call("lmloom", "stage", "snapshot", status=2, **environment)
    assert pinned["sources"]["notes"]["pin"] == {"revision": "ab" * 20}


@pytest.mark.parametrize(("offline", "status"), [("0", 1), ("1", 2)])
def test_without_the_hub_the_error_names_the_offline_example(project, offline, status):
    environment = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": offline}
    output = project.set({"model.base": "team/not-cached"}).call(
        "lmloom", "stage", "snapshot", status=status, **environment
    )
    assert "cannot be reached" in output
    assert "--example offline" in output
