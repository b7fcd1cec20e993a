"""Finds the columns that decide a record's split: its own id, and the customer or thread that it belongs to."""

import re
from collections import Counter

from lmloom.api.own_data.columns import cells
from lmloom.api.own_data.draft import ParamsDraft
from lmloom.api.own_data.reading import DataSample
from lmloom.base.events import Say
from lmloom.data.fields import Fields, key_text
from lmloom.data.prompts import PromptTemplate

_KEY = "(id|uuid|guid|key|no|nr|number|ref|reference)"
_RECORDS = "(ticket|case|issue|incident|request|record|document|doc|example|sample|question|message|item|review)"
_OWNERS = "(customer|client|user|account|requester|patient|conversation|thread|session|chat)"
_ID = re.compile(rf"id|uuid|guid|key|ref|reference|{_RECORDS}{_KEY}|ticket|case")
_GROUP = re.compile(rf"{_OWNERS}({_KEY}|name|email)?")
_LONGEST = 100
_LEAST_GROUPS, _LARGEST_SHARE = 20, 0.15  # With fewer or larger groups, a split's size would be left to chance.


def choose_identity(draft: ParamsDraft, sample: DataSample, note: Say) -> None:
    """Goes by the rows that have an answer, since no other row becomes a record."""
    source = draft.source()
    names, rows = source.fields, sample.rows
    for entry in source.filters:
        rows = [row for row in rows if not (entry.field and entry.exists) or cells([row], entry.field)]
    used = {*PromptTemplate(names.prompt or []).columns(sample.columns), names.completion, names.text, names.messages}
    columns = {name: re.sub(r"[\W_]", "", name.lower()) for name in sample.columns if name not in used}
    ids = {name: _keys(rows, name) for name, plain in columns.items() if _ID.fullmatch(plain)}
    groups = {name: _keys(rows, name) for name, plain in columns.items() if _GROUP.fullmatch(plain)}
    if "_id" in columns:  # Ingest takes this field as the id by itself.
        ids, groups = {}, {name: keys for name, keys in groups.items() if len(keys) < keys.total()}

    if not names.id and (ids := {name: keys for name, keys in ids.items() if keys}):
        unique = next((name for name, keys in ids.items() if len(keys) == len(rows)), None)
        if unique and sample.cut_after:
            fix = "If every row has its own value in this column, name the column in fields.id before the first run."
            note(f"`{unique}` is not used as the id, since only the first rows were read. {fix}")
        elif unique:
            draft.choose("fields.id", unique, "a test row stays a test row when you edit it")
        else:
            name, keys = next(iter(ids.items()))
            cause = "some rows have no value in it" if keys.total() < len(rows) else "its values repeat"
            note(f"`{name}` is not used as the id, since {cause}.")
            groups |= {name: keys} if keys.total() == len(rows) else {}

    if not names.group and (groups := {name: keys for name, keys in groups.items() if keys}):
        if usable := [name for name, keys in groups.items() if _can_split(keys, len(rows))]:
            widest = min(usable, key=lambda name: len(groups[name]))
            draft.choose("fields.group", widest, "rows that share this value are never on both sides of the test")
        elif repeated := [name for name, keys in groups.items() if len(keys) < keys.total() and name not in ids]:
            is_filled = groups[repeated[0]].total() == len(rows)
            cause = "too many rows share a value" if is_filled else "some rows have no value in it"
            note(f"Rows with the same `{repeated[0]}` can land in both training and test, since {cause}.")


def _keys(rows: list[Fields], name: str) -> Counter[str]:
    """Counts each value of a column. A column of sentences, such as a customer's words, has no keys."""
    values = cells(rows, name)
    if any(isinstance(each, list | bool) or len(str(each)) > _LONGEST for each in values):
        return Counter()
    keys = Counter(map(key_text, values))
    return Counter() if sum(each.count(" ") for each in keys) > 3 * len(keys) else keys


def _can_split(keys: Counter[str], rows: int) -> bool:
    return keys.total() == rows and len(keys) >= _LEAST_GROUPS and max(keys.values()) <= _LARGEST_SHARE * rows
