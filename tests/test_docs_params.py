"""Each params snippet in the manual goes through the stages, on a tiny model and made-up records.

In CI, a snippet stops after the stage that its keys are for, and one that cannot affect training gets a model that is
already trained. With --exhaustive, each one goes through all the stages.
"""

import re
import shutil
from datetime import UTC, datetime

import pymongo
import pytest

from lmloom.base.workspace import STAGES
from lmloom.params.load import apply, dump, flatten
from tests import samples
from tests.manual import DOCS, PAGES, blocks, name_of, snippets
from tests.projects import CHECKOUT, SHORT_SAMPLES, Project
from tests.trainer.ranks import launching_in_process

# tests/test_docs.py validates these snippets too. The tests of each service start a server in its place.
NEEDS_A_SERVICE = r"s3://|dataset:|judge:|hub:|mlflow|gguf"
TINY = {
    "tokenize.workers": 1,
    "model.max_length": 64,
    "train": {"max_steps": 2, "strategy": "single", "processes_per_node": None, "samples": SHORT_SAMPLES},
    "evaluate.answers.max_new_tokens": 2,
}
LAST_STAGES = {"sources": "tokenize", "split": "tokenize", "tokenize": "tokenize", "model": "train", "train": "train"}
UNSEEN_BY_TRAINING = {"evaluate", "notify", "serve", "stages", "sweep"}
SPEAKERS = {"user": "customer", "assistant": "agent"}


def cases():
    for page in PAGES:
        for number, part in enumerate(snippets(page), 1):
            if not re.search(NEEDS_A_SERVICE, dump(part)):
                yield pytest.param(part, id=f"{name_of(page)}, {number}")


def records(shape, start=0):
    """`shape` makes a record of a number, a question and an answer."""
    return [shape(n, f"What of {n}?", samples.sentences(n, 1)) for n in range(start, start + 40)]


def chat(n, question, answer):
    metadata = {"chat_number": n, "customer": f"c{n}", "rating": 5, "created": "2026-02-01", "meta": {"tags": ["wool"]}}
    return {"messages": samples.chat(question, answer), **metadata}


def request(question):
    return {"model": "m", "messages": samples.chat(question)}


def reply(answer):
    return {"choices": [{"message": {"role": "assistant", "content": answer}}]}


def turns(n, question, answer):
    return [{"sender": SPEAKERS[each["role"]], "body": each["content"]} for each in samples.chat(question, answer)]


def served(n, question, answer):
    asked, said = samples.chat(f"{question} Please.", answer)
    return {"id": f"c{n}", "lmloom_conversation": 1, "messages": [asked], "reply": said, "good": True}


FILES = {
    "chats": chat,
    "train": chat,
    "test": lambda n, q, a: chat(n, f"And {n}?", a),
    "calls": lambda n, q, a: {"request": request(q), "response": reply(a)},
    "own-log": lambda n, q, a: {"sent": request(q), "received": reply(a)},
    "batch-input": lambda n, q, a: {"custom_id": f"r{n}", "url": "/v1/chat/completions", "body": request(q)},
    "batch-output": lambda n, q, a: {"custom_id": f"r{n}", "response": {"status_code": 200, "body": reply(a)}},
    "pairs": lambda n, q, a: {"prompt": q, "chosen": a, "rejected": "No."},
    "edits": lambda n, q, a: {"question": q, "sent": a, "draft": "No."},
    "rated": lambda n, q, a: {"question": q, "reply": a, "stars": 2 + n % 4},
    "articles": lambda n, q, a: {"body": f"{n}. {a}"},
    "tickets": lambda n, q, a: {"ticket": {"subject": q, "body": "Soon."}, "replies": [{"body": a}]},
    "threads": lambda n, q, a: {"thread": {"turns": turns(n, f"{q} Tell me.", a)}},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with every file that the snippets name."""
    root = tmp_path_factory.mktemp("files")
    for name, shape in FILES.items():
        samples.write_jsonl(root / "data" / f"{name}.jsonl", records(shape))
    samples.write_jsonl(root / "served" / "conversations.jsonl", records(served))
    rows = [
        {"case": n, "sent": at, "by": turn["role"], "words": turn["content"]}
        for n, each in enumerate(records(chat))
        for at, turn in enumerate(each["messages"])
    ]
    samples.write_jsonl(root / "data" / "messages.jsonl", rows)
    table = "".join(records(lambda n, q, a: f"{q},{a},{('wool', 'silk')[n % 2]},customer {n}\n"))
    (root / "data" / "tickets.csv").write_text("Subject,Body,Category,Customer\n" + table)
    (root / "data" / "notes").mkdir()
    for n in range(12):
        (root / "data" / "notes" / f"{n}.md").write_text(samples.sentences(100 + n, 2))
    (root / "data" / "general.txt").write_text("\n\n".join(samples.sentences(200 + n, 2) for n in range(16)))
    (root / "filters.py").write_text(blocks(DOCS / "how-to" / "filter.md", "python")[0])
    (root / "checks.py").write_text(blocks(DOCS / "how-to" / "metrics.md", "python")[0])
    (root / "accelerate.yaml").write_text("distributed_type: 'NO'")
    (root / "order.schema.json").write_text('{"type": "object"}')
    shutil.copy(CHECKOUT / "examples" / "mongo" / "ds_config.json", root)
    return root


@pytest.fixture(scope="module")
def collections(mongo_uri):
    now = datetime.now(UTC)
    dated = {"rating": 5, "created": max(now, datetime(2026, 2, 1, tzinfo=UTC)), "updated_at": now}
    content = {
        "chats": records(lambda n, q, a: {"thread": {"turns": samples.chat(q, a)}, **dated}),
        "archived_chats": records(lambda n, q, a: {"thread": {"turns": samples.chat(q, a)}, **dated}, 40),
        "tickets": records(lambda n, q, a: {"_id": n, "subject": q}),
        "served": records(served),
        "replies": records(lambda n, q, a: {"ticket": n, "body": a}),
        "messages": [
            {"chat_id": n, "sent_at": at, **turn}
            for n, each in enumerate(records(turns))
            for at, turn in enumerate(each)
        ],
    }
    with pymongo.MongoClient(mongo_uri) as client:
        for name, documents in content.items():
            client["manual"][name].insert_many(documents)
    return mongo_uri


@pytest.fixture(scope="module")
def base(llama, tmp_path_factory):
    """The Llama with a single layer, since each stage loads it again."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("base") / "llama")
    samples.model("llama", num_hidden_layers=1).save_pretrained(folder)
    return folder


def params_with(part, base):
    params = {"sources": {"chats": {"path": "data/chats.jsonl"}}, "model": {"base": ""}, **part}
    apply(params, flatten(TINY | ({"model.base": str(base)} if "base" in params["model"] else {})))
    return params


@pytest.fixture(scope="module")
def trained(files, base, tmp_path_factory):
    """The same files, after a training with no snippet."""
    root = shutil.copytree(files, tmp_path_factory.mktemp("trained") / "project")
    (root / "params.yaml").write_text(dump(params_with({}, base)))
    with launching_in_process():
        return Project(root).stages("train").root


@pytest.mark.parametrize("part", list(cases()))
def test_a_snippet_runs(part, files, trained, base, tmp_path, in_process, request):
    is_exhaustive = request.config.getoption("exhaustive")
    is_trained = part.keys() <= UNSEEN_BY_TRAINING and not is_exhaustive
    project = Project(shutil.copytree(trained if is_trained else files, tmp_path / "project"))
    params = params_with(part, base)
    for source in params["sources"].values():
        if "mongo" in source:
            source["mongo"]["database"] = "manual"
            (project.root / ".env").write_text(f"MONGO_URI={request.getfixturevalue('collections')}\n")
    (project.root / "params.yaml").write_text(dump(params))
    reached = [LAST_STAGES.get(key, "publish") for key in part] + ["publish"] * is_exhaustive
    last = max(reached, key=STAGES.index)
    project.stages("snapshot").stages(last, start="evaluate" if is_trained else "ingest")
    assert project.rejected() == []
    assert all(counts["kept"] for counts in project.metrics("ingest")["sources"].values())
    assert project.metrics("tokenize")["train"]["target_tokens"] > 0
    assert last != "publish" or project.metrics("publish")["version"] == 1
