"""Results as aligned text. Each function gives the rows of one command's output."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lmloom.base.events import printable
from lmloom.base.workspace import nearby

if TYPE_CHECKING:
    from lmloom.api.training import SavedCheckpoint
    from lmloom.operations.cleanup import Removal

T = TypeVar("T")
Rows = Iterator[Sequence[str]]


def show(result: T, rows_of: Callable[[T], Rows], *, as_json: bool = False) -> None:
    """Prints the result as JSON, or as the table that `rows_of` makes of it."""
    if as_json:
        print(json.dumps(result, indent=2))
    elif not result:
        print("There are none yet.")
    else:
        rows = list(rows_of(result))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print(printable("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))


def checkpoints(found: list["SavedCheckpoint"]) -> Rows:
    yield "Checkpoint", "Model", "Run", "Step", "Loss", "Validation loss"
    for each in found:
        state = "finished" if each.is_finished else "unfinished"
        yield nearby(each.folder), each.name, state, f"{each.step:,}", _loss(each.loss), _loss(each.validation_loss)


def removals(found: list["Removal"]) -> Rows:
    yield from ((each.kind, each.name, "" if each.bytes is None else f"{each.bytes / 1e6:,.1f} MB") for each in found)


def runs(found: list[dict[str, Any]]) -> Rows:
    from lmloom.evaluation.figures import shown

    yield "Run", "State", "Validation loss", "Test perplexity", "Version", "Params that differ"
    for each in found:
        params = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in each["params"].items())
        number = f"{each['version']}, promoted" if each["promoted"] else str(each["version"] or "-")
        yield each["run"], each["state"], _loss(each["validation_loss"]), shown(each, "perplexity"), number, params


def figures(found: dict[str, Any]) -> Rows:
    from lmloom.evaluation.figures import LABELS, shown

    yield from ((label, shown(found, name)) for name, label in LABELS.items())
    protocol = found["protocol"]
    documents = f"{found['documents']:,} document{'s' * (found['documents'] != 1)}"
    yield "Scored", f"{found['scored_tokens']:,} tokens in {documents}"
    bos = "with BOS" if protocol.get("bos") else "without BOS"
    method, precision = protocol.get("method", "documents"), protocol.get("precision", "fp32")
    yield "Protocol", f"{method}, window {protocol['window']:,}, stride {protocol['stride']:,}, {precision}, {bos}"


def versions(found: list[dict[str, Any]]) -> Rows:
    from lmloom.evaluation.figures import shown

    yield "Version", "State", "Created", "Perplexity", "Bits per byte", "Verdict"
    for each in found:
        scores = (shown(each, name) for name in ("perplexity", "bits_per_byte"))
        yield f"{each['name']}@{each['version']}", _state(each), _time(each.get("created", "")), *scores, each["reason"]


def version(found: dict[str, Any]) -> Rows:
    trained, base = found["metrics"]["train"], found["base"] or {"reference": "none: new weights"}
    yield "Version", ", ".join(filter(None, [f"{found['name']}@{found['version']}", _state(found)]))
    yield "Verdict", (found["verdict"] or {}).get("reason", "-")
    yield "Created", _time(found["created"])
    yield from figures(found["metrics"]["evaluate"])
    yield "Base", " at ".join(filter(None, [base["reference"], base.get("revision")]))
    ingested = found["metrics"]["ingest"]
    sources = ", ".join(name for name, counts in ingested["sources"].items() if counts["train"])
    yield "Data", f"{ingested['train']:,} train records of {sources}"
    yield "Training", f"{trained['steps']:,} steps, {trained['input_tokens']:,} tokens"
    yield "Git commit", (found["git_commit"] or "none") + (", with changes" if found.get("git_changed") else "")
    yield "Libraries", ", ".join(f"{name} {each}" for name, each in found["libraries"].items() if each)
    yield "Files", found["uri"] if "://" in found["uri"] else nearby(Path(found["uri"]))
    for at, entry in enumerate(found["history"]):
        change = f"{_time(entry['time'])}  {entry['action']} {entry['version']}: {entry['reason']}"
        yield "" if at else "Production", change


def faults(found: dict[str, list[str]]) -> Rows:
    for name, each in found.items():
        yield from [("FAIL", name, fault) for fault in each] or [("ok", name, "")]


def reproduction(found: dict[str, Any]) -> Rows:
    def changes(name: str) -> str:
        return ", ".join(f"{key} {before} -> {after}" for key, (before, after) in found[name].items()) or "the same"

    differences = f"{found['differing_tensors']:,} tensors differ, by at most {found['largest_difference']:.3g}"
    yield "Version", f"{found['name']}@{found['version']}"
    yield "Weights", "identical" if found["identical"] else differences
    yield "Tokens", "identical" if found["same_tokens"] else "differ"
    yield "Validation loss", " -> ".join(map(_loss, found["validation_loss"]))
    yield "Libraries", changes("libraries")
    yield "Set-up", changes("set_up")
    yield "lmloom's code", f"changed in {' and '.join(found['changed_code'])}" if found["changed_code"] else "the same"


def _loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _state(found: dict[str, Any]) -> str:
    return ", ".join(
        name.replace("_", " ") for name in ("production", "rolled_back", "held", "pinned") if found.get(name)
    )


def _time(stamp: str) -> str:
    return stamp and f"{stamp[:16].replace('T', ' ')} UTC"
