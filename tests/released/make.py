"""Makes a project by running a released commit, and packs it: `python -m tests.released.make COMMIT`.

Run it once for each commit that brings a new version of a stored format. `test_released.py` opens every archive here.
The project leans on defaults on purpose: a 16-bit base, no `max_length`, a template without tools, and overfitting.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from lmloom.params.load import dump
from tests import samples
from tests.projects import CHECKOUT, Project

COMMON = {
    "name": "loom",
    "sources": {"chats": {"path": "chats.jsonl"}},
    "split": {"validation": 0.3, "test": 0.3},
    "publish": {"promote": "always"},
}
FULL = {"model": {"base": "base"}, "train": {"epochs": 60, "global_batch_size": 2, "learning_rate": 0.01}}
LORA = {
    "sources": {**COMMON["sources"], "calls": {"path": {"train": "tools.jsonl"}}},
    "model": {"base": "base", "lora": {"r": 2}},
    "train": {"epochs": 4, "global_batch_size": 2, "learning_rate": 1e-5},
}
STOPPED_AT = {"full": 60, "lora": 3}
_LEFT_OUT = (".git", "logs", "locks", "tmp", "prefect", "events.jsonl")


def main(commit):
    with tempfile.TemporaryDirectory(prefix="lmloom-release-") as name:
        code, project = Path(name, "code"), Project(Path(name, "project"))
        code.mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=code, input=archive, check=True)
        os.environ.update(PYTHONPATH=str(code), PREFECT_HOME=f"{name}/prefect", OMP_NUM_THREADS="1")
        _write_inputs(project.root)
        project.call("lmloom", "init")
        project.call("lmloom", "run")
        steps = {"full": _stopped(project, project, STOPPED_AT["full"])}
        project.call("lmloom", "run", "--name", "lora", "--params", "lora.yaml")
        steps["lora"] = _stopped(project, project.workspace("lora"), STOPPED_AT["lora"])
        (project.root / "losses.json").write_text(json.dumps(steps))
        with tarfile.open(Path(__file__).with_name(f"{commit[:7]}.tar.xz"), "w:xz") as packed:
            packed.add(project.root, "project", filter=_anonymous)


def _write_inputs(root):
    import torch

    shape = {"head_dim": 16, "max_position_embeddings": 512}
    samples.model("llama", **shape, tie_word_embeddings=True).to(torch.bfloat16).save_pretrained(root / "base")
    samples.tokenizer("{{ bos_token }}" + samples.CHATML, bos=True).save_pretrained(root / "base")
    rows = [{"_id": n, **row} for n, row in enumerate(samples.chats(80))]
    rows[1]["messages"][1]["content"] = samples.sentences(1, 40)
    tools = [{"type": "function", "function": {"name": "weave", "parameters": {}}}]
    samples.write_jsonl(root / "tools.jsonl", [{"messages": samples.chat("Who weaves?", "A dyer."), "tools": tools}])
    samples.write_jsonl(root / "chats.jsonl", rows)
    for name, own in {"params.yaml": FULL, "lora.yaml": LORA}.items():
        checkpoint = {"steps": STOPPED_AT["lora" if own is LORA else "full"], "keep": "all"}
        (root / name).write_text(dump({**COMMON, **own, "train": {**own["train"], "checkpoint": checkpoint}}))


def _stopped(project, workspace, step):
    """Leaves the checkpoints as a kill after that step would have, and returns the unbroken run's losses."""
    checkpoints = project.checkpoints()
    (checkpoints[step].parent / "finished").unlink()
    for folder in (folder for at, folder in checkpoints.items() if at != step):
        shutil.rmtree(folder)
    return [row["loss"] for row in workspace.steps()]


def _anonymous(entry):
    return None if Path(entry.name).name in _LEFT_OUT else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    main(sys.argv[1])
