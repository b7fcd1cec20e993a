"""Works out which records some ids and groups mean, from the sources and from the records that are stored."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from lmloom.data.forgetting import group_mark, hashed, id_anywhere, id_in, marks_of_ids
from lmloom.data.record_keys import KEYS, among, forgotten_in
from lmloom.data.search import Hit
from lmloom.stored.forgotten import Forgotten


class ForgetRequest:
    """An id or a group may be given as the source has it, or as the hash that stands for it in the records."""

    def __init__(self, ids: Sequence[str], groups: Sequence[str], sources: Collection[str], *, anywhere: bool) -> None:
        """An id counts in these sources and, with `anywhere`, in any other, such as one that is renamed later."""
        self._terms: dict[str, set[str]] = {}
        self._own_ids: dict[str, str] = {}
        for each in ids:
            forms = each, hashed(each)
            marks = {id_in(source, form) for source in sources for form in forms}
            marks |= {id_anywhere(form) for form in forms if anywhere}
            self._terms[f"the id `{each}`"] = marks
            self._own_ids |= dict.fromkeys(marks, f"`{each}`")
        by_group = {f"the group `{each}`": {group_mark(each), group_mark(hashed(each))} for each in groups}
        self._terms |= by_group
        self.group_marks: Forgotten = frozenset().union(*by_group.values())
        self.named: Forgotten = frozenset().union(*self._terms.values())
        self.contents: set[str] = set()
        self._matched: set[str] = set()
        self._ids: dict[str, set[str]] = defaultdict(set)
        self._counted: dict[str, int] = defaultdict(int)
        self._found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))

    @property
    def marks(self) -> Forgotten:
        """What goes on the list."""
        return self.named | self.contents

    def counts(self) -> dict[str, int]:
        """How many records were found in each source."""
        return dict(sorted(self._counted.items()))

    def unmatched(self) -> dict[str, Forgotten]:
        """The ids and groups that no record has, in words, each with its marks."""
        return {term: frozenset(marks) for term, marks in self._terms.items() if not marks & self._matched}

    def ambiguous(self) -> dict[str, list[str]]:
        """The ids that mean different records in different sources, each with those sources."""
        several = {name: each for name, each in self._found.items() if len(each) > 1}
        return {name: sorted(each) for name, each in several.items() if not set.intersection(*each.values())}

    def add(self, hit: Hit) -> None:
        for mark in hit.marks & self._own_ids.keys():
            self._found[self._own_ids[mark]][hit.source] |= hit.contents
        known, names = self._ids[hit.source], set(hit.ids or hit.contents or hit.marks)
        self._counted[hit.source] += known.isdisjoint(names)
        known |= names
        self._matched |= hit.marks
        self.contents |= hit.contents

    def add_stored(self, keys: pa.Table, guards: Collection[str]) -> None:
        """Call this after the sources' hits, whose ids find a group's records where they were stored without it."""
        for source, identity, content, group in zip(*(keys[name].to_pylist() for name in KEYS[:4]), strict=True):
            whole = re.sub(r"#\d+$", "", identity) if source in guards else identity  # A guard's text may be cut up.
            marks = marks_of_ids(source, {identity, whole, content}) | ({group_mark(group)} if group else set())
            if (marks := marks & self.named) or (not group and identity in self._ids.get(source, ())):
                self.add(Hit(source, [whole], marks, {content}))


def relatives(tables: Iterable[pa.Table], contents: Forgotten) -> tuple[set[str], set[str]]:
    """Returns what stays although it belongs with these records: the ids of near copies, and groups with more."""
    if not (tables := list(tables)):
        return set(), set()
    keys = pa.concat_tables(tables)
    going = forgotten_in(keys, contents)
    ids, groups, originals = ({*going[name].drop_null().to_pylist()} for name in ("id", "group", "near_copy"))
    near = {*keys.filter(among(keys["near_copy"], ids))["id"].to_pylist(), *originals} - ids
    members = keys.filter(among(keys["group"], groups)).to_pylist()
    return near, {each["group"] for each in members if each["hash"] not in contents}
