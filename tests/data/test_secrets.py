import base64
import json
import random
import string
import textwrap

import pytest

from lmloom import preview
from lmloom.base.errors import UserError
from lmloom.base.hashing import hash_folder
from lmloom.base.workspace import SPLITS
from tests import samples
from tests.samples import chat

RANDOM = random.Random(0)


def drawn(length, alphabet=string.ascii_letters + string.digits):
    return "".join(RANDOM.choices(alphabet, k=length))


def pem(size=1200, kind="RSA "):
    body = "\n".join(textwrap.wrap(base64.b64encode(RANDOM.randbytes(size)).decode(), 64))
    return f"-----BEGIN {kind}PRIVATE KEY-----\n{body}\n-----END {kind}PRIVATE KEY-----"


KEY = f"sk-proj-{drawn(74)}T3BlbkFJ{drawn(74)}"
KEYS = [
    KEY,
    f"sk-{drawn(48)}",
    f"sk-ant-api03-{drawn(93)}AA",
    f"hf_{drawn(34, string.ascii_letters)}",
    f"AIza{drawn(35)}",
    f"ghp_{drawn(36)}",
    f"AKIA{drawn(16, string.ascii_uppercase + '234567')}",
    f"gsk_{drawn(52)}",
    f"npm_{drawn(36)}",
    f"SG.{drawn(22)}.{drawn(43)}",
    f"dapi{drawn(32, '0123456789abcdef')}",
    f"eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0.{drawn(43)}",
]
# The numbers that the card networks publish for tests.
CARDS = ["4111111111111111", "4242 4242 4242 4242", "5555-5555-5555-4444", "3782 822463 10005", "6011111111111117"]


def ingested(project, rows, **settings):
    samples.write_jsonl(project.root / "data.jsonl", rows)
    return project.set({"split": {"test": 0, "validation": 0}, **settings}).stages("ingest").records("train")


def texts(project, given, **settings):
    rows = [{"text": f"({n}) {text}"} for n, text in enumerate(given)]
    return [record["text"].split(" ", 1)[1] for record in ingested(project, rows, **settings)]


def holders(project, secret):
    files = (path for path in project.root.rglob("*") if path.is_file())
    return [path.name for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize("frame", ["{}", "It is {}.", "Use ({}), then", "a\n{}\nb", "\u662f{}\u3002", '**"{}"**'])
def test_a_secret_is_replaced_whatever_stands_round_it(project, frame):
    marks = {**dict.fromkeys(KEYS, "[SECRET]"), **dict.fromkeys(CARDS, "[CARD]"), pem(): "[PRIVATE_KEY]"}
    assert texts(project, map(frame.format, marks)) == list(map(frame.format, marks.values()))
    rows = [{"messages": chat(frame.format(secret), str(n))} for n, secret in enumerate(marks)]
    said = [json.loads(record["messages"])[0]["content"] for record in ingested(project, rows)]
    assert said == list(map(frame.format, marks.values()))
    assert project.metrics("ingest")["secrets"] == len(marks)
    assert "replaced secrets (card numbers: 5, keys: 12, private keys: 1)" in project.messages("info")


def test_a_secret_is_found_wherever_it_lies_in_a_batch(project, monkeypatch):
    monkeypatch.setattr("lmloom.data.secrets.signs._BLOCK", 7)
    marks = {KEYS[6]: "[SECRET]", CARDS[3]: "[CARD]", "a://b:c@d": "a://b:[PASSWORD]@d", pem(40): "[PRIVATE_KEY]"}
    cases = {" " * n + secret: " " * n + mark for n in range(8) for secret, mark in marks.items()}
    assert texts(project, cases) == list(cases.values())
    assert [record["text"] for record in ingested(project, [{"text": "a"}])] == ["a"]


def test_passwords_named_keys_and_broken_private_keys_are_replaced(project):
    cases = {
        "postgres://app:hunter2@db.example.com:5432/app": "postgres://app:[PASSWORD]@db.example.com:5432/app",
        "redis://:p@ss!@cache": "redis://:[PASSWORD]@cache",
        f"Authorization: Bearer {drawn(32)}": "Authorization: Bearer [SECRET]",
        f"aws_secret_access_key = {drawn(20)}/{drawn(19)}": "aws_secret_access_key = [SECRET]",
        f"\x1b[32m{KEYS[7]}\x1b[0m, q=my%20{KEYS[1]}": "\x1b[32m[SECRET]\x1b[0m, q=my%20[SECRET]",
        f"My API key is {drawn(30)}.": "My API key is [SECRET].",
        f"https://example.com/?key={KEYS[4]}&q=1": "https://example.com/?key=[SECRET]&q=1",
        json.dumps({"private_key": pem(kind="") + "\n"}): '{"private_key": "[PRIVATE_KEY]\\n"}',
        pem(kind="OPENSSH ")[:400] + "\nand so on": "[PRIVATE_KEY]\nand so on",
        "Order 77, paid by card 4111111111111111 12/29": "Order 77, paid by card [CARD] 12/29",
    }
    assert texts(project, cases) == list(cases.values())


def test_a_card_beside_an_order_and_both_halves_of_an_aws_key_are_replaced(project):
    frames = [
        "My credit card for the order is {}, exp 12/29, CVV 123",
        "card for this order: {}",
        "Please charge my order to {}",
        "Pay the invoice with {}",
        "Order 5521: {} exp 12/29",
    ]
    expected = {frame.format(card): frame.format("[CARD]") for frame in frames for card in CARDS[:2]}
    for frame in ("Access key ID,Secret access key\n{},{}", "{} and secret {}"):
        halves = f"AKIA{drawn(16, string.ascii_uppercase)}", drawn(40)
        expected[frame.format(*halves)] = frame.format("[SECRET]", "[SECRET]")
    expected |= dict([[f"My card was charged twice for order {CARDS[0]}"] * 2])
    samples.write_jsonl(
        project.root / "data.jsonl", [{"_id": n, "text": f"{n} {text}"} for n, text in enumerate(expected)]
    )
    found = {int(record["id"]): record["text"] for record in project.stages("ingest").all_records()}
    assert found == {n: f"{n} {text}" for n, text in enumerate(expected.values())}


def test_what_only_looks_like_a_secret_stays(project):
    given = [
        *(f"{name} 4111111111111111" for name in ("Order no.", "Your order number is", "user_id:", "Tracking", "7 *")),
        "4111111111111112, 1767225600000000, 20260131120000, 0.4111111111111111, 4111111111111111.5",
        "https://example.com/status/4111111111111111 and A-4111111111111111",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b, 550e8400-e29b-41d4-a716-446655440000",
        "api_key = YOUR_API_KEY_GOES_HERE_NOW, or sk-xxxxxxxxxxxxxxxxxxxxxxxx, or sk-learn-for-busy-beginners",
        "token = getAccessTokenFromTheLocalCache()",
        f"next_page_token: {drawn(30)}, call_{drawn(24)}",
        "postgres://user:password@host, mysql://root:${DB_PASSWORD}@db, http://localhost:80?to=a@example.com",
        "It runs from -----BEGIN RSA PRIVATE KEY----- to -----END RSA PRIVATE KEY-----.",
    ]
    assert texts(project, given) == given
    assert project.metrics("ingest")["secrets"] == 0


def test_every_part_of_a_record_is_covered_unless_secrets_are_kept(project):
    own = drawn(32)
    arguments = {"api_key": own, "card": 4111111111111111, "order_id": 4242424242424242, KEY: [KEY]}
    turns = [
        {"role": "system", "content": KEY},
        {"role": "user", "content": "Pay", "name": KEY},
        {"role": "assistant", "reasoning_content": KEY, "tool_calls": [{"name": "pay", "arguments": arguments}]},
        {"role": "tool", "content": json.dumps({"echo": f"a\n{KEYS[7]}"})},
    ]
    rows = [{"_id": KEY, "messages": turns, "tools": [{"name": "pay", "description": f"Use {KEYS[8]}."}]}]
    secrets = [KEY, own, "4111111111111111", KEYS[7], KEYS[8]]
    (record,) = ingested(project, rows)
    assert not [secret for secret in secrets if secret in str(record)]
    assert "4242424242424242" in record["messages"]
    (record,) = ingested(project, rows, **{"ingest.keep_secrets": True})
    assert all(secret in str(record) for secret in secrets)


def test_a_record_keeps_its_split_and_its_tokens_do_not_depend_on_its_secret(project):
    def splits(keep):
        project.set({"ingest.keep_secrets": keep}).stages("ingest")
        return {record["text"].split()[0]: split for split in SPLITS for record in project.records(split)}

    samples.write_jsonl(project.root / "data.jsonl", [{"text": f"{n} sk-{drawn(48)}"} for n in range(60)])
    assert splits(keep=True) == splits(keep=False)
    tokens = []
    for key in KEYS[:2]:
        samples.write_jsonl(project.root / "data.jsonl", [{"_id": n, "text": f"{n} {key}"} for n in range(60)])
        tokens.append(hash_folder(project.stages("tokenize").artifacts / "tokens"))
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("source", [{"format": "lines"}, {"passage_chars": 100}])
def test_a_secret_is_not_cut_into_pieces_that_escape(project, source):
    key, line = pem(3000), ",".join(f"{'wool' * (n % 9)},{KEY}" for n in range(30))
    (project.root / "notes.txt").write_text(f"{samples.sentences(1, 30)}\n{key}\nThe end.\n{line}\n")
    project.set({"sources.notes": {"path": "notes.txt", **source}, "split": {"test": 0, "validation": 0}})
    kept = "".join(record["text"] for record in project.stages("ingest").all_records())
    assert "The end." in kept
    assert not [part for part in (*key.split("\n")[1:-1], KEY[:16], KEY[-12:]) if part in kept]


def test_a_secret_reaches_no_rejection_message_or_preview(project):
    (project.root / "mine.py").write_text("def keep(record):\n    return float(record.get('price', 1))")
    bad = [{KEY: 1}, {"messages": [{"role": KEY, "content": "a"}]}, {"text": "a", "price": f"{'a ' * 70}{KEY}"}]
    settings = {"sources.notes.filters": [{"python": "mine.py:keep"}], "ingest.workers": 1}
    ingested(project, [{"text": f"Use {KEY}"}, *bad, *samples.texts(60)], **settings)
    assert len(project.rejected()) == 3
    assert holders(project, KEY[:22]) == ["data.jsonl"]
    events = []
    shown = preview(project.root, count=1, on_event=events.append)
    assert "[SECRET]" in "".join(text for text, _ in shown[0].runs)
    assert KEY[:22] not in str(events)
    (project.root / "data.csv").write_text(f"a,{KEYS[5]}\n1,2\n3,4\n")
    with pytest.raises(UserError, match=r"columns a, \[SECRET\], and"):
        project.set({"sources.notes.path": "data.csv"}).stages("ingest")
