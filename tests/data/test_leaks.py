"""Held-out records that a model has seen in another form."""

import json
import random
from collections import Counter
from functools import cache
from itertools import accumulate

import pytest

from lmloom.base.hashing import hash_folder
from lmloom.data import piles
from tests import samples

WORDS = [f"w{n}" for n in range(3000)]
CUMULATIVE_WEIGHTS = list(accumulate(1 / (n + 1) for n in range(3000)))


@cache
def words(seed, count):
    """As in a language, a few words are common."""
    return " ".join(random.Random(seed).choices(WORDS, cum_weights=CUMULATIVE_WEIGHTS, k=count))


def chat(*contents, system=None, **fields):
    return {"messages": [{"role": "system", "content": system}] * bool(system) + samples.chat(*contents), **fields}


def ingest(project, train, test=None, **settings):
    path = {"train": "data.jsonl", "test": "test.jsonl"} if test else "data.jsonl"
    samples.write_jsonl(project.root / "data.jsonl", train)
    samples.write_jsonl(project.root / "test.jsonl", test or [])
    shares = {"validation": 0 if test else 0.2, "test": 0.2}
    project.set({"sources.notes.path": path, "split": shares, **settings}).stages("ingest")
    return {record["id"]: record["near_copy"] for record in project.records("test")}


def splits(project):
    return {record["id"]: split for split in ("train", "validation", "test") for record in project.records(split)}


def edited(text, seed):
    """One of the ways in which a text comes back."""
    parts, at = text.split(), random.Random(seed).randrange(len(text.split()))
    return [
        " ".join([*parts[:at], "other", *parts[at + 1 :]]),
        " ".join([*parts[:at], *parts[at + 1 :]]),
        f"{text} Thanks!",
        ",  ".join(parts).upper(),
    ][seed % 4]


@pytest.mark.parametrize("place", ["system", "prompt", "tools"])
def test_planted_copies_are_found_and_a_shared_prompt_makes_no_records_alike(project, place):
    def record(question, answer, name):
        shared = words("shared", 400)
        tools = [{"name": "look_up", "description": shared}] if place == "tools" else None
        question = f"{shared} {question}" if place == "prompt" else question
        return chat(question, answer, system=shared if place == "system" else None, tools=tools, _id=name)

    pairs = [(words(n, 8 + n % 20), words(-n, 20 + n % 30)) for n in range(1, 701)]
    train = [record(*pair, f"train{n}") for n, pair in enumerate(pairs[:400])]
    copies = [
        record(*([edited(a, n), b] if n % 3 else [a, edited(b, n)]), f"copy{n}") for n, (a, b) in enumerate(pairs[:200])
    ]
    found = ingest(project, train, copies + [record(*pair, f"new{n}") for n, pair in enumerate(pairs[400:])])
    assert sum(found[f"copy{n}"] == f"train{n}" for n in range(200)) >= 0.95 * 200
    assert sum(bool(found[f"new{n}"]) for n in range(300)) < 0.01 * 300
    listed = (project.artifacts / "records/near_duplicates.jsonl").read_text().splitlines()
    assert len(listed) == project.metrics("ingest")["near_duplicates"] == sum(map(bool, found.values()))
    assert json.loads(listed[1]) == {
        **{"source": "notes", "id": "copy1", "relation": "nearly copies"},
        **{"train_source": "notes", "train_id": "train1"},
    }


@pytest.mark.parametrize(
    ("make", "is_copy"),
    [
        (lambda n: chat(f"{words(0, 150)} {words(n, 9)}", words(-n, 2)), False),  # Two questions about one passage.
        (lambda n: chat(words(n, 9), words(0, 150)), False),  # One stock answer.
        (lambda n: chat("Is it spam?", "yes", system=words(n, 30)), False),  # The input is in the system prompt.
        (lambda n: chat(words(0, 20), words(-1, 20), system=words(n, 30)), True),
        (lambda n: {"text": f"Order {n}. {words(0, 60)}"}, True),
        (
            lambda n: {"text": "今天北京有小雨最高气温十八度出门请带好雨伞开车请减速慢行" + "啊" * n},
            True,
        ),
        (lambda n: {"text": "?!" * n}, False),
    ],
)
def test_what_counts_as_a_near_copy(project, make, is_copy):
    assert list(map(bool, ingest(project, [make(1)], [make(2)]).values())) == [is_copy]


def test_the_threshold_is_the_share_of_word_pairs_that_two_texts_have_in_common(project):
    train, test = ([{"text": " ".join(WORDS[:n] + [last] * 5)}] for n, last in ((44, "a"), (44, "b")))
    shared, each = 44, 50  # With the start and the end of a text.
    for threshold, count in ((shared / (2 * each - shared), 1), (0.79, 0), (False, 0)):
        ingest(project, train, test, **{"ingest.near_duplicates": threshold})
        assert project.metrics("ingest")["near_duplicates"] == count


def turn_by_turn(conversations, turns=4, opening=(), with_ids=False):
    return [
        chat(
            *opening, *(words(f"{n} {at}", 6) for at in range(2 * upto)), **({"_id": f"{n}-{upto}"} if with_ids else {})
        )
        for n in conversations
        for upto in range(not opening, turns + 1)
    ]


@pytest.mark.parametrize("with_ids", [False, True])
def test_logs_saved_once_a_turn_stay_in_one_split_and_no_other_record_moves(project, with_ids):
    others = [chat(*(words(f"other {n} {at}", 6) for at in range(2 + 2 * (n % 3)))) for n in range(60)]
    logs = turn_by_turn(range(50), with_ids=with_ids)
    ingest(project, others + logs, **{"ingest.near_duplicates": False})
    before = splits(project)
    ingest(project, others + logs[::4])
    first_turns = splits(project)
    found = ingest(project, others + logs, **{"ingest.near_duplicates": None})

    after, grouped = splits(project), [record for record in project.all_records() if record["group"]]
    assert list(Counter((record["group"], after[record["id"]]) for record in grouped).values()) == [4] * 50
    assert first_turns.items() <= after.items() and first_turns.items() <= before.items()
    assert len(found) > 30 and not any(found.values())


def test_a_common_greeting_does_not_join_all_conversations(project):
    ingest(project, turn_by_turn(range(60), 2, opening=("Hi", "Hello, how can I help?")))
    assert len({record["group"] for record in project.all_records()} - {None}) == 60
    assert 10 <= project.metrics("ingest")["test"] <= 40
    assert project.metrics("ingest")["near_duplicates"] <= 1


def test_a_given_test_record_that_begins_or_continues_a_train_record_is_found(project):
    (a1, a2, _), (b1, _, b3), (c1, *_) = (turn_by_turn([n], 3, with_ids=True) for n in range(3))
    a2["messages"][1]["weight"] = 0
    assert ingest(project, [a2, b1], [a1, b3, c1]) == {"0-1": "0-2", "1-3": "1-1", "2-1": None}
    assert (
        "2 of 3 held-out records are near copies of a train record, or the beginning of a train record"
        in project.warnings()
    )


def test_the_size_of_the_piles_on_disk_changes_no_byte(project, monkeypatch):
    texts = [words(n, 40) for n in range(60)]
    records = [{"text": text} for text in (*texts, *texts[:20], *map(edited, texts, range(60)))]
    records += turn_by_turn(range(40), with_ids=True) * 2 + turn_by_turn(range(40, 60), 2, opening=("Hi", "Hello!"))
    random.Random(0).shuffle(records)
    test = [*turn_by_turn(range(10), 5)[4::5], *records[:30]]
    results = []
    for size in (1 << 17, 23):
        monkeypatch.setattr(piles, "PILE_ROWS", size)
        monkeypatch.setattr(piles, "PILE_RECORDS", size)
        ingest(project, records, test, **{"split.validation": 0.2})
        results.append((hash_folder(project.artifacts / "records"), project.metrics("ingest")))
    listed = (project.artifacts / "records/near_duplicates.jsonl").read_text().splitlines()
    assert {json.loads(line)["relation"] for line in listed} == {"begins", "continues", "nearly copies"}
    assert results[0] == results[1]


@pytest.mark.usefixtures("in_process")
def test_copies_that_are_kept_for_training_are_in_no_figure(project):
    rows = samples.texts(60) + samples.texts(25)
    found = ingest(project, [row | {"_id": n} for n, row in enumerate(rows)], **{"sources.notes.deduplicate": False})
    trained = {record["hash"] for record in project.records("train")}
    unseen = {
        split: sum(each["hash"] not in trained for each in project.records(split)) for split in ("test", "validation")
    }
    assert 0 < unseen["test"] < len(found) == project.metrics("ingest")["test"]
    project.stages(start="tokenize")
    assert project.metrics("tokenize")["validation"]["documents"] == unseen["validation"]
    assert project.metrics("evaluate")["documents"] == project.metrics("publish")["gate"]["documents"] == unseen["test"]
