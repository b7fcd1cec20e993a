"""What commands print when they are done. A function that returns `Rows` gives a table for `show`."""

import json
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.text import Text

from lmloom.base.alignment import in_columns
from lmloom.base.events import printable
from lmloom.base.plurals import plural
from lmloom.base.workspace import nearby

if TYPE_CHECKING:
    from lmloom.api.check import Finding
    from lmloom.api.dry_run import Example
    from lmloom.api.runs import SavedCheckpoint
    from lmloom.operations.cleanup import Removal

_RUN_END = 600  # How much of each end of a long text a preview shows.
T = TypeVar("T")
Rows = Iterator[Sequence[str]]


def print_findings(findings: list["Finding"]) -> None:
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        message = finding.message.removeprefix(f"{finding.subject}: ")
        status = "FAIL" if finding.error else "warn" if finding.has_warning else "ok"
        print(f"{status:<5}{finding.subject:<{width}}  {printable(message)}")


def print_examples(examples: list["Example"], *, as_json: bool) -> None:
    """Marks the trained tokens with brackets as well as colours, since the output may go to a file."""
    from lmloom.tokenization.examples import marked

    if as_json:
        for example in examples:
            values = {name: getattr(example, name) for name in ("id", "source", "input_ids", "labels", "is_good")}
            print(json.dumps({name: value for name, value in values.items() if value is not None}))
        return
    console = Console(highlight=False, soft_wrap=True)
    for example in examples:
        trained = sum(label >= 0 for label in example.labels)
        verdict = {None: "", True: ", good answer", False: ", bad answer"}[example.is_good]
        title = f"{example.source} {example.id}{verdict}: {len(example.labels):,} tokens, {trained:,} trained"
        console.print(Text(printable(title), "bold"))
        runs = [
            (printable(marked(text, weight, _RUN_END)), "green" if weight == 1 else "cyan" if weight else "dim")
            for text, weight in example.runs
        ]
        console.print(Text.assemble(*runs), end="\n\n")
    weights = {weight for example in examples for _, weight in example.runs} - {0, 1}
    weighted = "".join(f", and with weight {each:g} ((in these))" for each in weights)
    print(f"Trained: [[in double brackets]]{weighted}.")
    if any(example.is_good is False for example in examples):
        print("Training makes a good answer more likely, and a bad answer less likely.")


def command(relative: bool = True) -> str:
    """How this user starts this lmloom: by its path, if the environment is not activated."""
    script = Path(sysconfig.get_path("scripts")) / "lmloom"
    if not script.exists():
        return sys.argv[0]
    found = shutil.which("lmloom")
    if found and Path(found).samefile(script):
        return "lmloom"
    return nearby(script) if relative and script.parent != Path.cwd() else str(script)


def show(result: T, rows_of: Callable[[T], Rows], *, as_json: bool = False) -> None:
    """Prints the result as JSON, or as the table that `rows_of` makes of it."""
    if as_json:
        print(json.dumps(result, indent=2))
    elif not result:
        print("There are none yet.")
    else:
        for line in in_columns(list(rows_of(result))):
            print(printable(line))


def checkpoints(found: list["SavedCheckpoint"]) -> Rows:
    yield "Checkpoint", "Model", "Run", "Step", "Loss", "Validation loss"
    for each in found:
        state = "finished" if each.is_finished else "unfinished"
        yield nearby(each.folder), each.name, state, f"{each.step:,}", _loss(each.loss), _loss(each.validation_loss)


def removals(found: list["Removal"]) -> Rows:
    yield from ((each.kind, each.name, "" if each.bytes is None else f"{each.bytes / 1e6:,.1f} MB") for each in found)


def runs(found: list[dict[str, Any]]) -> Rows:
    from lmloom.evaluation.scores import shown

    yield "Run", "State", "Validation loss", "Test perplexity", "Version", "Params that differ"
    for each in found:
        params = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in each["params"].items())
        number = f"{each['version']}, promoted" if each["promoted"] else str(each["version"] or "-")
        yield each["run"], each["state"], _loss(each["validation_loss"]), shown(each, "perplexity"), number, params


def figures(found: dict[str, Any]) -> Rows:
    from lmloom.evaluation.scores import labels_of, shown

    yield from ((label, shown(found, name)) for name, label in labels_of(found).items())
    for at, each in enumerate(found.get("confusions", ())):
        yield "" if at else "Confusions", f"{each['records']:,} x {each['reference']} -> {each['answer']}"
    if count := found.get("answers", {}).get("records"):
        yield "Answered", plural(count, "conversation")
    if not (protocol := found.get("protocol")):  # A server gives only answers.
        return
    yield "Scored", f"{plural(found['scored_tokens'], 'token')} in {plural(found['documents'], 'document')}"
    bos = "with BOS" if protocol.get("bos") else "without BOS"
    method, precision = protocol.get("method", "documents"), protocol.get("precision", "fp32")
    yield "Protocol", f"{method}, window {protocol['window']:,}, stride {protocol['stride']:,}, {precision}, {bos}"


def versions(found: list[dict[str, Any]]) -> Rows:
    from lmloom.evaluation.metrics import label_of
    from lmloom.evaluation.scores import shown
    from lmloom.evaluation.summary import leading_figure

    job = next(filter(None, map(leading_figure, reversed(found))), None)
    names = [*filter(None, [job]), "perplexity", "bits_per_byte"]
    yield "Version", "State", "Created", *map(label_of, names[:-2]), "Perplexity", "Bits per byte", "Verdict"
    for each in found:
        scores = (shown(each, name) for name in names)
        yield f"{each['name']}@{each['version']}", _state(each), _time(each.get("created", "")), *scores, each["reason"]


def version(found: dict[str, Any]) -> Rows:
    trained, base = found["metrics"]["train"], found["base"] or {"reference": "none (trained from scratch)"}
    yield "Version", ", ".join(filter(None, [f"{found['name']}@{found['version']}", _state(found)]))
    yield "Verdict", (found["verdict"] or {}).get("reason", "-")
    yield "Created", _time(found["created"])
    if rejection := found.get("rejected"):
        yield "Rejected", f"{_time(rejection['time'])}, by {rejection['by']}"
    yield from figures(found["metrics"]["evaluate"])
    yield "Base", " at ".join(filter(None, [base["reference"], base.get("revision")]))
    ingested = found["metrics"]["ingest"]
    sources = ", ".join(name for name, counts in ingested["sources"].items() if counts["train"])
    yield "Data", f"{plural(ingested['train'], 'train record')} from {sources}"
    for at, line in enumerate((found.get("system_prompt") or "").splitlines()):
        yield "" if at else "System prompt", line
    yield "Training", f"{plural(trained['steps'], 'step')}, {trained['input_tokens']:,} tokens"
    yield from _in_git(found)
    yield "Libraries", ", ".join(f"{name} {each}" for name, each in found["libraries"].items() if each)
    yield "Files", found["uri"] if "://" in found["uri"] else nearby(Path(found["uri"]))
    for at, entry in enumerate(found["history"]):
        action = "rollback to" if entry["action"] == "rollback" else entry["action"]
        change = f"{_time(entry['time'])}  {action} {entry['version']}: {entry['reason']}"
        yield "" if at else "Production", change


def _in_git(found: dict[str, Any]) -> Rows:
    branch = f", on {found['git_branch']}" if found.get("git_branch") else ""
    changes = ", with uncommitted changes" if found.get("git_changed") else ""
    yield "Git commit", f"{found['git_commit'] or 'none'}{branch}{changes}"
    if overrides := found.get("overrides"):
        from lmloom.params.load import as_options

        yield "Overrides", as_options(overrides)
    if found.get("changed_files"):
        yield "Changed files", ", ".join(found["changed_files"])


def faults(found: dict[str, list[str]]) -> Rows:
    for name, each in found.items():
        yield from [("FAIL", name, fault) for fault in each] or [("ok", name, "")]


def reproduction(found: dict[str, Any]) -> Rows:
    def changes(name: str) -> str:
        return ", ".join(f"{key} {before} -> {after}" for key, (before, after) in found[name].items()) or "the same"

    differences = (
        f"different in {plural(found['differing_tensors'], 'tensor')}, by at most {found['largest_difference']:.3g}"
    )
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
    names = ("production", "rolled_back", "held", "awaits_approval", "rejected", "pinned", "saw_forgotten_records")
    return ", ".join(name.replace("_", " ") for name in names if found.get(name))


def _time(stamp: str) -> str:
    return stamp and f"{stamp[:16].replace('T', ' ')} UTC"
