"""Stage 6: stores the model as a version, and promotes it if it has earned that. Running it twice changes nothing."""

import subprocess
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import pyarrow.parquet as pq

from lmloom.base import atomic
from lmloom.base.workspace import Workspace, experiment_baseline
from lmloom.params.load import load, parse
from lmloom.registry.pointer import production, promote
from lmloom.registry.versions import Versions
from lmloom.tasks import starts
from lmloom.tasks.gate import Verdict, decide
from lmloom.tasks.scoring import Protocol, score_once
from lmloom.tasks.stage import Context

_LIBRARIES = ("lmloom", "torch", "transformers", "tokenizers", "accelerate", "peft", "deepspeed")


def run(context: Context) -> str:
    workspace = context.workspace
    params, raw = load(workspace.params_file)
    policy = params.publish.promote if _may_promote(raw, workspace) else "never"
    versions = Versions(workspace.resolve(params.registry), params.name)
    parts = ["model", "adapter"] if (workspace.artifacts / "adapter" / "adapter_config.json").exists() else ["model"]
    # Held while deciding too, so that the model which is beaten is the one which is replaced.
    with versions.locked():
        number = versions.add({part: workspace.artifacts / part for part in parts}, _lineage(context))
        current = production(versions)
        if policy == "never":
            verdict = Verdict(False, "publish.promote is `never`, as it is for every experiment that does not set it")
        elif current and current["version"] == number:
            verdict = Verdict(True, current["reason"])
        else:
            verdict = (
                Verdict(True, "publish.promote is `always`")
                if policy == "always"
                else _gate(versions, current, context)
            )
            if verdict.promoted:
                promote(versions, number, verdict.reason)
    context.write_metrics({"version": number, **verdict._asdict()})
    return (
        f"{params.name} version {number}, {'in production' if verdict.promoted else 'not promoted'}: {verdict.reason}"
    )


def _gate(versions: Versions, current: dict[str, Any] | None, context: Context) -> Verdict:
    scores = context.workspace.artifacts / "scores"
    candidate = pq.read_table(scores / "model.parquet")
    if current is None:
        base = scores / "base.parquet"
        return decide(candidate, pq.read_table(base) if base.exists() else None, "its base")
    number = current["version"]
    protocol = Protocol(**atomic.read_json(context.workspace.metrics("evaluate"))["protocol"])
    identity, folder = versions.manifest(number)["identity"], versions.folder(number) / "model"
    rival = score_once(identity, lambda: starts.whole(folder, context.workspace), protocol, context)
    return decide(candidate, rival, f"version {number}")


def _may_promote(raw: dict[str, Any], workspace: Workspace) -> bool:
    """Under `dvc exp`, only if the experiment itself set `publish.promote`: its commit says something else."""
    if not (baseline := experiment_baseline()):
        return True
    committed = parse(_git(workspace, "show", f"{baseline}:./params.yaml") or "{}", "the committed params.yaml")
    ours, theirs = ((each.get("publish") or {}).get("promote") for each in (raw, committed))
    return ours not in (None, theirs)


def _lineage(context: Context) -> dict[str, Any]:
    workspace, pinned = context.workspace, context.pinned()
    stages = ("ingest", "tokenize", "train", "evaluate")
    return {
        **{name: pinned[name] for name in ("params", "base", "sources", "tokenizer")},
        "metrics": {stage: atomic.read_json(workspace.metrics(stage)) for stage in stages},
        "git_commit": _git(workspace, "rev-parse", "HEAD"),
        "libraries": {name: _installed(name) for name in _LIBRARIES},
    }


def _git(workspace: Workspace, *arguments: str) -> str | None:
    try:
        result = subprocess.run(["git", *arguments], cwd=workspace.project, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def _installed(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
