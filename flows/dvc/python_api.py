"""What DVC's command line cannot do for us, through its Python API. `commands.py` runs this in a child process.

A workspace borrows the project's remote in memory, since a copy of DVC's config could hold a secret.
`dvc push --run-cache` and `repro --pull` copy every entry of the run cache each time, and these copy a stage's own.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from dvc.config import Config
from dvc.repo import Repo
from dvc.stage.cache import RunCacheNotFoundError, _get_stage_hash

from lmloom.base import atomic
from lmloom.base.errors import first_line
from lmloom.base.processes import watch_parent
from lmloom.base.secrets import redact
from lmloom.flows.dvc.commands import CACHED_STAGES


def pull(project: str, root: str, name: str) -> None:
    """Fetches the stage's outputs, if only the remote has them."""
    with _with_remote(project, root) as repo, repo.lock:
        stage = repo.stage.get_target(name)
        if not stage.changed():
            return
        with suppress(RunCacheNotFoundError):
            repo.stage_cache.restore(stage)
            return
        files, here, there = _entries(repo, stage)
        for path in files.find(there) if files.exists(there) else ():
            with atomic.replacing(here / files.name(path)) as aside:
                aside.write_bytes(files.cat_file(path))
        with suppress(RunCacheNotFoundError):
            repo.stage_cache.restore(stage, pull=True)


def push(project: str, root: str, last: str) -> None:
    """The outputs up to this stage, and only then the entries that point to them."""
    names = CACHED_STAGES[: CACHED_STAGES.index(last) + 1]
    with _with_remote(project, root) as repo:
        repo.push(["snapshot", *names])
        for name in names:
            files, here, there = _entries(repo, repo.stage.get_target(name))
            for path in here.glob("*"):
                files.makedirs(there, exist_ok=True)
                files.put_file(str(path), files.join(there, path.name))


def survey(project: str, *workspaces: str) -> dict[str, list[str]]:
    """The hashes that the project uses in any commit or experiment, and the workspaces' folders in the site cache."""
    with Repo(project) as repo, repo.lock:
        used = repo.used_objs(all_commits=True, all_experiments=True, force=True)
    sites = []
    for root in workspaces:
        with Repo(root) as repo:
            sites.append(repo.site_cache_dir)
    return {"used": [each.value for objects in used.values() for each in objects], "sites": sites}


def _with_remote(project: str, root: str) -> Any:
    os.chdir(root)  # DVC looks for a stage's name in the current folder.
    config = Config(str(Path(project) / ".dvc"), validate=False)
    return Repo(root, config={"core": {"remote": config["core"]["remote"]}, "remote": config["remote"]})


def _entries(repo: Any, stage: Any) -> tuple[Any, Path, str]:
    """The remote's file system, and the stage's folder in the run cache here and there."""
    stage.save_deps()
    key, remote = _get_stage_hash(stage), repo.cloud.get_remote_odb(hash_name="md5-dos2unix")
    return remote.fs, Path(repo.stage_cache.cache_dir, key[:2], key), remote.fs.join(remote.path, "runs", key[:2], key)


if __name__ == "__main__":
    watch_parent(lambda: os._exit(1))
    try:
        answer = {"result": {"pull": pull, "push": push, "survey": survey}[sys.argv[2]](*sys.argv[3:])}  # type: ignore[operator]
    except Exception as error:
        answer = {"error": redact(first_line(error))}
    Path(sys.argv[1]).write_text(json.dumps(answer), encoding="utf-8")
