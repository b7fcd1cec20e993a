"""`lmloom forget`: takes records out of every store, and keeps them out of every later run."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from lmloom.api.calls import in_project, scratch_workspace
from lmloom.api.holdings import Holdings
from lmloom.base.errors import LmloomError, UserError, did_you_mean, explain
from lmloom.base.locks import required
from lmloom.data.fields import key_text, with_leaves
from lmloom.data.reading import Reading
from lmloom.data.records import Record
from lmloom.data.search import Hit, search_source
from lmloom.operations import run_records
from lmloom.operations.forgetting import Copy, CopyStays, state
from lmloom.operations.forgetting.request import ForgetRequest, relatives
from lmloom.params.load import load
from lmloom.storage import cluster_store
from lmloom.stored.forgotten import Forgotten

OUT_OF_REACH = (
    "lmloom cannot remove copies from these places: the sources themselves, the weights of stored versions, the Hub, "
    "Git's history, trackers' servers, backups, old versions of a bucket's objects, folders that you have pulled or "
    "exported, and other clones of this project. Run the same command in each clone."
)
_BUSY = "would make new copies. Stop the run or let it end, and try again."
_SHOWN, _AROUND = 5, 30
Names = Iterable[Any] | str | int


@dataclass
class Forgetting:
    """What `forget` has removed, or would remove."""

    records: dict[str, int]
    """The number of records that were found in each source."""
    copies: list[Copy]
    versions: dict[str, str]
    """Each `NAME@VERSION` that has learnt from the records, and how."""
    notes: list[str]
    """The copies that lmloom cannot remove, and the steps that you should take next."""
    is_done: bool = False


def forget(
    ids: Names = (),
    *,
    group: Names = (),
    source: str | None = None,
    project: str | Path = ".",
    dry_run: bool = False,
    force: bool = False,
    confirm: Callable[[Forgetting], bool] = lambda plan: True,
) -> Forgetting:
    """Removes records from every copy that lmloom has made, and from all later runs. This cannot be undone.

    Name the records by `ids` or by `group`. The ids apply to all sources, unless you give `source`. With `force`, an id
    is accepted even if no record has it, or if several sources have it.

    Before anything changes, the function `confirm` gets the plan, and can return False to cancel. With `dry_run`, the
    plan is returned and nothing changes.
    """
    ids, groups = _texts(ids), _texts(group)
    if not ids and not groups:
        raise UserError("ID: give the records' ids, or --group. `lmloom forget --find TEXT` shows both.")
    if source and not ids:
        raise UserError(
            "--source: this option applies only to ids. A group is always forgotten in every source. Leave the option "
            "out."
        )
    with in_project(project) as here:
        params = load(here.project / "params.yaml")[0]  # Before the lock leaves a file in a folder that is no project.
        store = None if dry_run else cluster_store(params.cluster, here.project)
        with (
            nullcontext() if dry_run else required(here.in_use, f"A run is in progress in {here.project}, and {_BUSY}")
        ):
            if store:
                run_records.require_idle(store, _BUSY)
            holdings = Holdings(here.project)
            if source and source not in holdings.sources:
                raise UserError(f"--source: there is no source `{source}`. {did_you_mean(source, holdings.sources)}")
            request = ForgetRequest(ids, groups, [source] if source else holdings.sources, anywhere=not source)
            plan = _plan(request, holdings, force=force)
            for name, sources in () if force or dry_run else request.ambiguous().items():
                raise UserError(
                    f"The id {name} means different records in {' and '.join(sources)}, so nothing was changed. Name "
                    "one of those sources with --source, or add --force to forget the id in all of them.",
                    public="An id means different records in different sources, so nothing was changed.",
                )
            if not dry_run and confirm(plan):
                holdings.add_to_lists(request.marks, frozenset(request.contents))  # From now on, runs keep them out.
                _remove(plan, holdings.dvc.faults)
                if store:  # No lock has kept other machines from starting a run since.
                    run_records.require_idle(store, "may have made new copies. Repeat this command when it has ended.")
                plan.is_done = True
    return plan


def find_records(text: str, *, project: str | Path = ".") -> list[dict[str, Any]]:
    """Returns the stored records that contain `text`, ignoring letter case.

    Each result has the record's id and group, which you can pass to `forget`.
    """
    found: dict[tuple[str, str], dict[str, Any]] = {}
    with in_project(project) as here:
        for _, read in Holdings(here.project).files():
            for record in (Record(**row) for row in pq.read_table(io.BytesIO(read())).to_pylist()):
                whole = record.text or _words_of(record)
                if (at := whole.lower().find(text.lower())) >= 0:
                    excerpt = " ".join(whole[max(at - _AROUND, 0) : at + len(text) + _AROUND].split())
                    row = {"source": record.source, "id": record.id, "group": record.group, "excerpt": excerpt}
                    found.setdefault((record.source, record.id), row)
    return [found[key] for key in sorted(found)]


def _words_of(record: Record) -> str:
    words: list[str] = []
    with_leaves(list(record.chat()), lambda leaf, name: words.append(str(leaf)) if name not in ("", "role") else leaf)
    return " ".join(words)


def _texts(given: Names) -> list[str]:
    return [key_text(each) for each in (given if isinstance(given, Iterable) and type(given) is not str else [given])]


def _plan(request: ForgetRequest, holdings: Holdings, *, force: bool) -> Forgetting:
    home, listed, tables = holdings.home, holdings.listed(), [keys for keys, _ in holdings.files()]
    with scratch_workspace(home.project) as scratch:
        recordings = holdings.recordings(scratch)
        recorded = list(recordings.readings())
        readings, unread = [*holdings.readings(scratch), *recorded], dict[str, str]()
        for hit in _hits(readings, request.named, holdings, unread):
            request.add(hit)
        for keys in tables:
            request.add_stored(keys, holdings.guards)
        filters = (each for reading in readings for each in reading.settings.filters)
        if request.contents and readings[1:] and any(each.python or each.redactions for each in filters):
            # Under another source's filters, a copy of the same text is stored with another hash.
            for hit in _hits(readings, frozenset(request.contents), holdings, unread):
                request.contents |= hit.contents
        if not force:
            _require_matches(request, holdings, listed, list(unread.values()))
        forgotten, contents = listed | request.marks, frozenset(request.contents)
        found = [*holdings.copies(forgotten, contents), *state.python_data(home, readings, forgotten)]
        found += recordings.copies(forgotten)
        notes = list(_about_ungrouped(holdings, {each.name for each in recorded})) if request.group_marks else []
    with_datasets = any(each.settings.dataset and each.name in (*request.counts(), *unread) for each in readings)
    copies = [*state.caches(home, with_datasets=with_datasets), *(each for each in found if isinstance(each, Copy))]
    notes += [*unread.values(), *map(str, holdings.dvc.faults), *(each for each in found if isinstance(each, str))]
    notes += _about_relatives(*relatives(tables, forgotten))
    versions = dict(_versions(holdings, request.marks, contents))
    return Forgetting(
        request.counts(), copies, versions, [*notes, *_about_production(holdings, forgotten), OUT_OF_REACH]
    )


def _hits(readings: list[Reading], wanted: Forgotten, holdings: Holdings, unread: dict[str, str]) -> Iterator[Hit]:
    """A source that cannot be read stops nothing. `unread` gets a sentence for each that params.yaml names."""
    for reading in readings:
        try:
            yield from search_source(reading, wanted)
        except (LmloomError, OSError) as error:
            if holdings.params.sources.get(reading.name) is reading.settings:
                unread[reading.name] = f"Only the stored records of `{reading.name}` were searched. {explain(error)}"


def _require_matches(request: ForgetRequest, holdings: Holdings, listed: Forgotten, unread: list[str]) -> None:
    """A record that is stored nowhere may still have been forgotten before, or be known to a version by its hash."""
    own = [model for model in holdings.models if model.is_own]
    missing = {
        term: marks
        for term, marks in request.unmatched().items()
        if marks.isdisjoint(listed) and not any(holdings.learners(model, marks) for model in own)
    }
    if missing:
        has_groups = any(each.fields.group for each in holdings.params.sources.values())
        misses_group = any(marks & request.group_marks for marks in missing.values())
        lack = "No source has `fields.group`. " if misses_group and not has_groups else ""
        raise UserError(
            f"No record has {' or '.join(missing)}, so nothing was changed. {lack}{' '.join([*unread, ''])}Ids and "
            "groups are case-sensitive, and a group must follow --group. To look up an id, run `lmloom forget --find "
            "TEXT`. To keep out a record that may arrive later, add --force.",
            public="No record has one of these ids or groups, so nothing was changed.",
        )


def _versions(holdings: Holdings, marks: Forgotten, contents: Forgotten) -> Iterator[tuple[str, str]]:
    for model in holdings.models:
        for number in holdings.learners(model, marks if model.is_own else contents):
            manifest = model.manifests[number]
            splits = {*model.splits_with(number, marks), *manifest.get("forgotten_from", ())}
            how = "trained on them" if "train" in splits else "descends from a model that trained on them"
            if not manifest["inputs"] and "train" not in splits:
                how = f"trained on them, or {how}"
            yield f"{model.versions.name}@{number}", how


def _about_ungrouped(holdings: Holdings, recorded: set[str]) -> Iterator[str]:
    """`recorded` names the sources of recorded conversations, whose group is their `user`."""
    sources = holdings.params.sources
    if names := [f"`{name}`" for name, each in sources.items() if not each.fields.group and name not in recorded]:
        yield (
            f"These sources were NOT searched for the group, because they have no `fields.group`: {', '.join(names)}. "
            "If the group has records there, set that key and repeat this command."
        )


def _about_relatives(near_copies: set[str], groups: set[str]) -> Iterator[str]:
    def some(names: set[str]) -> str:
        rest = f", and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        return ", ".join(sorted(names)[:_SHOWN]) + rest

    if near_copies:
        yield f"Near copies of these records stay, unless you name them too. Their ids are: {some(near_copies)}."
    if groups:
        yield f"Other records of the same group or conversation stay. To forget those, give --group: {some(groups)}."


def _about_production(holdings: Holdings, forgotten: Forgotten) -> Iterator[str]:
    own = holdings.models[0]
    history = own.versions.index()["history"]
    if history and history[-1]["version"] in holdings.learners(own, forgotten):
        yield (
            f"Version {history[-1]['version']} is in production, and stays there until it is replaced. The next "
            "retraining will not be skipped, and its model only has to be no worse than this version. To retrain now, "
            "run `lmloom run --retrain`. Once the version is replaced, `lmloom models delete` removes its weights."
        )


def _remove(plan: Forgetting, faults: list[LmloomError]) -> None:
    """A place that fails does not keep the others from being cleared."""
    for copy in list(plan.copies):
        try:
            copy.remove()
        except CopyStays as error:
            plan.copies.remove(copy)
            plan.notes.append(str(error))
        except (LmloomError, OSError) as error:
            faults = [*faults, explain(error)]
    if faults:
        causes = " ".join(dict.fromkeys(map(str, faults)))
        raise LmloomError(
            f"Later runs will leave the records out, but copies remain. {causes} Then repeat this command."
        )
