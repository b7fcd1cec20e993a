import os

import pytest

import lmloom
from lmloom.flows.dvc import commands as dvc
from lmloom.flows.workspace import plan_run
from tests.projects import Project


@pytest.mark.slow
def test_a_shard_that_is_cut_short_in_dvcs_cache_is_named_and_then_made_anew(project):
    lmloom.init(project.root)
    with (plan := plan_run(project.root, name="night")).opened():
        run = Project(plan.workspace.root).stages("tokenize")
    run.call("dvc", "commit", "--force", "snapshot", "ingest", "tokenize")
    (shard,) = run.artifacts.glob("tokens/train/*.tokens.npy")
    whole = shard.read_bytes()
    (cached,) = (path for path in project.root.glob(".dvc/cache/files/md5/*/*") if path.read_bytes() == whole)
    shard.unlink()
    shard.hardlink_to(cached)
    cached.chmod(0o644)
    os.truncate(cached, 200)
    cached.chmod(0o444)

    with pytest.raises(lmloom.UserError, match=f"{shard.name} is cut short.*Run again"):
        run.stages("train", start="train")
    assert dvc.reproduce(plan.workspace, "tokenize")
    assert shard.read_bytes() == cached.read_bytes() == whole
